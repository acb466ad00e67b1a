"""Recomputation and compilation, applied to a network's repeated blocks from outside."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from reeltrain.model.attention import is_self_attention

_MOST_VARIANTS = 64

Streams = Tensor | tuple[Tensor, ...]
"""A block's first argument: the tokens that pass from block to block."""


def _run(block: nn.Module, streams: Streams, *context: Any) -> Any:
    return block(streams, *context)


def _run_recomputed(block: nn.Module, streams: Streams, *context: Any, **options: Any) -> Any:
    # Blocks draw no random numbers, so there is no generator state to keep.
    options |= {"use_reentrant": False, "preserve_rng_state": False}
    if isinstance(streams, Tensor):
        return checkpoint(block, streams, *context, **options)
    return checkpoint(lambda *parts: block(parts, *context), *streams, **options)  # only bare tensors can be offloaded


def _attention_policy(_: object, operator: object, *arguments: Tensor, **options: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if is_self_attention(operator, arguments) else CheckpointPolicy.PREFER_RECOMPUTE


_keep_attention = partial(create_selective_checkpoint_contexts, _attention_policy)


def _run_keeping_attention(block: nn.Module, streams: Streams, *context: Any) -> Any:
    return _run_recomputed(block, streams, *context, context_fn=_keep_attention)


_RUNS: dict[str, Callable[..., Any]] = {
    "none": _run,
    "keep_attention": _run_keeping_attention,
    "all": _run_recomputed,
    "offload": _run_recomputed,
}


class BlockRunner(nn.Module):
    """Runs one block, keeping as much for the backward pass as `recompute` says."""

    def __init__(self, block: nn.Module, runs: dict[str, Callable[..., Any]]) -> None:
        super().__init__()
        self._block = block
        self._runs = runs
        self.recompute = "none"

    def forward(self, streams: Streams, *context: Any) -> Any:
        recompute = self.recompute if torch.is_grad_enabled() else "none"
        with _kept_on_host(streams) if recompute == "offload" else nullcontext():
            return self._runs[recompute](self._block, streams, *context)


def wrap_blocks(network: nn.Module, blocks: Sequence[nn.Module], *, compiled: bool) -> None:
    """Blocks of one class share their compiled code, and a shape that changes becomes a variable of it.

    Compiling the recomputation too lets the compiler drop what the backward pass does not need.
    """
    if compiled:  # each mix of batch size, masks and text length is a variant, and torch would run the ninth eagerly
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MOST_VARIANTS)
    runs = {name: torch.compile(run) for name, run in _RUNS.items()} if compiled else _RUNS
    names = {module: name for name, module in network.named_modules()}
    for block in blocks:
        network.set_submodule(names[block], BlockRunner(block, runs))


def set_recomputation(runners: Sequence[Any], recompute: str, count: int) -> None:
    for number, runner in enumerate(runners):
        runner.recompute = recompute if number < count else "none"


def _kept_on_host(streams: Streams) -> AbstractContextManager[object]:
    """Unlike `save_on_cpu`, it leaves the weights and the inputs that all blocks share where they are."""
    own = {stream.untyped_storage().data_ptr() for stream in (streams if isinstance(streams, tuple) else (streams,))}

    def pack(tensor: Tensor) -> tuple[Tensor, torch.device]:
        if tensor.untyped_storage().data_ptr() not in own:
            return tensor.detach(), tensor.device
        host = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
        return host.copy_(tensor, non_blocking=tensor.is_cuda), tensor.device

    return saved_tensors_hooks(pack, lambda packed: packed[0].to(packed[1], non_blocking=packed[1].type == "cuda"))
