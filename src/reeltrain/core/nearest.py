"""Finds the setting that a user meant. A key that only looks alike, such as stg for cfg, is never offered."""

import re
from collections.abc import Collection, Iterable
from itertools import zip_longest

# What other trainers and ComfyUI call our keys. A dotted name counts only in that section.
_OTHER_NAMES = {
    "out": "output output_dir output_folder save_dir",
    "model.name": "model.path model.id model_path pretrained_model_name_or_path name_or_path",
    "model.quantize": "fp8 fp8_base int8 nf4 quantization",
    "data.path": "data.dir data.folder dataset dataset_path data_dir",
    "data.frames": "num_frames target_frames video_length data.length",
    "data.resolution": "data.width data.height data.size",
    "data.repeats": "num_repeats",
    "data.trigger": "trigger_word trigger_phrase",
    "data.held_out": "validation_split val_split",
    "conditioning.text.dropout": "caption_dropout caption_dropout_rate",
    "lora.rank": "lora.dim lora.r network_dim",
    "lora.alpha": "network_alpha",
    "lora.targets": "target_modules",
    "objective.shift": "flow_shift discrete_flow_shift",
    "objective.time_density": "timestep_sampling timestep_type",
    "optimizer.name": "train.optimizer optimizer.type optimizer_type",
    "optimizer.lr": "learning_rate",
    "optimizer.betas": "beta1 beta2 optimizer.momentum",
    "optimizer.weight_decay": "optimizer.decay",
    "optimizer.schedule": "lr_scheduler train.scheduler",
    "optimizer.warmup_steps": "train.warmup lr_warmup_steps",
    "optimizer.clip_norm": "max_grad_norm gradient_clipping grad_clip",
    "train.steps": "max_steps max_train_steps train.iterations",
    "train.epochs": "max_train_epochs num_train_epochs",
    "train.batch_size": "batch accumulation gradient_accumulation gradient_accumulation_steps",
    "train.precision": "mixed_precision dtype",
    "train.recompute": "gradient_checkpointing activation_checkpointing",
    "train.memory_gib": "vram",
    "checkpoint.every": "save_every save_steps save_every_n_steps checkpointing_steps checkpoint.interval",
    "checkpoint.every_epochs": "save_every_n_epochs",
    "sampling.guidance": "cfg cfg_scale guidance_scale",
    "sampling.scheduler": "sampler",
    "validation.every": "sample_every sample_every_n_steps validation.interval",
    "validation.prompts": "sample_prompts",
}
_ALIASES = {name: key for key, names in _OTHER_NAMES.items() for name in names.split()}
_FILLERS = {"to", "of", "n", "num", "use", "enable"}


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())


def _one_slip_apart(first: str, second: str) -> bool:
    """Whether at most one letter is added, missing, wrong or swapped with the next."""
    same = next((at for at, (a, b) in enumerate(zip_longest(first, second)) if a != b), 0)
    a, b = first[same:], second[same:]
    slips = a[1:] == b[1:], a[1:] == b, a == b[1:], a[:2] == b[:2][::-1] and a[2:] == b[2:]
    return first == second or (max(len(first), len(second)) > 2 and any(slips))


def is_misspelt(typed: str, name: str) -> bool:
    """Whether `typed` is `name` with other separators, or with a slip in some of its words."""
    ours, theirs = _words(name), _words(typed)
    by_word = len(ours) == len(theirs) and all(map(_one_slip_apart, ours, theirs))
    return by_word or _one_slip_apart("".join(ours), "".join(theirs))


def did_you_mean(names: Iterable[str]) -> str:
    """Returns " Did you mean A or B?", or "" for no names."""
    listed = " or ".join(names)
    return f" Did you mean {listed}?" if listed else ""


def suggest_setting(typed: str, names: Collection[str]) -> str:
    """Returns " Did you mean X?" if `typed` is a misspelling of one of `names`, or a part of it."""
    return did_you_mean([name for name in names if is_misspelt(typed, name)][:3] or _spelled_out(typed, names))


def _spelled_out(typed: str, names: Collection[str]) -> list[str]:
    """Returns the names that have every word of `typed`, unless they are too many to choose from."""
    wanted = set(_words(typed)) - _FILLERS
    found = [name for name in names if wanted and wanted <= set(_words(name))]
    return found if len(found) <= 3 else []


def meant_keys(typed: str, keys: Collection[str]) -> list[str]:
    """Returns the recipe keys that a dotted name may stand for, which is none if there is no good guess."""
    typed = typed.lower()
    section, _, name = typed.rpartition(".")
    if (alias := _ALIASES.get(typed) or _ALIASES.get(name)) in keys:
        return [str(alias)]
    if misspelt := [key for key in keys if is_misspelt(typed, key) and _same_section(section, key)]:
        return misspelt[:3]
    beside = {key.rpartition(".")[2]: key for key in keys if section and is_misspelt(section, key.rpartition(".")[0])}
    if longer := _spelled_out(name, beside):
        return [beside[found] for found in longer]
    # A name that several sections have, such as dropout, means something else in each.
    elsewhere = [key for key in keys if key.count(".") == 1 and key.endswith(f".{name}")]
    return elsewhere if len(elsewhere) == 1 or not section else []


def _same_section(section: str, key: str) -> bool:
    return not section or is_misspelt(section, key.rpartition(".")[0])
