"""Many videos into folders: each prompt with each seed, shared between ranks, and resumable."""

import gc
import logging
import re
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import digest_of
from reeltrain.core.progress import count_of, progress
from reeltrain.parallel.world import World
from reeltrain.recipe.prompts import MOST_VIDEOS, Entry, read_prompts
from reeltrain.results.trained import TrainedModel
from reeltrain.sampling.folder import Row, SampleFolder, describe_model
from reeltrain.sampling.pipeline import Pipeline, request_maker, sampling_dtype
from reeltrain.sampling.requests import CONDITIONS, Request, RequestMaker

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_MANIFESTS = 15.0
_SIZES = {"frames", "height", "width", "fps"}


class Sample(NamedTuple):
    request: Request
    row: Row


class Target(NamedTuple):
    model: TrainedModel
    folder: Path
    samples: list[Sample]


def gather_entries(
    trained: TrainedModel, file: Path | None, prompts: Sequence[str], shared: Mapping[str, Any], *, all_labels: bool
) -> list[Entry]:
    """Returns each video's keywords, with `shared` as defaults."""
    conditioning = trained.recipe.conditioning
    if file:
        lines_are = "label" if conditioning.label and not conditioning.text else "prompt"
        entries = read_prompts(file, lines_are=lines_are, inpaints="mask" in request_maker(trained).inputs)
    else:
        entries = [Entry("", {"prompt": prompt}) for prompt in prompts] or [Entry("", {})]
    entries = [
        Entry(where, dict(shared) | {key: value for key, value in own.items() if value is not None})
        for where, own in entries
    ]
    if not all_labels:
        return entries
    if not conditioning.label:
        raise ReeltrainError("--all-labels: this model has no classes. Give --prompts FILE.")
    if labelled := next((entry for entry in entries if entry.keywords.get("label") is not None), None):
        raise ReeltrainError(f"{labelled.where}A label is given, and so is --all-labels. Keep one of the two.")
    labels = conditioning.label.classes or list(map(str, range(trained.family.classes)))
    require_bounded(len(entries) * len(labels))
    return [Entry(where, keywords | {"label": label}) for where, keywords in entries for label in labels]


def require_bounded(videos: int) -> None:
    if videos > MOST_VIDEOS:
        raise ReeltrainError(f"That is {videos:,} videos, and one call makes at most {MOST_VIDEOS:,}. Ask for fewer.")


def list_samples(maker: RequestMaker, entries: Sequence[Entry], seeds: int) -> list[Sample]:
    """Returns every video to make. All entries are checked before any sampling."""
    require_bounded(len(entries) * seeds)
    samples, seen = [], Counter[str]()
    for number, (where, keywords) in enumerate(entries):
        try:
            request = maker.of_keywords(keywords)
            if request.seed + seeds > 2**63:
                raise ReeltrainError("The last seed would be over 2^63 - 1. Start from a lower one.")
        except ReeltrainError as error:
            raise ReeltrainError(f"{where}{error}") from None
        row, identity = describe(request, keywords), _identity(request)
        stem = f"{number:05d}-{_slug(request.title)}".rstrip("-")
        for seed in range(request.seed, request.seed + seeds):
            seen[key := f"{identity} {seed}"] += 1
            name = f"{stem}-seed{seed}.{'png' if row['frames'] == 1 else 'mp4'}"
            own = {"file_name": name, **row, "seed": seed, "id": digest_of(key, seen[key])}
            samples.append(Sample(request._replace(seed=seed), own))
    if repeats := len(samples) - len(seen):
        logger.warning("%s will repeat another, with the same prompt and seed.", count_of(repeats, "video"))
    return samples


def _slug(title: str) -> str:
    return "-".join(re.findall(r"[^\W_]+", title[:200].lower()))[:40].rstrip("-")


def describe(request: Request, keywords: Mapping[str, Any]) -> Row:
    """Returns a video's row in the manifest.

    Conditions and settings are nested, since a dataset's reader would take `mask` or `video` for its own columns.
    """
    example, settings = request.example, request.recipe.sampling.model_dump(mode="json", exclude=_SIZES)
    given = {key: keywords[key] for key in CONDITIONS if keywords.get(key) and key not in ("prompt", "label")}
    return {
        "prompt": request.title if example.shots else next(iter(example.captions), "") or None,
        "label": example.label,
        **example.shape._asdict(),
        "fps": example.fps,
        "conditions": to_jsonable_python(given),
        "settings": settings | {"lora_strength": request.lora_strength},
        "seed": request.seed,
    }


def scored_sample(number: int, request: Request) -> Sample:
    """Returns the entry of a video that `score` asks for. Its id is stored, so the hashed values must not change."""
    recipe, example = request.recipe, request.example
    asked = {"prompt": request.title, "label": example.label, **example.shape._asdict(), "conditions": {}}
    newer = None if recipe.sampling.sigmas else {"sigmas"}
    asked |= {"settings": recipe.sampling.model_dump(mode="json", exclude=newer), "seed": request.seed}
    given = [part.clip for part in example.parts] + [view for views in example.references for view in views]
    given += example.paired.values() if recipe.conditioning.control_video else ()
    text, control = recipe.conditioning.text, recipe.conditioning.control_video
    added = {"references": {"later_frame"}, "text": set() if text and text.still_template else {"still_template"}}
    added["control_video"] = {key for key in ("downscale", "frame_step") if getattr(control, key, None) is None}
    conditioning = recipe.conditioning.model_dump(mode="json", exclude=added)
    identity = digest_of(asked, [each and each.key for each in given], conditioning)
    return Sample(
        request, {"file_name": f"{number:05d}-seed{request.seed}.mp4", **describe(request, {}), "id": identity}
    )


def _identity(request: Request) -> str:
    """Hash of a request, with its files by content. Defaults are left out, so that a new recipe key changes nothing."""
    example = request.example
    pixels = [part.clip for part in example.parts] + [example.known and example.known.mask, *example.paired.values()]
    return digest_of(
        [[part.captions, part.label, part.shape] for part in example.parts],
        [picture and picture.key for picture in pixels],
        [[view.key for view in views] for views in example.references],
        example.fps,
        float(request.lora_strength),
        request.recipe.sampling.model_dump(mode="json", exclude=_SIZES, exclude_defaults=True),
        request.recipe.model_dump(mode="json", include={"objective", "conditioning"}, exclude_defaults=True),
    )


class _Missing(NamedTuple):
    model: TrainedModel
    request: Request
    file: Path


def sample_into(targets: Sequence[Target], source: str, ema: bool | None, world: World) -> list[list[Path]]:
    """Makes the missing videos, and returns each target's files."""
    if len({digest_of(steps) for steps in world.gather([target.model.step for target in targets])}) > 1:
        raise ReeltrainError(f"The ranks found different checkpoints in {source}. Name one of its checkpoints.")
    folders = [SampleFolder(target.folder) for target in targets] if world.is_main else []
    with ExitStack() as held:
        found = []
        for folder, (model, path, samples) in zip(folders, targets, strict=world.is_main):
            held.enter_context(folder.locked())
            names = folder.plan(
                describe_model(model, source, ema, sampling_dtype(model, world.device)),
                [sample.row for sample in samples],
            )
            held.callback(folder.write_manifest)
            found.append([(name, (path / name).exists()) for name in names])
        found = world.from_main(found)
        missing = [
            _Missing(target.model, sample.request, target.folder / name)
            for target, names in zip(targets, found, strict=True)
            for sample, (name, exists) in sorted(zip(target.samples, names, strict=True), key=_by_batch())
            if not exists
        ]
        done = sum(map(len, found)) - len(missing)
        logger.info("%s to make%s.", count_of(len(missing), "video"), f", and {done:,} made already" * bool(done))
        _make(_rank_share(missing, world), world, folders)
        world.wait()
    return [[target.folder / name for name, _ in names] for target, names in zip(targets, found, strict=True)]


def _by_batch() -> Callable[[tuple[Sample, Any]], tuple[float, int]]:
    """Returns a deterministic sort key that groups what can share a batch."""
    kinds: dict[str, int] = {}

    def key(pair: tuple[Sample, Any]) -> tuple[float, int]:
        request, row = pair[0]
        kind = repr((row["settings"], list(row["conditions"]), [part.shape for part in request.example.parts]))
        return request.lora_strength, kinds.setdefault(kind, len(kinds))

    return key


def _rank_share(missing: list[_Missing], world: World) -> list[_Missing]:
    """Returns an equal, contiguous share, so that a rank loads few checkpoints."""
    costs = [
        model.family.geometry.tokens(request.example.shape) * request.steps * len(request.branches)
        for model, request, _ in missing
    ]
    total, middles = sum(costs), (end - cost / 2 for end, cost in zip(accumulate(costs), costs, strict=True))
    return [work for work, at in zip(missing, middles, strict=True) if int(at / total * world.size) == world.rank]


def _make(own: list[_Missing], world: World, folders: Sequence[SampleFolder]) -> None:
    due = time.monotonic() + _SECONDS_BETWEEN_MANIFESTS
    with progress("Sampling", sum(work.request.steps for work in own)) as advance:
        for number, (_, group) in enumerate(groupby(own, lambda work: id(work.model))):
            if number:
                gc.collect()  # no VRAM for two checkpoints
            works = list(group)
            videos = Pipeline(works[0].model, world.device).videos((work.request for work in works), advance)
            for work, video in zip(works, videos, strict=True):
                video.save(work.file)
                if time.monotonic() > due:  # keep it current, in case of a kill
                    for folder in folders:
                        folder.write_manifest()
                    due = time.monotonic() + _SECONDS_BETWEEN_MANIFESTS
