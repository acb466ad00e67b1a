"""Conversion rules that several trainers share."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reeltrain.core.errors import ReeltrainError
from reeltrain.diffusion.config import PREDICTIONS
from reeltrain.migrate.flags import Draft, Flag, Switch, automatic, copied, ruled
from reeltrain.migrate.settings import TRUTHS, number

BATCH = "Times the process count and the accumulation."
SWAPPING = "Frozen blocks wait in host memory when nothing else fits; `train.swap_blocks` sets how many."
ENCODERS = "The encoders run once, and leave memory before the transformer loads."
HUNYUAN_ENCODERS = (
    "HunyuanVideo 1.5's VAE and encoders are read from folders in diffusers' layout, by default the released ones."
)
CACHE = "Latents and text embeddings are made when needed, and kept in `cache.dir`."
PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "bf16": "bf16", "fp16": "fp16", "fp32": "fp32"}
METRICS = "`metrics.jsonl` has every step."
NO_DROPOUT = "Adapters are trained without dropout."
RUN_NAME = "A run is named after its folder."
FIXED_SEED = "Without it the seed is 0, not random."
NOT_QUANTISED = "The transformer is not quantised, since all of it is trained and model.quantize is for a LoRA."
RECOMPUTE = "`all` when on. Otherwise `auto`, which recomputes only what would not fit."


def accumulation_flag(dashes: str = "--", text: str = "A factor of the batch size.") -> Flag:
    return ruled(f"{dashes}gradient_accumulation_steps", int, 1, "train.batch_size", text)


def put_batch(draft: Draft, word: str, sequence: int = 1) -> None:
    """Sets the batch size. The flag `word` counts the samples in one pass of `sequence` ranks."""
    put_update(draft, word, draft[word], draft["gradient_accumulation_steps"], sequence, "--sp_size")


def put_update(draft: Draft, word: str, each: int, accumulation: int, sequence: int = 1, group_word: str = "") -> None:
    job = draft.job
    if min(each, accumulation) < 1:
        raise ReeltrainError(f"{word} is {each} and gradient_accumulation_steps is {accumulation}. Give 1 or more.")
    if job.ranks is None:
        draft.note(f"The process count is not known, and is taken as {sequence}. If it was higher, give --ranks.")
    job.ranks = ranks = job.ranks or sequence
    if ranks % sequence:
        raise ReeltrainError(
            f"{group_word} {sequence} does not divide the {ranks} processes. Give the count as --ranks."
        )
    if job.accumulation not in (None, accumulation):
        draft.note(f"The launcher's accumulation of {job.accumulation} outranks the script's, as in the original.")
    accumulation = job.accumulation or accumulation
    draft.put("train.batch_size", total := each * ranks // sequence * accumulation)
    if total != each:
        groups = "ranks" if sequence == 1 else "groups of ranks"
        factors = f"{each} x {ranks // sequence} x {accumulation} = {total}"
        draft.note(f"train.batch_size counts a whole update. Batch x {groups} x accumulation is {factors}.")


def put_job(draft: Draft) -> None:
    """Applies the launcher's settings. Call it after the batch size and the optimizer are set."""
    job, ranks = draft.job, draft.job.ranks or 1
    shard = (job.shard_group if job.shard_group and not ranks % job.shard_group else ranks) if job.zero_stage else 1
    optimizer = draft.keys.get("optimizer.name", "adamw")
    if optimizer != "adamw" and (shard > 1 or job.offloads_optimizer):
        draft.note(f"Sharding and offloading are left out, since they work with adamw and not with {optimizer}.")
    elif "model.quantize" in draft.keys and (shard > 1 or job.offloads_optimizer):
        draft.note("Sharding and offloading are left out, since they do not work with model.quantize.")
    elif job.zero_stage or job.offloads_optimizer:
        draft.put("parallel.shard", shard)
        draft.put("parallel.keep_gathered", shard > 1 and job.zero_stage < 3)
        draft.put("parallel.offload_optimizer", job.offloads_optimizer)
    if job.clip_norm:
        if draft.keys.get("optimizer.clip_norm") != job.clip_norm:
            draft.note(f"Gradients are clipped at DeepSpeed's {job.clip_norm}, which outranked the script's setting.")
        draft.put("optimizer.clip_norm", job.clip_norm)
    draft.put("train.compile", job.compiles or None)
    draft.put("train.device", "cpu" if job.cpu_only else None)
    if ranks > 1:
        draft.note(
            f"To train on {ranks} devices of one host: torchrun --nproc-per-node {ranks} -m reeltrain train RECIPE"
        )


def put_recompute(draft: Draft) -> None:
    draft.put("train.recompute", "all" if draft["gradient_checkpointing"] else "auto")


def put_random_windows(draft: Draft) -> None:
    draft.keys |= {"data.window": "random", "cache.latents": False}
    draft.note("cache.latents is false, so that each epoch draws new windows as the original did. True is faster.")


def put_quantize(draft: Draft, kind: str | None) -> None:
    """Sets `model.quantize`. Call it after `lora.rank` is set."""
    if kind and draft.keys.get("lora.rank") == 0:
        draft.note(NOT_QUANTISED)
    else:
        draft.put("model.quantize", kind)


def put_hunyuan_15(draft: Draft, file: str | None, task: str) -> None:
    """Sets the model and its task, which the weights do not reveal."""
    draft.put("model.name", file)
    draft.put("model.config.task_type", task)


def put_saving(draft: Draft, steps: int | None, epochs: int | None) -> None:
    if steps or epochs:
        draft.keys["checkpoint.every"] = steps or None
        draft.put("checkpoint.every_epochs", epochs or None)


def found_file(draft: Draft, word: str) -> Path | None:
    """Finds the config file that a flag names."""
    file = draft[word] and draft.origin.find(draft[word])
    if draft[word] and not file:
        draft.note(
            f"{draft[word]} is not found, so its settings are missing. Put it beside this file and import again."
        )
    return file or None


def inside(folder: str, name: str) -> str:
    """Joins paths as text, so that the folder stays as typed."""
    return name if name.startswith("/") or not folder else f"{folder.rstrip('/')}/{name}"


def names_in(text: str | None) -> list[str]:
    return [name.strip() for name in (text or "").split(",") if name.strip()]


def hub_id(draft: Draft, name: str) -> str:
    """Maps a ModelScope id to the Hugging Face Hub's."""
    if not re.fullmatch(r"(PAI/|iic/VACE)[\w.-]+", name) or os.path.isdir(name):
        return name
    owner, _, model = name.partition("/")
    on_hub = f"{'alibaba-pai' if owner == 'PAI' else 'ali-vilab'}/{model}"
    draft.note(f"ModelScope's {name} is {on_hub} on the Hugging Face Hub.")
    return on_hub


SCHEDULES = {
    "constant": "constant",
    "constant_with_warmup": "constant",
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_restarts": "cosine_restarts",
    "polynomial": "polynomial",
}
_TRACKERS = {"tensorboard": "tensorboard", "wandb": "wandb", "comet_ml": "comet"}
_POLYNOMIAL_END = 1e-7
WEIGHTING_SCHEMES = ("sigma_sqrt", "logit_normal", "mode", "cosmap")


def shared_flags(*, flow: str) -> list[Flag]:
    """Returns the flags inherited from diffusers' examples. `flow` names what turns the flow loss on."""
    return [
        accumulation_flag(),
        ruled("--num_train_epochs", int, 100, "train.epochs", "Unless `--max_train_steps` is given."),
        ruled("--max_train_steps", int, None, "train.steps"),
        copied("--seed", int, None, "train.seed", FIXED_SEED),
        copied("--learning_rate", float, 1e-4, "optimizer.lr"),
        ruled("--scale_lr", Switch, False, "optimizer.scale_lr", "`linear`: the rate times `train.batch_size`."),
        ruled("--lr_scheduler", str, "constant", "optimizer.schedule", choices=tuple(SCHEDULES)),
        ruled("--lr_warmup_steps", int, 500, "optimizer.warmup_steps",
              "Counted in updates. The `constant` scheduler has no warm-up; `constant_with_warmup` has."),
        ruled("--use_8bit_adam", Switch, False, "optimizer.name", "`adamw_8bit`, in place of AdamW."),
        ruled("--adam_beta1", float, 0.9, "optimizer.betas"),
        ruled("--adam_beta2", float, 0.999, "optimizer.betas"),
        ruled("--adam_weight_decay", float, 0.01, "optimizer.weight_decay"),
        ruled("--adam_epsilon", float, 1e-8, "optimizer.eps"),
        copied("--max_grad_norm", float, 1.0, "optimizer.clip_norm"),
        ruled("--prediction_type", str, None, "objective.prediction",
              "For DDPM only. It no longer changes the target of a flow.", tuple(PREDICTIONS)),
        ruled("--logit_mean", float, 0.0, "objective.logit_mean",
              f"With {flow} and `logit_normal`. The sign is turned, since a positive mean meant less noise."),
        ruled("--logit_std", float, 1.0, "objective.logit_std", f"With {flow} and `logit_normal`."),
        ruled("--mode_scale", float, 1.29, "objective.mode_scale", f"With {flow} and `mode`."),
        ruled("--gradient_checkpointing", Switch, False, "train.recompute", RECOMPUTE),
        ruled("--mixed_precision", str, None, "train.precision", "Else the launcher's, else `fp32`.",
              ("no", "fp16", "bf16")),
        copied("--allow_tf32", Switch, False, "train.tf32"),
        copied("--checkpointing_steps", int, 500, "checkpoint.every"),
        ruled("--report_to", str, "tensorboard", "tracking.trackers", "None unless it is given."),
        ruled("--logging_dir", str, "logs", "tracking.dir", "With `--report_to`: inside the output folder."),
        automatic("--cache_dir", "Models are downloaded to the Hugging Face cache, which `HF_HOME` moves."),
        automatic("--local_rank", "Each process learns its rank from the launcher."),
    ]  # fmt: skip


def put_run(draft: Draft) -> None:
    if draft["max_train_steps"] is None:
        draft.put("train.epochs", draft["num_train_epochs"])
    draft.put("train.steps", draft["max_train_steps"])
    precision = draft["mixed_precision"] or draft.job.precision or "no"
    draft.put("train.precision", "fp32" if precision == "no" else precision)
    put_recompute(draft)
    draft.keys["checkpoint.keep"] = draft["checkpoints_total_limit"]


def put_adam(draft: Draft, name: str) -> None:
    draft.keys |= {"optimizer.name": name, "optimizer.betas": [draft["adam_beta1"], draft["adam_beta2"]]}
    draft.copy("optimizer", weight_decay="adam_weight_decay", eps="adam_epsilon")


def put_schedule(draft: Draft) -> None:
    scheduler, rate = draft["lr_scheduler"], draft["learning_rate"]
    draft.put("optimizer.schedule", SCHEDULES[scheduler])
    draft.put("optimizer.warmup_steps", 0 if scheduler == "constant" else draft["lr_warmup_steps"])
    if scheduler == "polynomial" and rate > _POLYNOMIAL_END:
        draft.put("optimizer.final_lr_ratio", float(f"{_POLYNOMIAL_END / rate:.6g}"))
    draft.put("optimizer.scale_lr", "linear" if draft["scale_lr"] else "none")


def put_prediction(draft: Draft, default: str | None) -> None:
    draft.put("objective.prediction", PREDICTIONS.get(draft["prediction_type"], default))


def put_flow_times(draft: Draft, *, is_uniform: bool = False) -> None:
    scheme = draft["weighting_scheme"]
    if is_uniform and scheme in ("logit_normal", "mode"):
        scheme = "none"
    draft.put("objective.time_density", scheme if scheme in ("logit_normal", "mode") else "uniform")
    draft.put("objective.weighting", scheme if scheme in ("sigma_sqrt", "cosmap") else "none")
    if scheme == "logit_normal":
        draft.keys |= {"objective.logit_mean": 0.0 - draft["logit_mean"], "objective.logit_std": draft["logit_std"]}
        if draft["logit_mean"]:
            draft.note("--logit_mean changes its sign, since a positive mean meant less noise and here means more.")
    elif scheme == "mode":
        draft.copy("objective", mode_scale="mode_scale")


def shifted_time(share: float, shift: float) -> float:
    """Returns the time at `share` of a table of shifted flow times that starts at pure noise."""
    return shift * (1 - share) / (1 + (shift - 1) * (1 - share))


def add_tracker(draft: Draft, tracker: str, project: str | None = None) -> None:
    draft.put("tracking.project", project)
    draft.keys.setdefault("tracking.trackers", []).append(tracker)
    draft.note(f'The tracker needs its package: pip install ".[{tracker}]" in the clone.')


def put_trackers(draft: Draft) -> str | None:
    named = draft.given_or("report_to", "none", "needs a package that may be missing")
    if tracker := _TRACKERS.get(named):
        add_tracker(draft, tracker)
    elif named.lower() != "none":
        draft.note(f"--report_to {named} is left out. Set tracking.trackers to any of tensorboard, wandb and comet.")
    if tracker and draft.has("logging_dir"):
        draft.put("tracking.dir", inside(draft["output_dir"], draft["logging_dir"]))
    return tracker


def old_checkpoint(draft: Draft, key: str) -> str | None:
    """Returns the path for `--resume_from_checkpoint`. A bare name is inside the output folder."""
    named = draft["resume_from_checkpoint"]
    if named == "latest":
        draft.note(
            "--resume_from_checkpoint latest is automatic for reeltrain's own checkpoints. To go on from one of the "
            f"original's, name it in {key}."
        )
    elif named:
        draft.note(f"--resume_from_checkpoint becomes {key}. The optimizer and the step count start anew.")
        return named if "/" in named.rstrip("/") else inside(draft["output_dir"], named)
    return None


_OPTIMIZERS = {
    r"adamw?(_optimi)?|offload": "adamw",
    r"(paged)?adamw?8(bit)?(kahan)?": "adamw_8bit",
    r"prodigy(8bit)?": "prodigy",
    r"came": "came",
}
_ADAM_LIKE = re.compile(r"(stable|paged)?(adam|ademamix)w?(\d+bit)?|adafactor")
_PRODIGY_SWITCHES = {
    "decouple": "decouple",
    "weight_decouple": "decouple",
    "use_bias_correction": "bias_correction",
    "bias_correction": "bias_correction",
    "safeguard_warmup": "safeguard_warmup",
}
OPTIMIZER_KINDS = "Adam, AdamW, their 8-bit forms, Prodigy or CAME. Any other becomes AdamW, with a note."
OPTIMIZER_KEYS = "optimizer.betas optimizer.weight_decay optimizer.eps"


def put_named_optimizer(draft: Draft, named: str, rate: float | None, arguments: Mapping[str, Any]) -> None:
    """Converts an optimizer's name and keyword arguments, keeping its library's defaults."""
    kind = named.rpartition(".")[2].lower()
    name = next((name for pattern, name in _OPTIMIZERS.items() if re.fullmatch(pattern, kind)), None)
    if name is None:
        _put_fallback_optimizer(draft, named, rate, arguments)
        return
    is_adamw = "adamw" in kind or kind == "offload"
    keys: dict[str, Any] = {"name": name, "lr": rate, "weight_decay": 0.01 if is_adamw else 0.0}
    keys |= {"betas": [0.9, 0.99], "eps": 1e-6} if kind == "adamw_optimi" else {}
    keys |= {"bias_correction": False, "safeguard_warmup": False} if name == "prodigy" else {}
    for word, value in arguments.items():
        if word == "betas":
            betas = _numbers(word, value, 3 if name == "came" else 2)
            keys |= {"betas": betas[:2], "beta3": betas[2] if betas[2:] else None}
        elif word == "weight_decay" or (word == "eps" and name != "came") or (word, name) == ("beta3", "prodigy"):
            [keys[word]] = _numbers(word, value, 1)
        elif word in _PRODIGY_SWITCHES and name == "prodigy" and str(value).lower() in TRUTHS:
            keys[_PRODIGY_SWITCHES[word]] = TRUTHS[str(value).lower()]
        else:
            draft.note(f"The optimizer's {word} has no counterpart, and is left out.")
    for key, value in keys.items():
        draft.put(f"optimizer.{key}", value)
    if name.startswith("adamw") and not is_adamw and keys["weight_decay"]:
        draft.note(f"{named} becomes {name}, whose weight decay is decoupled from the gradient.")


def _put_fallback_optimizer(draft: Draft, named: str, rate: float | None, arguments: Mapping[str, Any]) -> None:
    """Falls back to AdamW. The learning rate carries over only from Adam-like optimizers."""
    name = "adamw_8bit" if "8bit" in named.lower() else "adamw"
    keeps_rate = _ADAM_LIKE.fullmatch(named.rpartition(".")[2].lower()) and rate and rate <= 1e-3
    draft.put("optimizer.name", name)
    draft.put("optimizer.lr", rate if keeps_rate else None)
    draft.note(
        f"The optimizer {named} has no counterpart, and becomes {name} at "
        + ("the same learning rate." if keeps_rate else "reeltrain's default learning rate.")
        + f" Left out with it: {', '.join(arguments)}." * bool(arguments)
    )


def _numbers(word: str, value: Any, count: int) -> list[float]:
    texts = value if isinstance(value, list) else str(value).strip("()[] ").split(",")
    found = [number(str(text), whole=False) for text in texts]
    if len(found) != count or None in found:
        wanted = "a number" if count == 1 else f"{count} numbers"
        raise ReeltrainError(f"the optimizer's {word} cannot be {value!s:.60}. Give {wanted}.")
    return [entry or 0.0 for entry in found]
