"""What the multi-view fork adds to DiffSynth: reference pictures, shots, and samples during a run."""

from reeltrain.migrate.flags import Draft, automatic, copied, idle, lacking, ruled
from reeltrain.migrate.settings import number
from reeltrain.migrate.trainers.common import BATCH, put_random_windows

INPUTS = ("cropped_images", "ref_images")

# The first flag that is on wins.
_POSITIONS = {
    "--split1": "later_and_aside",
    "--split2": "later",
    "--split3": "stacked_aside",
    "split4": "stacked",
    "split5": "side_by_side",
    "split6": "stacked_aside",
}
_SIGNS = ("train_yaml", "base_path", "ref_num", "split_rope", "shot_rope", "zero_face_ratio", "debug_infer")
_OWN_FLAGS = (
    "local_model_path",
    "save_epoches",
    "max_checkpoints_to_keep",
    "visual_log_project_name",
    "max_frames_per_batch",
    "prompt_index",
)
DEFAULTS = {
    "max_pixels": 1280 * 720,
    "output_path": "./checkpoints",
    "save_steps": 10,
    "max_checkpoints_to_keep": 5,
    "seed": 42,
}
"""The fork's defaults that differ from DiffSynth's."""
_REFERENCES = "conditioning.references"
_SAMPLES = "With `debug_infer`."
_POSES = "Positions do not follow a face's pose."
_SOFT_MASK = "The mask that it belongs to was commented out."

FLAGS = [
    ruled("--train_yaml", str, "conf/config.yaml", "", "Names the YAML file, whose keys outrank flags of their names."),
    ruled("--local_model_path", str, "", "model.name", "The folder that holds the ids of the models."),
    ruled("--batch_size", int, 1, "train.batch_size", BATCH),
    idle("--max_frames_per_batch", "`train.micro_batch_tokens` limits a pass."),
    copied("--seed", int, None, "train.seed", "42 in the fork."),
    ruled("--save_epoches", int, 1, "checkpoint.every_epochs"),
    ruled("--max_checkpoints_to_keep", int, 0, "checkpoint.keep", "0 keeps all, as DiffSynth does. 5 in the fork."),
    automatic("--visual_log_project_name",
              "`report.html` has the curves, and `out` alone names the run. For a tracker, set `tracking.trackers`."),
    idle("--prompt_index"),
    ruled("base_path", str, None, "data.path"),
    ruled("--ref_num", int, 3, f"{_REFERENCES}.views"),
    ruled("zero_face_ratio", float, 0.1, f"{_REFERENCES}.dropout", "Unless `dynamic_ref_weights` is given."),
    ruled("dynamic_ref_weights", list, None, f"{_REFERENCES}.count_weights"),
    ruled("mask_ref_ratio", float, 0.0, f"{_REFERENCES}.patch_mask"),
    ruled("--split_rope", bool, False, f"{_REFERENCES}.positions", "Otherwise `after_clip`."),
    *(
        ruled(name, bool, False, f"{_REFERENCES}.positions", f"`{place}`, with `--split_rope` and no lower split.")
        for name, place in _POSITIONS.items()
    ),
    lacking("pose_rope_max_offset", _POSES),
    lacking("roll_mode", _POSES),
    lacking("switch_rope_noise_step", "Positions are the same at all times, as they were at its default of 2000."),
    *(
        idle(f"ref_{name}", _SOFT_MASK)
        for name in ("soft_mask_strength", "mask_debug", "mask_debug_max", "mask_debug_path")
    ),
    ruled("--shot_rope", bool, False, "conditioning.shots", "The fork's own scheme is not public, and may differ."),
    *(idle(name, "Only the fork's sampling script read it.") for name in ("infer_step", "epoch_id")),
    ruled("debug_infer", bool, False, "validation.prompts", "Turns validation on."),
    ruled("debug_infer_interval", int, 1, "validation.every", f"{_SAMPLES} By default 250."),
    ruled("debug_infer_indices", list, [0], "validation.held_out",
          f"{_SAMPLES} They count among the held-out items. `[0]` alone takes the first training item."),
    ruled("debug_infer_steps", int, 8, "validation.steps", _SAMPLES),
    ruled("debug_infer_seed", int, None, "validation.seed", _SAMPLES),
    ruled("debug_infer_cfg_scale", float, 5.0, "sampling.reference_guidance",
          f"{_SAMPLES} It weighted the references."),
    ruled("debug_infer_cfg_scale_face", float, 5.0, "sampling.guidance", f"{_SAMPLES} It weighted the text."),
    ruled("debug_infer_negative_prompt", str, "", "sampling.negative_prompt", _SAMPLES),
    automatic("debug_infer_tiled", "Samples are decoded in tiles when a whole frame would not fit."),
    idle(
        "debug_infer_use_input_video",
        "No key sets a denoising strength, and at DiffSynth's default the video is noised completely. The item's own "
        "video is saved beside each sample.",
    ),
]  # fmt: skip


def is_multiview(draft: Draft) -> bool:
    inputs = draft["extra_inputs"] or ""
    return draft.has(*_SIGNS) or any(name in inputs for name in INPUTS)


def is_fork(draft: Draft) -> bool:
    """Whether the flags are the fork's, which can also train without references."""
    return is_multiview(draft) or draft.has(*_OWN_FLAGS)


def put_clips(draft: Draft) -> None:
    draft.keys |= {"data.fps": 16, "data.short_clips": "stretch", "data.held_out": 0.05}
    put_random_windows(draft)
    if draft["shot_rope"]:
        draft.put("conditioning.shots", True)
        draft.note("--shot_rope needs a shots column. Weights that the fork trained with it may not carry over.")
    if not draft["ref_num"]:
        return
    draft.copy(_REFERENCES, views="ref_num", patch_mask="mask_ref_ratio")
    weights = draft["dynamic_ref_weights"]
    draft.put(f"{_REFERENCES}.count_weights", weights and [_as_number(weight) for weight in weights])
    draft.put(f"{_REFERENCES}.dropout", 0.0 if weights else draft["zero_face_ratio"])
    draft.put(f"{_REFERENCES}.positions", _positions(draft))
    draft.note(f"References are cut from the manifest's face boxes. For ready pictures, set {_REFERENCES}.folder.")


def _as_number(text: str, *, whole: bool = False) -> float | str:
    """Parses a number. Other text is left for the recipe's validation to report."""
    value = number(text, whole=whole)
    return text if value is None else value


def _positions(draft: Draft) -> str:
    if not draft["split_rope"]:
        return "after_clip"
    split = next((name for name in _POSITIONS if draft[name.lstrip("-")]), None)
    if split is None:
        draft.note("--split_rope is on with no split chosen, which failed in the original. It is taken as off.")
    elif split == "split6":
        draft.note(f"split6 is taken as split3. {_POSES}")
    return _POSITIONS[split] if split else "after_clip"


def put_validation(draft: Draft) -> None:
    if not draft["debug_infer"]:
        draft.put("validation.prompts", [])
        return
    draft.put("validation.every", draft.given_or("debug_infer_interval", 250, "would sample after every step"))
    draft.put("validation.steps", draft["debug_infer_steps"])
    draft.put("validation.seed", draft["debug_infer_seed" if draft.has("debug_infer_seed") else "seed"])
    indices = list(map(str, draft["debug_infer_indices"]))
    if indices != ["0"]:
        draft.put("validation.held_out", [_as_number(index, whole=True) for index in indices])
    scale = draft["debug_infer_cfg_scale"]
    # At 1 the original skipped all guidance, the text's too.
    draft.put("sampling.guidance", 1.0 if scale == 1 else draft["debug_infer_cfg_scale_face"])
    draft.put("sampling.reference_guidance", scale if draft["ref_num"] else None)
    draft.put("sampling.negative_prompt", draft["debug_infer_negative_prompt"])
