"""Filling the cache with no run, for instance on other hardware or ahead of a job."""

from reeltrain.cache.folder import claim
from reeltrain.parallel.config import ParallelConfig
from reeltrain.parallel.launch import join
from reeltrain.recipe.resolve import resolve
from reeltrain.recipe.schema import Recipe
from reeltrain.training.auto import Settings
from reeltrain.training.data import prepare, report_data


def fill_cache(asked: Recipe) -> None:
    data = asked.data.require_path()
    recipe, family = resolve(asked)
    with join(ParallelConfig(), recipe.train.device) as world:
        while True:
            prepared = prepare(recipe, family, world)
            report_data(prepared)
            family.autoencoder.tiling = Settings(prepared, world, {}).vae_tiling()
            if prepared.fill_cache(world):
                break
        if world.is_main:
            claim(prepared.source.cache.folder, data, recipe.model.name, prepared.source.cache.needed)
