"""Skipping the repeated blocks of a trace, so that 40 equal blocks take as long to trace as three."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from reeltrain.model.compat import map_tensors, tensors_in
from reeltrain.planning.recorder import Recorder


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "_Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.requires_grad)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype)


class _Call(NamedTuple):
    """A call of a block that was traced."""

    number: int
    inputs: list[weakref.ref[Any]]
    """The storages of its inputs, which are alive if it saved them."""
    outputs: Any
    """Its result, with tensors on the meta device."""


class _Skipped(torch.autograd.Function):
    """Stands in for a block: it saves the same inputs, and has outputs and gradients of the same sizes."""

    @staticmethod
    def forward(context: Any, like: _Call, *inputs: Tensor) -> tuple[Tensor, ...]:
        context.save_for_backward(*(own for own, held in zip(inputs, like.inputs, strict=False) if held() is not None))
        context.inputs = [(tensor.shape, tensor.dtype) if tensor.requires_grad else None for tensor in inputs]
        return tuple(_Layout.of(tensor).empty() for tensor in tensors_in(like.outputs))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(wanted and torch.empty(wanted[0], dtype=wanted[1]) for wanted in context.inputs)


def skip_repeats(blocks: Sequence[nn.Module], recorder: Recorder) -> dict[int, int]:
    """Makes a block skip its work if an equal one has run on equal inputs. Returns what `Recorder.fill_in` takes.

    The first and the last block always run, since the layers around the blocks count as theirs.
    """
    traced: dict[object, _Call] = {}
    repeats: dict[int, int] = {}

    def run(block: nn.Module, kind: object, forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*arguments, **named)
        inputs, number = tensors_in([arguments, named]), len(recorder.blocks) - 1
        key = (kind, *map(_Layout.of, inputs), *_settings(dict(enumerate(arguments)) | named))
        if (like := traced.get(key)) is None:
            outputs = forward(*arguments, **named)
            storages = [weakref.ref(tensor.untyped_storage()) for tensor in inputs]
            if not {id(tensor) for tensor in inputs} & {id(tensor) for tensor in tensors_in(outputs)}:
                traced[key] = _Call(number, storages, map_tensors(partial(torch.empty_like, device="meta"), outputs))
            return outputs
        repeats[number] = like.number
        made = iter(_Skipped.apply(like, *inputs, *(weight for weight in block.parameters() if weight.requires_grad)))
        return map_tensors(lambda _: next(made), like.outputs)

    blocks[0].register_forward_pre_hook(lambda *_: traced.clear())  # each pass has other tensors beside its blocks
    for block in blocks[1:-1]:
        vars(block)["forward"] = partial(run, block, _kind(block), block.forward)
    return repeats


def _kind(block: nn.Module) -> object:
    """Returns all that may set a block apart: its layers, their settings and the sizes of their weights."""
    layers = [(name, type(layer), *_settings(vars(layer))) for name, layer in block.named_modules()]
    return *layers, *map(_Layout.of, block.parameters())


def _settings(values: dict[Any, Any]) -> list[object]:
    return [(name, value) for name, value in values.items() if isinstance(value, int | float | str | None)]
