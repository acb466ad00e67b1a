"""Reads the flags and configs of launchers: accelerate, torchrun, deepspeed and srun."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reeltrain.core.errors import ReeltrainError
from reeltrain.migrate.flags import Job
from reeltrain.migrate.settings import number, options_in, read_small_text
from reeltrain.migrate.shell.words import Word
from reeltrain.recipe.parsing import parse_yaml
from reeltrain.recipe.trees import flatten

Options = dict[str, str]

_TRUE = ("true", "yes", "on", "1")
_PRECISIONS = {"no": "fp32", "false": "fp32", "fp16": "fp16", "bf16": "bf16"}
_OFFLOADED = ("cpu", "nvme")
# FSDP's strategies, by name or number, as ZeRO's stages. FSDP2 has only true and false.
_FSDP_STAGES = {"shard_grad_op": 2, "2": 2, "false": 2, "no_shard": 0, "3": 0, "hybrid_shard_zero2": 2, "5": 2}
_HYBRID = ("hybrid_shard", "hybrid_shard_zero2", "4", "5")


class NamedFiles:
    def __init__(self, script: Path, folder: str, notes: list[str]) -> None:
        """`folder` is the target of the script's `cd`."""
        self._script, self._notes = script.absolute(), notes
        self._folder = os.path.expanduser(folder.replace("\\", "/"))

    def find(self, name: str, *beside: Path) -> Path | None:
        path = Path(os.path.expanduser(name.replace("\\", "/")))
        starts = [Path(), *self._script.parents, *(file.parent for file in beside)]
        places = [start / folder / path for folder in (self._folder, "") for start in starts]
        # A project that was moved keeps its inner layout.
        places += [
            file.parent.joinpath(*path.parts[skipped:])
            for skipped in range(1, len(path.parts))
            for file in (self._script, *beside)
        ]
        found = next((place for place in places if os.path.isfile(place)), None)
        if found and found != path:
            self._notes.append(f"{name} is read from {found}.")
        return found


def read_launch_config(file: Path) -> Options:
    """Returns an accelerate or DeepSpeed config as dotted keys and text values."""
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
    deepspeed_keys = ("zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu", "bf16", "fp16")
    return is_accelerate_config(keys) or any(key.partition(".")[0] in deepspeed_keys for key in keys)


def is_accelerate_config(keys: Mapping[str, Any]) -> bool:
    return any(key in keys for key in ("distributed_type", "compute_environment", "num_processes"))


def count_in(text: str | None) -> int | None:
    """Parses a positive count. Returns None for `auto` or an unresolved value."""
    count = number(text or "", whole=True)
    return int(count) if count and count > 0 else None


def _accelerate_job(flags: Options, stored: Options, files: NamedFiles, file: Path | None, notes: list[str]) -> Job:
    """Pops accelerate's flags from `flags`. They outrank the config's keys of the same names."""
    keys = {key.rpartition(".")[2]: value for key, value in stored.items()}

    def raw(name: str) -> str:
        return flags.pop(name, keys.get(name, ""))

    def option(name: str) -> str:
        return raw(name).lower()

    kind, listed, ranks = option("distributed_type"), option("gpu_ids"), option("num_processes")
    job = Job(
        ranks=count_in(ranks) if ranks or not listed[:1].isdecimal() else len(listed.split(",")),
        precision=_PRECISIONS.get(precision := option("mixed_precision")),
        accumulation=count_in(option("gradient_accumulation_steps")),
        compiles=option("dynamo_backend") not in ("", "no"),
        cpu_only=option("cpu") in _TRUE or option("use_cpu") in _TRUE,
    )
    if precision and not job.precision:
        notes.append(f"The launcher's mixed_precision of {precision} is left out. train.precision has fp16 and bf16.")
    machines = count_in(option("num_machines"))
    flags.pop("multi_gpu", None)  # the count says it
    if option("use_fsdp") in _TRUE or kind == "fsdp":
        strategy = option("fsdp_sharding_strategy") or option("fsdp_reshard_after_forward")
        job.zero_stage = _FSDP_STAGES.get(strategy, 3)
        job.shard_group = job.ranks // machines if job.ranks and machines and strategy in _HYBRID else None
        job.offloads_optimizer = option("fsdp_offload_params") in _TRUE
    elif option("use_deepspeed") in _TRUE or kind == "deepspeed":
        config = {
            "zero_optimization.stage": option("zero_stage") or "2",
            "zero_optimization.offload_optimizer.device": option("offload_optimizer_device"),
            "zero_optimization.offload_param.device": option("offload_param_device"),
            "gradient_clipping": option("gradient_clipping"),
        }
        named = raw("deepspeed_config_file")
        if found := named and files.find(named, *filter(None, [file])):
            # accelerate fills in what DeepSpeed's file leaves on auto.
            settings = {"zero_optimization.stage": "0"} | read_launch_config(found)
            config |= {key: value for key, value in settings.items() if value != "auto"}
        elif named:
            notes.append(f"{named} is not found, so ZeRO stage 2 is assumed. Put it beside the script.")
        _apply_deepspeed(job, config, notes)
    elif kind not in ("", "no", "false") and not kind.startswith("multi_"):
        notes.append(f"distributed_type {kind} has no counterpart. The ranks are plain replicas.")
    elif "zero_stage" in keys or "deepspeed_config_file" in keys:
        notes.append("deepspeed_config is left out, since distributed_type is not DEEPSPEED.")
    return job


def _apply_deepspeed(job: Job, config: Options, notes: list[str]) -> None:
    def option(key: str) -> str:
        return config.get(key, "").lower()

    def offloads(part: str) -> bool:
        return option(f"zero_optimization.offload_{part}.device") in _OFFLOADED

    for key in ("zero_optimization.stage", "gradient_accumulation_steps", "gradient_clipping"):
        if option(key) not in ("", "auto", "none") and number(option(key), whole=False) is None:
            notes.append(f"DeepSpeed's {key} is {config[key]}, which is not a number, and is left out.")
    job.zero_stage = count_in(option("zero_optimization.stage")) or 0
    group = count_in(option("zero_optimization.zero_hpz_partition_size"))
    job.shard_group = group if group != 1 else None
    job.offloads_optimizer = (
        offloads("optimizer") or offloads("param") or option("zero_optimization.cpu_offload") in _TRUE
    )
    job.accumulation = count_in(option("gradient_accumulation_steps")) or job.accumulation
    job.clip_norm = number(option("gradient_clipping"), whole=False) or None
    job.precision = job.precision or next(
        (name for name in ("bf16", "fp16") if option(f"{name}.enabled") in _TRUE), None
    )
    if "nvme" in config.values():
        notes.append("DeepSpeed's offloading to NVMe becomes offloading to host memory.")
    if parts := [part for part in ("optimizer", "scheduler") if f"{part}.type" in config]:
        notes.append(f"DeepSpeed's own {' and '.join(parts)} settings are left out. The script's flags decide those.")


_LAUNCHERS = {
    "accelerate": re.compile(r"(.*/)?accelerate(-launch)?|accelerate\.commands\.\w+"),
    "torchrun": re.compile(r"(.*/)?torchrun|torch\.distributed\.(run|launch)"),
    "deepspeed": re.compile(r"(.*/)?deepspeed"),
    "srun": re.compile(r"(.*/)?(srun|mpirun|mpiexec)"),
}
_SHORT = {"-n": "--ntasks", "-np": "--ntasks", "-N": "--nodes", "-i": "--include", "-H": "--hostfile"}
_ALIASES = {"nproc": "nproc_per_node", "config": "config_file", "deepspeed": "deepspeed_config"}
DEEPSPEED_FLAGS = ("--deepspeed", "--deepspeed_config")
"""Launcher flags that follow the script's name."""


def script_position(words: list[Word]) -> int | None:
    for at, word in enumerate(words):
        is_module = at and words[at - 1].text in ("-m", "--module") and not _launcher_of(word)
        if (is_module or word.text.endswith(".py")) and not word.text.startswith("-"):
            return at
    return None


def read_job(
    words: list[Word], variables: Mapping[str, Word], config: Path | None, files: NamedFiles, notes: list[str]
) -> Job:
    """Reads the words before the script's name. `config` replaces the file that they name."""
    found = {name for name in map(_launcher_of, words) if name}
    # Under srun, another launcher starts the ranks.
    launcher = next((name for name in _LAUNCHERS if name in found), "python")
    options = _options(words)
    devices = variables.get("CUDA_VISIBLE_DEVICES")
    visible = len(devices.text.split(",")) if devices and devices.known and devices.text else None
    if "num_processes" in options or "num_machines" in options:
        visible = None
    stored: Options = {}
    named = options.pop("config_file", None) or options.pop("deepspeed_config", None)
    if file := config or (named and files.find(named)):
        stored = read_launch_config(file)
    elif named:
        visible = None
        notes.append(f"{named} is not found, so its process count and sharding are left out. Give --launch-config.")
    is_accelerate = is_accelerate_config(stored)
    job = _accelerate_job(options, stored if is_accelerate else {}, files, file or None, notes)
    if stored and not is_accelerate:
        _apply_deepspeed(job, stored, notes)
    if launcher == "torchrun":
        job.ranks = _torchrun_ranks(options, visible)
    elif launcher == "deepspeed":
        job.ranks = _deepspeed_ranks(options, visible)
    elif launcher == "srun":
        job.ranks = _task_count(options, variables)
    elif launcher == "accelerate" and job.ranks is None:
        job.ranks = visible
    if options:
        unused = ", ".join(f"--{name}" for name in options)
        notes.append(f"Launcher flags with no place in a recipe: {unused}. Pass any that you still need to torchrun.")
    return job


def _launcher_of(word: Word) -> str | None:
    return next((name for name, pattern in _LAUNCHERS.items() if pattern.fullmatch(word.text)), None)


def _options(words: list[Word]) -> Options:
    spelled = []
    for word in words:
        short = re.fullmatch(r"(-[nN])(\d+)", word.text)
        spelled.append(
            word._replace(text=f"{_SHORT[short[1]]}={short[2]}" if short else _SHORT.get(word.text, word.text))
        )
    options = {}
    for name, values in options_in(spelled):
        key = name.lstrip("-").replace("-", "_")
        if name and (values or name != "--deepspeed"):
            options[_ALIASES.get(key, key)] = values[0].text if values else "true"
    return options


def _torchrun_ranks(options: Options, visible: int | None) -> int | None:
    each, nodes = options.pop("nproc_per_node", "1"), options.pop("nnodes", "1")
    least, _, most = nodes.partition(":")
    return _product(
        visible if each in ("gpu", "auto") else count_in(each), count_in(least) if most in ("", least) else None
    )


def _deepspeed_ranks(options: Options, visible: int | None) -> int | None:
    if hosts := options.pop("include", None):
        slots = [host.partition(":")[2] for host in hosts.split("@")]
        return sum(len(listed.split(",")) for listed in slots) if all(slots) and "$" not in hosts else None
    each = count_in(options.pop("num_gpus")) if "num_gpus" in options else visible
    return _product(each, count_in(options.pop("num_nodes", None if "hostfile" in options else "1")))


def _task_count(options: Options, variables: Mapping[str, Word]) -> int | None:
    def setting(option: str, variable: str, default: str | None = None) -> int | None:
        return count_in(options.pop(option, variables[variable].text if variable in variables else default))

    each, nodes = setting("ntasks_per_node", "SLURM_NTASKS_PER_NODE"), setting("nodes", "SLURM_NNODES", "1")
    return setting("ntasks", "SLURM_NTASKS") or _product(each, nodes)


def _product(each: int | None, nodes: int | None) -> int | None:
    return each and nodes and each * nodes
