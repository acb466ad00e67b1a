"""The settings of accelerate, as flags or a YAML file, and DeepSpeed's JSON."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reeltrain.errors import ReeltrainError
from reeltrain.migrate.job import Job
from reeltrain.migrate.named_files import NamedFiles
from reeltrain.migrate.settings import number
from reeltrain.recipe.parsing import parse_yaml
from reeltrain.recipe.trees import flatten
from reeltrain.textfile import read_text

Options = dict[str, str]

_MAX_BYTES = 1 << 20
_TRUE = ("true", "yes", "on", "1")
_PRECISIONS = {"no": "fp32", "false": "fp32", "fp16": "fp16", "bf16": "bf16"}
_OFFLOADED = ("cpu", "nvme")
# FSDP's strategies, by name or number, as ZeRO's stages. FSDP2 has only true and false.
_FSDP_STAGES = {"shard_grad_op": 2, "2": 2, "false": 2, "no_shard": 0, "3": 0, "hybrid_shard_zero2": 2, "5": 2}
_HYBRID = ("hybrid_shard", "hybrid_shard_zero2", "4", "5")


def read_small_text(file: Path) -> str:
    if file.is_file() and file.stat().st_size > _MAX_BYTES:
        raise ReeltrainError(f"{file} is over {_MAX_BYTES >> 20} MiB, too large for a script or a config. Name one.")
    return read_text(file)


def read_launch_config(file: Path) -> Options:
    """Either kind of file, with dotted keys and values as text."""
    text = read_small_text(file)
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        if text.lstrip().startswith("{") or file.suffix.lower() == ".json":
            raise ReeltrainError(f"{file} is not valid JSON: {error}. Correct it.") from None
        values = parse_yaml(text, str(file))
    flat = flatten(values) if isinstance(values, dict) else {}
    if not is_launch_config(flat):
        raise ReeltrainError(f"{file} is not a config of accelerate or DeepSpeed. Name the one that the run used.")
    return {key: str(value) for key, value in flat.items() if value is not None}


def is_launch_config(keys: Mapping[str, Any]) -> bool:
    of_deepspeed = ("zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu", "bf16", "fp16")
    return is_accelerate_config(keys) or any(key.partition(".")[0] in of_deepspeed for key in keys)


def is_accelerate_config(keys: Mapping[str, Any]) -> bool:
    return any(key in keys for key in ("distributed_type", "compute_environment", "num_processes"))


def count_in(text: str | None) -> int | None:
    """None for `auto`, and for a value that could not be worked out."""
    count = number(text or "", whole=True)
    return int(count) if count and count > 0 else None


def accelerate_job(flags: Options, stored: Options, files: NamedFiles, file: Path | None, notes: list[str]) -> Job:
    """Takes the flags that it knows out of `flags`. They outrank the config, whose keys have the same names."""
    keys = {key.rpartition(".")[2]: value for key, value in stored.items()}

    def exact(name: str) -> str:
        return flags.pop(name, keys.get(name, ""))

    def word(name: str) -> str:
        return exact(name).lower()

    kind, listed, ranks = word("distributed_type"), word("gpu_ids"), word("num_processes")
    job = Job(
        ranks=count_in(ranks) if ranks or not listed[:1].isdecimal() else len(listed.split(",")),
        precision=_PRECISIONS.get(precision := word("mixed_precision")),
        accumulation=count_in(word("gradient_accumulation_steps")),
        compiles=word("dynamo_backend") not in ("", "no"),
        cpu_only=word("cpu") in _TRUE or word("use_cpu") in _TRUE,
    )
    if precision and not job.precision:
        notes.append(f"The launcher's mixed_precision of {precision} is left out. train.precision has fp16 and bf16.")
    machines = count_in(word("num_machines"))
    flags.pop("multi_gpu", None)  # the count says it
    if word("use_fsdp") in _TRUE or kind == "fsdp":
        strategy = word("fsdp_sharding_strategy") or word("fsdp_reshard_after_forward")
        job.zero_stage = _FSDP_STAGES.get(strategy, 3)
        job.shard_group = job.ranks // machines if job.ranks and machines and strategy in _HYBRID else None
        job.offloads_optimizer = word("fsdp_offload_params") in _TRUE
    elif word("use_deepspeed") in _TRUE or kind == "deepspeed":
        own = {
            "zero_optimization.stage": word("zero_stage") or "2",
            "zero_optimization.offload_optimizer.device": word("offload_optimizer_device"),
            "zero_optimization.offload_param.device": word("offload_param_device"),
            "gradient_clipping": word("gradient_clipping"),
        }
        named = exact("deepspeed_config_file")
        if found := named and files.find(named, *filter(None, [file])):
            # accelerate fills in what DeepSpeed's file leaves on auto.
            settings = {"zero_optimization.stage": "0"} | read_launch_config(found)
            own |= {key: value for key, value in settings.items() if value != "auto"}
        elif named:
            notes.append(f"{named} is not found, so ZeRO stage 2 is assumed. Put it beside the script.")
        deepspeed_job(job, own, notes)
    elif kind not in ("", "no", "false") and not kind.startswith("multi_"):
        notes.append(f"distributed_type {kind} has no counterpart. The ranks are plain replicas.")
    elif "zero_stage" in keys or "deepspeed_config_file" in keys:
        notes.append("deepspeed_config is left out, since distributed_type is not DEEPSPEED.")
    return job


def deepspeed_job(job: Job, config: Options, notes: list[str]) -> None:
    def word(key: str) -> str:
        return config.get(key, "").lower()

    def offloads(part: str) -> bool:
        return word(f"zero_optimization.offload_{part}.device") in _OFFLOADED

    for key in ("zero_optimization.stage", "gradient_accumulation_steps", "gradient_clipping"):
        if word(key) not in ("", "auto", "none") and number(word(key), whole=False) is None:
            notes.append(f"DeepSpeed's {key} is {config[key]}, which is not a number, and is left out.")
    job.zero_stage = count_in(word("zero_optimization.stage")) or 0
    group = count_in(word("zero_optimization.zero_hpz_partition_size"))
    job.shard_group = group if group != 1 else None
    job.offloads_optimizer = (
        offloads("optimizer") or offloads("param") or word("zero_optimization.cpu_offload") in _TRUE
    )
    job.accumulation = count_in(word("gradient_accumulation_steps")) or job.accumulation
    job.clip_norm = number(word("gradient_clipping"), whole=False) or None
    job.precision = job.precision or next((name for name in ("bf16", "fp16") if word(f"{name}.enabled") in _TRUE), None)
    if "nvme" in config.values():
        notes.append("DeepSpeed's offloading to NVMe becomes offloading to host memory.")
    if own := [part for part in ("optimizer", "scheduler") if f"{part}.type" in config]:
        notes.append(f"DeepSpeed's own {' and '.join(own)} settings are left out. The script's flags decide those.")
