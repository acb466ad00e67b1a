"""Attention for every family, which never passes a mask to the kernel."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from reeltrain.model.compat import attention_kernels
from reeltrain.model.rotary import Rotary, rotate
from reeltrain.model.sampled.sampler import ambient, self_attention
from reeltrain.model.widening import Groups, widened
from reeltrain.parallel.sequence import TokenSplit

_QUERIES_IN_A_PART = 2048


def is_self_attention(operator: object, arguments: Sequence[Tensor]) -> bool:
    """Whether a dispatched operator is self-attention, which is costly to recompute. Cross-attention is cheap."""
    if operator is torch.ops.reeltrain.self_attention.default:
        return True
    # A plain comparison would tie a compiled graph to its outcome.
    return operator in attention_kernels() and statically_known_true(arguments[0].shape[2] == arguments[1].shape[2])


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    kind: Literal["self", "cross"] = "self",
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
    ticket = ambient.ticket if kind == "self" and groups is None and torch.is_grad_enabled() else None
    if ticket is not None and statically_known_true(query.shape[1] == key.shape[1]):
        mixed = self_attention(query, key, value, bias, ticket)[0]
    else:
        attend = in_parts if kind == "cross" and query.is_cuda else _fused
        if bias is None and groups is None:
            mixed = attend(query, key, value, size**-0.5)
        else:
            mixed = attend(*widened(query, key, value, bias, groups), size**-0.5)[..., :size]
    if split is not None:
        mixed = split.to_tokens(mixed, heads)
    return mixed.flatten(2)


def _fused(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    return functional.scaled_dot_product_attention(query, key, value, scale=scale).transpose(1, 2)


def in_parts(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Cross-attention, with the queries split into parts that the kernel takes as a batch.

    The kernels' backward pass is parallel over keys, so with a caption's few keys most of a GPU would be idle.
    """
    batch, tokens = query.shape[:2]
    # At least two parts and one padded token, since a compiled graph would be tied to a size of 1 or to no padding.
    count = torch.sym_max(2, tokens // _QUERIES_IN_A_PART)
    length = tokens // count + 1
    query = functional.pad(query, (0, 0, 0, 0, 0, count * length - tokens)).reshape(-1, length, *query.shape[2:])
    key, value = (part[:, None].expand(-1, count, -1, -1, -1).flatten(0, 1) for part in (key, value))
    return _fused(query, key, value, scale).reshape(batch, count * length, *query.shape[2:]).narrow(1, 0, tokens)


def key_bias(visible: Tensor) -> Tensor:
    """Returns the bias that hides the keys where `visible` [B, keys] is false."""
    return torch.where(visible, 0.0, -torch.inf)[:, None, None]


def token_mask(cells: Tensor, patch: tuple[int, int, int]) -> Tensor:
    """Converts a mask over latent cells [B, 1, T, H, W], constant in each patch, to a mask over tokens [B, N]."""
    return cells[:, 0, :: patch[0], :: patch[1], :: patch[2]].flatten(1)
