"""Finding the device, and what it can do."""

import platform
import sys
from pathlib import Path

import psutil
import torch

from reeltrain.errors import ReeltrainError

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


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
    """bf16 where the hardware has it. Emulated, it is several times slower than fp32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        return "bf16" if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else "fp32"
    return "bf16"


def host_memory() -> int:
    limit = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else "max"
    total = psutil.virtual_memory().total
    return min(total, int(limit)) if limit.isdecimal() else total


def device_memory(device: torch.device, ranks_on_host: int = 1) -> int:
    """The bytes that this process can count on."""
    if device.type == "cpu":
        return host_memory() // (2 * ranks_on_host)  # the rest is left for everything else on the machine
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    module = torch.get_device_module(device)
    return module.mem_get_info(device)[0] + module.memory_reserved(device)


def peak_memory(device: torch.device) -> int:
    """The most bytes so far: of tensors on an accelerator, and of the whole process on a CPU."""
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if device.type != "cpu":
        return torch.get_device_module(device).max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
