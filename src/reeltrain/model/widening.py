"""What a mask would say to attention, as a few more channels of the queries and keys.

A mask rules out FlashAttention, and Inductor's backward pass expands it to every query and head.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_HIDDEN = -(2.0**15)  # exact in bf16 and fp16, and finite because it is also multiplied by zero
_GROUP_BITS = 11
_HEAD_MULTIPLE = 8  # fused kernels need a head size that is a multiple of this


class Groups(NamedTuple):
    """A query reads only the keys of its own group. Groups are numbered from 0 to 2,047."""

    queries: Tensor  # [B, queries]
    keys: Tensor  # [B, keys]


def widened(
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
