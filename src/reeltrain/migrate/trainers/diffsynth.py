"""DiffSynth-Studio's Wan trainer, with the flags of its multi-view fork."""

import json
import re
from typing import NamedTuple

from reeltrain.errors import ReeltrainError
from reeltrain.migrate.flags import Draft, ForeignScript, Switch, automatic, copied, idle, ruled
from reeltrain.migrate.trainers import multiview
from reeltrain.migrate.trainers.common import BATCH, accumulation_flag, inside, put_batch, put_job
from reeltrain.migrate.trainers.multiview import is_multiview

_ROLES = {"image_encoder": "clip", "text_encoder": "t5", "vae": "vae"}
_RELEASED_ENCODERS = ("models_t5_umt5-xxl-enc-bf16.pth", "Wan2.1_VAE.pth", "Wan2.2_VAE.pth")
_IN_A_MODEL_FOLDER = re.compile(r"(^|[/\\])diffusion_pytorch_model[^/\\]*$")
_EXPERT = re.compile(r"(high|low)[_-]?noise[^/\\]*$", re.IGNORECASE)
_MULTIVIEW_MODEL = "Wan2.2-TI2V-5B"


class _File(NamedTuple):
    root: str
    """The model's id or folder; empty for a plain path."""
    name: str

    @property
    def role(self) -> str:
        last = re.split(r"[/\\]", self.name)[-1].lower()
        return next((role for role, mark in _ROLES.items() if re.search(rf"(?<![a-z])(um)?{mark}", last)), "name")


def put_model(draft: Draft) -> None:
    files = _listed_files(draft)
    if not files and is_multiview(draft):
        root = inside(draft["local_model_path"] or "Wan-AI", _MULTIVIEW_MODEL)
        draft.put("model.name", root)
        draft.note(f"No model is named, so it is taken as {root}. Import the launch script to get its own.")
    models = {_model_of(file): file for file in files if file.role == "name"}
    if len(models) > 1:
        draft.note(f"Of the transformers {', '.join(models)}, the first is trained. model.expert chooses an expert.")
    model = next(iter(models), None)
    home = models[model].root if model else ""
    if model and (expert := _EXPERT.search(model)):
        draft.put("model.expert", expert[1].lower())
        # With the whole release named, sampling finds the other expert.
        model = home if home and model == inside(home, f"{expert[1]}_noise_model") else model
    draft.put("model.name", model)
    for file in files:
        if file.role == "image_encoder":
            draft.note(f"{file.name} is left out. The same CLIP comes from diffusers' release, or model.image_encoder.")
        elif file.role != "name" and not (home and file.root == home and file.name in _RELEASED_ENCODERS):
            draft.put(f"model.{file.role}", inside(file.root, file.name))


def _model_of(file: _File) -> str:
    """Shards, and patterns for them, stand for their folder."""
    path = inside(file.root, file.name)
    if _IN_A_MODEL_FOLDER.search(path) or "*" in file.name:
        return re.sub(r"(^|[/\\])[^/\\]*$", "", path) or "."
    return path


def _listed_files(draft: Draft) -> list[_File]:
    files = [_File("", path) for path in _paths(draft["model_paths"] or "[]")]
    for entry in filter(str.strip, (draft["model_id_with_origin_paths"] or "").split(",")):
        model, colon, pattern = entry.strip().rpartition(":")
        if not colon and "$" not in entry:
            raise ReeltrainError(f"--model_id_with_origin_paths has {entry!r}. Write each entry as ID:FILE_PATTERN.")
        files.append(_File(inside(draft["local_model_path"], model) if model else "", pattern))
    return files


def _paths(text: str) -> list[str]:
    try:
        entries = [text] if text.startswith("$") else json.loads(text)
    except (ValueError, RecursionError):
        entries = None
    # An inner list is the shards of one model.
    paths = isinstance(entries, list) and [
        entry[0] if isinstance(entry, list) and entry else entry for entry in entries
    ]
    if not isinstance(paths, list) or not all(isinstance(path, str) for path in paths):
        raise ReeltrainError("--model_paths is not a JSON list of paths. Write it as '[\"model.safetensors\"]'.")
    return paths


_SHIFT = 5.0
_EXPERT_BOUNDARIES = (0.875, 0.9)
_TABLE_ERROR = 0.002  # the boundaries were fractions of a table of 1,000 times, typed to three places
_LORA = "With `--lora_base_model`."
_TIMES = "A share of the table of times, which starts at pure noise."
_TRANSFORMERS = {"dit", "dit2"}

_FLAGS = [
    ruled("--dataset_base_path", str, "", "data.root data.path", "The path itself where there is no metadata path."),
    ruled("--dataset_metadata_path", str, None, "data.path"),
    automatic("--data_file_keys", "Columns are recognised by name. `data.columns.path` names another."),
    copied("--dataset_repeat", int, 1, "data.repeats"),
    copied("--num_frames", int, 81, "data.frames"),
    ruled("--height", int, None, "data.resolution", "With `--width`."),
    ruled("--width", int, None, "data.resolution", "With `--height`."),
    ruled("--max_pixels", int, 1280 * 720, "data.max_pixels", "Without `--height` and `--width`."),
    copied("--dataset_num_workers", int, None, "data.workers"),
    ruled("--model_paths", str, None, "model.name model.text_encoder model.vae", "Each file is told by its name."),
    ruled("--model_id_with_origin_paths", str, None, "model.name model.expert", "An id is taken as a hub id."),
    ruled("--local_model_path", str, "", "model.name", "The folder that holds those ids."),
    copied("--output_path", str, "./checkpoints", "out"),
    automatic("--remove_prefix_in_ckpt", "Saved names have no prefix. `export` writes each tool's names."),
    ruled("--trainable_models", str, None, "lora.rank", "0 for `dit`, without a LoRA. Other parts cannot be trained."),
    ruled("--lora_base_model", str, None, "lora.rank", "Only `dit` can take a LoRA."),
    ruled("--lora_rank", int, 32, "lora.rank lora.alpha", _LORA),
    ruled("--lora_target_modules", str, "q,k,v,o,ffn.0,ffn.2", "lora.targets", _LORA),
    ruled("--lora_checkpoint", str, None, "lora.init_from", _LORA),
    ruled(
        "--extra_inputs",
        str,
        None,
        "conditioning.first_frame conditioning.references",
        "`input_image` and `end_image` are the first and last frames; `cropped_images` are references.",
    ),
    ruled("--min_timestep_boundary", float, 0.0, "objective.time_range", _TIMES),
    ruled("--max_timestep_boundary", float, 1.0, "objective.time_range", _TIMES),
    copied("--learning_rate", float, 1e-4, "optimizer.lr"),
    copied("--weight_decay", float, 0.01, "optimizer.weight_decay"),
    copied("--num_epochs", int, 1, "train.epochs"),
    ruled("--batch_size", int, 1, "train.batch_size", BATCH),
    accumulation_flag(),
    idle("--max_frames_per_batch", "`train.micro_batch_tokens` limits a pass."),
    copied("--seed", int, 42, "train.seed"),
    ruled("--use_gradient_checkpointing_offload", Switch, False, "train.recompute", "`offload`, and otherwise `all`."),
    automatic("--use_gradient_checkpointing", "The recipe always recomputes, as the original did.", Switch),
    automatic("--find_unused_parameters", "Every trained weight takes part in every pass.", Switch),
    ruled("--save_steps", int, 10, "checkpoint.every", "By default 250."),
    copied("--save_epoches", int, 1, "checkpoint.every_epochs"),
    ruled("--max_checkpoints_to_keep", int, 5, "checkpoint.keep", "0 keeps all."),
    automatic(
        "--resume_from_checkpoint",
        "The same command resumes. To go on from old weights, set `model.transformer` or `lora.init_from`.",
    ),
    automatic(
        "--visual_log_project_name",
        "`report.html` has the curves, and `out` alone names the run. For a tracker, set `tracking.trackers`.",
    ),
    idle("--prompt_index"),
    *multiview.FLAGS,
]


def _names(text: str | None) -> list[str]:
    return [name.strip() for name in (text or "").split(",") if name.strip()]


def _put_trained(draft: Draft) -> None:
    adapted = _names(draft["lora_base_model"])
    parts = adapted or _names(draft["trainable_models"])
    if others := sorted(set(parts) - _TRANSFORMERS):
        flag = "--lora_base_model" if adapted else "--trainable_models"
        raise ReeltrainError(f"{flag} names {', '.join(others)}, but only the transformer can be imported. Give dit.")
    if not parts:
        adapted = ["dit"] * (draft.has("lora_rank", "lora_target_modules") or not multiview.is_multiview(draft))
        chosen = "a LoRA" if adapted else "all of the transformer"
        draft.note(f"Neither --lora_base_model nor --trainable_models is given, so the recipe trains {chosen}.")
    draft.put("lora.rank", draft["lora_rank"] if adapted else 0)
    if adapted:
        draft.copy("lora", alpha="lora_rank", init_from="lora_checkpoint")
        draft.put("lora.targets", _names(draft["lora_target_modules"]))


def _put_data(draft: Draft) -> None:
    base, manifest = draft["base_path"] or draft["dataset_base_path"], draft["dataset_metadata_path"]
    draft.put("data.path", manifest or base or None)
    draft.put("data.root", manifest and (base or "."))
    if draft.has("height") and draft.has("width"):
        draft.put("data.resolution", [draft["height"], draft["width"]])
    else:
        draft.copy("data", max_pixels="max_pixels")
    draft.put("conditioning.text.dropout", 0.0)
    inputs = _names(draft["extra_inputs"])
    if {"input_image", "end_image"} & set(inputs):
        draft.put("conditioning.first_frame.last", 1.0 if "end_image" in inputs else 0.0)
    if others := [name for name in inputs if name not in ("input_image", "end_image", *multiview.INPUTS)]:
        draft.note(f"--extra_inputs {', '.join(others)} is left out: VACE, Fun, S2V and Animate models do not load.")
    if multiview.is_multiview(draft):
        multiview.put_clips(draft)
    else:
        draft.keys |= {"data.stride": 1, "data.window": "first"}


def _put_objective(draft: Draft) -> None:
    draft.keys |= {"objective.kind": "flow", "objective.shift": _SHIFT, "objective.weighting": "bell"}
    first, last = draft["min_timestep_boundary"], draft["max_timestep_boundary"]
    if not 0 <= first < last <= 1:
        raise ReeltrainError(
            f"--min_timestep_boundary is {first} and --max_timestep_boundary is {last}. Give 0 <= min < max <= 1."
        )
    if (first, last) != (0, 1):
        draft.put("objective.time_range", [_time_at(last), _time_at(first)])
    elif "model.expert" in draft.keys:
        draft.note("No timestep boundary is given, so the expert trains on the times that it serves, not on all.")


def _time_at(share: float) -> float:
    time = _SHIFT * (1 - share) / (1 + (_SHIFT - 1) * (1 - share))
    return next((edge for edge in _EXPERT_BOUNDARIES if abs(edge - time) < _TABLE_ERROR), round(time, 6))


def _put_training(draft: Draft) -> None:
    draft.keys |= {
        "optimizer.warmup_steps": 0,
        "optimizer.clip_norm": None,
        "train.precision": "bf16",
        "train.recompute": "offload" if draft["use_gradient_checkpointing_offload"] else "all",
        "checkpoint.every": draft.harmless("save_steps", 250, "would spend much of the run on saving"),
        "checkpoint.keep": max(draft["max_checkpoints_to_keep"], 0) or None,
    }
    put_batch(draft, "batch_size")


DIFFSYNTH = ForeignScript(
    "DiffSynth",
    "train.py",
    _FLAGS,
    [put_model, _put_trained, _put_data, _put_objective, _put_training, multiview.put_validation, put_job],
    config_flag="train_yaml",
    telling_keys=frozenset({"train_args", "dataset_args", "debug_infer"}),
)
