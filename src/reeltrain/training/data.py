"""Everything that comes before the transformer: the data, the defaults that depend on it, and the cache."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reeltrain.core.encoder import EncodeRequest
from reeltrain.core.errors import ReeltrainError, suggest
from reeltrain.core.example import Example
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.core.loss import Loss
from reeltrain.core.progress import count_of
from reeltrain.data.cache.cache import Cache
from reeltrain.data.cache.folder import CacheFolder, claim
from reeltrain.data.clips import Item
from reeltrain.data.dataset import Dataset, frames_wanted, scan_memo
from reeltrain.data.history import History
from reeltrain.data.loader import Loader, Packer
from reeltrain.data.media.source import MediaError, Source
from reeltrain.data.order import ItemOrder
from reeltrain.data.samples import EncodingSource, SampleBuilder
from reeltrain.data.scan import Undecodable, remember_failure
from reeltrain.diffusion.objectives import build_objective
from reeltrain.families.family import Family
from reeltrain.methods.optim.config import DECAYING
from reeltrain.model.offloading import use_expandable_segments
from reeltrain.parallel.config import ParallelConfig
from reeltrain.parallel.launch import join
from reeltrain.parallel.world import ALONE, World
from reeltrain.recipe.notes import notes_on
from reeltrain.recipe.resolve import resolve
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.sections import Prompt
from reeltrain.recipe.stages import Stage, read_stages, require_paths, sized_for, stage_recipes
from reeltrain.recipe.wiring import build_losses, sample_builder, training_geometry
from reeltrain.sampling.metrics.requests import ScoredSet, scored_set
from reeltrain.sampling.requests import Request, guidance_branches, requested_example, require_guided, with_trigger
from reeltrain.training.auto import choose_tiling, memory_budget

logger = logging.getLogger(__name__)

_SKIPS_SHOWN = 20
_MOST_TRIES = 5


@dataclass
class TrainingData:
    recipe: Recipe
    """With every default filled in."""
    family: Family
    """Its VAE is tiled or not, as the run encodes."""
    losses: dict[str, Loss]
    stages: list[Stage]
    builder: SampleBuilder
    source: EncodingSource
    validation: list[Request]
    scored: ScoredSet | None

    @property
    def dataset(self) -> Dataset:
        """The last stage's, like `order`. It gives the held-out items and those of validation."""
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

    @property
    def geometry(self) -> Geometry:
        return training_geometry(self.recipe, self.family)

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
        """Everything that the run will read from the cache."""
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
        """Of the examples for which the VAE still has work to do."""
        cache, autoencoder = self.source.cache, self.family.autoencoder
        stored = set(cache.folder.stored(autoencoder.role))
        for example in self._every_example():
            if any(e.encoder is autoencoder and cache.key(e) not in stored for e in self.builder.encodings(example)):
                yield example.shape

    def remember(self, error: MediaError) -> None:
        if not isinstance(error, Undecodable):
            return
        configs = [stage.recipe.data for stage in self.stages]
        for part in (part for config in configs for part in config.datasets):
            remember_failure(scan_memo(self.source.cache.folder, part), error, frames_wanted(*configs))


def load_data(
    recipe: Recipe,
    family: Family,
    world: World = ALONE,
    stored_choices: dict[str, Any] | None = None,
    before_encoding: Callable[[TrainingData], object] = lambda data: None,
    histories: Sequence[History] = (),
    before_download: Callable[[TrainingData], object] = lambda data: None,
) -> TrainingData:
    """Read the data and fill the cache. If files turn out not to decode, start again, with those skipped.

    It also starts again if a file has changed since it was scanned.
    """
    use_expandable_segments(world.device)
    tries: Counter[Source] = Counter()
    while True:
        data = read_data(recipe, family, world, histories)
        before_download(data)
        data = data.with_tiling(choose_tiling(data, world, stored_choices or {}))
        before_encoding(data)
        failures = data.source.cache.fill(data.encodings(), recipe.data.workers, world)
        for error in failures:
            data.remember(error)
        if not any(world.gather(bool(failures))):
            return data
        tries.update({error.source for error in failures})
        if stuck := next((error for error in failures if tries[error.source] >= _MOST_TRIES), None):
            raise stuck


def read_data(
    resolved: Recipe, family: Family, world: World = ALONE, histories: Sequence[History] = ()
) -> TrainingData:
    """It loads no weights, and leaves `model.vae_tiling=auto` undecided."""
    recipe = resolved.model_copy(deep=True)
    stages = read_stages(recipe, family, world, histories)
    for stage in stages:
        stage.dataset.require_items()
    _settle_from_data(recipe, stages)
    family = sized_for(family, stages).with_tiling(recipe.model.vae_tiling is True)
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


def fill_cache(asked: Recipe) -> None:
    """With no run, for instance on other hardware or ahead of a job."""
    path = require_paths(asked)[0]
    recipe, family = resolve(asked)
    with join(ParallelConfig(), recipe.train.device) as world:
        cache = load_data(recipe, family, world, before_encoding=report_data).source.cache
        if world.is_main:
            claim(cache.folder, path, recipe.model.name, cache.needed)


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
    for skip in skipped[:_SKIPS_SHOWN]:
        logger.warning("Skipping %s: %s", skip.path, skip.reason)
    if len(skipped) > _SKIPS_SHOWN:
        logger.warning("%d more are skipped. `reeltrain check` lists them all.", len(skipped) - _SKIPS_SHOWN)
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


def validation_requests(recipe: Recipe, family: Family, dataset: Dataset) -> list[Request]:
    config, conditioning = recipe.validation, recipe.conditioning
    places = config.held_out if isinstance(config.held_out, list) else range(config.held_out)
    if max(places, default=-1) >= len(dataset.held_out):
        raise ReeltrainError(
            f"validation.held_out is {config.held_out}, but {len(dataset.held_out)} items are held out. "
            "Lower it, or raise data.held_out."
        )
    recipe = stage_recipes(recipe)[-1]
    prompts = [with_trigger(prompt, recipe.data) for prompt in config.prompts or []]
    items = [_named(name, dataset) for name in config.items] + [dataset.held_out[place] for place in places]
    if config.prompts is None and not items:
        first = dataset.items[0]
        given = conditioning.first_frame or conditioning.inpaint or conditioning.references or conditioning.shots
        if given or conditioning.control_video:
            videos = [item for item in dataset.items if item.length > 1] or [first]
            items = [next((item for item in videos if item.paired or not conditioning.control_video), videos[0])]
        else:
            text = first.captions[0] if conditioning.text else None
            prompts = config.prompts = [Prompt(prompt=text, label=first.record.label if conditioning.label else None)]
    titled = [(prompt.title, _of_prompt(recipe, family, prompt)) for prompt in prompts]
    titled += [_of_item(dataset, item) for item in items]
    if items:
        require_guided(recipe, family)
    return [
        Request(guidance_branches(recipe, example), config.seed + number, config.steps or recipe.sampling.steps, title)
        for number, (title, example) in enumerate(titled)
    ]


def _of_prompt(recipe: Recipe, family: Family, prompt: Prompt) -> Example:
    try:
        return requested_example(recipe, family, prompt)
    except ReeltrainError as error:
        # The messages are those of `sample`, whose flags are keys of a prompt here.
        message, flags = re.subn(r"(?<=[( ])--(prompt|image|last-image|video|mask|control)\b", _as_key, str(error))
        remedy = " Write it as {prompt: a cat, image: first.png}, or name a clip of the data in validation.items."
        raise ReeltrainError(f"validation.prompts, {prompt.title!r:.60}: {message}{remedy * bool(flags)}") from error


def _as_key(flag: re.Match[str]) -> str:
    return f"the key {flag[1].replace('-', '_')}"


def _of_item(dataset: Dataset, item: Item) -> tuple[str, Example]:
    example = replace(dataset.example(item, 0), variant=None, stills=())
    captions = " / ".join(part.captions[0] for part in example.parts if part.captions)
    return f"{Path(str(item.record.source)).name}: {captions}", example


def _named(name: str, dataset: Dataset) -> Item:
    items, ending = dataset.items + dataset.held_out, "/" + Path(name).as_posix().lstrip("/")
    for item in items:
        if Path(str(item.record.source)).as_posix().endswith(ending):
            return item
    nearest = suggest(name, (Path(str(item.record.source)).name for item in items[:1000]))
    raise ReeltrainError(f"validation.items: the data has no usable {name}.{nearest} `reeltrain check` lists them.")
