"""Latte's class-conditional and unconditional trainers. Their YAML keys have no defaults of their own."""

import os
import re

from reeltrain.core.errors import ReeltrainError
from reeltrain.migrate.flags import Draft, ForeignScript, automatic, copied, idle, ruled
from reeltrain.migrate.trainers import common
from reeltrain.migrate.trainers.common import BATCH, RECOMPUTE, inside

_MODEL = re.compile(r"Latte(?:IMG)?-(S|B|L|XL)/([248])")
_LAYOUTS = {"ucf101": "classes", "ffs": "files", "sky": "frames", "taichi": "frames"}
_UNCONDITIONAL, _CLASS_CONDITIONAL = 1, 2
_VAE_STRIDE = 8
_JOINT = "With an `_img` dataset."
_NEWLY_USED = {"learning_rate": 1e-4, "lr_warmup_steps": 0, "gradient_accumulation_steps": 1}

_FLAGS = [
    ruled("--config", str, "./configs/sky/sky_train.yaml", "", "Names the YAML file, whose keys follow."),
    ruled("dataset", str, None, "data.layout data.flip", "All but `sky` are mirrored. `_img` turns on joint stills."),
    copied("data_path", str, None, "data.path"),
    ruled("frame_data_txt", str, None, "data.more", f"{_JOINT} The list of stills."),
    ruled("frame_data_path", str, None, "data.more", "With `frame_data_txt`: the folder of its stills."),
    ruled("use_image_num", int, 0, "conditioning.stills.count", _JOINT),
    idle("load_from_ceph", "Data is read from the file system."),
    copied("frame_interval", int, 3, "data.stride"),
    copied("num_workers", int, None, "data.workers"),
    copied("results_dir", str, None, "out", "The run goes straight into it, not into a numbered folder."),
    idle("save_ceph"),
    ruled("model", str, "Latte-XL/2", "model.name", "The built-in size."),
    copied("pretrained", str, None, "model.transformer"),
    ruled("pretrained_model_path", str, None, "model.vae", "Its `vae` folder, or with joint stills `sd-vae-ft-mse`."),
    ruled("num_frames", int, 16, "data.frames model.config.num_frames"),
    ruled("image_size", int, 256, "data.resolution model.config.input_size"),
    ruled("extras", int, 1, "model.config.num_classes", "1 is unconditional, and 2 has classes. Text (78) is refused."),
    ruled("num_classes", int, 1000, "model.config.num_classes", "With `extras: 2`."),
    ruled("learn_sigma", bool, True, "model.config.learn_sigma objective.learned_variance"),
    idle("attention_bias", "Attention always has biases."),
    ruled("fixed_spatial", bool, False, "train.weights", "`temporal`. The original froze every weight."),
    copied("learning_rate", float, 1e-4, "optimizer.lr", "The original always used 1e-4."),
    copied("lr_warmup_steps", int, 0, "optimizer.warmup_steps", "The original never warmed up."),
    copied("clip_max_norm", float, 0.1, "optimizer.clip_norm"),
    copied("start_clip_iter", int, 0, "optimizer.clip_start_step"),
    ruled("local_batch_size", int, 1, "train.batch_size", BATCH),
    common.accumulation_flag("", "A factor of the batch size. The original never accumulated."),
    copied("max_train_steps", int, None, "train.steps"),
    copied("global_seed", int, None, "train.seed"),
    copied("use_compile", bool, None, "train.compile"),
    ruled("mixed_precision", bool, False, "train.precision", "`auto` when on, and otherwise `fp32`."),
    ruled("gradient_checkpointing", bool, False, "train.recompute", RECOMPUTE),
    automatic("enable_xformers_memory_efficient_attention", "torch picks a memory-efficient kernel."),
    copied("ckpt_every", int, None, "checkpoint.every", "All checkpoints are kept."),
    automatic("resume_from_checkpoint", "The same command resumes. To go on from an old file, set `pretrained`."),
    automatic("log_every", "`metrics.jsonl` has every step. For TensorBoard, set `tracking.trackers`."),
    copied("num_sampling_steps", int, 250, "sampling.steps"),
]


def _put_model(draft: Draft) -> None:
    size, extras, side = _MODEL.fullmatch(draft["model"]), draft["extras"], draft["image_size"]
    if size is None or extras not in (_UNCONDITIONAL, _CLASS_CONDITIONAL):
        raise ReeltrainError(
            f"model {draft['model']} with extras {extras} cannot be imported. Give a size such as Latte-XL/2, and "
            "extras 1 or 2. For text, start from recipes/latte-1-lora.yaml."
        )
    if side % _VAE_STRIDE:
        raise ReeltrainError(f"image_size cannot be {side}. Give a multiple of {_VAE_STRIDE}.")
    draft.keys |= {
        "model.name": f"latte-{size[1].lower()}/{size[2]}",
        "model.config.input_size": side // _VAE_STRIDE,
        "model.config.num_frames": draft["num_frames"],
        "model.config.num_classes": draft["num_classes"] if extras == _CLASS_CONDITIONAL else 0,
        "model.config.learn_sigma": draft["learn_sigma"],
        "lora.rank": 0,
        "train.weights": ["temporal" if draft["fixed_spatial"] else "all"],
    }
    draft.put("conditioning.label.dropout", 0.1 if extras == _CLASS_CONDITIONAL else None)
    if draft["fixed_spatial"]:
        draft.note("fixed_spatial now trains the temporal blocks. The original froze every weight.")
    if folder := draft["pretrained_model_path"]:
        # reeltrain looks for a vae folder by itself, which is where the trainer without stills has it.
        joint_vae = inside(folder, "sd-vae-ft-mse")
        is_there = os.path.isdir(joint_vae) if os.path.isdir(folder) else _is_joint(draft)
        draft.put("model.vae", joint_vae if is_there else folder)


def _is_joint(draft: Draft) -> bool:
    return (draft["dataset"] or "").endswith("_img")


def _put_data(draft: Draft) -> None:
    name = (draft["dataset"] or "").removesuffix("_img")
    if name not in _LAYOUTS:
        draft.note(f"dataset is none of {', '.join(_LAYOUTS)}, so the layout is detected and clips are not mirrored.")
    layout = _LAYOUTS.get(name, "auto")
    draft.keys |= {
        "data.layout": layout,
        "data.frames": draft["num_frames"],
        "data.resolution": draft["image_size"],
        "data.flip": name in _LAYOUTS and name != "sky",
    }
    common.put_random_windows(draft)
    if not (_is_joint(draft) and draft["use_image_num"]):
        return
    if layout == "frames" and draft["data_path"]:
        pool = {"path": draft["data_path"], "layout": "files"}
    elif draft["frame_data_txt"]:
        pool = {"path": draft["frame_data_txt"]} | ({"root": root} if (root := draft["frame_data_path"]) else {})
    else:
        pool = {}
        draft.note("frame_data_txt is not given, so each clip's stills are frames of its own video.")
    draft.put("data.more", [pool] if pool else None)
    draft.put("conditioning.stills.count", draft["use_image_num"])
    draft.put("conditioning.stills.source", "pool" if pool else "clip")


def _put_training(draft: Draft) -> None:
    draft.keys |= {
        "objective.kind": "ddpm",
        "objective.prediction": "noise",
        "objective.learned_variance": draft["learn_sigma"],
        "optimizer.weight_decay": 0.0,
        "ema.decay": 0.9999,
        "train.precision": "auto" if draft["mixed_precision"] else "fp32",
        "checkpoint.keep": None,
        "validation.prompts": [],
    }
    common.put_recompute(draft)
    common.put_batch(draft, "local_batch_size")
    for key, fixed in _NEWLY_USED.items():
        if draft[key] != fixed:
            draft.note(f"{key} takes effect here. The original's train_with_img.py ignored it, and used {fixed}.")


LATTE = ForeignScript(
    "Latte",
    "train_with_img.py",
    _FLAGS,
    [_put_model, _put_data, _put_training, common.put_job],
    signs=frozenset({"--config"}),
    config_flag="config",
    config_signs=frozenset({"data_path", "results_dir", "frame_interval", "local_batch_size", "extras"}),
)
