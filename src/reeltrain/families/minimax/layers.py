"""The layers that replace diffusers' in MiniMax-H3: for slices, its mixed precision, and the pruned models.

A pruned model stores the time embedding as a table of 8 channels, in place of a network that gives 2,688. Its
modulation layers, two fifths of the whole model's weights, shrink to match.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.model.attention import attention
from reeltrain.model.blocks import eager_stage
from reeltrain.model.layers import OverStockLayers
from reeltrain.model.precision import autocast, compute_dtype, rms_norm
from reeltrain.model.products import project
from reeltrain.model.slicing import SlicedBlock, Slicing, even_spans, joined_heads


class Context(NamedTuple):
    """A block's inputs besides the tokens."""

    modulation: tuple[Tensor, ...]  # a shift, a scale and a gate for each layer, each [times x modalities, D]
    rows: Tensor  # [N], each token's row of those
    cos: Tensor  # [N, rotated channels]
    sin: Tensor


class MinimaxBlock(OverStockLayers, SlicedBlock):
    """diffusers' block, with its arguments and its result."""

    def forward(self, x: Tensor, time: Tensor, rows: Tensor, rotary: tuple[Tensor, Tensor]) -> Tensor:  # type: ignore[override]
        return super().forward(x, Context(self.adaln_proj(time), rows, *rotary))

    def in_slices(self, slicing: Slicing, x: Tensor, time: Tensor, rows: Tensor, rotary: Any) -> Tensor:  # type: ignore[override]
        # The modulation layer is two fifths of the block, too much to read and dequantise for every slice.
        modulation = eager_stage(lambda time, _: self.adaln_proj(time), time, None)
        return slicing.run(self, x, Context(modulation, rows, *rotary))

    def cut(self, context: Context, tokens: int, count: int) -> list[tuple[int, Context]]:
        return [
            (span.stop - span.start, Context(context.modulation, *(part[span] for part in context[1:])))
            for span in even_spans(tokens, count)
        ]

    def before_attention(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        layer, heads = self.attn, (self.attn.heads, -1)
        x = _modulated(self.norm1, x, context.modulation[0], context.modulation[1], context.rows)
        parts = project(x, layer.to_q, layer.to_k, layer.to_v)
        query, key = rms_norm(layer.norm_q, next(parts).unflatten(2, heads)), next(parts).unflatten(2, heads)
        key, value = rms_norm(layer.norm_k, key), next(parts).unflatten(2, heads)
        return _rotated(query, context), _rotated(key, context), value

    def attend(self, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
        return attention(query, key, value)

    def after_attention(self, tokens: tuple[Tensor, ...], context: Context) -> Tensor:
        (_, _, gate, shift, scale, ff_gate), rows = context.modulation, context.rows
        x = tokens[0] + gate.index_select(0, rows) * self.attn.to_out[0](joined_heads(tokens[1:]))
        return x + ff_gate.index_select(0, rows) * self.ff(_modulated(self.norm2, x, shift, scale, rows))


def _modulated(norm: nn.RMSNorm, x: Tensor, shift: Tensor, scale: Tensor, rows: Tensor) -> Tensor:
    return rms_norm(norm, x) * (1 + scale.index_select(0, rows)) + shift.index_select(0, rows)


def _rotated(x: Tensor, context: Context) -> Tensor:
    """Applies RoPE to each head's first channels, of which each pairs with one in their other half."""
    cos, sin = (table.type_as(x)[:, None] for table in (context.cos, context.sin))
    turned, rest = x[..., : cos.shape[2]], x[..., cos.shape[2] :]
    first, second = turned.chunk(2, dim=3)
    return torch.cat([turned * cos + torch.cat([-second, first], dim=3) * sin, rest], dim=3)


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
