"""The gated residual step with which a block ends."""

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks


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
