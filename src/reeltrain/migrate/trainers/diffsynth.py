"""DiffSynth-Studio's Wan trainer, with the flags of its multi-view fork."""

import posixpath

from reeltrain.core.errors import ReeltrainError
from reeltrain.migrate.flags import Draft, ForeignScript, Switch, automatic, copied, lacking, refused, ruled
from reeltrain.migrate.refusals import CONTROL, refusal
from reeltrain.migrate.trainers import common, multiview
from reeltrain.migrate.trainers.common import ENCODERS, SWAPPING, names_in
from reeltrain.migrate.trainers.diffsynth_models import put_model

_SHIFT = 5.0
_EXPERT_BOUNDARIES = (0.875, 0.9)
_TABLE_ERROR = 0.002  # the boundaries were fractions of a table of 1,000 times, typed to three places
_LORA = "With `--lora_base_model`."
_TIMES = "A share of the table of times, which starts at pure noise."
_TEMPLATES = "It is for a template model, a network beside the transformer, which reeltrain does not train."
_SWANLAB = "`report.html` has the curves. `tracking.trackers` takes tensorboard, wandb and comet."
_FRAMES = ("input_image", "end_image")
# Per control model: the inputs for the control video, the references, and any others.
_CONTROL_INPUTS = {
    "vace": ("vace_video", "vace_reference_image", "vace_video_mask"),
    "control": ("control_video", "reference_image"),
}
_OPTIMIZERS = {
    "adamw": "adamw",
    "adam": "adamw",
    "adamw8bit": "adamw_8bit",
    "adam8bit": "adamw_8bit",
    "prodigy": "prodigy",
    "came": "came",
}
# What the first of two stages writes into its cache. The second stage's own flags change none of it.
_CLIPS = ("dataset_base_path", "dataset_metadata_path", "height", "width", "max_pixels", "num_frames")
_INPUTS = ("extra_inputs", "min_timestep_boundary", "max_timestep_boundary", "tokenizer_path")

_FLAGS = [
    ruled("--task", str, "sft", "", "`sft`, or its two stages. For distillation, see `method.kind`."),
    ruled("--dataset_base_path", str, "", "data.root data.path", "The path itself where there is no metadata path."),
    ruled("--dataset_metadata_path", str, None, "data.path"),
    automatic("--data_file_keys", "Columns are recognised by name. `data.columns.path` names another."),
    copied("--dataset_repeat", int, 1, "data.repeats"),
    copied("--num_frames", int, 81, "data.frames"),
    ruled("--height", int, None, "data.resolution", "With `--width`."),
    ruled("--width", int, None, "data.resolution", "With `--height`."),
    ruled("--max_pixels", int, 1024 * 1024, "data.max_pixels",
          "Without `--height` and `--width`. 720 x 1280 in the fork."),
    copied("--dataset_num_workers", int, None, "data.workers"),
    ruled("--model_paths", str, None, "model.name model.text_encoder model.vae", "Each file is told by its name."),
    ruled("--model_id_with_origin_paths", str, None, "model.name model.expert",
          "An id is a hub id; `PAI/` becomes `alibaba-pai/`."),
    copied("--tokenizer_path", str, None, "model.tokenizer"),
    refused("--audio_processor_path", "It is for S2V, which is driven by speech, and reeltrain does not load that."),
    refused("--framewise_decoding", "It is for Wan-Dancer, which reeltrain does not load.", Switch),
    refused("--template_model_id_or_path", _TEMPLATES),
    refused("--enable_lora_hot_loading", _TEMPLATES, Switch),
    ruled("--fp8_models", str, None, "model.quantize", "`fp8`, if it names the transformer of a LoRA."),
    ruled("--quant_options", str, None, "model.quantize",
          "The nearest of `fp8`, `int8` and `nf4`, for the transformer."),
    automatic("--offload_models", ENCODERS),
    automatic("--initialize_model_on_cpu", "Weights are read one tensor at a time, into their place.", Switch),
    automatic("--enable_model_cpu_offload", SWAPPING, Switch),
    automatic("--cpu_offload_split_threshold", SWAPPING),
    ruled("--enable_optimizer_cpu_offload", Switch, False, "parallel.offload_optimizer"),
    ruled("--resume_from_checkpoint", str, None, "lora.init_from model.transformer",
          "A file of weights. In the fork it is true or false, and reeltrain resumes without being asked."),
    copied("--output_path", str, "./models", "out", "By default `./checkpoints` in the fork."),
    automatic("--remove_prefix_in_ckpt", "Saved names have no prefix. `export` writes each tool's names."),
    ruled("--trainable_models", str, None, "lora.rank train.weights",
          "Without a LoRA: `dit`, or `vace` for its branch."),
    ruled("--lora_base_model", str, None, "lora.rank", "`dit`, or `vace` for its side branch."),
    ruled("--lora_rank", int, 32, "lora.rank lora.alpha", _LORA),
    ruled("--lora_target_modules", str, "q,k,v,o,ffn.0,ffn.2", "lora.targets", _LORA),
    ruled("--lora_checkpoint", str, None, "lora.init_from", _LORA),
    ruled("--preset_lora_path", str, None, "model.loras", "A frozen LoRA, which is merged in before training."),
    automatic("--preset_lora_model", "Only the transformer takes a LoRA."),
    ruled(
        "--extra_inputs",
        str,
        None,
        "conditioning.first_frame conditioning.references conditioning.control_video",
        "`input_image` and `end_image` are the first and last frames, and `cropped_images` references. VACE and Fun "
        "control models take their own inputs. No other is taken.",
    ),
    *(
        ruled(
            f"--input_contains_{name}", Switch, False, "conditioning.first_frame", f"The older `--extra_inputs {name}`."
        )
        for name in _FRAMES
    ),
    ruled("--min_timestep_boundary", float, 0.0, "objective.time_range", _TIMES),
    ruled("--max_timestep_boundary", float, 1.0, "objective.time_range", _TIMES),
    copied("--learning_rate", float, 1e-4, "optimizer.lr"),
    copied("--weight_decay", float, 0.01, "optimizer.weight_decay"),
    copied("--num_epochs", int, 1, "train.epochs"),
    ruled("--customized_optimizer", str, "torch.optim.AdamW", "optimizer.name",
          "Adam, AdamW, their 8-bit forms, Prodigy or CAME."),
    common.accumulation_flag(),
    ruled("--use_gradient_checkpointing_offload", Switch, False, "train.recompute", "`offload`, and otherwise `all`."),
    automatic("--use_gradient_checkpointing", "The recipe always recomputes, as the original did.", Switch),
    automatic("--find_unused_parameters", "Every trained weight takes part in every pass.", Switch),
    ruled("--save_steps", int, None, "checkpoint.every",
          "Counted in updates. Without it, each epoch; 250 for the fork."),
    ruled("--enable_tensorboard_log", Switch, False, "tracking.trackers"),
    ruled("--enable_wandb_log", Switch, False, "tracking.trackers"),
    ruled("--wandb_project", str, "DiffSynth-Studio", "tracking.project", "With `--enable_wandb_log`."),
    lacking("--enable_swanlab_log", _SWANLAB, Switch),
    lacking("--swanlab_project", _SWANLAB),
    automatic("--enable_csv_log", common.METRICS, Switch),
    *multiview.FLAGS,
]  # fmt: skip


def _recognise(draft: Draft) -> None:
    task = draft["task"]
    if task not in ("sft", "sft:train"):
        remedy = " Give its value with --variable." * ("$" in task)
        raise ReeltrainError(f"--task {task} is not converted; only sft and sft:train, plain fine-tuning, are.{remedy}")
    if not draft.has("dataset_metadata_path") and (task == "sft:train" or draft.origin.encodings):
        _join_stages(draft)
    if multiview.is_fork(draft):
        draft.defaults |= multiview.DEFAULTS
        draft.note("The flags are those of the multi-view fork, so its defaults fill in the rest.")


def _join_stages(draft: Draft) -> None:
    """Takes the clips from the first stage's command, since the second reads only cached latents."""
    cache, stages = draft.settings.pop("dataset_base_path", ""), draft.origin.encodings
    if not stages:
        draft.note(
            f"{cache} holds DiffSynth's cached latents, and reeltrain needs the clips. Put the command with --task "
            "sft:data_process before this one, and import again."
        )
        return
    folder, default = posixpath.normpath(cache), draft.defaults["output_path"]
    writers = [stage for stage in stages if posixpath.normpath(stage.get("output_path", default)) == folder]
    if not writers:
        draft.note(f"No data_process command writes {cache}, so the last one before the training is taken for it.")
    draft.encoding = first = (writers or stages)[-1]
    for word in _CLIPS:
        draft.settings.pop(word, None)
    draft.settings |= {word: first[word] for word in (*_CLIPS, *_INPUTS) if word in first}
    # The cache holds a file for each repeat.
    draft.settings["dataset_repeat"] = draft["dataset_repeat"] * first.get("dataset_repeat", 1)
    draft.note("The two stages become one recipe, with the clips of the first. reeltrain fills its cache by itself.")


def _put_data(draft: Draft) -> None:
    base, manifest = draft["base_path"] or draft["dataset_base_path"], draft["dataset_metadata_path"]
    draft.put("data.path", manifest or base or None)
    draft.put("data.root", manifest and (base or "."))
    if draft.has("height") and draft.has("width"):
        draft.put("data.resolution", [draft["height"], draft["width"]])
    else:
        draft.copy("data", max_pixels="max_pixels")
    draft.put("conditioning.text.dropout", 0.0)
    inputs = names_in(draft["extra_inputs"]) + [name for name in _FRAMES if draft[f"input_contains_{name}"]]
    controls = _CONTROL_INPUTS.get(draft.found["control"], ())
    if others := [name for name in inputs if name not in (*_FRAMES, *multiview.INPUTS, *controls)]:
        raise ReeltrainError(refusal(f"{', '.join(others)} in --extra_inputs", CONTROL))
    if set(_FRAMES) & set(inputs):
        draft.put("conditioning.first_frame.last", 1.0 if "end_image" in inputs else 0.0)
    if controls:
        _put_controls(draft, *(name in inputs for name in controls[:2]))
    if multiview.is_multiview(draft):
        multiview.put_clips(draft)
    else:
        draft.keys |= {"data.stride": 1, "data.window": "first"}


def _put_controls(draft: Draft, has_video: bool, has_references: bool) -> None:
    """DiffSynth never drops an input at random, so each dropout is 0 or 1."""
    draft.put("conditioning.control_video.dropout", float(not has_video))
    for name, is_given in (
        ("references", has_references),
        ("first_frame", "conditioning.first_frame.last" in draft.keys),
    ):
        draft.keys |= {f"conditioning.{name}.dropout": 0.0} if is_given else {f"conditioning.{name}": False}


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
    time = common.shifted_time(share, _SHIFT)
    return next((edge for edge in _EXPERT_BOUNDARIES if abs(edge - time) < _TABLE_ERROR), round(time, 6))


def _put_training(draft: Draft) -> None:
    draft.put("model.loras", [draft["preset_lora_path"]] if draft["preset_lora_path"] else None)
    draft.keys |= {
        "optimizer.warmup_steps": 0,
        "optimizer.clip_norm": None,
        "train.precision": "bf16",
        "train.recompute": "offload" if draft["use_gradient_checkpointing_offload"] else "all",
    }
    common.put_batch(draft, "batch_size")
    draft.job.offloads_optimizer |= draft["enable_optimizer_cpu_offload"]
    named = draft["customized_optimizer"]
    kind = named.rpartition(".")[2].lower().removeprefix("paged")
    if kind not in _OPTIMIZERS:
        raise ReeltrainError(
            f"--customized_optimizer {named} has no counterpart. Give AdamW, AdamW8bit, Prodigy or CAME."
        )
    draft.put("optimizer.name", _OPTIMIZERS[kind])
    if kind in ("adam", "adam8bit") and draft["weight_decay"]:
        draft.note(f"{named} becomes {_OPTIMIZERS[kind]}, whose weight decay is decoupled from the gradient.")


def _put_outputs(draft: Draft) -> None:
    is_fork = multiview.is_fork(draft)
    steps = (
        draft.given_or("save_steps", 250, "would spend much of the run on saving") if is_fork else draft["save_steps"]
    )
    draft.keys |= {"checkpoint.every": steps, "checkpoint.keep": max(draft["max_checkpoints_to_keep"], 0) or None}
    draft.put("checkpoint.every_epochs", draft["save_epoches"] if is_fork or steps is None else None)
    for tracker in ("tensorboard", "wandb"):
        if draft[f"enable_{tracker}_log"]:
            common.add_tracker(draft, tracker, draft["wandb_project"] if tracker == "wandb" else None)


DIFFSYNTH = ForeignScript(
    "DiffSynth",
    "train.py",
    _FLAGS,
    [put_model, _put_data, _put_objective, _put_training, _put_outputs, multiview.put_validation, common.put_job],
    signs=frozenset(
        {
            "--dataset_base_path",
            "--dataset_metadata_path",
            "--model_paths",
            "--model_id_with_origin_paths",
            "--trainable_models",
            "--lora_base_model",
            "--train_yaml",
        }
    ),
    recognise=_recognise,
    config_flag="train_yaml",
    config_signs=frozenset({"train_args", "dataset_args", "debug_infer"}),
)
