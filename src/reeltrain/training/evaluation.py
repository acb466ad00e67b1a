"""The held-out loss of a model that is not being trained."""

from dataclasses import replace

from reeltrain.errors import ReeltrainError
from reeltrain.parallel.config import ParallelConfig
from reeltrain.parallel.launch import join
from reeltrain.runs.trained import TrainedModel
from reeltrain.training.auto import Settings
from reeltrain.training.data import prepare
from reeltrain.training.held_out import Score, score_held_out


def evaluate(model: TrainedModel, *, all_items: bool) -> tuple[Score, int]:
    """The score, and the number of items in it: the recipe's held-out ones, or all of its data."""
    if model.other:
        raise ReeltrainError("Each expert has its own loss. Name the run's high/ or low/ folder.")
    recipe = model.recipe.model_copy(deep=True)
    recipe.data.require_path()
    if not all_items and not recipe.data.held_out:
        raise ReeltrainError("This run held nothing out (data.held_out is 0). Name clips to score with --data.")
    if all_items:
        recipe.data.held_out = 0
    recipe.validation.prompts, recipe.validation.items, recipe.validation.held_out = [], [], 0
    with join(ParallelConfig(), recipe.train.device) as world:
        while True:
            prepared = prepare(recipe, model.family, world)
            settings = Settings(prepared, world, {})
            model.family.autoencoder.tiling = settings.vae_tiling()
            dataset = prepared.dataset
            prepared.dataset = replace(dataset, items=[], held_out=dataset.items if all_items else dataset.held_out)
            if prepared.fill_cache(world):
                break
        denoiser = model.load(world.device, settings.dtype)
        loader = prepared.loader(prepared.geometry.tokens(prepared.largest), world)
        return score_held_out(denoiser, recipe.objective, loader, world), len(prepared.dataset.held_out)
