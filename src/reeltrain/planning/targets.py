"""The devices that a plan is for."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from reeltrain.errors import ReeltrainError
from reeltrain.parallel.devices import best_precision, device_memory, device_name, find_device
from reeltrain.planning.cards import card_named, peak_flops
from reeltrain.planning.choice import GIB
from reeltrain.recipe.schema import Recipe

_CONTEXT_BYTES = GIB // 2  # what CUDA itself takes, and so is never free
_TF32_SHARE = 0.5


@dataclass(frozen=True)
class Target:
    name: str
    kind: str
    count: int
    memory: float
    precision: str
    flops: Callable[[torch.dtype], float]


def find_target(recipe: Recipe, card_name: str | None, count: int | None) -> Target:
    """With no count, the fewest devices that the recipe's `parallel` section can run on."""
    groups = recipe.parallel.shard, recipe.parallel.sequence
    count = max(groups) if count is None else count
    if count < 1 or any(count % group for group in groups):
        raise ReeltrainError(f"--count cannot be {count}. Give a multiple of parallel.shard and parallel.sequence.")
    if card_name is None:
        device = find_device(recipe.train.device)
        memory = device_memory(device, count)
        return Target(
            device_name(device), device.type, count, memory, best_precision(device), partial(peak_flops, device)
        )
    name, card = card_named(card_name)

    def flops(dtype: torch.dtype) -> float:
        return card.teraflops * 1e12 * (_TF32_SHARE if dtype == torch.float32 else 1)

    return Target(name, "cuda", count, card.memory_gib * GIB - _CONTEXT_BYTES, card.precision, flops)
