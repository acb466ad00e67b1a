"""VideoX-Fun's trainers for Wan. They descend from EasyAnimate's, and keep most of its flags."""

import math
import re
from collections.abc import Collection
from pathlib import PurePosixPath

from reeltrain.core.errors import ReeltrainError
from reeltrain.migrate.flags import Draft, ForeignScript, Switch, automatic, copied, each, idle, lacking, refused, ruled
from reeltrain.migrate.settings import number, read_small_text
from reeltrain.migrate.trainers import easyanimate
from reeltrain.migrate.trainers.common import names_in, put_flow_times, put_job, put_run, put_schedule
from reeltrain.migrate.trainers.easyanimate import EASYANIMATE
from reeltrain.recipe.parsing import parse_yaml
from reeltrain.recipe.trees import flatten

_SHIFT = 5.0
_FRAME_DROPOUTS = {"i2v": 0.0, "ti2v": 0.5}
_DROPPED = ("--loss_type", "--not_sigma_loss", *(flag.name for flag in easyanimate.V1_FLAGS))

_CHANGED = [
    ruled("--config_path", str, None, "objective.shift", "The shift of its `scheduler_kwargs`, or else 5."),
    copied("--tokenizer_max_length", int, 512, "model.text_length"),
    ruled("--train_mode", str, "normal", "conditioning.first_frame",
          "`i2v` gives the first frame, and `ti2v` gives it half of the time. `inpaint` and `control` are refused."),
    ruled("--uniform_sampling", Switch, False, "objective.stratify",
          "It outranks the density of `--weighting_scheme`."),
    idle("--snr_loss", kind=Switch),
    automatic("--train_sampling_steps", "Every time that the model serves is trained."),
]  # fmt: skip
_ADDED = [
    ruled("--boundary_type", str, "low", "model.expert", "For Wan 2.2 A14B.", ("full", "low", "high")),
    ruled("--target_name", str, None, "lora.targets", "Without it, every linear layer."),
    ruled("--use_peft_lora", Switch, False, "lora.targets", "Targets are then whole parts of a name, not any text."),
    refused("--lora_skip_name", "`lora.targets` only chooses layers. List the others in `--target_name` instead."),
    ruled("--fix_sample_size", list, None, "data.resolution", "With `--enable_bucket`. It outranks the other sizes."),
    automatic("--auto_tile_batch_size", "A pass is filled with different samples, up to a budget of tokens.", Switch),
    automatic("--use_fsdp", "The launcher's config decides the `parallel` settings.", Switch),
]
_DMD = [
    ruled("--denoising_step_indices_list", list, ["1000", "750", "500", "250"], "method.steps method.kind",
          "train_distill.py and train_distill_lora.py become `dmd`. The steps must be evenly spaced."),
    ruled("--real_guidance_scale", float, 6.0, "method.guidance"),
    ruled("--gen_update_interval", int, 5, "method.critic_updates", "It divides the counts of steps and epochs."),
    ruled("--learning_rate_critic", float, 1e-4, "method.critic_lr_ratio", "Over `--learning_rate`."),
    lacking("--fake_guidance_scale", "The critic is not guided, as at 0."),
    lacking("--randomize_step_indices", "The noise levels are always those of `method.steps`.", Switch),
    *each(refused, "--", "generator_transformer_path fake_score_transformer_path",
          "With `method.kind=dmd`, the student and the critic start from the teacher's weights."),
]  # fmt: skip
_DMD_SCRIPTS = ("train_distill.py", "train_distill_lora.py")
_IDLE_IN_DMD = """noise_offset input_perturbation noise_share_in_frames motion_sub_loss weighting_scheme
    train_text_encoder initial_grad_norm_ratio abnormal_norm_clip_start""".split()  # noqa: SIM905
_COUNTS = ("train.steps", "train.epochs", "checkpoint.every", "validation.every", "validation.every_epochs")


def is_dmd(script: str, words: Collection[str]) -> bool:
    """Whether this is a DMD trainer, by its name or, if it is renamed, by its flags."""
    return PurePosixPath(script).name in _DMD_SCRIPTS or any(flag.word in words for flag in _DMD)


def _recognise(draft: Draft) -> None:
    if not is_dmd(draft.origin.script, draft.settings):
        return
    is_text = draft["train_mode"] == "normal"
    for word in filter(draft.has, [*_IDLE_IN_DMD, *["video_sample_stride", "video_repeat"] * is_text]):
        del draft.settings[word]
        draft.note(f"--{word} is left out, since it did nothing in this distillation.")
    if draft.settings.pop("resume_from_checkpoint", None):  # as model.transformer, it would replace the teacher
        draft.note("--resume_from_checkpoint is left out. A distillation resumes only from reeltrain's checkpoints.")
    if is_text:
        draft.defaults |= {"enable_bucket": True, "video_sample_stride": 1, "video_repeat": 1}
        draft.note(
            "The original read only the captions, and drew each aspect ratio at random. Here a row that names a clip "
            "needs it, and takes its shape. Rows of text alone are 16:9, unless data.resolution is a height and width."
        )


def _put_dmd(draft: Draft) -> None:
    if not is_dmd(draft.origin.script, draft.settings):
        return
    listed, interval = draft["denoising_step_indices_list"], draft["gen_update_interval"]
    even = [round(1000 * left / len(listed)) for left in range(len(listed), 0, -1)]
    if any(abs((number(text, whole=True) or math.inf) - own) > 1 for text, own in zip(listed, even, strict=True)):
        raise ReeltrainError(
            "method.kind=dmd spaces its steps evenly before the shift, and --denoising_step_indices_list does not. "
            f"Give {' '.join(map(str, even))}."
        )
    rate = draft["learning_rate"] * (draft.keys["train.batch_size"] if draft["scale_lr"] else 1)
    if interval < 1 or rate <= 0:
        raise ReeltrainError("--gen_update_interval and --learning_rate must be above 0. Correct them.")
    draft.keys |= {"method.kind": "dmd", "method.steps": len(listed), "method.critic_updates": interval}
    draft.put("method.critic_lr_ratio", float(f"{draft['learning_rate_critic'] / rate:.6g}"))
    draft.copy("method", guidance="real_guidance_scale", negative_prompt="negative_prompt")
    draft.keys |= {key: math.ceil(draft.keys[key] / interval) for key in _COUNTS if key in draft.keys}
    if interval > 1:
        draft.note(f"A step here is {interval} of the original's, so counts of steps and epochs are divided by that.")
    for key in ("initial_ratio", "decay_steps", "damp_spikes"):  # these scripts clip at a fixed norm
        draft.keys.pop(f"optimizer.clip_{key}", None)
    del draft.keys["conditioning.text.dropout"]
    if "model.expert" in draft.keys:
        draft.note("The expert is distilled on the steps that it serves. The original ran it on all of them.")


def _put_targets(draft: Draft) -> None:
    if draft.keys["lora.rank"] and (targets := names_in(draft["target_name"])):
        draft.put("lora.targets", targets if draft["use_peft_lora"] else [f"*{name}*" for name in targets])


def _put_first_frame(draft: Draft) -> None:
    mode = draft["train_mode"]
    if mode in _FRAME_DROPOUTS:
        draft.put("conditioning.first_frame.dropout", _FRAME_DROPOUTS[mode])
    elif mode != "normal":
        raise ReeltrainError(
            f"--train_mode {mode} is not converted. With inpaint, Wan learns to fill random masks, and here it can be "
            "given only the first and the last frame. To train it as image to video, give --train_mode i2v."
        )


def _put_expert(draft: Draft) -> None:
    name = PurePosixPath(draft.keys.get("model.name", "")).name.lower()
    is_single = re.search(r"(?<!\d)5b|2[._]1", f"{name} {PurePosixPath(draft['config_path'] or '').name}")
    is_named = draft.has("boundary_type") and draft["boundary_type"] != "full"
    if "a14b" in name or (not is_single and (is_named or "wan2.2" in draft.origin.script)):
        draft.put("model.expert", "high" if draft["boundary_type"] == "high" else "low")
        if draft["boundary_type"] == "full" or not draft["uniform_sampling"]:
            draft.note("The expert trains on the times that it serves. With these flags the original drew from all.")
    elif is_named:
        draft.note(f"--boundary_type {draft['boundary_type']} is left out: the model has one expert, for all times.")


def _put_objective(draft: Draft) -> None:
    draft.keys |= {"objective.kind": "flow", "objective.shift": _shift(draft)}
    put_flow_times(draft, is_uniform=draft["uniform_sampling"])
    draft.copy("objective", stratify="uniform_sampling")


def _shift(draft: Draft) -> float:
    named = draft["config_path"]
    file = named and draft.origin.find(named)
    tree = parse_yaml(read_small_text(file), str(file)) if file else None
    shift = number(str(flatten(tree).get("scheduler_kwargs.shift")), whole=False) if isinstance(tree, dict) else None
    if shift is None:
        draft.note(f"{named or 'The config'} is not found, or gives no shift. objective.shift is taken as {_SHIFT}.")
    return _SHIFT if shift is None else shift


def _put_data(draft: Draft) -> None:
    easyanimate.put_clips(draft)
    if not (draft["enable_bucket"] and draft["fix_sample_size"]):
        easyanimate.put_sizes(draft)
        return
    sides = [number(side, whole=True) for side in draft["fix_sample_size"]]
    if len(sides) != 2 or None in sides:
        raise ReeltrainError("--fix_sample_size is not a height and a width. Give two whole numbers.")
    draft.put("data.resolution", sides)
    draft.put("data.random_length", 0.1 if draft["random_frame_crop"] else 0.0)
    del draft.keys["data.image_resolution"]


VIDEOX_FUN = ForeignScript(
    "VideoX-Fun",
    "train_lora.py",
    [
        *_CHANGED,
        *_ADDED,
        *_DMD,
        ruled("--negative_prompt", str, None, "method.negative_prompt", "For distillation. By default Wan's own."),
        *(flag for flag in EASYANIMATE.flags if flag.name not in (*_DROPPED, *(own.name for own in _CHANGED))),
    ],
    [
        easyanimate.put_trained,
        _put_targets,
        _put_first_frame,
        _put_expert,
        _put_data,
        _put_objective,
        easyanimate.put_noise,
        easyanimate.put_optimizer,
        put_schedule,
        put_run,
        easyanimate.put_outputs,
        put_job,
        _put_dmd,
    ],
    signs=frozenset(flag.name for flag in (*_ADDED, *_DMD)),
    recognise=_recognise,
    parent=EASYANIMATE,
)
