"""What the checks share: the device, a small model, and the plain CPU run that the others are compared with."""

import os
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from reeltrain.core.progress import count_of, size_text
from reeltrain.parallel.devices import best_precision, device_memory, device_name, find_device, host_memory
from reeltrain.training.contract import Contract, figures, require, stored_state

# Swapping evicts nothing with fewer than four blocks, and every fused attention kernel takes heads of 64.
SMALL = ["model.name=tiny", "model.config.num_layers=4", "model.config.num_attention_heads=2"]
SMALL += ["model.config.attention_head_dim=64", "data.resolution=32", "data.fps=16", "ema.decay=0"]
LORA = ["lora.rank=8", "train.compile=false", "train.batch_size=2"]
# Adam would magnify a difference in rounding, so runs that are compared take few and small steps.
BRIEF = ["train.steps=2", "optimizer.lr=1e-4"]
ROUNDING = {"fp32": 1e-3, "fp16": 0.01, "bf16": 0.04}
"""How far a run's gradients may be from those of fp32 on the CPU, as a share of their norm."""


class Unavailable(Exception):
    """This machine lacks what a check needs. The message says what."""


class Testbed:
    __test__ = False  # pytest would take it for a test

    def __init__(self, folder: Path) -> None:
        self.folder, self.device = folder, find_device("auto")
        self.precision = best_precision(self.device)

    @cached_property
    def scratch(self) -> Contract:
        return Contract(SMALL, self.folder / "scratch")

    @cached_property
    def base(self) -> Path:
        """A briefly trained model. A new one's last layer is zero, and would hide faults in the layers before it."""
        return self.scratch.run("base", "train.steps=6", "optimizer.lr=2e-3") / "final"

    @cached_property
    def lora(self) -> Contract:
        """LoRA runs on the device under test."""
        return self.lora_runs("lora")

    def lora_runs(self, name: str, *changes: str) -> Contract:
        return Contract([f"model.name={self.base}", *LORA, *changes], self.folder / name, device=self.device.type)

    @cached_property
    def plain(self) -> Path:
        return self.lora.run("plain", *BRIEF, "train.device=cpu", "train.recompute=none")

    def compare(self, limit: float, *changes: str, rounds: bool = False) -> str:
        """Compares a LoRA run with these changes to the plain one. With `rounds`, an exact match also fails."""
        name = "-".join(changes).replace("=", "-")
        return require_close(self.lora.run(name, *BRIEF, *changes), self.plain, limit, rounds=rounds)

    def need_cuda(self) -> None:
        if self.device.type != "cuda":
            raise Unavailable("It needs a CUDA GPU.")


def error_of(found: Tensor, expected: Tensor) -> float:
    return float((found.cpu().double() - expected).norm() / expected.norm())


def require_close(run: Path, expected: Path, limit: float, *, rounds: bool = False) -> str:
    losses = error_of(*(torch.tensor([loss for loss, _ in figures(each)]) for each in (run, expected)))
    gradients = error_of(_mean_gradient(run), _mean_gradient(expected))
    detail = f"Relative error {losses:.1e} in losses, {gradients:.1e} in gradients; limit {limit:g}."
    require(losses <= limit and gradients <= limit, detail)
    require(gradients > ROUNDING["fp32"] / 100 or not rounds, f"The setting had no effect. {detail}")
    return detail


def _mean_gradient(run: Path) -> Tensor:
    """Returns Adam's first moment, a running mean of every step's gradient."""
    moments = [tensor.flatten() for name, tensor in sorted(stored_state(run).items()) if name.endswith("/exp_avg")]
    require(moments, "Every update was skipped, since its loss or gradient was not finite.")
    return torch.cat(moments)


def hardware(device: torch.device) -> dict[str, str]:
    cpu = f"{device_name(torch.device('cpu'))}, {count_of(os.cpu_count() or 1, 'core')}, {size_text(host_memory())}"
    if device.type == "cpu":
        build = "torch finds no GPU" if torch.backends.cuda.is_built() else "this build of torch has no CUDA"
        return {"cpu": cpu, "gpu": f"none ({build})"}
    gpu = f"{torch.accelerator.device_count()} x {device_name(device)}, {size_text(device_memory(device))} free"
    if device.type == "cuda":
        gpu += ", compute capability {}.{}".format(*torch.cuda.get_device_capability(device))
        gpu += f", ROCm {torch.version.hip}" if torch.version.hip else f", CUDA {torch.version.cuda}"
    return {"cpu": cpu, "gpu": gpu}
