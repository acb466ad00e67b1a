"""Gradient checkpointing and `torch.compile`, applied to a network's repeated blocks from outside."""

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

from reeltrain.model import compat
from reeltrain.model.attention import is_self_attention
from reeltrain.model.names import is_adapter
from reeltrain.model.offloading import HostCopy, Offloader
from reeltrain.model.slicing import Slicing

logger = logging.getLogger(__name__)

_RECOMPILE_LIMIT = 64  # torch's default is 8 graphs a function

Streams = Tensor | tuple[Tensor, ...]
"""A block's first argument, by position or by keyword: the tokens that pass from block to block."""


def _run(
    block: Callable[..., Any], first: str | None, streams: Streams, context: tuple[Any, ...], named: dict[str, Any]
) -> Any:
    """Calls the block. `first` is the keyword under which `streams` is passed, or None to pass it by position."""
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
    """An uncompiled `slicing.Stage`."""
    return (_run_recomputed if torch.is_grad_enabled() else _run)(method, None, tokens, (context,), {})


OFFLOADING = ("offload", "offload_attention")
KEEPING_ATTENTION = {"keep_attention": "all", "offload_attention": "offload"}
"""Maps each mode that saves attention's output to the mode that recomputes it."""


class BlockCompiler:
    """Compiles a network's blocks, each as one graph in which every size but 1 is a variable.

    Blocks of one class share their graphs. Gradient checkpointing is inside the graph, so that the compiler can drop
    what the backward pass does not need. A block with a graph break would be slower than an eager one, so its class
    runs eagerly, with a warning.
    """

    def __init__(self) -> None:
        compat.compile_for_any_shape(_RECOMPILE_LIMIT)
        self._runs = {mode: torch.compile(run, dynamic=True, fullgraph=True) for mode, run in _RUNS.items()}
        self.failed: set[type] = set()
        """The classes of block that run eagerly."""
        self.is_warmed_up = False
        """Whether all graphs should exist by now, so that a new one earns a warning."""

    def run(self, kind: type, mode: str, *call: Any) -> Any:
        """Returns the output of a block of class `kind`. If it cannot be compiled, it is run eagerly."""
        graphs = compat.compiled_graphs()
        try:
            output = self._runs[mode](*call)
        except compat.compiler_errors() as error:
            if isinstance(cause := getattr(error, "inner_exception", error), torch.OutOfMemoryError):
                raise cause from error
            reason = compat.compiler_failure(error)
            logger.warning("%s runs eagerly, since torch.compile cannot compile it whole (%s).", kind.__name__, reason)
            self.failed.add(kind)
            return _RUNS[mode](*call)
        if self.is_warmed_up and compat.compiled_graphs() > graphs:
            logger.warning("%s was recompiled during training. TORCH_LOGS=recompiles shows why.", kind.__name__)
        return output


class BlockRunner(nn.Module):
    """Runs one block in the gradient checkpointing mode `recompute`, in slices if `slice_tokens` is set."""

    def __init__(self, block: Any, compiler: BlockCompiler | None, offloader: Offloader) -> None:
        super().__init__()
        self._block, self._offloader = block, offloader
        self.compiler = compiler
        self.recompute = "none"
        self.slice_tokens = 0

    @property
    def is_compiled(self) -> bool:
        return self.compiler is not None and type(self._block) not in self.compiler.failed

    def forward(self, *arguments: Any, **named: Any) -> Any:
        first = None if arguments else next(iter(named))
        streams = arguments[0] if first is None else named.pop(first)
        recompute = self.recompute if torch.is_grad_enabled() else "none"
        if self.slice_tokens:
            offloader = self._offloader if recompute in OFFLOADING else None
            keeps, prefetch = recompute in KEEPING_ATTENTION, self._offloader.begin_block()
            slicing = Slicing(self.slice_tokens, self._stage, keeps, offloader, prefetch)
            output = self._block.in_slices(slicing, streams, *arguments[1:], **named)
        else:
            with _kept_on_host(streams) if recompute == "offload" else nullcontext():
                output = self._call(recompute, self._block, first, streams, arguments[1:], named)
        # FSDP gathers for the backward pass in a hook on each output, which a view loses if it is changed in place.
        return compat.without_views(output) if isinstance(self, FSDPModule) else output

    def _stage(self, method: Callable[..., Any], tokens: Streams, context: Any) -> Any:
        return self._call("all" if torch.is_grad_enabled() else "none", method, None, tokens, (context,), {})

    def _call(self, recompute: str, part: Callable[..., Any], first: str | None, streams: Streams, *rest: Any) -> Any:
        if self.compiler and self.is_compiled:
            return self.compiler.run(type(self._block), recompute, part, first, self._requiring_grad(streams), *rest)
        return _RUNS[recompute](part, first, streams, *rest)

    def _requiring_grad(self, streams: Streams) -> Any:
        """Makes the first trained block's input require a gradient, as later ones do, so that they share a graph."""
        if isinstance(streams, tuple):
            return tuple(map(self._requiring_grad, streams))
        if streams.requires_grad or not torch.is_grad_enabled() or not streams.is_floating_point():
            return streams
        is_trained = any(weight.requires_grad for weight in self._block.parameters())
        return streams.detach().requires_grad_() if is_trained else streams

    def __getattr__(self, name: str) -> Any:
        """Falls back to the block's attributes, which a stock forward pass may read."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
            return getattr(self._block, name)


def wrap_blocks(network: nn.Module, blocks: Sequence[nn.Module], *, compiled: bool) -> None:
    """Replaces each block in the network with a `BlockRunner` around it."""
    if compiled and compat.compiler_is_disabled():
        logger.warning("Running eagerly, since TORCHDYNAMO_DISABLE or TORCH_COMPILE_DISABLE is set.")
        compiled = False
    compiler = BlockCompiler() if compiled else None
    names, offloader = {module: name for name, module in network.named_modules()}, Offloader()
    for block in blocks:
        network.set_submodule(names[block], BlockRunner(block, compiler, offloader))


def block_width(block: nn.Module) -> int:
    """Returns the block's hidden size, taken as the commonest input size among its weights."""
    sides = Counter(
        weight.shape[1] for name, weight in block.named_parameters() if weight.ndim > 1 and not is_adapter(name)
    )
    return sides.most_common(1)[0][0] if sides else 1


def checkpoint_mode(number: int, recompute: str, count: int, with_attention: int = 0) -> str:
    """Returns a block's mode. The first `count` are checkpointed, and the first `with_attention` redo attention too."""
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
    """Offloads the saved `streams` to host memory. `save_on_cpu` would also move weights and shared inputs."""
    held = {stream.untyped_storage().data_ptr() for stream in (streams if isinstance(streams, tuple) else (streams,))}

    def pack(tensor: Tensor) -> Tensor | HostCopy:
        is_stream = tensor.untyped_storage().data_ptr() in held and tensor.numel()
        return HostCopy(tensor.detach(), pinned=tensor.is_cuda) if is_stream else tensor.detach()

    return saved_tensors_hooks(pack, lambda packed: packed.restored() if isinstance(packed, HostCopy) else packed)
