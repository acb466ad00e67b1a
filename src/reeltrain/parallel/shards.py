"""Treating whole tensors and tensors sharded along their first axis alike."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard


def local(tensor: Tensor) -> Tensor:
    """The rows that this rank holds, sharing their memory."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def own_rows(tensor: Tensor) -> slice | None:
    """Which rows of the whole tensor this rank holds; None if it is not sharded."""
    if not isinstance(tensor, DTensor):
        return None
    axis = next(axis for axis, placement in enumerate(tensor.placements) if isinstance(placement, Shard))
    rows_per_rank = -(-tensor.shape[0] // tensor.device_mesh.size(axis))
    start = min(tensor.device_mesh.get_local_rank(axis) * rows_per_rank, tensor.shape[0])
    return slice(start, min(start + rows_per_rank, tensor.shape[0]))


@torch.no_grad()
def assign(tensor: Tensor, whole: Tensor) -> None:
    rows = own_rows(tensor)
    local(tensor).copy_(whole if rows is None else whole[rows])
