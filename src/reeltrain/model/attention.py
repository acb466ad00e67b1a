"""Attention for every family, which never passes a mask to the kernel.

A mask rules out FlashAttention, and Inductor's backward pass expands it to every query and head. So what a mask would
express goes into a few extra channels of the queries and keys.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from reeltrain.model.compat import attention_kernels
from reeltrain.model.rotary import Rotary, rotate
from reeltrain.parallel.sequence import TokenSplit

_HIDDEN = -(2.0**15)  # exact in bf16 and fp16, and finite because it is also multiplied by zero
_GROUP_BITS = 11
_HEAD_MULTIPLE = 8  # fused kernels need a head size that is a multiple of this


class Groups(NamedTuple):
    """A query reads only the keys of its own group. Groups are numbered from 0 to 2,047."""

    queries: Tensor  # [B, queries]
    keys: Tensor  # [B, keys]


def is_self_attention(operator: object, arguments: Sequence[Tensor]) -> bool:
    """Whether a dispatched operator is self-attention, which is costly to recompute. Cross-attention is cheap."""
    # A plain comparison would tie a compiled graph to its outcome.
    return operator in attention_kernels() and statically_known_true(arguments[0].shape[2] == arguments[1].shape[2])


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    rotary: Rotary | None = None,
    bias: Tensor | None = None,
    groups: Groups | None = None,
    split: TokenSplit | None = None,
) -> Tensor:
    """Fused attention from [B, N, heads, head size] to [B, N, heads x head size].

    `bias` [B, 1, 1, keys] is added to the logits. With a `split`, the query, key and value hold this rank's tokens,
    while the other arguments describe all tokens. Cross-attention needs no split.
    """
    heads, size = query.shape[2:]
    query, key = query.type_as(value), key.type_as(value)  # autocast runs norms in fp32
    if split is not None:
        query, key, value = (split.to_heads(part) for part in (query, key, value))
    if rotary is not None:
        query, key = rotate(query, rotary), rotate(key, rotary)
    is_widened = bias is not None or groups is not None
    parts = _widened(query, key, value, bias, groups) if is_widened else (query, key, value)
    query, key, value = (part.transpose(1, 2) for part in parts)
    mixed = functional.scaled_dot_product_attention(query, key, value, scale=size**-0.5).transpose(1, 2)
    if is_widened:
        mixed = mixed[..., :size]
    if split is not None:
        mixed = split.to_tokens(mixed, heads)
    return mixed.flatten(2)


def _widened(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, groups: Groups | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Appends channels to each head whose query-key product adds the bias and hides the keys of other groups."""
    size = query.shape[3]
    level = key.new_zeros(key.shape[:2]) if bias is None else bias[:, 0].flatten(1)
    level = (level.float() * size**0.5).clamp(min=_HIDDEN)
    # The bias is split into its integer and fractional parts, since 16 bits would round their sum.
    key_extra = torch.stack([level.floor(), level - level.floor()], dim=2)  # [B, keys, channels]
    query_extra = level.new_ones(*query.shape[:2], 2)
    if groups is not None:
        places = 2 ** torch.arange(_GROUP_BITS, device=key.device)
        query_bits, key_bits = ((numbers[..., None] & places) > 0 for numbers in groups)
        # Each bit in which the two numbers differ adds `_HIDDEN`, and the others add exactly zero.
        query_extra = torch.cat([query_extra, query_bits.float(), (~query_bits).float()], dim=2)
        key_extra = torch.cat([key_extra, ~key_bits * _HIDDEN, key_bits * _HIDDEN], dim=2)
    spare = -(size + key_extra.shape[2]) % _HEAD_MULTIPLE

    def joined(part: Tensor, channels: Tensor) -> Tensor:
        channels = functional.pad(channels, (0, spare)).type_as(part)
        return torch.cat([part, channels[:, :, None].expand(*part.shape[:3], -1)], dim=3)

    return joined(query, query_extra), joined(key, key_extra), functional.pad(value, (0, key_extra.shape[2] + spare))


def key_bias(visible: Tensor) -> Tensor:
    """Returns the bias that hides the keys where `visible` [B, keys] is false."""
    return torch.where(visible, 0.0, -torch.inf)[:, None, None]


def token_mask(cells: Tensor, patch: tuple[int, int, int]) -> Tensor:
    """Converts a mask over latent cells [B, 1, T, H, W], constant in each patch, to a mask over tokens [B, N]."""
    return cells[:, 0, :: patch[0], :: patch[1], :: patch[2]].flatten(1)
