"""A run's data: its stages, the defaults that depend on it, its validation requests, and its cache."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, cycle, islice, repeat

import torch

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
from reeltrain.data.records import Skip
from reeltrain.data.samples import EncodingSource, SampleBuilder
from reeltrain.data.scan import Undecodable, remember_failure
from reeltrain.data.skips import is_left_out, skip_lines
from reeltrain.families.family import Family
from reeltrain.methods.optim.config import DECAYING
from reeltrain.model.adapters.config import AppliedLora
from reeltrain.model.offloading import use_expandable_segments
from reeltrain.model.sampled.sampler import can_gain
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
_MEASURED_CLIPS, _VISITS_SEARCHED = 4, 256
_LOOKED_AT = 2048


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
    done: int | None = None
    """The steps that the run has behind it. Only what the others visit is encoded. None encodes everything."""
    rehearsed: dict[Stage, dict[tuple[Shape, bool, int], Example]] = field(default_factory=dict)
    """Set with the cache: a visited example of each shape, with and without shots, and of each count of references."""
    longest_caption: str = ""
    captions_ahead: int | None = None
    """How many visits' captions a live run encodes at a time. None if it must encode all before step 1."""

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

    def measures_before(self, step: int) -> bool:
        """Whether the shares of a sampled attention gradient are measured before this step."""
        return step in (251, *(stage.until and stage.until + 1 for stage in self.stages)) or step % 1000 == 1

    def measured_examples(self, step: int) -> list[Example]:
        """Returns the next four long clips that a stage visits from this step on, whatever the run's length."""
        stage, is_fixed = self.stage_at(step), self.recipe.train.attention_share is not None
        long = (
            example
            for example in islice(self._visited(stage, range(step, step + _VISITS_SEARCHED)), _VISITS_SEARCHED)
            if is_fixed or can_gain(math.prod(self.geometry.token_grid(example.shape)), self.source.device.type)
        )
        return list(islice(cycle(long), _MEASURED_CLIPS))

    def fill_cache(
        self, world: World, failures: Counter[Source], fill: Callable[[], dict[str, MediaError]] | None = None
    ) -> bool:
        """Encode what is missing. Returns false if the data must be read again: a file changed or did not decode.

        Dropping a file shuffles the run anew, which may lead to more such files. So only a new run that is as long as
        its data drops them, and any other takes stand-ins. `failures` counts the attempts for each file, across calls.
        `fill` encodes into another place than the cache.
        """
        cache = self.source.cache
        while True:
            errors = fill() if fill else cache.fill(self.encodings(), self.recipe.data.workers, world)
            if not (failed := set(chain.from_iterable(world.gather(list(errors))))):
                return True
            shown = {encoding.key for encoding in self.preview_encodings()}
            held_out = {encoding.key for encoding in self._held_out_encodings()}
            is_long = not self.done and all(self._visit_count(stage) >= _size(stage.dataset) for stage in self.stages)
            dropped = [
                error
                for key, error in errors.items()
                if key in shown
                or not isinstance(error, Undecodable)
                or ((is_long or key in held_out) and not failures[error.source])  # indexed data drops nothing
            ]
            if any(world.gather(bool(dropped))):
                self._drop(dropped, failures)
                return False
            cache.undecodable |= failed
            for source, reason in {error.source: error.reason for error in errors.values()}.items():
                logger.warning("Skipping %s: %s The run goes on without it.", source, reason)
                self.dataset.skipped.append(Skip(str(source), reason))

    def _drop(self, errors: Collection[MediaError], failures: Counter[Source]) -> None:
        """Make the next reading of the data skip these files. Raises the error of one that keeps coming back."""
        for error in errors:
            self.remember(error)
        failures.update({error.source for error in errors})
        if stuck := next((error for error in errors if failures[error.source] >= _MOST_TRIES), None):
            raise stuck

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
            list(self.rehearsed.get(stage, {}).values()),
        )

    def encodings(self) -> Iterator[EncodeRequest]:
        yield from self.preview_encodings()
        yield from self._held_out_encodings()
        for stage in self.stages:
            kinds = self.rehearsed[stage] = {}
            for example, is_trained in self._examples(stage):
                if is_trained:
                    kinds.setdefault((example.shape, bool(example.shots), sum(map(len, example.references))), example)
                    self.longest_caption = max([self.longest_caption, *example.captions], key=len)
                yield from filter(self.source.is_cached, self.builder.encodings(example))
        if self.recipe.train.attention_gradient == "sampled" and self.done is not None:
            steps = range(self.done + 1, self.last_step + 1)
            for step in {*steps[:1], *filter(self.measures_before, steps)}:
                for example in self.measured_examples(step):
                    yield from filter(self.source.is_cached, self.builder.encodings(example))

    def stretches(self, stage: Stage, done: int, world: World) -> Iterator[range]:
        """Yields the stage's remaining steps in stretches, each once its captions are cached. All ranks call it."""
        steps, length = stage.steps(done, self.last_step), self._stretch(stage)
        if length is None:
            yield steps
            return
        for stretch in (steps[first : first + length] for first in range(0, len(steps), length)):
            if world.device.type == "cuda":
                torch.cuda.empty_cache()
            wanted = chain.from_iterable(map(self.builder.encodings, self._visited(stage, stretch)))
            self.source.cache.fill(filter(self.source.is_cached, wanted), self.recipe.data.workers, world)
            self.source.cache.needed.clear()  # it would grow with the run
            yield stretch

    def _stretch(self, stage: Stage) -> int | None:
        most = self.captions_ahead
        if not (most and self.source.live) or min(self._visit_count(stage), len(stage.dataset.items)) <= most:
            return None
        return max(most // stage.order.batch_size, 1)

    def _visited(self, stage: Stage, steps: range) -> Iterator[Example]:
        loader = self.loader(1, ALONE, stage)
        return (loader.example(visit) for step in steps for visit in stage.order.visits(step))

    def preview_encodings(self) -> Iterator[EncodeRequest]:
        for request in self.validation + (self.scored.requests if self.scored else []):
            for branch in request.branches:
                yield from self.builder.encodings(branch.example, training=False)

    def _held_out_encodings(self) -> Iterator[EncodeRequest]:
        examples = (self.dataset.example(item, 0) for item in self.dataset.held_out)
        for example in filter(self.loader(1, ALONE).decodes, examples):
            yield from filter(self.source.is_cached, self.builder.encodings(example))

    def _visit_count(self, stage: Stage) -> float:
        return math.inf if self.done is None else len(stage.steps(self.done, self.last_step)) * stage.order.batch_size

    def _examples(self, stage: Stage) -> Iterator[tuple[Example, bool]]:
        """Yields examples that cover the stage's remaining steps, each with whether a step could train on it."""
        dataset, loader = stage.dataset, self.loader(1, ALONE, stage)
        variants = stage.variants or dataset.clip_sampler.useful_variants
        steps, stretch = stage.steps(self.done or 0, self.last_step), self._stretch(stage)
        if stage.latents or stretch:  # only an example of each kind is wanted now, and the first captions
            cuts = ((item, variant) for item in dataset.items.sample for variant in range(variants))
            shape_of, kinds = dataset.clip_sampler.shape, dict[object, Example]()
            for item, variant in cuts:
                kind = shape_of(item, variant), bool(item.shots), tuple(map(len, item.references))
                if kind not in kinds and loader.decodes(example := dataset.example(item, variant)):
                    kinds[kind] = example
                self.longest_caption = max([self.longest_caption, *item.captions], key=len)
            yield from zip(chain(kinds.values(), self._visited(stage, steps[: stretch or 0])), repeat(True))
        elif self._visit_count(stage) >= variants * max(stage.order.epoch_size, len(dataset.pool)):
            for example in filter(loader.decodes, dataset.every_example(variants)):  # fewer than the visits
                yield example, example.variant is not None and example.shape in stage.buckets
        else:
            yield from zip(self._visited(stage, steps), repeat(True))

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
        """Yields the shapes of the run's clips that the VAE has yet to encode."""
        examples = (example for stage in self.stages for example, _ in self._examples(stage))
        return (example.shape for example in examples if not self._has_latents(example))

    def shapes_to_encode(self) -> set[Shape]:
        """`uncached_shapes`, and those that a longer run may meet, as far as the first items tell."""
        known = {example.shape for stage in self.stages for example, _ in self._examples(stage)}
        for stage in self.stages:
            first = islice(stage.dataset.every_example(stage.variants or 1), _LOOKED_AT)
            known |= {example.shape for example in first if self._has_latents(example)}
        return set(self.uncached_shapes()) | (set(self.buckets) - known)

    def _has_latents(self, example: Example) -> bool:
        vae, has = self.family.autoencoder, self.source.cache.has
        return all(has(encoding) for encoding in self.builder.encodings(example) if encoding.encoder is vae)

    def remember(self, error: MediaError) -> None:
        """Record that a file does not decode, so that later scans skip it."""
        if not isinstance(error, Undecodable):
            return
        configs = [stage.recipe.data for stage in self.stages]
        for part in (part for config in configs for part in config.datasets):
            remember_failure(scan_memo(self.source.cache.folder, part), error, frames_wanted(*configs))


def _size(dataset: Dataset) -> int:
    return max(len(dataset.items), len(dataset.pool))


def read_data(
    resolved: Recipe,
    family: Family,
    world: World = ALONE,
    histories: Sequence[History] = (),
    done: int | None = None,
    *,
    with_columns: bool = False,
) -> TrainingData:
    """Scan the data and settle the defaults that depend on it. No weights load, and VAE tiling stays undecided."""
    use_expandable_segments(world.device)
    recipe = resolved.model_copy(deep=True)
    stages = read_stages(recipe, family, world, histories, with_columns=with_columns)
    for stage in stages:
        stage.dataset.require_items()
    _settle_from_data(recipe, stages)
    family = family_for_data(family, stages).with_tiling(recipe.model.vae_tiling is True)
    stored = list(dict.fromkeys(filter(None, (stage.latents for stage in stages))))
    cache = Cache(CacheFolder(recipe.cache.dir), memory_budget(recipe, world), stored)
    cache.undecodable.update(key for latents in stored for key in latents.index.undecodable)
    losses = build_losses(recipe, family)
    data = TrainingData(
        recipe,
        family,
        losses,
        stages,
        sample_builder(recipe, family, losses),
        EncodingSource(cache, world.device, live=not recipe.cache.latents, offload=recipe.model.offload_encoders),
        validation_requests(recipe, family, stages[-1].dataset, may_be_short=not resolved.sampling.frames),
        scored_set(stage_recipes(recipe)[-1], family, stages[-1].dataset),
        done,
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
    if timed := next((item for item in dataset.items.sample if item.info.fps), None):
        sampling.fps = sampling.fps or config.fps or (timed.info.fps or 0) / (config.stride or 1)
    if label := recipe.conditioning.label:
        found = {name for stage in stages for name in stage.dataset.labels}
        if not label.classes and not all(name.isdecimal() for name in found):
            label.classes = sorted(found)


def report_data(data: TrainingData) -> None:
    for note in notes_on(data.stages, data.recipe, data.family):
        logger.warning("%s", note)
    skipped = dict.fromkeys(skip for stage in data.stages for skip in stage.dataset.skipped if not is_left_out(skip))
    for line in skip_lines(skipped, _CAUSES_SHOWN, _SKIPS_OF_A_CAUSE):
        logger.warning("Skipping %s", line)
    for number, stage in enumerate(data.stages, start=1):
        dataset, variants = stage.dataset, stage.variants
        left_out = sum(map(is_left_out, dataset.skipped))
        shift = f", shift {stage.objective.shift:.3g}" * (stage.objective.kind == "flow")
        logger.info(
            "%s: %s in %s, up to %s (frames x height x width); %d held out, %d skipped%s; %s.",
            f"Stage {number}, from step {stage.after + 1:,}{shift}" if data.recipe.stages else "Data",
            count_of(len(dataset.items), "item"),
            count_of(len(stage.buckets), "bucket"),
            max(stage.buckets, key=data.family.geometry.tokens),
            len(dataset.held_out),
            len(dataset.skipped) - left_out,
            f", {left_out:,} left out by the manifest" * bool(left_out),
            f"{count_of(variants, 'variant')} of each cached"
            if variants
            else "encoded live, with new draws each epoch",
        )


def memory_budget(recipe: Recipe, world: World) -> float:
    free = min(world.gather(device_memory(world.device, world.ranks_on_host, own_host_memory(recipe))))
    return recipe.train.memory_gib * GIB if recipe.train.memory_gib else free
