"""Everything that comes before the transformer: the data, the defaults that depend on it, and the cache."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from reeltrain.cache.cache import Cache
from reeltrain.cache.folder import CacheFolder
from reeltrain.data.dataset import Dataset, load_dataset, scan_memo
from reeltrain.data.loader import Loader, Share
from reeltrain.data.packing import Packer
from reeltrain.data.samples import SampleBuilder
from reeltrain.data.scan import remember_failure
from reeltrain.data.stream import Stream
from reeltrain.data.supply import Supply
from reeltrain.diffusion.objectives import build_objective
from reeltrain.families.family import Family
from reeltrain.interfaces.encoder import Encoding
from reeltrain.interfaces.geometry import Geometry, Shape
from reeltrain.media.source import MediaError
from reeltrain.optim.config import DECAYING
from reeltrain.parallel.world import World
from reeltrain.progress import count_of
from reeltrain.recipe.checks import adjustments
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.wiring import sample_builder, training_geometry
from reeltrain.training.requests import Request, validation_requests

logger = logging.getLogger(__name__)

_SKIPS_SHOWN = 20


@dataclass
class Prepared:
    recipe: Recipe
    family: Family
    dataset: Dataset
    buckets: Counter[Shape]
    stream: Stream
    builder: SampleBuilder
    supply: Supply
    validation: list[Request]

    @property
    def last_step(self) -> int:
        train = self.recipe.train
        return min(steps for steps in (train.steps, train.epochs and self.stream.steps_for(train.epochs)) if steps)

    @property
    def largest(self) -> Shape:
        return max(self.buckets, key=self.family.geometry.tokens)

    @property
    def geometry(self) -> Geometry:
        return training_geometry(self.recipe, self.family)

    def loader(
        self, tokens: int, world: World, *, lockstep: bool = False, break_even: int = Packer.attention_break_even
    ) -> Loader:
        recipe, share = self.recipe, Share(world.data_rank, world.data_ranks, lockstep)
        return Loader(
            self.dataset,
            self.stream,
            recipe.cache.variants,
            self.builder,
            self.supply,
            build_objective(recipe.objective),
            Packer(self.geometry, tokens, break_even),
            share,
            recipe.data.workers,
        )

    def encodings(self) -> Iterator[Encoding]:
        """Everything that the run will read from the cache."""
        for request in self.validation:
            for term in request.terms:
                yield from self.builder.encodings(term.example, with_clip=False)
        for example in self.dataset.every_example(self.recipe.cache.variants or 1):
            yield from filter(self.supply.is_cached, self.builder.encodings(example))

    def fill_cache(self, world: World) -> bool:
        """False if some files turned out not to decode. They are then skipped when the data is prepared again."""
        failures = self.supply.cache.fill(self.encodings(), world.device, self.recipe.data.workers, world.team)
        for error in failures:
            self.remember(error)
        world.wait()
        return not any(world.gather(bool(failures)))

    def remember(self, error: MediaError) -> None:
        for part in self.recipe.data.datasets:
            remember_failure(scan_memo(self.supply.cache.folder, part), error)


def prepare(resolved: Recipe, family: Family, world: World) -> Prepared:
    """It loads no weights. The result's recipe has every default filled in."""
    recipe = resolved.model_copy(deep=True)
    folder = CacheFolder(recipe.cache.dir)
    dataset = load_dataset(recipe.data, family.geometry, recipe.conditioning, folder, world.team)
    dataset.require_items()
    if recipe.cache.latents:
        recipe.cache.variants = recipe.cache.variants or dataset.useful_variants
    buckets = dataset.buckets(recipe.cache.variants or dataset.cutter.useful_variants)
    _settle_from_data(recipe, dataset, buckets)
    prepared = Prepared(
        recipe,
        family,
        dataset,
        buckets,
        Stream([item.repeats for item in dataset.items], recipe.train.batch_size, recipe.train.seed),
        sample_builder(recipe, family),
        Supply(Cache(folder), world.device, live=not recipe.cache.latents, offload=recipe.model.offload_encoders),
        validation_requests(recipe, family, dataset),
    )
    if recipe.optimizer.schedule in DECAYING:
        recipe.optimizer.decay_steps = recipe.optimizer.decay_steps or prepared.last_step
    return prepared


def _settle_from_data(recipe: Recipe, dataset: Dataset, buckets: Counter[Shape]) -> None:
    sampling = recipe.sampling
    usual = max(buckets, key=lambda shape: (shape.frames > 1, buckets[shape], shape))
    sampling.frames = sampling.frames or usual.frames
    sampling.height = sampling.height or usual.height
    sampling.width = sampling.width or usual.width
    if timed := next((item for item in dataset.items if item.info.fps), None):
        sampling.fps = sampling.fps or recipe.data.fps or (timed.info.fps or 0) / (recipe.data.stride or 1)
    if label := recipe.conditioning.label:
        found = {item.record.label for item in dataset.items + dataset.held_out + dataset.pool if item.record.label}
        if not label.classes and not all(name.isdecimal() for name in found):
            label.classes = sorted(found)


def report_data(prepared: Prepared) -> None:
    dataset, variants = prepared.dataset, prepared.recipe.cache.variants
    for note in dataset.notes + adjustments(prepared.recipe, dataset.cutter):
        logger.warning("%s", note)
    for skip in dataset.skipped[:_SKIPS_SHOWN]:
        logger.warning("Skipping %s: %s", skip.path, skip.reason)
    if len(dataset.skipped) > _SKIPS_SHOWN:
        logger.warning("%d more are skipped. `reeltrain check` lists them all.", len(dataset.skipped) - _SKIPS_SHOWN)
    logger.info(
        "Data: %s in %s, up to %s (frames x height x width); %d held out, %d skipped; %s.",
        count_of(len(dataset.items), "item"),
        count_of(len(prepared.buckets), "bucket"),
        prepared.largest,
        len(dataset.held_out),
        len(dataset.skipped),
        f"{count_of(variants, 'variant')} of each cached" if variants else "encoded live, with new draws each epoch",
    )
