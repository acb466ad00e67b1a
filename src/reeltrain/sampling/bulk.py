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
from reeltrain.results.trained import TrainedModel
from reeltrain.sampling.folder import Row, SampleFolder, describe_model
from reeltrain.sampling.jobs import CONDITIONS, Job, Jobs
from reeltrain.sampling.pipeline import Pipeline
from reeltrain.sampling.prompts import MOST_VIDEOS, Entry, read_prompts
from reeltrain.sampling.requests import takes_mask

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_MANIFESTS = 15.0


class Sample(NamedTuple):
    job: Job
    row: Row


class Target(NamedTuple):
    """What one folder is to hold."""

    model: TrainedModel
    folder: Path
    samples: list[Sample]


def gather_entries(
    trained: TrainedModel, file: Path | None, prompts: Sequence[str], shared: Mapping[str, Any], *, all_labels: bool
) -> list[Entry]:
    """`shared` keywords count where an entry has none."""
    conditioning = trained.recipe.conditioning
    if file:
        lines_are = "label" if conditioning.label and not conditioning.text else "prompt"
        entries = read_prompts(file, lines_are=lines_are, inpaints=takes_mask(trained.recipe, trained.family))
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


def list_samples(jobs: Jobs, entries: Sequence[Entry], seeds: int) -> list[Sample]:
    """Checks every entry, so that a mistake in the last one does not wait for hours of sampling."""
    require_bounded(len(entries) * seeds)
    samples, seen = [], Counter[str]()
    for number, (where, keywords) in enumerate(entries):
        try:
            job = jobs.make(keywords)
            if job.request.seed + seeds > 2**63:
                raise ReeltrainError("The last seed would be over 2^63 - 1. Start from a lower one.")
        except ReeltrainError as error:
            raise ReeltrainError(f"{where}{error}") from None
        row, identity = _describe(job, keywords), _identity(job)
        stem = f"{number:05d}-{_slug(job.request.title)}".rstrip("-")
        for seed in range(job.request.seed, job.request.seed + seeds):
            seen[key := f"{identity} {seed}"] += 1
            name = f"{stem}-seed{seed}.{'png' if row['frames'] == 1 else 'mp4'}"
            own = {"file_name": name, **row, "seed": seed, "id": digest_of(key, seen[key])}
            samples.append(Sample(job._replace(request=job.request._replace(seed=seed)), own))
    if repeats := len(samples) - len(seen):
        logger.warning("%s will repeat another, with the same prompt and seed.", count_of(repeats, "video"))
    return samples


def _slug(title: str) -> str:
    """Safe on every system, and well inside their limits on a name's bytes."""
    return "-".join(re.findall(r"[^\W_]+", title[:200].lower()))[:40].rstrip("-")


def _describe(job: Job, keywords: Mapping[str, Any]) -> Row:
    """Conditions and settings are nested, since a dataset's reader would take `mask` or `video` for its own columns."""
    example, sizes = job.request.example, {"frames", "height", "width", "fps"}
    given = {key: keywords[key] for key in CONDITIONS if keywords.get(key) and key not in ("prompt", "label")}
    return {
        "prompt": job.request.title if example.shots else example.captions[0] or None,
        "label": example.label,
        **example.shape._asdict(),
        "fps": example.fps,
        "conditions": to_jsonable_python(given),
        "settings": job.recipe.sampling.model_dump(mode="json", exclude=sizes) | {"lora_strength": job.lora_strength},
    }


def _identity(job: Job) -> str:
    """Input files count by content. Defaults are left out, so that a new recipe key does not change it."""
    example = job.request.example
    pixels = [part.clip for part in example.parts] + [example.known and example.known.mask, *example.paired.values()]
    return digest_of(
        [[part.captions, part.label, part.shape] for part in example.parts],
        [picture and picture.key for picture in pixels],
        [[view.key for view in views] for views in example.references],
        example.fps,
        float(job.lora_strength),
        job.recipe.sampling.model_dump(
            mode="json", exclude={"frames", "height", "width", "fps"}, exclude_defaults=True
        ),
        job.recipe.model_dump(mode="json", include={"objective", "conditioning"}, exclude_defaults=True),
    )


class _Work(NamedTuple):
    model: TrainedModel
    job: Job
    file: Path


def sample_into(targets: Sequence[Target], source: str, ema: bool | None, world: World) -> list[list[Path]]:
    """Makes the videos that are missing, and returns the files of each target's samples."""
    if len({digest_of(steps) for steps in world.gather([target.model.step for target in targets])}) > 1:
        raise ReeltrainError(f"The ranks found different checkpoints in {source}. Name one of its checkpoints.")
    folders = [SampleFolder(target.folder) for target in targets] if world.is_main else []
    with ExitStack() as held:
        found = []
        for folder, (model, path, samples) in zip(folders, targets, strict=world.is_main):
            held.enter_context(folder.locked())
            names = folder.plan(describe_model(model, source, ema), [sample.row for sample in samples])
            held.callback(folder.write_manifest)
            found.append([(name, (path / name).exists()) for name in names])
        found = world.from_main(found)
        missing = [
            _Work(target.model, sample.job, target.folder / name)
            for target, names in zip(targets, found, strict=True)
            for sample, (name, exists) in sorted(zip(target.samples, names, strict=True), key=_by_batch())
            if not exists
        ]
        done = sum(map(len, found)) - len(missing)
        logger.info("%s to make%s.", count_of(len(missing), "video"), f", and {done:,} made already" * bool(done))
        _make(_own_share(missing, world), world, folders)
        world.wait()
    return [[target.folder / name for name, _ in names] for target, names in zip(targets, found, strict=True)]


def _by_batch() -> Callable[[tuple[Sample, Any]], tuple[float, int]]:
    """Brings together what can share a pass, in an order that every rank agrees on."""
    kinds: dict[str, int] = {}

    def key(pair: tuple[Sample, Any]) -> tuple[float, int]:
        job, row = pair[0]
        kind = repr((row["settings"], list(row["conditions"]), [part.shape for part in job.request.example.parts]))
        return job.lora_strength, kinds.setdefault(kind, len(kinds))

    return key


def _own_share(missing: list[_Work], world: World) -> list[_Work]:
    """Equal amounts of work, each in one stretch, so that a rank loads few checkpoints."""
    costs = [
        work.model.family.geometry.tokens(request.example.shape) * request.steps * len(request.branches)
        for work in missing
        for request in [work.job.request]
    ]
    total, middles = sum(costs), (end - cost / 2 for end, cost in zip(accumulate(costs), costs, strict=True))
    return [work for work, at in zip(missing, middles, strict=True) if int(at / total * world.size) == world.rank]


def _make(own: list[_Work], world: World, folders: Sequence[SampleFolder]) -> None:
    due = time.monotonic() + _SECONDS_BETWEEN_MANIFESTS
    with progress("Sampling", sum(work.job.request.steps for work in own)) as advance:
        for number, (_, group) in enumerate(groupby(own, lambda work: id(work.model))):
            if number:
                gc.collect()  # the device has no room for two checkpoints
            works = list(group)
            videos = Pipeline(works[0].model, world.device).generate((work.job for work in works), advance)
            for work, video in zip(works, videos, strict=True):
                video.save(work.file)
                if time.monotonic() > due:  # for whoever looks meanwhile, or after a kill
                    for folder in folders:
                        folder.write_manifest()
                    due = time.monotonic() + _SECONDS_BETWEEN_MANIFESTS
