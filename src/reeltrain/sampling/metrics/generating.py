"""Generates a model's videos for `score`."""

import logging
from dataclasses import replace
from itertools import starmap
from pathlib import Path

from reeltrain.core.errors import ReeltrainError
from reeltrain.data.cache.config import default_folder
from reeltrain.data.config import DataConfig, DatasetConfig
from reeltrain.data.dataset import Dataset
from reeltrain.families.source import NOTES_FILE
from reeltrain.methods.config import FROM_PROMPTS
from reeltrain.recipe.stages import read_stages
from reeltrain.recipe.wiring import build_scheduler
from reeltrain.results.trained import TrainedModel
from reeltrain.runs.ref import RunRef
from reeltrain.sampling.bulk import Sample, scored_sample
from reeltrain.sampling.metrics.clips import Cut, Protocol, trained_cuts
from reeltrain.sampling.metrics.requests import scored_requests

logger = logging.getLogger(__name__)


def is_model(path: Path) -> bool:
    marks = (NOTES_FILE, "model_index.json", "modular_model_index.json")
    return bool(RunRef(path).run) or RunRef(path).is_step or any((path / name).is_file() for name in marks)


def with_min_frames(model: TrainedModel, frames: int) -> TrainedModel:
    """Returns the model set to sample at least `frames` frames, if it can."""
    geometry, recipe = model.family.geometry, model.recipe.model_copy(deep=True)
    usual = geometry.legal_frames(recipe.sampling.frames or recipe.data.frames)
    if usual >= frames or (longer := _frames_for(model, frames)) is None:
        return model
    logger.warning(
        "The model's videos have %d frames, so it is asked for %d. To score it at its own length, give --frames %d.",
        *(usual, longer, usual),
    )
    recipe.sampling.frames = longer
    return replace(model, recipe=recipe)


def _frames_for(model: TrainedModel, frames: int) -> int | None:
    """Returns the model's shortest length of at least `frames`."""
    lengths = map(model.family.geometry.legal_frames, range(frames, 2 * frames + 64))
    return next((length for length in lengths if length >= frames), None)


def scored_samples(model: TrainedModel, real: DatasetConfig, count: int, protocol: Protocol) -> list[Sample]:
    """Returns videos to make under the real clips' conditions, or else those of the run's data."""
    recipe, family = model.recipe, model.family
    build_scheduler(recipe, family)  # a wrong one is refused before any weights load
    sampling = recipe.sampling  # a model that starts from a clip gets it at this length and size
    cut: dict[str, object] = {"frames": sampling.frames or recipe.data.frames}
    if recipe.data.window == "auto":  # each real clip counts once
        cut["window"] = "first"
    if sampling.height and sampling.width:
        cut |= {"resolution": (sampling.height, sampling.width), "resolutions": None}
    for other in [real, *([None] if has_own_data(model) else [])]:
        dataset = _dataset(model, other, **cut)
        items = [*dataset.items.drawn(), *dataset.held_out]
        arguments = count, protocol.seed, recipe.sampling.steps, protocol.frames
        if requests := scored_requests(recipe, family, dataset, items, *arguments):
            if other is None:
                logger.warning("%s lacks this model's conditions, so they come from the run's own data.", real.path)
            return list(starmap(scored_sample, enumerate(requests)))
    reasons = "".join(f"\n  {skip.path}: {skip.reason}" for skip in _dataset(model, real).skipped[:5])
    raise ReeltrainError(
        f"No clip of {real.path} gives this model its conditions and {protocol.frames} frames. Add them, score "
        f"fewer --frames, or make videos with `reeltrain sample --prompts` and score their folder.{reasons}"
    )


def has_own_data(model: TrainedModel) -> bool:
    return model.method_kind not in FROM_PROMPTS and all(part.is_there for part in model.recipe.data.datasets)


def training_cuts(model: TrainedModel, protocol: Protocol, size: int) -> list[Cut]:
    """Returns the exact training windows of every stage whose clips are still there, to detect memorised copies."""
    cuts: dict[str, Cut] = {}
    held_out: set[str] = set()
    if model.method_kind in FROM_PROMPTS:  # it has seen no clip
        return []
    for data in [model.recipe.data, *map(DataConfig.model_validate, model.earlier_data)]:
        stage = replace(model, recipe=model.recipe.model_copy(update={"data": data}))
        if not has_own_data(stage):
            logger.warning("The run's clips (%s) are gone, so copies of them go unnoticed.", data.path)
            continue
        is_last = data is model.recipe.data
        fewest = (model.recipe.sampling.frames or 1) if is_last else _frames_for(model, protocol.frames) or 1
        changes: dict[str, object] = {"frames": max(data.frames, fewest), "held_out": data.held_out * is_last}
        dataset = _dataset(stage, None, **changes, **({"fps": protocol.fps, "stride": None} if protocol.fps else {}))
        held_out |= {item.digest for item in dataset.held_out}
        if len(drawn := dataset.items.drawn()) < len(dataset.items):
            logger.warning("Only %d of the run's %d items are searched for copies.", len(drawn), len(dataset.items))
        items = [item for item in drawn if item.digest not in held_out]
        variants = model.recipe.cache.variants or dataset.clip_sampler.useful_variants
        for cut in trained_cuts(dataset.clip_sampler, items, variants, protocol.frames, (size, size)):
            cuts.setdefault(cut.key, cut)
    return list(cuts.values())


def _dataset(model: TrainedModel, other: DatasetConfig | None, **changes: object) -> Dataset:
    """Loads the run's data, or `other` in its place."""
    recipe = model.recipe.model_copy(deep=True)
    if other:
        changes |= other.model_dump(exclude={"trigger"}) | {"more": [], "limit": None, "held_out": 0.0}
    recipe.conditioning.stills = None  # sampling needs no pool
    recipe.data = recipe.data.model_copy(update=changes)
    recipe.cache.dir = recipe.cache.dir if recipe.cache.dir.is_dir() else default_folder()
    return read_stages(recipe, model.family)[-1].dataset
