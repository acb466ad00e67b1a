"""Rotary position embeddings (RoPE, Su et al. 2021) on a grid of time, row and column."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from reeltrain.model.replay import is_capturing

_BASE = 10_000.0
_CACHED_GRIDS = 4


class Rotary(NamedTuple):
    """RoPE tables for each token and pair of channels: [B or 1, N, 1, head size / 2] in fp32."""

    cos: Tensor
    sin: Tensor

    def of(self, tokens: slice) -> "Rotary":
        return Rotary(self.cos[:, tokens], self.sin[:, tokens])


class RotaryCache:
    """An LRU cache of tables by grid. It is small, since a long clip's tables take tens of megabytes."""

    def __init__(self) -> None:
        self._tables: dict[tuple[tuple[int, ...], torch.device], Rotary] = {}

    def get(self, grid: Sequence[int], device: torch.device, make: Callable[[], Rotary]) -> Rotary:
        if is_capturing():
            return make()
        key = (tuple(grid), device)
        self._tables[key] = self._tables.pop(key) if key in self._tables else make()
        if len(self._tables) > _CACHED_GRIDS:
            del self._tables[next(iter(self._tables))]
        return self._tables[key]


def grid_positions(axes: Sequence[Tensor]) -> Tensor:
    """Returns all combinations of the positions on each axis, in token order: [1, N, len(axes)]."""
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1).flatten(0, -2)[None]


def rotary_tables(positions: Tensor, channels: Sequence[int], base: float = _BASE) -> Rotary:
    """Returns tables for `positions` [B or 1, N, axes]. `channels` is the number of head channels for each axis."""
    exact = torch.float32 if positions.device.type == "mps" else torch.float64  # Apple's GPUs have no float64
    angles = [
        positions[..., axis, None].to(exact)
        * base ** -(torch.arange(0, count, 2, dtype=exact, device=positions.device) / count)
        for axis, count in enumerate(channels)
    ]
    joined = torch.cat(angles, dim=-1)[:, :, None]
    return Rotary(joined.cos().float(), joined.sin().float())


def rotate(x: Tensor, rotary: Rotary) -> Tensor:
    """Rotates each adjacent pair of channels of `x`, [B, N, heads, head size]."""
    pairs = x.float().unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():  # the compiler fuses real arithmetic, and cannot fuse complex
        signs = 2 * torch.arange(2, device=x.device) - 1  # stacking two halves would load each value twice, masked
        turned = pairs * rotary.cos[..., None] + pairs.flip(-1) * (rotary.sin[..., None] * signs)
    else:
        turned = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * torch.complex(*rotary))
    return turned.flatten(-2).type_as(x)
