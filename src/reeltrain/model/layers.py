"""What the families' own forward passes are made of: a library's layers, modulation and patches."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional

from reeltrain.model.attention import attention


class OverStockLayers(nn.Module):
    """Takes over the layers and weights of `stock` under the same names, so that the two share one file format."""

    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        for name, child in stock.named_children():
            self.add_module(name, child)
        for name, weight in stock.named_parameters(recurse=False):
            self.register_parameter(name, weight)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def fp32_norm(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    weight, bias = (None if part is None else part.float() for part in (norm.weight, norm.bias))
    return functional.layer_norm(x.float(), norm.normalized_shape, weight, bias, norm.eps)


def modulated(norm: nn.LayerNorm, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """norm(x) (1 + scale) + shift, worked out in fp32 and returned in the type of `x`."""
    return torch.addcmul(shift.float(), fp32_norm(norm, x), 1 + scale.float()).type_as(x)


def add_gated(x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
    """x + update * gate, in the type of `x`.

    Recomputation stops at the last tensor that the backward pass needs. A frozen gate is small and is all that this
    step needs, so keeping it aside spares recomputing the layer that made `update`.
    """
    if gate.requires_grad or torch.compiler.is_compiling():
        return torch.addcmul(x, update, gate).type_as(x)
    # It is copied because it may be a view of much more.
    with saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor):
        return torch.addcmul(x, update, gate).type_as(x)


def patchify(clip: Tensor, patch: Sequence[int]) -> Tensor:
    """[B, C, T, H, W] to [B, N, C x patch], each patch laid out like a convolution's kernel."""
    cut = clip.unflatten(4, (-1, patch[2])).unflatten(3, (-1, patch[1])).unflatten(2, (-1, patch[0]))
    return cut.permute(0, 2, 4, 6, 1, 3, 5, 7).flatten(4).flatten(1, 3)


def unpatchify(tokens: Tensor, grid: Sequence[int], patch: Sequence[int]) -> Tensor:
    """[B, N, patch x C], with the channel varying fastest as output layers have it, to [B, C, T, H, W]."""
    cells = tokens.reshape(len(tokens), *grid, *patch, -1).permute(0, 7, 1, 4, 2, 5, 3, 6)
    return cells.flatten(6, 7).flatten(4, 5).flatten(2, 3)


def timestep_of(time: Tensor) -> Tensor:
    """Converts time to a timestep in [0, 1000]. Whole steps stay exactly whole, which k / 1000 x 1000 does not."""
    timestep = time * 1000
    return torch.where((timestep - timestep.round()).abs() < 1e-4, timestep.round(), timestep)


def attend_in_groups(query: Tensor, key: Tensor, value: Tensor, heads: int, bias: Tensor | None = None) -> Tensor:
    """Attention within each group of [B, groups, tokens, D]. `bias` is [B x groups, 1, 1, keys]."""
    parts = (part.flatten(0, 1).unflatten(2, (heads, -1)) for part in (query, key, value))
    return attention(*parts, bias=bias).unflatten(0, query.shape[:2])
