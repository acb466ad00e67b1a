"""Replicating (DDP) and sharding (FSDP) a single-device model from outside."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel

from reeltrain.parallel.config import ParallelConfig
from reeltrain.parallel.launch import collective_timeout
from reeltrain.parallel.world import World


def local(tensor: Tensor) -> Tensor:
    """The rows that this rank holds, sharing their memory."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def own_rows(tensor: Tensor) -> slice | None:
    """Returns the rows that this rank holds, or None if the tensor is not sharded."""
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


def shard(
    model: nn.Module,
    blocks: Sequence[nn.Module],
    config: ParallelConfig,
    world: World,
    dtype: torch.dtype,
    fp32_weights: Sequence[nn.Parameter] = (),
) -> None:
    """Shard each block, then the rest. Call it on the meta device. The model's `predict` gathers as `forward` does.

    FSDP gathers a block in one format, so its `fp32_weights`, which are small, go with the rest, which is not cast.
    """
    mesh, exact = _mesh(config, world), set(fp32_weights)
    offload = CPUOffloadPolicy(pin_memory=world.device.type == "cuda") if config.offload_optimizer else OffloadPolicy()
    # Blocks are gathered in 16 bits. Inputs are left alone: a time that passed through bf16 would be rounded.
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for block in blocks:
        fully_shard(
            block,
            mesh=mesh,
            mp_policy=policy,
            offload_policy=offload,
            reshard_after_forward=not config.keep_gathered,
            ignored_params=exact,
        )
    # FSDP does not look inside a sharded block, so expose its layers for the fp32 weights to be found.
    model.block_layers = nn.ModuleList(layer for block in blocks for layer in block.children())
    sharded: set[Any] = {weight for weight in model.parameters() if isinstance(weight, DTensor)}
    fully_shard(model, mesh=mesh, offload_policy=offload, ignored_params=sharded)
    del model.block_layers
    register_fsdp_forward_method(model, "predict")


def _mesh(config: ParallelConfig, world: World) -> DeviceMesh:
    """Builds the mesh by hand, since `init_device_mesh` ignores our timeout."""
    if world.size == config.shard:
        assert distributed.group.WORLD is not None, "a sharded run has joined a job"
        return DeviceMesh.from_group(distributed.group.WORLD, world.device.type)
    ranks, timeout = torch.arange(world.size).view(-1, config.shard), collective_timeout(config)
    groups = [distributed.new_subgroups_by_enumeration(rows.tolist(), timeout=timeout)[0] for rows in (ranks.T, ranks)]
    return DeviceMesh.from_group(groups, world.device.type, ranks, mesh_dim_names=("replicate", "shard"))


class _WithWeights(nn.Module):
    """Calls a module but shows DDP only some of its weights, since DDP waits for the gradient of each that it sees."""

    def __init__(self, model: nn.Module, weights: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self.weights, self._call = nn.ParameterList(weights), model.__call__

    def forward(self, *inputs: Any) -> Any:
        return self._call(*inputs)


def replicate(model: nn.Module, weights: Iterable[nn.Parameter], world: World) -> nn.Module:
    """Returns the module to call to train `weights`. Every rank has loaded the same values, so none are sent."""
    if world.size == 1 or isinstance(model, FSDPModule):
        return model
    return DistributedDataParallel(_WithWeights(model, weights), init_sync=False, gradient_as_bucket_view=True)


def gradient_sync(model: nn.Module, *, last: bool) -> AbstractContextManager[object]:
    """DDP syncs gradients on the last micro-batch only. FSDP syncs on each, or it would hold them unsharded."""
    return model.no_sync() if isinstance(model, DistributedDataParallel) and not last else nullcontext()


def release_gathered(model: nn.Module) -> None:
    """Free the weights that FSDP gathered for a forward pass that had no backward pass."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
