"""The memory and peak speed of devices, and the ones that a plan is for."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import torch

from reeltrain.errors import ReeltrainError, suggest
from reeltrain.parallel.devices import best_precision, device_memory, device_name, find_device
from reeltrain.planning.choice import GIB
from reeltrain.recipe.schema import Recipe


class Card(NamedTuple):
    memory_gib: float
    """As the driver reports it, which is a little less than the name says."""
    teraflops: float
    """Dense 16-bit products with fp32 sums, from the maker's data sheet."""
    precision: str = "bf16"


CARDS = {
    "B200": Card(178, 2250),
    "H200": Card(139.8, 989),
    "H100": Card(79.2, 989),
    "H100 PCIe": Card(79.2, 756),
    "A100 80GB": Card(79.2, 312),
    "A100 40GB": Card(39.4, 312),
    "MI300X": Card(191, 1307),
    "L40S": Card(44.4, 362),
    "RTX A6000": Card(47.4, 155),
    "A10": Card(22, 125),
    "L4": Card(22, 121),
    "RTX 5090": Card(31.3, 209),
    "RTX 4090": Card(23.5, 165),
    "RTX 3090": Card(23.5, 71),
    "RTX 4080": Card(15.6, 97),
    "RTX 3060": Card(11.7, 25),
    "V100 32GB": Card(31.7, 125, "fp16"),
    "T4": Card(14.6, 65, "fp16"),
}


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]*\d+[a-z]*|[a-z]+", re.sub("(?<=rtx)", " ", name.lower())))


def card_named(name: str) -> tuple[str, Card]:
    """`4090`, `rtx4090` and `RTX 4090` are the same card."""
    for known, card in CARDS.items():
        if _words(name) and _words(name) <= _words(known):
            return known, card
    raise ReeltrainError(
        f"--device: {name} is not a known card.{suggest(name, CARDS)} Name one of {', '.join(CARDS)}, or the nearest "
        "of them with train.memory_gib."
    )


@cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """From the data sheet, or else the best of a few matrix products."""
    matches = [known for known in CARDS if _words(known) <= _words(device_name(device))]
    if matches and dtype != torch.float32:
        return CARDS[max(matches, key=len)].teraflops * 1e12
    side, best, deadline = 256, 0.0, time.perf_counter() + 0.1
    while time.perf_counter() < deadline or not best:
        matrix = torch.ones(side, side, dtype=dtype, device=device)
        for _ in range(3):
            started = time.perf_counter()
            (matrix @ matrix)[0, 0].item()
            best = max(best, 2 * side**3 / (time.perf_counter() - started))
        side = min(2 * side, 1024 if device.type == "cpu" else 4096)
    return best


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
