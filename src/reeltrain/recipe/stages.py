"""A run in stages: each one's recipe, and what it trains on. A run without `stages` has one."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path

from reeltrain.core.errors import ReeltrainError, refuse
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.core.mistakes import validated
from reeltrain.data.cache.folder import CacheFolder
from reeltrain.data.config import DataConfig
from reeltrain.data.dataset import COLUMNS, Dataset, frames_wanted, load_dataset
from reeltrain.data.history import History
from reeltrain.data.latents.index import Latents, open_latents
from reeltrain.data.latents.reading import load_latents
from reeltrain.data.order import ItemOrder
from reeltrain.data.paired import REJECTED, ROLES
from reeltrain.diffusion.config import ObjectiveConfig
from reeltrain.families.family import Family
from reeltrain.families.registry import built_in_families
from reeltrain.methods.optim.config import batch_lr_scale
from reeltrain.parallel.world import ALONE, World
from reeltrain.recipe.idle import adjustments, idle_keys
from reeltrain.recipe.overlay import overlaid, overlay
from reeltrain.recipe.prompt_data import prompt_listing
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.sections import StageConfig
from reeltrain.recipe.trees import Tree, flatten, nest
from reeltrain.recipe.wiring import build_losses, sample_builder


def stage_trees(stored: Tree) -> list[Tree]:
    """Returns each stage of a stored recipe as a recipe without stages."""
    stages = [StageConfig.model_validate(stage).overrides for stage in stored.get("stages", [])]
    return [overlaid(stored | {"stages": []}, stage) for stage in stages] or [stored]


def data_before_last(stored: Tree) -> tuple[Tree, ...]:
    """Returns the `data` keys of each stage but the last."""
    return tuple(stage["data"] for stage in stage_trees(stored)[:-1])


def stage_recipes(recipe: Recipe) -> list[Recipe]:
    """Returns a recipe for each stage. The last describes the finished model: its size, shift and held-out data."""
    if not recipe.stages:
        return [recipe]
    base: Tree = recipe.to_dict() | {"stages": []}
    recipes = []
    for number, stage in enumerate(recipe.stages, start=1):
        try:
            recipes.append(overlay(base, stage.overrides))
        except ReeltrainError as error:
            raise ReeltrainError(f"stages, in stage {number}: {error}") from None
    return recipes


def require_paths(asked: Recipe) -> list[Path | str]:
    """Returns the dataset paths of all stages, without opening the model."""
    keys = [{key: stage.data[key] for key in stage.data.keys() & {"path", "more"}} for stage in asked.stages]
    configs = [validated(DataConfig, asked.data.given() | own, "data.") for own in keys] or [asked.data]
    try:
        return [dataset.require_path() for config in configs for dataset in config.datasets]
    except ReeltrainError:
        if open_latents(asked.data.path) is None:
            raise
        return [asked.data.require_path()]  # it stands for the other paths too


def settle_stages(recipe: Recipe, given: Tree) -> None:
    """Give the run its length, and each stage's keys their types and absolute paths."""
    if not recipe.stages:
        return
    if recipe.train.epochs:
        raise ReeltrainError("train.epochs cannot be combined with stages. Give each stage its steps.")
    lengths, has_end = [stage.steps or 0 for stage in recipe.stages], given.get("train", {}).get("steps")
    if 0 in (lengths[:-1] if has_end else lengths):
        raise ReeltrainError(f"stages: stage {lengths.index(0) + 1} has no length. Give it one, such as steps: 500.")
    recipe.train.steps = recipe.train.steps if has_end else sum(lengths)
    typed = zip(recipe.stages, (flatten(own.to_dict()) for own in stage_recipes(recipe)), strict=True)
    recipe.stages = [
        StageConfig(steps=stage.steps, **nest({key: flat[key] for key in flatten(stage.overrides)}))
        for stage, flat in typed
    ]


def largest_batch(recipe: Recipe) -> int:
    usual = recipe.train.batch_size
    return max((stage.train.get("batch_size", usual) for stage in recipe.stages), default=usual)


def stage_starts(lengths: Sequence[int | None]) -> list[int]:
    """The step after which each stage begins."""
    return [0, *accumulate(length or 0 for length in lengths[:-1])]


@dataclass(eq=False)
class Stage:
    recipe: Recipe
    """The stage's recipe, before the data's defaults were filled in."""
    dataset: Dataset
    variants: int | None
    """How many augmented variants of each item are cached. None if latents are not cached."""
    after: int
    until: int | None
    """The stage's last step. None for the final stage, which lasts until the run ends."""
    objective: ObjectiveConfig
    lr_scale: float
    """The stage's peak learning rate, as a multiple of the run's `optimizer.lr`."""
    latents: Latents | None = None
    """The dataset of latents that stands in for the footage."""

    @cached_property
    def buckets(self) -> Counter[Shape]:
        return self.dataset.buckets(self.variants or self.dataset.clip_sampler.useful_variants)

    @cached_property
    def order(self) -> ItemOrder:
        train = self.recipe.train
        return self.dataset.order(train.batch_size, train.seed, self.after)

    def steps(self, done: int, last: int) -> range:
        """Returns the stage's remaining steps, in a run that is at step `done` and ends at `last`."""
        return range(max(done, self.after) + 1, min(self.until or last, last) + 1)

    def mean_tokens(self, geometry: Geometry) -> float:
        return sum(geometry.tokens(shape) * count for shape, count in self.buckets.items()) / self.buckets.total()


def family_for_data(family: Family, stages: Sequence[Stage]) -> Family:
    config, datasets = stages[-1].recipe.conditioning.references, [stage.dataset for stage in stages]
    has_sound = bool(family.audio_encoder) and _has_sound(stages)
    most = 0
    if config:
        items = (item for dataset in datasets for item in dataset.items.sample)
        most = max((sum(min(len(views), config.views) for views in item.references) for item in items), default=0)
    return family.for_data(has_sound=has_sound, references=most)


def _has_sound(stages: Sequence[Stage]) -> bool:
    return any(any(map(stage.dataset.is_heard, stage.dataset.items.sample)) for stage in stages)


def read_stages(
    recipe: Recipe,
    family: Family | None,
    world: World = ALONE,
    histories: Sequence[History] = (),
    *,
    with_columns: bool = False,
) -> list[Stage]:
    """Loads each stage's dataset. With no family, every shape is legal, and any paired file is taken."""
    roles = sample_builder(recipe, family, build_losses(recipe, family)).paired_roles if family else set(ROLES)
    roles -= set() if recipe.method.kind == "dpo" else {REJECTED}
    if (
        with_columns
        or recipe.conditioning.plugins
        or recipe.losses.plugins
        or (family and type(family) not in built_in_families())
    ):
        roles.add(COLUMNS)
    geometry, cache = family.geometry if family else Geometry(), CacheFolder(recipe.cache.dir)
    recipes = stage_recipes(recipe)
    cuts = frames_wanted(*(own.data for own in recipes))

    stored = _stored_latents(recipe, recipes, cache)

    def read(index: int, left_out: set[str] | None = None) -> Dataset:
        config, history = recipes[index].data, histories[index] if histories else None
        if latents := stored[index]:
            _require_usable_with_latents(recipe)
            read_roles = roles if family else None
            return load_latents(latents, index, config, geometry, recipe.conditioning, read_roles, history, left_out)
        prompts = partial(prompt_listing, recipes[index], family, cache, world)
        return load_dataset(
            config, geometry, recipe.conditioning, cache, world, roles, history, cuts, left_out, prompts
        )

    last = read(-1)
    held_out = {item.digest for item in last.held_out}
    datasets = [*(read(index, held_out) for index in range(len(recipes) - 1)), last]
    variants, starts = max(each.useful_variants for each in datasets), stage_starts([s.steps for s in recipe.stages])
    stages = [
        Stage(
            own,
            dataset,
            (own.cache.variants or variants) if own.cache.latents else None,
            after,
            until,
            own.objective,
            own.optimizer.lr / recipe.optimizer.lr * batch_lr_scale(own.optimizer, own.train.batch_size),
            latents,
        )
        for own, dataset, latents, after, until in zip(
            recipes, datasets, stored, starts, [*starts[1:], None], strict=True
        )
    ]
    for stage, config in zip(stages[:-1], recipe.stages, strict=False):
        is_by_hand = stage.objective.kind == "flow" and stage.objective.time_density != "by_tokens"
        if is_by_hand and "shift" not in config.objective and stage.buckets and last.items:
            # Esser et al. 2024: n times the tokens need sqrt(n) times the noise to hide as much.
            ratio = stage.mean_tokens(geometry) / stages[-1].mean_tokens(geometry)
            stage.objective = stage.objective.model_copy(
                update={"shift": stages[-1].objective.shift * math.sqrt(ratio)}
            )
    return stages


def _stored_latents(recipe: Recipe, recipes: Sequence[Recipe], cache: CacheFolder) -> list[Latents | None]:
    """Returns each stage's dataset of latents, if it has one. That at `data.path` may hold the stages' own data too."""
    paths = dict.fromkeys(part.path for own in (recipe, *recipes) for part in own.data.datasets)
    opened = {path: open_latents(path, cache) for path in paths}
    records = whole.index.stages if (whole := opened[recipe.data.path]) else []
    found = [
        opened[own.data.path] or (whole if len(records) == len(recipes) and records[index].has_own_path else None)
        for index, own in enumerate(recipes)
    ]
    for latents, own in zip(found, recipes, strict=True):
        for part in own.data.more:
            if opened[part.path] not in (None, latents):
                raise ReeltrainError(
                    f"data.more: {part.path} is a dataset of latents, which can only be data.path. To mix datasets, "
                    "name them all in the recipe of one `reeltrain cache --out`."
                )
    return found


def _require_usable_with_latents(recipe: Recipe) -> None:
    refuse(
        (not recipe.cache.latents, "cache.latents=false needs footage, and data.path holds latents. Remove the key."),
        (
            bool(recipe.validation.score),
            "validation.score compares with real clips, and data.path holds only latents. Remove the key, and run "
            "`reeltrain score` where the footage is.",
        ),
    )


def clips_per_step(stages: Sequence[Stage], done: int, last: int) -> dict[Shape, float]:
    """Returns the mean number of clips of each shape in a remaining step."""
    clips: dict[Shape, float] = {}
    for stage in stages:
        share = len(stage.steps(done, last)) / (last - done) if last > done else 1 / len(stages)
        for shape, count in stage.buckets.items():
            clips[shape] = clips.get(shape, 0) + share * stage.recipe.train.batch_size * count / stage.buckets.total()
    return clips


def notes_on(stages: Sequence[Stage], recipe: Recipe, family: Family | None) -> list[str]:
    """A key is reported as idle only if it is idle in every stage."""
    notes = [stage.dataset.notes + adjustments(stage.recipe, stage.dataset.clip_sampler.geometry) for stage in stages]
    idle = [idle_keys(stage.recipe, family, stage.dataset) for stage in stages]
    found = [note for own in notes for note in own] + [note for note in idle[-1] if all(note in own for own in idle)]
    if family and family.audio_encoder and recipe.data.audio and recipe.lora.rank and not _has_sound(stages):
        found.append("With no sound in the data, a LoRA leaves the audio layers alone.")
    last = recipe.train.steps or 0
    if recipe.stages and last < max(sum(stage.steps or 0 for stage in recipe.stages), stages[-1].after + 1):
        found.append(f"train.steps ends the run at step {last:,}, before its stages end. Raise it, or remove it.")
    return list(dict.fromkeys(found))
