"""The words in front of a training script: accelerate, torchrun, deepspeed, srun, mpirun or plain python."""

import re
from collections.abc import Mapping
from pathlib import Path

from reeltrain.migrate.job import Job
from reeltrain.migrate.launch_configs import (
    Options,
    accelerate_job,
    count_in,
    deepspeed_job,
    is_accelerate_config,
    read_launch_config,
)
from reeltrain.migrate.named_files import NamedFiles
from reeltrain.migrate.settings import options_in
from reeltrain.migrate.shell.expansion import Word

_LAUNCHERS = {
    "accelerate": re.compile(r"(.*/)?accelerate(-launch)?|accelerate\.commands\.\w+"),
    "torchrun": re.compile(r"(.*/)?torchrun|torch\.distributed\.(run|launch)"),
    "deepspeed": re.compile(r"(.*/)?deepspeed"),
    "srun": re.compile(r"(.*/)?(srun|mpirun|mpiexec)"),
}
_SHORT = {"-n": "--ntasks", "-np": "--ntasks", "-N": "--nodes", "-i": "--include", "-H": "--hostfile"}
_ALIASES = {"nproc": "nproc_per_node", "config": "config_file", "deepspeed": "deepspeed_config"}
DEEPSPEED_FLAGS = ("--deepspeed", "--deepspeed_config")
"""They follow the script's name, but are the launcher's."""


def script_position(words: list[Word]) -> int | None:
    for at, word in enumerate(words):
        is_module = at and words[at - 1].text in ("-m", "--module") and not _launcher_of(word)
        if (is_module or word.text.endswith(".py")) and not word.text.startswith("-"):
            return at
    return None


def read_job(
    words: list[Word], variables: Mapping[str, Word], config: Path | None, files: NamedFiles, notes: list[str]
) -> Job:
    """`config` replaces the one that the words name."""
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
    of_accelerate = is_accelerate_config(stored)
    job = accelerate_job(options, stored if of_accelerate else {}, files, file or None, notes)
    if stored and not of_accelerate:
        deepspeed_job(job, stored, notes)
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
