"""The memory and peak speed of devices."""

import re
import time
from functools import cache
from typing import NamedTuple

import torch

from reeltrain.errors import ReeltrainError, suggest
from reeltrain.parallel.devices import device_name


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
