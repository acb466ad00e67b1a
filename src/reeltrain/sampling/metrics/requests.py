"""The sampling requests for KVD and FVD, which take the real clips' conditions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.example import Example
from reeltrain.core.files import digest_of
from reeltrain.core.rng import generator
from reeltrain.data.clips import ClipSampler, Item
from reeltrain.data.dataset import Dataset
from reeltrain.families.family import Family
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.sections import Prompt, ScoreConfig
from reeltrain.sampling.inputs import sampling_shape
from reeltrain.sampling.metrics.clips import Cut, Protocol, trained_cuts
from reeltrain.sampling.metrics.detectors import load_detector
from reeltrain.sampling.requests import Request, RequestMaker

_NEED_NO_CLIP = {"text", "label", "stills"}
_ANY_WINDOW = {"window": "random", "random_length": 0.0}
_MOST_WINDOWS = 16


def scored_requests(
    recipe: Recipe,
    family: Family,
    dataset: Dataset,
    items: Sequence[Item],
    count: int,
    seed: int,
    steps: int,
    frames: int,
) -> list[Request]:
    """Returns `count` requests that cycle through the conditions of `items`, with rising seeds.

    The list is empty if the model needs an input clip and none has `frames` frames.
    """
    conditioning, made = recipe.conditioning, sampling_shape(recipe, family.geometry).frames
    needs_clip = bool(set(conditioning.active) - _NEED_NO_CLIP)
    if not needs_clip and made < frames:
        raise ReeltrainError(
            f"The model makes {made} frames, and {frames} are scored. Score fewer (--frames, or "
            "validation.score.frames), or raise sampling.frames."
        )
    maker = RequestMaker(recipe, family)
    videos = [item for item in items if item.length > 1 and not item.is_prior]
    if needs_clip:
        videos = [item for item in videos if dataset.clip_sampler.shape(item, 0).frames >= frames]

    @cache
    def of_words(caption: str | None, label: str | None) -> Example:
        return maker.of_prompt(Prompt(prompt=caption, label=label), seed, steps).example

    order, requests = generator(seed, "scored prompts").permutation(len(videos)), []
    for number in range(count if videos else 0):
        visit, place = divmod(number, len(videos))
        item = videos[order[place]]
        caption = item.captions[visit % len(item.captions)] if conditioning.text else None
        label = item.record.label if conditioning.label else None
        example = dataset.example(item, 0) if needs_clip else of_words(caption, label)
        title = (example.parts[0].captions or ("",))[0] or label or ""
        requests.append(maker.of_example(example, seed + number, steps, title))
    return requests


@dataclass(frozen=True)
class ScoredSet:
    """The requests and real clips that each validation scores."""

    config: ScoreConfig
    requests: list[Request]
    real: list[Cut]
    frames: int
    protocol: str
    """Hash of the scoring settings. Scores compare only if it is equal."""


def scored_set(recipe: Recipe, family: Family, dataset: Dataset) -> ScoredSet | None:
    """Cuts the real clips as the run does, at the sampling size, so that a perfect model scores 0."""
    validation, config = recipe.validation, recipe.validation.score
    if config is None:
        return None
    shape = sampling_shape(recipe, family.geometry)
    frames = config.frames or min(Protocol.frames, shape.frames)
    load_detector(config.features, key="validation.score.features").require_frames(frames, "validation.score.frames")
    items = [item for item in dataset.held_out or dataset.items.drawn() if not item.is_prior]
    items = [items[place] for place in generator(validation.seed, "scored clips").permutation(len(items))]
    # A few held-out videos are too few to compare with, so each gives several windows.
    anywhere = ClipSampler(recipe.data.model_copy(update=_ANY_WINDOW), family.geometry)
    if recipe.data.window == "spread":
        anywhere = dataset.clip_sampler
    windows = min(-(-config.real_count // len(items)), _MOST_WINDOWS)
    real = list(islice(trained_cuts(anywhere, items, windows, frames, shape[1:]), config.real_count))
    steps = validation.scored_steps or recipe.sampling.steps
    requests = scored_requests(recipe, family, dataset, items, config.count, validation.seed, steps, frames)
    if len(real) < 2 or not requests:
        which = "held-out" if dataset.held_out else "training"
        raise ReeltrainError(
            f"validation.score needs 2 real clips or more of {frames} frames, and the {which} items give {len(real)}. "
            f"Lower validation.score.frames, or {'raise data.held_out' if dataset.held_out else 'add longer videos'}."
        )
    asked = [(request.title, request.example.shape, request.seed, request.steps) for request in requests]
    sampling = recipe.sampling.model_dump(mode="json", exclude_defaults=True)
    protocol = digest_of(Path(config.features).name, [cut.key for cut in real], asked, sampling)
    return ScoredSet(config, requests, real, frames, protocol)
