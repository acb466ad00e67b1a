"""musubi-tuner's dataset config, and its file of sample prompts."""

from pathlib import Path
from typing import Any

from reeltrain.core.errors import ReeltrainError
from reeltrain.migrate.flags import Draft, ForeignScript, Nested, automatic, copied, each, idle, refused, ruled
from reeltrain.migrate.settings import counts_in, read_section, read_small_text, read_tree, sections_in
from reeltrain.migrate.trainers.common import CACHE
from reeltrain.migrate.trainers.sections import Cut, options_after, put_datasets, put_folder, put_previews
from reeltrain.recipe.trees import Tree

_WAN_FPS, _HUNYUAN_FPS = 16, 24
_WINDOWS = {"head": "first", "full": "first", "chunk": "tiled", "slide": "tiled", "uniform": "random"}
_SOURCES = ("video_directory", "video_jsonl_file", "image_directory", "image_jsonl_file")
_ONE_FRAME = "It is for one-frame training, which edits images."


def _put_dataset(dataset: Draft) -> None:
    word = next((word for word in _SOURCES if dataset[word]), None)
    if word is None:
        raise ReeltrainError(f"it names no files. Give it one of {', '.join(_SOURCES)}.")
    if word.endswith("directory"):
        put_folder(dataset, dataset[word], "caption_extension")
    else:
        dataset.keys |= {"data.path": dataset[word], "data.root": "."}
    sides = counts_in(dataset["resolution"], "resolution", 1, 2)
    is_bucketed = dataset["enable_bucket"]
    cut = Cut(1, (sides[-1], sides[0]), not is_bucketed, not (is_bucketed and dataset["bucket_no_upscale"]))
    lengths = _put_windows(dataset) if word.startswith("video") else [1]
    dataset.found |= {"cuts": [cut._replace(frames=frames) for frames in lengths], "batch": dataset["batch_size"]}


def _put_windows(dataset: Draft) -> list[int]:
    """Sets the window keys, and returns the clip lengths."""
    method, count = dataset["frame_extraction"], 1
    if method == "uniform":
        [count] = counts_in(dataset["frame_sample"], "frame_sample")
    dataset.put("data.window", "first" if method == "uniform" and count == 1 else _WINDOWS[method])
    dataset.put("data.short_clips", "shorten" if method == "full" else "skip")
    dataset.keys |= {"data.fps": dataset.found["fps"]} if dataset["source_fps"] else {"data.stride": 1}
    if count > 1:
        dataset.keys |= {"cache.variants": count, "data.repeats": dataset["num_repeats"] * count}
    if method == "slide":
        dataset.note(
            f"frame_extraction slide, with windows {dataset['frame_stride']} frames apart, becomes windows side by "
            "side. That changes the length of an epoch."
        )
    return counts_in(dataset["max_frames" if method == "full" else "target_frames"], "target_frames or max_frames")


DATASET = ForeignScript(
    "musubi-tuner's datasets",
    "",
    [
        *each(ruled, "", "video_directory image_directory", Path, None, "data.path"),
        *each(ruled, "", "video_jsonl_file image_jsonl_file", Path, None, "data.path data.root"),
        ruled("caption_extension", str, None, "", "`.txt`, `.caption` and `.json` are found unasked."),
        copied("num_repeats", int, 1, "data.repeats"),
        ruled("batch_size", int, 1, "train.batch_size", "The smallest of all datasets."),
        ruled("resolution", list, [960, 544], "data.resolution", "Width first there, height first here."),
        ruled("enable_bucket", bool, False, "data.resolution", "The side of a square of that area."),
        ruled("bucket_no_upscale", bool, False, "data.max_pixels"),
        ruled("target_frames", list, [1], "data.frames", "An entry for each length, which skips shorter videos."),
        ruled("frame_extraction", str, "head", "data.window data.short_clips",
              "`head` and `full` are `first`, `chunk` and `slide` are `tiled`, and `uniform` is `random`.",
              tuple(_WINDOWS)),
        ruled("frame_stride", int, 1, "", "Windows of `slide` lie side by side here."),
        ruled("frame_sample", int, 1, "cache.variants data.repeats", "With `uniform`."),
        ruled("max_frames", int, 129, "data.frames", "With `full`."),
        ruled("source_fps", float, None, "data.fps", "The model's, from each file's own. Without it, every frame."),
        automatic("cache_directory", CACHE),
        copied("control_directory", Path, None, "data.control_folder", "With an `-FC` task."),
        *each(refused, "", "fp_1f_clean_indices fp_1f_target_index fp_1f_no_post", _ONE_FRAME),
        idle("fp_latent_window_size", "It is FramePack's."),
    ],
    [_put_dataset],
)  # fmt: skip


def put_dataset_config(draft: Draft, tree: Any, where: str) -> int:
    """Converts the datasets, and returns the batch size."""
    general = tree.get("general", {}) if isinstance(tree, dict) else None
    if not isinstance(general, dict):
        raise ReeltrainError(f"{where} is not a dataset config. Name a file with [general] and [[datasets]].")
    rows = sections_in(tree.get("datasets"), f"[[datasets]] of {where}")
    if any("subsets" in row for row in rows):
        raise ReeltrainError(f"{where} has subsets, so it is sd-scripts' and not musubi-tuner's. Give it as data.path.")
    rate = {"fps": _HUNYUAN_FPS if draft.found.get("is_hunyuan") else _WAN_FPS}
    datasets = [
        read_section(draft, DATASET, general | row, f"{where}, dataset {at}", rate) for at, row in enumerate(rows, 1)
    ]
    videos = {dataset["video_directory"] for dataset in datasets} - {None}
    stills = [dataset for dataset in datasets if not dataset["video_directory"]]
    if shared := [dataset for dataset in stills if dataset["image_directory"] in videos]:
        draft.note(f"{shared[0]['image_directory']} is listed twice. Its stills train with its videos' settings.")
    put_datasets(draft, [dataset for dataset in datasets if dataset not in shared])
    if len(sizes := {dataset.found["batch"] for dataset in datasets}) > 1:
        draft.note(f"An update has one size here, so of the datasets' batch sizes {min(sizes)} is taken.")
    return min(sizes)


def _put_data_only(draft: Draft) -> None:
    draft.note("This is a dataset config, so the recipe has only the data. Import the training command for the rest.")
    tree = {word: draft[word] for word in ("general", "datasets") if draft[word]}
    draft.put("train.batch_size", put_dataset_config(draft, tree, "the file"))


MUSUBI_DATASETS = ForeignScript(
    "musubi-tuner",
    "",
    each(ruled, "", "general datasets", Nested, None, "data.path"),
    [_put_data_only],
    config_signs=frozenset({"datasets"}),
    unwrap=lambda tree, notes: tree,
)

_OPTIONS = {"w": "width", "h": "height", "f": "frame_count", "d": "seed", "s": "sample_steps", "l": "cfg_scale"}
_OPTIONS |= {"g": "guidance_scale", "fs": "discrete_flow_shift", "n": "negative_prompt"}
_OPTIONS |= {"i": "image_path", "ei": "end_image_path", "cn": "control_video_path"}

PROMPT = ForeignScript(
    "musubi-tuner's sample prompts",
    "",
    [
        copied("prompt", str, None, "validation.prompts.prompt"),
        copied("image_path", Path, None, "validation.prompts.image", "`--i`"),
        copied("end_image_path", Path, None, "validation.prompts.last_image", "`--ei`"),
        copied("control_video_path", Path, None, "validation.prompts.control", "`--cn`"),
        copied("width", int, 256, "sampling.width", "`--w`"),
        copied("height", int, 256, "sampling.height", "`--h`"),
        copied("frame_count", int, 1, "sampling.frames", "`--f`"),
        copied("seed", int, None, "validation.seed", "`--d`"),
        copied("sample_steps", int, None, "validation.steps", "`--s`"),
        copied("cfg_scale", float, None, "sampling.guidance", "`--l`"),
        copied("discrete_flow_shift", float, None, "sampling.shift", "`--fs`"),
        copied("negative_prompt", str, None, "sampling.negative_prompt", "`--n`"),
        idle("guidance_scale", "`--g` is the first HunyuanVideo's. Guidance is `--l`."),
    ],
    [],
)


def put_prompt_file(draft: Draft, file: Path) -> None:
    rows = [options_after(row, _OPTIONS) if isinstance(row, str) else row for row in _prompts_in(file)]
    rows = sections_in(rows, f"The prompts of {file}") if rows else []
    put_previews(draft, [read_section(draft, PROMPT, row, f"{file}, prompt {at}") for at, row in enumerate(rows, 1)])


def _prompts_in(file: Path) -> list[Any]:
    if file.suffix.lower() not in (".toml", ".json"):
        return [line for line in read_small_text(file).split("\n") if line.strip() and not line.startswith("#")]
    tree = read_tree(file)
    if isinstance(tree, list):
        return tree
    shared: Tree = tree["prompt"] if isinstance(tree, dict) and isinstance(tree.get("prompt"), dict) else {}
    rows = sections_in(shared.pop("subset", None), f"[[prompt.subset]] of {file}")
    return [shared | row for row in rows]
