"""ai-toolkit's datasets and sample prompts."""

from pathlib import Path
from typing import Any

from reeltrain.core.errors import ReeltrainError
from reeltrain.migrate.flags import Draft, ForeignScript, automatic, copied, each, lacking, refused, ruled
from reeltrain.migrate.refusals import CONTROL
from reeltrain.migrate.settings import counts_in, read_section, sections_in
from reeltrain.migrate.trainers import sections, wan
from reeltrain.migrate.trainers.common import CACHE
from reeltrain.recipe.trees import Tree

_CAPTIONS = "Captions are trained as they are written."
_AUGMENTING = "The augmentations are `data.flip`, `data.crop`, `data.random_aspect` and `data.random_length`."
_CONTROLS = "control_path control_path_1 control_path_2 control_path_3 controls inpaint_path clip_image_path"


def _put_dataset(dataset: Draft) -> None:
    path = dataset["dataset_path"] or dataset["folder_path"]
    if not path:
        raise ReeltrainError("it names no folder. Give it a folder_path.")
    if path.lower().endswith(".json"):
        dataset.keys |= {"data.path": path, "data.root": "."}
    else:
        sections.put_folder(dataset, path, "caption_ext")
    is_regular = dataset["is_reg"]
    dataset.put("data.trigger", None if is_regular else dataset["trigger_word"] or dataset.found["trigger"])
    dataset.put("data.prior", (is_regular and dataset["prior_reg"]) or None)
    if is_regular:
        dataset.note("Regularisation clips had every second step. Here their share follows from their data.repeats.")
    dataset.put("data.crop", "random" if dataset["random_crop"] else "center")
    if dataset["mask_path"]:
        dataset.keys |= {"data.mask_folder": dataset["mask_path"], "data.mask_outside": dataset["mask_min_value"]}
    frames, is_square = _put_frames(dataset), dataset["square_crop"] or not dataset["buckets"]
    sides = counts_in(dataset["resolution"], "resolution")
    dataset.found["cuts"] = [sections.Cut(frames, (side, side), is_square, enlarges=False) for side in sides]
    dataset.found["is_i2v"] = frames > 1 and dataset["do_i2v"]


def _put_frames(dataset: Draft) -> int:
    if dataset["auto_frame_count"]:
        frames = dataset.found["longest"]
        dataset.keys |= {"data.window": "first", "data.short_clips": "shorten", "data.fps": dataset["fps"]}
        dataset.note(f"auto_frame_count takes each clip's own length, up to {frames} frames. data.frames is the limit.")
        return frames
    [frames] = counts_in(dataset["num_frames"], "num_frames")
    if dataset["shrink_video_to_frames"] and frames > 1:
        dataset.keys |= {"data.window": "spread", "data.short_clips": "stretch", "data.stride": 1}
    elif frames > 1:
        dataset.keys |= {"data.window": "random", "data.short_clips": "stretch", "data.fps": dataset["fps"]}
    return frames


DATASET = ForeignScript(
    "ai-toolkit's datasets",
    "",
    [
        *each(ruled, "", "folder_path dataset_path", Path, None, "data.path"),
        ruled("caption_ext", str, "txt", "", "`.txt`, `.caption` and `.json` are found unasked."),
        ruled("trigger_word", str, None, "data.trigger", "Else the job's."),
        lacking("default_caption", "`data.trigger` is the caption of a clip that has none."),
        copied("caption_dropout_rate", float, 0.0, "conditioning.text.dropout"),
        *each(lacking, "", "token_dropout_rate shuffle_tokens keep_tokens random_triggers replacements", _CAPTIONS),
        copied("num_repeats", int, 1, "data.repeats"),
        ruled("is_reg", bool, False, "data.trigger", "Its clips are learned, without the trigger word."),
        ruled("prior_reg", bool, False, "data.prior", "With `is_reg`."),
        *each(lacking, "", "network_weight loss_multiplier", "`data.repeats` weighs datasets.", str, 1),
        ruled("resolution", list, [512], "data.max_pixels data.resolution", "An entry for each."),
        ruled("buckets", bool, True, "data.resolution", "Without them, clips are cropped to squares."),
        ruled("square_crop", bool, False, "data.resolution"),
        ruled("num_frames", int, 1, "data.frames"),
        ruled("shrink_video_to_frames", bool, True, "data.window", "`spread`, and otherwise `random`."),
        ruled("fps", float, 24, "data.fps", "Unless the video is shrunk."),
        ruled("auto_frame_count", bool, False, "data.frames data.fps", "Up to the model's usual length."),
        ruled("do_i2v", bool, False, "conditioning.first_frame", "For `wan22_5b`."),
        copied("flip_x", bool, False, "data.flip", "Half of the visits are mirrored. An epoch is not doubled."),
        ruled("random_crop", bool, False, "data.crop"),
        *each(lacking, "", "flip_y random_scale augments augmentations", _AUGMENTING),
        ruled("mask_path", Path, None, "data.mask_folder"),
        ruled("mask_min_value", float, 0.0, "data.mask_outside", "With `mask_path`."),
        *each(
            refused, "", "alpha_mask invert_mask", "Masks are files of their own here, white where a clip is learned."
        ),
        *each(refused, "", _CONTROLS, f"It is for {CONTROL}."),
        refused("unconditional_path", "It is for training on pairs of images."),
        *each(automatic, "", "cache_latents cache_latents_to_disk cache_text_embeddings num_workers", CACHE),
        *each(lacking, "", "do_audio audio_normalize audio_preserve_pitch", "Wan has no sound."),
    ],
    [_put_dataset],
)


def put_data(draft: Draft) -> None:
    arch = draft.found["arch"]
    job = {"trigger": draft["trigger_word"], "longest": 121 if arch == "wan22_5b" else 81}
    rows = [
        row | {"folder_path": folder}
        for row in sections_in(draft["datasets"], "datasets")
        for folder in (row["folder_path"] if isinstance(row.get("folder_path"), list) else [row.get("folder_path")])
    ]
    datasets = [
        read_section(draft, DATASET, row, f"dataset {at}", job)
        for at, row in enumerate(sections_in(rows, "datasets"), 1)
    ]
    sections.put_datasets(draft, datasets)
    if draft.keys["data.crop"] == "center":
        del draft.keys["data.crop"]
    given = [dataset.found["is_i2v"] for dataset in datasets if dataset.found["cuts"][0].frames > 1]
    if arch.endswith("i2v"):
        wan.put_first_frame(draft)
    elif arch == "wan22_5b" and any(given):
        draft.put("conditioning.first_frame.dropout", round(1 - sum(given) / len(given), 3))
        if not all(given):
            draft.note("Only some datasets have do_i2v. The first frame is left out as often, but of any clip.")


_OPTIONS = {"w": "width", "h": "height", "n": "neg", "d": "seed", "seed": "seed", "fps": "fps", "ctrl_img": "ctrl_img"}
_OPTIONS |= dict.fromkeys(("l", "cfg"), "guidance_scale") | dict.fromkeys(("s", "steps"), "sample_steps")
_OPTIONS |= dict.fromkeys(("frames", "num_frames"), "num_frames") | {"m": "network_multiplier"}


def _put_negative_prompt(sample: Draft) -> None:
    sample.put("sampling.negative_prompt", "" if sample["neg"].lower() == "false" else sample["neg"])


SAMPLE = ForeignScript(
    "ai-toolkit's samples",
    "",
    [
        copied("prompt", str, None, "validation.prompts.prompt",
               "Of `prompts` or `samples`. Options such as `--w` are read."),
        copied("ctrl_img", Path, None, "validation.prompts.image"),
        copied("width", int, 512, "sampling.width"),
        copied("height", int, 512, "sampling.height"),
        copied("num_frames", int, 1, "sampling.frames"),
        copied("fps", float, 16, "sampling.fps"),
        copied("guidance_scale", float, 7.0, "sampling.guidance"),
        copied("sample_steps", int, 20, "validation.steps"),
        copied("seed", int, 0, "validation.seed"),
        ruled("neg", str, "", "sampling.negative_prompt"),
        automatic("walk_seed", "Each prompt has the next seed."),
        automatic("sampler", "Samples use the model's own scheduler, or `sampling.scheduler`."),
        lacking("network_multiplier", "`sample --lora-strength` scales a LoRA.", default=1),
        lacking("sample_start_step", "A run samples at its start."),
        lacking("format", "Samples are MP4 and PNG files."),
    ],
    [_put_negative_prompt],
)  # fmt: skip


def _with_options(row: Any) -> Any:
    if isinstance(row, dict) and isinstance(row.get("prompt"), str):
        return row | sections.options_after(row["prompt"], _OPTIONS)
    return sections.options_after(row, _OPTIONS) if isinstance(row, str) else row


def put_samples(draft: Draft) -> None:
    draft.put("validation.prompts", [])
    section = draft["sample"]
    if not isinstance(section, dict):
        raise ReeltrainError("sample should be a section. Indent its keys below it.")
    shared: Tree = dict(section)
    prompts, every = shared.pop("prompts", None), shared.pop("sample_every", None) or 100
    listed = shared.pop("samples", None) or prompts
    if draft["train.disable_sampling"] or not listed:
        return
    rows = sections_in(list(map(_with_options, listed)) if isinstance(listed, list) else None, "sample.prompts")
    sections.put_previews(
        draft, [read_section(draft, SAMPLE, shared | row, f"sample {at}") for at, row in enumerate(rows, 1)]
    )
    sections.put_intervals(draft, per_expert(draft, *counts_in(every, "sample_every", 1)), None)


def per_expert(draft: Draft, steps: int) -> int:
    """Converts ai-toolkit's steps, which count both experts and each accumulation pass, to updates."""
    turns = (1 + (draft.keys.get("model.expert") == "both")) * max(draft["train.gradient_accumulation_steps"], 1)
    return -(-steps // turns)
