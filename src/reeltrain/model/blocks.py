"""Recomputation and compilation, applied to a network's repeated blocks from outside."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from reeltrain.core.errors import first_line
from reeltrain.model.attention import is_self_attention
from reeltrain.model.compat import compile_for_any_shape, compiler_error, without_views
from reeltrain.model.names import is_adapter
from reeltrain.model.offloading import HostCopy, Offloader
from reeltrain.model.slicing import Slicing

logger = logging.getLogger(__name__)

_MOST_VARIANTS = 64  # torch would run the ninth eagerly

Streams = Tensor | tuple[Tensor, ...]
"""A block's first argument, by position or by keyword: the tokens that pass from block to block."""


def _run(
    block: Callable[..., Any], first: str | None, streams: Streams, context: tuple[Any, ...], named: dict[str, Any]
) -> Any:
    """`first` is the keyword of `streams`, if they came by one."""
    return block(streams, *context, **named) if first is None else block(**{first: streams}, **named)


def _run_recomputed(
    block: Callable[..., Any],
    first: str | None,
    streams: Streams,
    context: tuple[Any, ...],
    named: dict[str, Any],
    **options: Any,
) -> Any:
    # Blocks draw no random numbers, so there is no generator state to keep.
    options |= {"use_reentrant": False, "preserve_rng_state": False}
    if not isinstance(streams, tuple):
        return checkpoint(lambda stream: _run(block, first, stream, context, named), streams, **options)
    # Only bare tensors can be offloaded.
    return checkpoint(lambda *parts: _run(block, first, parts, context, named), *streams, **options)


def _attention_policy(_: object, operator: object, *arguments: Tensor, **options: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if is_self_attention(operator, arguments) else CheckpointPolicy.PREFER_RECOMPUTE


_keep_attention = partial(create_selective_checkpoint_contexts, _attention_policy)


def _run_keeping_attention(*call: Any) -> Any:
    return _run_recomputed(*call, context_fn=_keep_attention)


_RUNS: dict[str, Callable[..., Any]] = {
    "none": _run,
    "keep_attention": _run_keeping_attention,
    "all": _run_recomputed,
    "offload": _run_recomputed,
}


def eager_stage(method: Callable[..., Any], tokens: Streams, context: Any) -> Any:
    return (_run_recomputed if torch.is_grad_enabled() else _run)(method, None, tokens, (context,), {})


OFFLOADING = ("offload", "offload_attention")
KEEPING_ATTENTION = {"keep_attention": "all", "offload_attention": "offload"}
"""Each with the way that differs from it only by computing attention again."""


class BlockRunner(nn.Module):
    """Runs one block, keeping as much for the backward pass as `recompute` says."""

    def __init__(self, block: Any, runs: dict[str, Callable[..., Any]], offloader: Offloader) -> None:
        super().__init__()
        self._block = block
        self._runs, self._offloader = runs, offloader
        self.recompute = "none"
        self.slice_tokens = 0

    def forward(self, *arguments: Any, **named: Any) -> Any:
        first = None if arguments else next(iter(named))
        streams = arguments[0] if first is None else named.pop(first)
        recompute = self.recompute if torch.is_grad_enabled() else "none"
        if self.slice_tokens:
            offloader = self._offloader if recompute in OFFLOADING else None
            keeps, prefetch = recompute in KEEPING_ATTENTION, self._offloader.begin_block()
            output = Slicing(self.slice_tokens, self._stage, keeps, offloader, prefetch).run(self._block, *arguments)
        else:
            with _kept_on_host(streams) if recompute == "offload" else nullcontext():
                output = self._call(recompute, self._block, first, streams, arguments[1:], named)
        # FSDP gathers for the backward pass in a hook on each output, which a view loses if it is changed in place.
        return without_views(output) if isinstance(self, FSDPModule) else output

    def _stage(self, method: Callable[..., Any], tokens: Streams, context: Any) -> Any:
        return self._call("all" if torch.is_grad_enabled() else "none", method, None, tokens, (context,), {})

    def _call(self, recompute: str, part: Callable[..., Any], first: str | None, streams: Streams, *rest: Any) -> Any:
        if self._runs[recompute] is not _RUNS[recompute]:
            try:
                return self._runs[recompute](part, first, self._as_later_blocks_get(streams), *rest)
            except compiler_error() as error:
                cause = getattr(error, "inner_exception", error)
                if isinstance(cause, torch.OutOfMemoryError):
                    raise cause from error
                logger.warning("Running eagerly, since torch.compile failed on a block (%s).", first_line(cause))
                self._runs.update(_RUNS)  # all blocks share it
        return _RUNS[recompute](part, first, streams, *rest)

    def _as_later_blocks_get(self, streams: Streams) -> Any:
        """The first trained block's input needs no gradient, which alone would double the number of graphs."""
        if isinstance(streams, tuple):
            return tuple(map(self._as_later_blocks_get, streams))
        if streams.requires_grad or not torch.is_grad_enabled() or not streams.is_floating_point():
            return streams
        is_trained = any(weight.requires_grad for weight in self._block.parameters())
        return streams.detach().requires_grad_() if is_trained else streams

    def __getattr__(self, name: str) -> Any:
        """A stock forward pass may read a block's attributes."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
            return getattr(self._block, name)


def wrap_blocks(network: nn.Module, blocks: Sequence[nn.Module], *, compiled: bool) -> None:
    """Blocks of one class share their compiled code, in which every size but 1 is a variable.

    Compiling the recomputation too lets the compiler drop what the backward pass does not need.
    """
    if compiled:
        compile_for_any_shape(_MOST_VARIANTS)
    runs = {name: torch.compile(run, dynamic=True) for name, run in _RUNS.items()} if compiled else _RUNS
    names, offloader = {module: name for name, module in network.named_modules()}, Offloader()
    for block in blocks:
        network.set_submodule(names[block], BlockRunner(block, runs, offloader))


def block_width(block: nn.Module) -> int:
    """The commonest number of inputs among its layers' weights."""
    sides = Counter(
        weight.shape[1] for name, weight in block.named_parameters() if weight.ndim > 1 and not is_adapter(name)
    )
    return sides.most_common(1)[0][0] if sides else 1


def checkpoint_mode(number: int, recompute: str, count: int, with_attention: int = 0) -> str:
    """The first `count` blocks are recomputed, and the first `with_attention` of them with their attention."""
    if number >= count:
        return "none"
    return KEEPING_ATTENTION.get(recompute, recompute) if number < with_attention else recompute


def set_recomputation(
    runners: Sequence[Any], recompute: str, count: int, with_attention: int = 0, slice_tokens: int = 0
) -> None:
    for number, runner in enumerate(runners):
        runner.recompute = checkpoint_mode(number, recompute, count, with_attention)
        runner.slice_tokens = 0 if runner.recompute == "none" else slice_tokens


def _kept_on_host(streams: Streams) -> AbstractContextManager[object]:
    """Unlike `save_on_cpu`, it leaves the weights and the inputs that all blocks share where they are."""
    own = {stream.untyped_storage().data_ptr() for stream in (streams if isinstance(streams, tuple) else (streams,))}

    def pack(tensor: Tensor) -> Tensor | HostCopy:
        is_own = tensor.untyped_storage().data_ptr() in own and tensor.numel()
        return HostCopy(tensor.detach(), pinned=tensor.is_cuda) if is_own else tensor.detach()

    return saved_tensors_hooks(pack, lambda packed: packed.restored() if isinstance(packed, HostCopy) else packed)
