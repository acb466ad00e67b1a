"""A run's data: its stages, the defaults that depend on it, its validation requests, and its cache."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from reeltrain.core.encoder import EncodeRequest
from reeltrain.core.example import Example
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.core.loss import Loss
from reeltrain.core.progress import count_of
from reeltrain.data.cache.cache import Cache
from reeltrain.data.cache.folder import CacheFolder
from reeltrain.data.dataset import Dataset, frames_wanted, scan_memo
from reeltrain.data.history import History
from reeltrain.data.loader import Loader, Packer
from reeltrain.data.media.source import MediaError, Source
from reeltrain.data.order import ItemOrder
from reeltrain.data.samples import EncodingSource, SampleBuilder
from reeltrain.data.scan import Undecodable, remember_failure
from reeltrain.data.skips import skip_lines
from reeltrain.families.family import Family
from reeltrain.methods.optim.config import DECAYING
from reeltrain.model.adapters.config import AppliedLora
from reeltrain.model.offloading import use_expandable_segments
from reeltrain.parallel.devices import device_memory
from reeltrain.parallel.world import ALONE, World
from reeltrain.planning.choice import GIB
from reeltrain.planning.gpus import own_host_memory
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.stages import Stage, family_for_data, notes_on, read_stages, stage_recipes
from reeltrain.recipe.wiring import build_losses, build_objective, sample_builder, training_geometry
from reeltrain.sampling.metrics.requests import ScoredSet, scored_set
from reeltrain.sampling.requests import Request
from reeltrain.training.previews import preview_loras, validation_requests

logger = logging.getLogger(__name__)

_CAUSES_SHOWN, _SKIPS_OF_A_CAUSE = 20, 5
_MOST_TRIES = 5


@dataclass
class TrainingData:
    recipe: Recipe
    """The recipe with every default filled in."""
    family: Family
    losses: dict[str, Loss]
    stages: list[Stage]
    builder: SampleBuilder
    source: EncodingSource
    validation: list[Request]
    scored: ScoredSet | None

    @property
    def dataset(self) -> Dataset:
        """The last stage's dataset, which validation uses."""
        return self.stages[-1].dataset

    @property
    def order(self) -> ItemOrder:
        return self.stages[-1].order

    @property
    def buckets(self) -> Counter[Shape]:
        return sum((stage.buckets for stage in self.stages), Counter())

    @property
    def last_recipe(self) -> Recipe:
        return stage_recipes(self.recipe)[-1]

    @property
    def last_step(self) -> int:
        return self.order.last_step(self.recipe.train.steps, self.recipe.train.epochs)

    @property
    def largest(self) -> Shape:
        return max(self.buckets, key=self.family.geometry.tokens)

    @cached_property
    def geometry(self) -> Geometry:
        return training_geometry(self.recipe, self.family)

    @cached_property
    def preview_loras(self) -> list[AppliedLora]:
        return preview_loras(self.recipe, self.family) if self.validation else []

    def is_due(self, step: int, steps: int | None, epochs: int | None) -> bool:
        """Whether `step` is a multiple of `steps`, or ends a multiple of `epochs`."""
        return bool(steps and step % steps == 0) or bool(epochs and self.stage_at(step).order.ends_epochs(step, epochs))

    def fill_cache(self, world: World, failures: Counter[Source]) -> bool:
        """Encode what is missing. Returns false if the data must be read again: a file changed or did not decode.

        `failures` counts the attempts for each such file, across calls.
        """
        errors = self.source.cache.fill(self.encodings(), self.recipe.data.workers, world)
        for error in errors:
            self.remember(error)
        is_complete = not any(world.gather(bool(errors)))
        failures.update({error.source for error in errors})
        if stuck := next((error for error in errors if failures[error.source] >= _MOST_TRIES), None):
            raise stuck
        return is_complete

    def loader(
        self,
        tokens: int,
        world: World,
        stage: Stage | None = None,
        *,
        lockstep: bool = False,
        break_even: int = Packer.attention_break_even,
    ) -> Loader:
        stage = stage or self.stages[-1]
        return Loader(
            stage.dataset,
            stage.order,
            stage.variants,
            self.builder,
            self.source,
            build_objective(stage.objective, self.family),
            Packer(self.geometry, tokens, break_even),
            world,
            lockstep,
            self.recipe.data.workers,
        )

    def encodings(self) -> Iterator[EncodeRequest]:
        for request in self.validation + (self.scored.requests if self.scored else []):
            for branch in request.branches:
                yield from self.builder.encodings(branch.example, training=False)
        for example in self._every_example():
            yield from filter(self.source.is_cached, self.builder.encodings(example))

    def _every_example(self) -> Iterator[Example]:
        for stage in self.stages:
            yield from stage.dataset.every_example(stage.variants or 1)

    def stage_at(self, step: int) -> Stage:
        return next(stage for stage in self.stages if stage.until is None or step <= stage.until)

    def epochs_after(self, step: int) -> float:
        return sum(
            stage.order.epochs_after(min(step, stage.until or step)) for stage in self.stages if stage.after < step
        )

    def with_tiling(self, tiling: bool) -> "TrainingData":
        if (family := self.family.with_tiling(tiling)) is self.family:
            return self
        losses = build_losses(self.recipe, family)
        return replace(self, family=family, losses=losses, builder=sample_builder(self.recipe, family, losses))

    def uncached_shapes(self) -> Iterator[Shape]:
        cache, autoencoder = self.source.cache, self.family.autoencoder
        stored = set(cache.folder.stored(autoencoder.role))
        for example in self._every_example():
            if any(e.encoder is autoencoder and cache.key(e) not in stored for e in self.builder.encodings(example)):
                yield example.shape

    def remember(self, error: MediaError) -> None:
        """Record that a file does not decode, so that later scans skip it."""
        if not isinstance(error, Undecodable):
            return
        configs = [stage.recipe.data for stage in self.stages]
        for part in (part for config in configs for part in config.datasets):
            remember_failure(scan_memo(self.source.cache.folder, part), error, frames_wanted(*configs))


def read_data(
    resolved: Recipe, family: Family, world: World = ALONE, histories: Sequence[History] = ()
) -> TrainingData:
    """Scan the data and settle the defaults that depend on it. No weights load, and VAE tiling stays undecided."""
    use_expandable_segments(world.device)
    recipe = resolved.model_copy(deep=True)
    stages = read_stages(recipe, family, world, histories)
    for stage in stages:
        stage.dataset.require_items()
    _settle_from_data(recipe, stages)
    family = family_for_data(family, stages).with_tiling(recipe.model.vae_tiling is True)
    losses, cache = build_losses(recipe, family), Cache(CacheFolder(recipe.cache.dir), memory_budget(recipe, world))
    data = TrainingData(
        recipe,
        family,
        losses,
        stages,
        sample_builder(recipe, family, losses),
        EncodingSource(cache, world.device, live=not recipe.cache.latents, offload=recipe.model.offload_encoders),
        validation_requests(recipe, family, stages[-1].dataset),
        scored_set(stage_recipes(recipe)[-1], family, stages[-1].dataset),
    )
    if recipe.optimizer.schedule in DECAYING:
        recipe.optimizer.decay_steps = recipe.optimizer.decay_steps or data.last_step
    return data


def _settle_from_data(recipe: Recipe, stages: Sequence[Stage]) -> None:
    sampling, dataset, buckets, config = recipe.sampling, stages[-1].dataset, stages[-1].buckets, stages[-1].recipe.data
    if recipe.cache.latents:
        recipe.cache.variants = recipe.cache.variants or max(stage.dataset.useful_variants for stage in stages)
    usual = max(buckets, key=lambda shape: (shape.frames > 1, buckets[shape], shape))
    sampling.frames = sampling.frames or usual.frames
    sampling.height = sampling.height or usual.height
    sampling.width = sampling.width or usual.width
    if timed := next((item for item in dataset.items if item.info.fps), None):
        sampling.fps = sampling.fps or config.fps or (timed.info.fps or 0) / (config.stride or 1)
    if label := recipe.conditioning.label:
        datasets = [stage.dataset for stage in stages]
        found = {i.record.label for each in datasets for i in each.items + each.held_out + each.pool if i.record.label}
        if not label.classes and not all(name.isdecimal() for name in found):
            label.classes = sorted(found)


def report_data(data: TrainingData) -> None:
    for note in notes_on(data.stages, data.recipe, data.family):
        logger.warning("%s", note)
    skipped = list(dict.fromkeys(skip for stage in data.stages for skip in stage.dataset.skipped))
    for line in skip_lines(skipped, _CAUSES_SHOWN, _SKIPS_OF_A_CAUSE):
        logger.warning("Skipping %s", line)
    for number, stage in enumerate(data.stages, start=1):
        dataset, variants = stage.dataset, stage.variants
        shift = f", shift {stage.objective.shift:.3g}" * (stage.objective.kind == "flow")
        logger.info(
            "%s: %s in %s, up to %s (frames x height x width); %d held out, %d skipped; %s.",
            f"Stage {number}, from step {stage.after + 1:,}{shift}" if data.recipe.stages else "Data",
            count_of(len(dataset.items), "item"),
            count_of(len(stage.buckets), "bucket"),
            max(stage.buckets, key=data.family.geometry.tokens),
            len(dataset.held_out),
            len(dataset.skipped),
            f"{count_of(variants, 'variant')} of each cached"
            if variants
            else "encoded live, with new draws each epoch",
        )


def memory_budget(recipe: Recipe, world: World) -> float:
    free = min(world.gather(device_memory(world.device, world.ranks_on_host, own_host_memory(recipe))))
    return recipe.train.memory_gib * GIB if recipe.train.memory_gib else free
