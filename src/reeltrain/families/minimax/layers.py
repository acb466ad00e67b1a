"""The layers that replace diffusers' in MiniMax-H3: for its mixed precision, and for the pruned models.

A pruned model stores the time embedding as a table of 8 channels, in place of a network that gives 2,688. Its
modulation layers, two fifths of the whole model's weights, shrink to match.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.model.precision import autocast, compute_dtype


class Fp32Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        with autocast(input.device, torch.float32):
            return super().forward(input.type_as(self.weight))


class Modulation(nn.Module):
    """diffusers' modulation layer, without its cast of the time embedding to the weight's dtype, which may be 8-bit."""

    def __init__(self, stock: Any, *, is_pruned: bool) -> None:
        super().__init__()
        self.linear = _FromTable(stock.linear) if is_pruned else stock.linear
        self._activation, self._width = nn.Identity() if is_pruned else nn.SiLU(), stock.hidden_size

    def forward(self, time: Tensor) -> tuple[Tensor, ...]:
        return self.linear(self._activation(time)).view(-1, 6 * self._width).chunk(6, dim=-1)


def prune(network: Any, rows: int) -> None:
    """Replaces the time embedding with a table, and the last modulation layer with one that reads it."""
    network.time_proj, network.time_embedder = nn.Identity(), _TimeTable(rows, network.config.time_embed_dim)
    network.norm_out = _PrunedNormOut(network.norm_out)


class _TimeTable(nn.Module):
    """Interpolates between the embeddings of evenly spaced times."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.empty(rows, width), requires_grad=False)

    def forward(self, time: Tensor) -> Tensor:
        place = time.clamp(0, 1) * (len(self.table) - 1)
        row = place.long().clamp(max=len(self.table) - 2)
        return self.table[row].lerp(self.table[row + 1], (place - row)[:, None])


class _FromTable(nn.Module):
    """A linear layer in fp32. It is no `nn.Linear`, so that it is neither quantised nor adapted: it is small, and a
    LoRA without it fits the whole model too."""

    def __init__(self, stock: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = stock.weight, stock.bias

    def forward(self, time: Tensor) -> Tensor:
        dtype = compute_dtype(time)
        with autocast(time.device, torch.float32):
            return functional.linear(time.type_as(self.weight), self.weight, self.bias).to(dtype)


class _PrunedNormOut(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.norm, self.linear = stock.norm, _FromTable(stock.linear)

    def forward(self, tokens: Tensor, time: Tensor, rows: Tensor) -> Tensor:
        shift, scale = self.linear(time)[rows].chunk(2, dim=-1)
        return self.norm(tokens) * (1 + scale) + shift
