"""diffusion-pipe's dataset config."""

import math
from pathlib import Path
from typing import Any

from reeltrain.core.errors import ReeltrainError
from reeltrain.migrate.configs import completed, counts_in, sections_in
from reeltrain.migrate.flags import Draft, ForeignScript, Nested, automatic, copied, each, lacking, refused, ruled
from reeltrain.migrate.refusals import CONTROL
from reeltrain.migrate.settings import number
from reeltrain.migrate.trainers.datasets import Cut, put_datasets

_SHUFFLING = "Captions are trained as they are written."


def _listed(value: Any, name: str) -> list[Any]:
    if not (isinstance(value, list) and value):
        raise ReeltrainError(f"{name} should be a list with one or more entries, such as [512]. Correct it.")
    return value


def _only_aspect(dataset: Draft) -> float | None:
    """Width over height, if every clip is cropped to one."""
    if not dataset["enable_ar_bucket"]:
        return 1.0
    if not dataset["ar_buckets"] or len(_listed(dataset["ar_buckets"], "ar_buckets")) > 1:
        return None
    [bucket] = dataset["ar_buckets"]
    width, height = (
        counts_in(bucket, "ar_buckets", 2) if isinstance(bucket, list) else (number(str(bucket), whole=False), 1)
    )
    if not width or not 0.01 <= width / height <= 100:
        raise ReeltrainError("ar_buckets is not a list of aspects. Give width / height, or [width, height].")
    return width / height


def _of_resolutions(dataset: Draft) -> tuple[list[int], list[Cut]]:
    aspect, cuts = _only_aspect(dataset), []
    for resolution in _listed(dataset["resolutions"], "resolutions"):
        sides = counts_in(resolution, "resolutions", 1, 2)
        side = math.sqrt(sides[0] * sides[-1])
        size = (round(side / aspect**0.5), round(side * aspect**0.5)) if aspect else (sides[-1], sides[0])
        cuts.append(Cut(1, size, is_exact=bool(aspect)))
    return counts_in(dataset["frame_buckets"], "frame_buckets"), list(dict.fromkeys(cuts))


def _of_size_buckets(dataset: Draft) -> tuple[list[int], list[Cut]]:
    buckets = [counts_in(bucket, "size_buckets", 3) for bucket in _listed(dataset["size_buckets"], "size_buckets")]
    width, height, _ = max(buckets, key=lambda bucket: bucket[2])
    is_one_size = all(bucket[:2] == [width, height] for bucket in buckets)
    if not is_one_size:
        dataset.note(f"Clips keep their aspect, at the area of the longest of size_buckets, {height} x {width}.")
    return [bucket[2] for bucket in buckets], [Cut(1, (height, width), is_one_size)]


def _put_dataset(dataset: Draft) -> None:
    if not dataset["path"]:
        raise ReeltrainError("it names no folder. Give it a path.")
    lengths, cuts = (_of_size_buckets if dataset["size_buckets"] else _of_resolutions)(dataset)
    dataset.found |= {"cuts": [cut._replace(frames=max(lengths)) for cut in cuts], "is_folder": True}
    if of_videos := sorted({*lengths} - {1}):
        dataset.put("data.min_frames", of_videos[0])
    if len(of_videos) > 1:
        dataset.note("A video between two frame buckets keeps as many frames as the model takes, not the lower count.")
    if (repeats := dataset["num_repeats"]) <= 0:
        raise ReeltrainError(f"num_repeats is {repeats:g}. Give 1 or more.")
    dataset.put("data.repeats", whole := max(round(repeats), 1))
    if whole != repeats:
        dataset.note(f"num_repeats {repeats:g} becomes {whole}. To weigh datasets finely, raise the repeats of all.")
    dataset.put("data.trigger", (dataset["caption_prefix"] or "").strip(", \xa0") or None)


DIRECTORY = ForeignScript(
    "diffusion-pipe's datasets",
    "",
    [
        copied("path", Path, None, "data.path"),
        copied("mask_path", Path, None, "data.mask_folder"),
        ruled("num_repeats", float, 1.0, "data.repeats", "Rounded."),
        ruled("caption_prefix", str, None, "data.trigger", "It is followed by a comma, and never added twice."),
        ruled("resolutions", Nested, None, "data.resolution", "An entry for each."),
        ruled("enable_ar_bucket", bool, False, "data.resolution", "Without it, clips are cropped to squares."),
        ruled(
            "ar_buckets", Nested, None, "data.resolution", "One aspect is kept. Of several, each clip keeps its own."
        ),
        *each(automatic, "", "min_ar max_ar num_ar_buckets", "Each clip gets the bucket that crops it least."),
        ruled("frame_buckets", list, [1], "data.frames data.min_frames", "The longest and the shortest for videos."),
        ruled("size_buckets", Nested, None, "data.resolution data.frames data.min_frames"),
        *each(lacking, "", "shuffle_tags cache_shuffle_num cache_shuffle_delimiter", _SHUFFLING),
        lacking("subsample_ratio", "`data.limit` takes a count of clips.", default=1),
        lacking("default_mask_file", "A clip without a mask is learned whole."),
        *each(
            automatic, "", "online_captions shuffle_metadata", "`captions.json` is read, and each epoch is shuffled."
        ),
        lacking("skip_empty_caption", "A clip without a caption is skipped, unless there is a trigger.", default=True),
        refused("control_path", f"It is for {CONTROL}."),
    ],
    [_put_dataset],
)


def put_dataset_config(draft: Draft, tree: Any, where: str) -> None:
    rows = sections_in(tree.pop("directory", None) if isinstance(tree, dict) else None, f"[[directory]] of {where}")
    datasets = [completed(draft, DIRECTORY, tree | row, f"{where}, directory {at}") for at, row in enumerate(rows, 1)]
    put_datasets(draft, datasets)


def _put_alone(draft: Draft) -> None:
    draft.note("This is a dataset config, so the recipe has only the data. Import the main config for the rest.")
    put_dataset_config(draft, draft["file"], "the file")


DIFFUSION_PIPE_DATASETS = ForeignScript(
    "diffusion-pipe",
    "",
    [ruled("file", Nested, None, "data.path")],
    [_put_alone],
    telling_keys=frozenset({"directory"}),
    unwrap=lambda tree, notes: {"file": tree},
)
