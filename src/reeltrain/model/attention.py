"""The one attention function of every family."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from reeltrain.model.compat import attention_kernels
from reeltrain.model.rotary import Rotary, rotate
from reeltrain.parallel.sequence import TokenSplit

_HIDDEN = -(2.0**15)  # exact in bf16 and fp16. It is finite, since it is also multiplied by zero.
_GROUP_BITS = 11
_HEAD_MULTIPLE = 8  # of the head sizes that fused kernels take

_masks_forbidden = False


class Groups(NamedTuple):
    """A query reads only the keys of its own group. Groups are numbered from 0 to 2,047."""

    queries: Tensor  # [B, queries]
    keys: Tensor  # [B, keys]


def avoids_masks(device: torch.device) -> bool:
    """On a GPU a mask rules out the flash kernel, and Inductor's backward pass expands it to every query and head."""
    return _masks_forbidden or device.type != "cpu"


@contextmanager
def without_masks(forbidden: bool = True) -> Iterator[None]:
    """Inside, a CPU attends and packs as a GPU does. It must enclose the backward pass too, which recomputes."""
    global _masks_forbidden
    earlier, _masks_forbidden = _masks_forbidden, forbidden
    try:
        yield
    finally:
        _masks_forbidden = earlier


def is_self_attention(operator: object, arguments: Sequence[Tensor]) -> bool:
    """Only this is dear to recompute. Attention to a caption gives as large an output for little work."""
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

    `bias` [B, 1, 1 or queries, keys] is added to the logits. With one row, it never becomes a mask on a GPU, nor do
    `groups`. With a `split`, the three inputs hold this rank's tokens, while the others describe all tokens.
    Attention to text needs no split.
    """
    heads, size = query.shape[2:]
    query, key = query.type_as(value), key.type_as(value)  # autocast runs norms in fp32
    if split is not None:
        query, key, value = (split.to_heads(part) for part in (query, key, value))
    if rotary is not None:
        query, key = rotate(query, rotary), rotate(key, rotary)
    if groups is not None or (bias is not None and bias.shape[2] == 1 and avoids_masks(query.device)):
        query, key, value = (part.transpose(1, 2) for part in _widened(query, key, value, bias, groups))
        mixed = functional.scaled_dot_product_attention(query, key, value, scale=size**-0.5).transpose(1, 2)[..., :size]
    else:
        mask = None if bias is None else bias.type_as(value)
        mixed = functional.scaled_dot_product_attention(
            query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), attn_mask=mask
        ).transpose(1, 2)
    if split is not None:
        mixed = split.to_tokens(mixed, heads)
    return mixed.flatten(2)


def _widened(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, groups: Groups | None
) -> tuple[Tensor, Tensor, Tensor]:
    """With a few more channels in each head, whose product is the bias, and hides the keys of other groups."""
    size = query.shape[3]
    level = key.new_zeros(key.shape[:2]) if bias is None else bias[:, 0, 0]
    level = (level.float() * size**0.5).clamp(min=_HIDDEN)
    # 16 bits hold a whole number and a fraction far better than their sum.
    of_key = torch.stack([level.floor(), level - level.floor()], dim=2)  # [B, keys, channels]
    of_query = level.new_ones(*query.shape[:2], 2)
    if groups is not None:
        places = 2 ** torch.arange(_GROUP_BITS, device=key.device)
        asked, held = ((numbers[..., None] & places) > 0 for numbers in groups)
        # Each bit in which the two numbers differ adds `_HIDDEN`, and the others add exactly zero.
        of_query = torch.cat([of_query, asked.float(), (~asked).float()], dim=2)
        of_key = torch.cat([of_key, ~held * _HIDDEN, held * _HIDDEN], dim=2)
    spare = -(size + of_key.shape[2]) % _HEAD_MULTIPLE

    def joined(part: Tensor, channels: Tensor) -> Tensor:
        channels = functional.pad(channels, (0, spare)).type_as(part)
        return torch.cat([part, channels[:, :, None].expand(*part.shape[:3], -1)], dim=3)

    return joined(query, of_query), joined(key, of_key), functional.pad(value, (0, of_key.shape[2] + spare))


def key_bias(visible: Tensor) -> Tensor:
    """The bias that hides the keys where `visible` [B, keys] is false."""
    return torch.where(visible, 0.0, -torch.inf)[:, None, None]


def token_mask(cells: Tensor, patch: tuple[int, int, int]) -> Tensor:
    """A mask over latent cells [B, 1, T, H, W], constant in each patch, as one over tokens [B, N]."""
    return cells[:, 0, :: patch[0], :: patch[1], :: patch[2]].flatten(1)
