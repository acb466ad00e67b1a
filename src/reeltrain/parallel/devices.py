"""Finding the device, and what it can do."""

import platform
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from reeltrain.core.errors import ReeltrainError

_CGROUPS, _OWN_CGROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# The hierarchy's folder, the limit's file, and the `memory.stat` keys of unreclaimable memory.
_CGROUP_V1 = "memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")
_CGROUP_V2 = "", "memory.max", ("anon", "shmem")


def find_device(name: str, local_rank: int = 0) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "cpu" or (name == "auto" and accelerator is None):
        return torch.device("cpu")
    kind, _, number = name.partition(":")
    if accelerator is None or kind not in ("auto", accelerator.type) or not (number or "0").isdecimal():
        choices = "auto, cpu" + (f", {accelerator.type} or {accelerator.type}:N" if accelerator else "")
        raise ReeltrainError(f"train.device: torch finds no {name} device here. Use one of: {choices}.")
    count = torch.accelerator.device_count()
    # A launcher that shows each process only its own GPU still numbers the processes from 0 up.
    index = int(number) if number else local_rank if count > 1 else 0
    if index >= count:
        raise ReeltrainError(f"Device {index} is asked for, but there are {count}. Start one process per device.")
    if accelerator.type == "mps":
        return accelerator
    torch.accelerator.set_device_index(index)
    return torch.device(accelerator.type, index)


def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())
    module = torch.get_device_module(device)
    return module.get_device_name(device) if hasattr(module, "get_device_name") else device.type


def best_precision(device: torch.device) -> str:
    """Returns bf16 only where the hardware has it, since emulating it is several times slower than fp32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        return "bf16" if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else "fp32"
    return "bf16"


def _cgroups() -> Iterator[tuple[int, int]]:
    """Yields the memory limit and use of each cgroup of this process, as under SLURM or Docker."""
    for line in _OWN_CGROUP.read_text().splitlines() if _OWN_CGROUP.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, limit_file, held = _CGROUP_V1 if controllers else _CGROUP_V2
        leaf = Path(path.lstrip("/"))
        # A container sees its group at the root, under whatever path it is listed.
        for folder in (_CGROUPS / root / group for group in (leaf, *leaf.parents)):
            if (folder / limit_file).exists() and (limit := (folder / limit_file).read_text().strip()).isdecimal():
                stat = (folder / "memory.stat").read_text() if (folder / "memory.stat").exists() else ""
                figures = dict(line.split() for line in stat.splitlines())
                yield int(limit), sum(int(figures.get(name, 0)) for name in held)


def host_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroups())])


def free_host_memory() -> int:
    return min([psutil.virtual_memory().available, *(limit - held for limit, held in _cgroups())])


def free_memory(device: torch.device) -> int:
    """Returns `device_memory` less the tensors that are on the accelerator now."""
    if device.type == "mps":
        return device_memory(device) - torch.mps.current_allocated_memory()
    return device_memory(device) - (
        0 if device.type == "cpu" else torch.get_device_module(device).memory_allocated(device)
    )


def device_memory(device: torch.device, ranks_on_host: int = 1, host: float | None = None) -> int:
    """The bytes that this process can count on. `host` stands in for the machine's memory."""
    if device.type == "cpu":
        return int(host or host_memory()) // (2 * ranks_on_host)  # the rest is left for everything else
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    module = torch.get_device_module(device)
    return module.mem_get_info(device)[0] + module.memory_reserved(device)


def peak_memory(device: torch.device) -> int:
    """Returns the peak bytes so far: of tensors on an accelerator, or of the whole process on a CPU."""
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if device.type != "cpu":
        return torch.get_device_module(device).max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
