"""The memory and peak speed of devices, and the ones that a plan is for."""

import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import torch

from reeltrain.core.errors import ReeltrainError, suggest
from reeltrain.parallel.devices import best_precision, device_memory, device_name, find_device, host_memory
from reeltrain.planning.choice import GIB
from reeltrain.recipe.schema import Recipe


class Card(NamedTuple):
    memory_gib: float
    """The VRAM that the driver reports, a little below the nominal size."""
    teraflops: float
    """Dense 16-bit products with fp32 sums, from the maker's data sheet."""
    bandwidth: float
    """The VRAM's, in GB/s."""
    pcie: int
    """The generation of its bus, or the one before if it has half the lanes."""
    precision: str = "bf16"


CARDS = {
    "B200": Card(178, 2250, 8000, 5),
    "H200": Card(139.8, 989, 4800, 5),
    "H100": Card(79.2, 989, 3350, 5),
    "H100 PCIe": Card(79.2, 756, 2000, 5),
    "A100 80GB": Card(79.2, 312, 2039, 4),
    "A100 40GB": Card(39.4, 312, 1555, 4),
    "MI300X": Card(191, 1307, 5300, 5),
    "L40S": Card(44.4, 362, 864, 4),
    "L40": Card(44.4, 181, 864, 4),
    "A40": Card(44.4, 150, 696, 4),
    "A10": Card(22, 125, 600, 4),
    "A10G": Card(22, 70, 600, 4),
    "L4": Card(22, 121, 300, 4),
    "RTX PRO 6000": Card(95, 504, 1792, 5),
    "RTX 6000 Ada": Card(47.4, 364, 960, 4),
    "RTX A6000": Card(47.4, 155, 768, 4),
    "RTX A5000": Card(23.5, 111, 768, 4),
    "RTX A4000": Card(15.6, 77, 448, 4),
    "RTX 5090": Card(31.3, 209, 1792, 5),
    "RTX 5080": Card(15.5, 113, 960, 5),
    "RTX 5070 Ti": Card(15.5, 88, 896, 5),
    "RTX 5070": Card(11.5, 62, 672, 5),
    "RTX 5060 Ti 16GB": Card(15.5, 47, 448, 4),
    "RTX 5060": Card(7.5, 38, 448, 4),
    "RTX 4090": Card(23.5, 165, 1008, 4),
    "RTX 4080 Super": Card(15.6, 104, 736, 4),
    "RTX 4080": Card(15.6, 97, 717, 4),
    "RTX 4070 Ti Super": Card(15.6, 88, 672, 4),
    "RTX 4070 Ti": Card(11.6, 80, 504, 4),
    "RTX 4070 Super": Card(11.6, 71, 504, 4),
    "RTX 4070": Card(11.6, 58, 504, 4),
    "RTX 4060 Ti 16GB": Card(15.6, 44, 288, 3),
    "RTX 4060": Card(7.6, 30, 272, 3),
    "RTX 3090 Ti": Card(23.5, 80, 1008, 4),
    "RTX 3090": Card(23.5, 71, 936, 4),
    "RTX 3080 Ti": Card(11.7, 68, 912, 4),
    "RTX 3080 10GB": Card(9.7, 60, 760, 4),
    "RTX 3070 Ti": Card(7.7, 43, 608, 4),
    "RTX 3070": Card(7.7, 41, 448, 4),
    "RTX 3060 Ti": Card(7.7, 32, 448, 4),
    "RTX 3060": Card(11.7, 25, 360, 4),
    "RTX 2080 Ti": Card(10.6, 54, 616, 3, "fp16"),
    "V100 32GB": Card(31.7, 125, 900, 3, "fp16"),
    "T4": Card(14.6, 65, 320, 3, "fp16"),
}

_MEMORY = re.compile(r"(?<![\d.])(\d{1,3}(?:\.\d+)?) ?(?:gi?b|(?<!a10)g)\b", re.IGNORECASE)
_BRAND_WORDS = re.compile(r"nvidia|geforce|tesla|rtx|amd|instinct|generation|hbm\w*|sxm\d?")
_REPORTED_SHARE = 0.975  # of a card's nominal memory


def _words(name: str) -> set[str]:
    """Returns the words of a name that identify the chip."""
    return set(re.findall(r"ti|[a-z]{0,2}\d+|[a-z]+", _BRAND_WORDS.sub(" ", _without_memory(name).lower())))


def _without_memory(name: str) -> str:
    return _MEMORY.sub("", name).strip()


def card_named(name: str) -> tuple[str, Card]:
    """Looks up a card by a name such as `4090` or `RTX 4090`. `16GB`, alone or after a name, sets the memory."""
    words, size = _words(name), _MEMORY.search(name)
    nominal = float(size[1]) if size else 0
    memory = _REPORTED_SHARE * nominal

    def distance(known: str) -> float:
        return abs(CARDS[known].memory_gib - memory) if nominal else 0

    matches = [known for known in CARDS if words and words <= _words(known)]
    known = min(matches, key=lambda known: (len(_words(known)), distance(known)), default=None)
    if known and distance(known) <= 0.1 * nominal:
        return known, CARDS[known]
    if known and nominal >= 1:
        return f"{_without_memory(known)} {nominal:g}GB", CARDS[known]._replace(memory_gib=memory)
    if nominal >= 1:
        like = min((known for known in CARDS if CARDS[known].precision == "bf16"), key=distance)
        return f"{nominal:g} GB card as fast as the {like}", CARDS[like]._replace(memory_gib=memory)
    raise ReeltrainError(
        f"--device: {name} is not a known card.{suggest(name, CARDS)} Give its memory, such as 16GB, or name one of "
        f"{', '.join(CARDS)}."
    )


def _card_of(device: torch.device) -> Card | None:
    words = _words(device_name(device))
    matches = [known for known in CARDS if _words(known) <= words and "laptop" not in words]
    return CARDS[max(matches, key=lambda known: len(_words(known)))] if matches else None


@cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    if (card := _card_of(device)) and dtype != torch.float32:
        return card.teraflops * 1e12
    side, best, deadline = 256, 0.0, time.perf_counter() + 0.1
    while time.perf_counter() < deadline or not best:
        matrix = torch.ones(side, side, dtype=dtype, device=device)
        for _ in range(3):
            started = time.perf_counter()
            (matrix @ matrix)[0, 0].item()
            best = max(best, 2 * side**3 / (time.perf_counter() - started))
        side = min(2 * side, 1024 if device.type == "cpu" else 4096)
    return best


_CONTEXT_BYTES = GIB // 2  # the CUDA context
_TF32_SHARE = 0.5
_CARDS_IN_A_MACHINE = 8
_PCIE_5_BYTES_PER_SECOND = GIB / 0.019  # measured with pinned memory. Each generation before has half.
_USUAL_FLOPS_PER_BYTE = 160


@dataclass(frozen=True)
class Target:
    name: str
    kind: str
    count: int
    memory: float
    precision: str
    flops: Callable[[torch.dtype], float]
    host_memory: float = math.inf
    """The RAM per machine, which is unknown for a named card."""
    ranks_on_host: int = 1
    card: Card | None = None

    @classmethod
    def of(cls, device: torch.device, count: int, memory: float, host: float, ranks_on_host: int) -> "Target":
        name, flops = device_name(device), partial(peak_flops, device)
        return cls(
            name, device.type, count, memory, best_precision(device), flops, host, ranks_on_host, _card_of(device)
        )

    def bandwidths(self, dtype: torch.dtype) -> tuple[float, float]:
        """Returns the bytes per second of the VRAM and of the bus."""
        memory = self.card.bandwidth * 1e9 if self.card else self.flops(dtype) / _USUAL_FLOPS_PER_BYTE
        return memory, _PCIE_5_BYTES_PER_SECOND * 2 ** ((self.card.pcie if self.card else 4) - 5)

    def times(self, count: int) -> "Target":
        return replace(self, count=count, ranks_on_host=min(count, _CARDS_IN_A_MACHINE))


def own_host_memory(recipe: Recipe) -> float:
    return recipe.train.host_memory_gib * GIB if recipe.train.host_memory_gib else host_memory()


def find_target(recipe: Recipe, card_name: str | None, count: int | None) -> Target:
    """Returns the devices to plan for. `count` defaults to the fewest that the recipe's `parallel` allows."""
    groups = recipe.parallel.shard, recipe.parallel.sequence
    count = max(groups) if count is None else count
    if count < 1 or any(count % group for group in groups):
        raise ReeltrainError(f"--count cannot be {count}. Give a multiple of parallel.shard and parallel.sequence.")
    if card_name is None:
        device, host = find_device(recipe.train.device), own_host_memory(recipe)
        target = Target.of(device, count, device_memory(device, count, host), host, count)
        return target if device.type == "cpu" else target.times(count)
    name, card = card_named(card_name)

    def flops(dtype: torch.dtype) -> float:
        return card.teraflops * 1e12 * (_TF32_SHARE if dtype == torch.float32 else 1)

    memory = card.memory_gib * GIB - _CONTEXT_BYTES
    return Target(name, "cuda", count, memory, card.precision, flops, card=card).times(count)
