"""The one attention function of every family."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from reeltrain.model.compat import attention_kernels
from reeltrain.model.rotary import Rotary, rotate
from reeltrain.parallel.sequence import TokenSplit

_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "math": SDPBackend.MATH,
}


def is_self_attention(operator: object, arguments: Sequence[Tensor]) -> bool:
    """Only this is dear to recompute. Attention to a caption gives as large an output for little work."""
    return operator in attention_kernels() and arguments[0].shape[2] == arguments[1].shape[2]


def attention_backend(name: str) -> AbstractContextManager[object]:
    """A call that the named kernel cannot take, as flash cannot take a bias, goes to the next one that can."""
    if name == "auto":
        return nullcontext()
    others = [] if name == "math" else [backend for other, backend in _BACKENDS.items() if other != name]
    return sdpa_kernel([_BACKENDS[name], *others], set_priority=True)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    rotary: Rotary | None = None,
    bias: Tensor | None = None,
    split: TokenSplit | None = None,
) -> Tensor:
    """Fused attention from [B, N, heads, head size] to [B, N, heads x head size].

    `bias` is added to the logits and broadcasts to [B, heads, queries, keys]. With a `split`, the three inputs hold
    this rank's tokens, while `rotary` and `bias` describe all tokens. Attention to text needs no split.
    """
    heads = query.shape[2]
    query, key = query.type_as(value), key.type_as(value)  # autocast runs norms in fp32
    if split is not None:
        query, key, value = (split.to_heads(part) for part in (query, key, value))
    if rotary is not None:
        query, key = rotate(query, rotary), rotate(key, rotary)
    mask = None if bias is None else bias.type_as(value)
    mixed = functional.scaled_dot_product_attention(
        query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), attn_mask=mask
    ).transpose(1, 2)
    if split is not None:
        mixed = split.to_tokens(mixed, heads)
    return mixed.flatten(2)


def key_bias(visible: Tensor) -> Tensor:
    """The bias that hides the keys where `visible` [B, keys] is false."""
    return torch.where(visible, 0.0, -torch.inf)[:, None, None]


def token_mask(cells: Tensor, patch: tuple[int, int, int]) -> Tensor:
    """A mask over latent cells [B, 1, T, H, W], constant in each patch, as one over tokens [B, N]."""
    return cells[:, 0, :: patch[0], :: patch[1], :: patch[2]].flatten(1)
