"""Running a block on a slice of its tokens at a time, and its self-attention on a group of heads at a time.

Gradient checkpointing still holds all the activations of one block, some 30 times its input. In slices it holds about
9 times. The room that this frees can keep each block's attention output, which is most of the work on a long clip.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from reeltrain.model.offloading import Offloader
from reeltrain.model.precision import autocast, compute_dtype

_FEWEST_HEADS = 4  # a kernel needs several to fill the device
_MOST_GROUPS = 5

Stage = Callable[[Callable[..., Any], Any, Any], Any]
"""Calls a method of the block with its tokens and their context, under gradient checkpointing if gradients are on."""


class SlicedBlock(nn.Module):
    """A block in which only one self-attention mixes tokens. `context` holds its other inputs.

    A subclass with a `forward` of its own runs in slices only if it also has its own `in_slices`.
    """

    mixes_elsewhere = False
    """Whether another layer mixes tokens after all, so that the block must run whole."""

    def forward(self, x: Any, context: Any) -> Any:
        """Runs the block. Tuples hold independent sequences, passed together so that FSDP gathers the block once."""
        if isinstance(x, tuple):
            return tuple(self.forward(*pair) for pair in zip(x, context, strict=True))
        return self.after_attention((x, self.attend(*self.before_attention(x, context), context)), context)

    def in_slices(self, slicing: "Slicing", x: Any, context: Any) -> Any:
        """Takes the arguments of `forward`, and returns its result."""
        if isinstance(x, tuple):
            return tuple(slicing.run(self, *pair) for pair in zip(x, context, strict=True))
        return slicing.run(self, x, context)

    @abstractmethod
    def before_attention(self, x: Tensor, context: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the query, key and value, each [B, N, heads, head size], with positions applied."""

    @abstractmethod
    def attend(self, query: Tensor, key: Tensor, value: Tensor, context: Any) -> Tensor:
        """Returns self-attention over any subset of the heads: [B, N, heads x head size]."""

    @abstractmethod
    def after_attention(self, tokens: tuple[Tensor, ...], context: Any) -> Any:
        """Returns the block's output. `tokens` are its input, then attention's output for each group of heads.

        Slices' outputs are joined along axis 1, part by part if they are tuples.
        """

    @abstractmethod
    def cut(self, context: Any, tokens: int, count: int) -> list[tuple[int, Any]]:
        """Returns the lengths and contexts of about `count` slices."""


def can_slice(block: nn.Module) -> bool:
    owner = next(kind for kind in type(block).__mro__ if "forward" in vars(kind))
    return isinstance(block, SlicedBlock) and "in_slices" in vars(owner) and not block.mixes_elsewhere


def even_spans(total: int, count: int) -> list[slice]:
    count = min(count, total)
    return [slice(start, stop) for start, stop in pairwise(total * n // count for n in range(count + 1))]


def joined_heads(groups: Sequence[Tensor]) -> Tensor:
    return groups[0] if len(groups) == 1 else torch.cat(list(groups), dim=2)


class Stash:
    """A stand-in for a saved tensor, which `make` restores or recomputes, contiguous, on first use."""

    def __init__(self, make: Callable[[], Tensor]) -> None:
        self._make = make

    @cached_property
    def tensor(self) -> Tensor:
        make = self._make
        del self._make  # and what it holds
        return make()


def stashes(count: int, make_all: Callable[[], Sequence[Tensor]]) -> list[Stash]:
    """Returns stashes for tensors that are computed together, but freed one by one."""
    made: dict[int, Tensor] = {}

    def take(number: int) -> Tensor:
        if not made:
            made.update(enumerate(make_all()))
        return made.pop(number)

    return [Stash(partial(take, number)) for number in range(count)]


class _Saved:
    def __init__(self, tensor: Tensor) -> None:
        self.source: Tensor | Stash = tensor.detach()
        self.layout = tensor.shape, tensor.stride(), tensor.storage_offset()

    def read(self) -> Tensor:
        if isinstance(self.source, Tensor):
            return self.source
        (shape, strides, offset), whole = self.layout, self.source.tensor
        return whole.as_strided(shape, strides, whole.storage_offset() + offset)


@contextmanager
def stashing() -> Iterator[Callable[[Tensor, Stash], None]]:
    """Yields a function that replaces a contiguous tensor with a stash in all that autograd has saved inside."""
    saved: list[_Saved] = []

    def pack(tensor: Tensor) -> _Saved:
        saved.append(_Saved(tensor))
        return saved[-1]

    def replace(tensor: Tensor, stash: Stash) -> None:
        for one in saved:
            if isinstance(one.source, Tensor) and _is_part(one.source, tensor):
                shape, strides, offset = one.layout
                one.source, one.layout = stash, (shape, strides, offset - tensor.storage_offset())

    try:
        with saved_tensors_hooks(pack, _Saved.read):
            yield replace
    finally:
        saved.clear()  # autograd keeps `pack`


def _is_part(part: Tensor, whole: Tensor) -> bool:
    is_inside = 0 <= part.storage_offset() - whole.storage_offset() < whole.numel()
    return part.untyped_storage() is whole.untyped_storage() and part.dtype == whole.dtype and is_inside


@dataclass(frozen=True)
class Slicing:
    """Runs a block in slices, saving only its input and attention output: on the host, given an `offloader`.

    Autograd builds the whole graph, so any attention kernel, adapter and way of sharding works. The saved queries,
    keys and values are replaced with stashes that recompute them.
    """

    tokens: int
    stage: Stage
    keeps_attention: bool = True
    offloader: Offloader | None = None
    after_attention_gradients: Callable[[], None] = lambda: None

    def run(self, block: SlicedBlock, x: Tensor, context: Any) -> Any:
        return _run(self, block, x, context)


def _run(slicing: Slicing, block: SlicedBlock, x: Tensor, context: Any) -> Any:
    stage, offloader = slicing.stage, slicing.offloader
    x, dtype = x.contiguous(), compute_dtype(x)
    lengths, contexts = zip(*block.cut(context, x.shape[1], -(-len(x) * x.shape[1] // slicing.tokens)), strict=True)
    rows, device = x.split(lengths, dim=1), x.device
    saved_input = Stash(offloader.offload(x)) if offloader else Stash(x.detach().contiguous)

    @contextmanager
    def again() -> Iterator[None]:
        with torch.no_grad(), autocast(device, dtype):
            yield

    def project(rows: Iterable[Tensor]) -> Iterator[list[Tensor]]:
        for row, row_context in zip(rows, contexts, strict=True):
            yield _by_group(stage(block.before_attention, row, row_context))

    def project_again() -> list[Tensor]:
        with again():
            return _assembled(project(saved_input.tensor.split(lengths, dim=1)), lengths)

    def attend(parts: Sequence[Tensor]) -> Tensor:
        return block.attend(parts[0], parts[1], parts[2], context).contiguous()

    def attend_again() -> list[Tensor]:
        parts = project_again()
        with again():
            return [attend(parts[n : n + 3]) for n in range(0, len(parts), 3)]

    with stashing() as replace:
        pieces = list(zip(*project(rows), strict=True))
        mixed: list[Tensor] = []
        inputs = stashes(len(pieces), project_again)
        while pieces:
            parts = [torch.cat(pieces.pop(0), dim=1).contiguous() for _ in range(3)]
            if not mixed and parts[2].requires_grad:  # the backward pass comes to the first group last
                parts[2].register_hook(lambda _: slicing.after_attention_gradients())
            mixed.append(attend(parts))
            while parts:
                replace(parts.pop(0), inputs.pop(0))

        if not slicing.keeps_attention:
            outputs = stashes(len(mixed), attend_again)
        else:
            outputs = [Stash(offloader.offload(group)) for group in mixed] if offloader else []
        slices = zip(rows, *(group.split(lengths, dim=1) for group in mixed), strict=True)
        output = _joined([stage(block.after_attention, *pair) for pair in zip(slices, contexts, strict=True)])
        for tensor, stash in zip([x, *mixed], [saved_input, *outputs], strict=False):
            replace(tensor, stash)
    if offloader:
        offloader.end_block()
    return output


def _joined(slices: list[Any]) -> Any:
    if isinstance(slices[0], tuple):
        return tuple(torch.cat(parts, dim=1) for parts in zip(*slices, strict=True))
    return torch.cat(slices, dim=1)


def _by_group(parts: Sequence[Tensor]) -> list[Tensor]:
    """Splits the heads into groups, and returns the query, key and value of each group in turn."""
    heads = parts[0].shape[2]
    count = max(n for n in range(1, _MOST_GROUPS + 1) if n == 1 or (heads % n == 0 and heads // n >= _FEWEST_HEADS))
    return [part for group in zip(*(part.chunk(count, dim=2) for part in parts), strict=True) for part in group]


def _assembled(slices: Iterable[Sequence[Tensor]], lengths: Sequence[int]) -> list[Tensor]:
    """Concatenates the slices part by part, while only one slice exists at a time."""
    wholes: list[Tensor] = []
    for parts, stop in zip(slices, accumulate(lengths), strict=True):
        wholes = wholes or [part.new_empty(len(part), sum(lengths), *part.shape[2:]) for part in parts]
        for whole, part in zip(wholes, parts, strict=True):
            whole[:, stop - part.shape[1] : stop] = part
    return wholes
