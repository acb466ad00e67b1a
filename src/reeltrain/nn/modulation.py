"""The modulated norm with which each part of a block begins, and the gated residual step with which it ends."""

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional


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
