"""The matrix products of frozen linear layers with LoRAs: of one layer, or of several that read one input.

A LoRA costs memory traffic and hardly any FLOPs. So the products add to their sum in place, and a shared input is read
once by all the down matrices, and quantised once. The frozen weights stay apart, since joining them would copy them.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.model.compat import has_forward_hooks
from reeltrain.model.precision import compute_dtype
from reeltrain.model.quantised import EightBitLinear, QuantisedLinear, dequantised, eight_bit_outputs


class Factors(NamedTuple):
    """A layer that computes base(x) + up(down(x)). `base` is a frozen `nn.Linear` or `QuantisedLinear`."""

    base: Any
    down: Tensor
    up: Tensor


def project(x: Tensor, *layers: Any) -> Iterator[Tensor]:
    """Returns `layer(x)` for each of any linear layers, adapted or not.

    In eager mode an output is finished as it is taken, so that gradient checkpointing can stop recomputing before it.
    """
    found = [layer.factors() for layer in layers if hasattr(layer, "factors") and not has_forward_hooks(layer)]
    if len(found) == len(layers) and all(part is not None and type(part.base) is type(found[0].base) for part in found):
        return multiply(x, found)
    return (layer(x) for layer in layers)


def project_qkv(x: Tensor, source: Tensor, query: nn.Module, key: nn.Module, value: nn.Module) -> Iterator[Tensor]:
    """Returns attention's query from `x`, and its key and value from `source`, which may be `x`."""
    return project(x, query, key, value) if source is x else chain([query(x)], project(source, key, value))


def multiply(x: Tensor, layers: Sequence[Factors]) -> Iterator[Tensor]:
    """Yields the outputs of layers whose bases are of one class."""
    bases = tuple(layer.base for layer in layers)
    dtype = compute_dtype(x if isinstance(bases[0], QuantisedLinear) else bases[0].weight)
    rows, down = x.to(dtype).flatten(0, -2), _joined([layer.down for layer in layers], 0).to(dtype)
    outputs = _Products.apply(rows, bases, down, *(layer.up.to(dtype) for layer in layers))
    eight_bit = eight_bit_outputs(rows.detach(), bases) if isinstance(bases[0], EightBitLinear) else None
    for output, base in zip(outputs, bases, strict=True):
        if not torch.compiler.is_compiling():
            _add_base(output.detach(), rows.detach(), base, eight_bit)
        yield output.unflatten(0, x.shape[:-1])


def _add_base(output: Tensor, rows: Tensor, base: Any, eight_bit: Iterator[Tensor] | None) -> None:
    if eight_bit is None:
        output.addmm_(rows, _weight(base, rows.dtype).T)
    else:
        output.add_(next(eight_bit))


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _weight(base: Any, dtype: torch.dtype) -> Tensor:
    return base.dequantised(dtype) if isinstance(base, QuantisedLinear) else base.weight.to(dtype)


class _Products(torch.autograd.Function):
    """In eager mode, its outputs lack the bases' products, which the caller adds once the inputs have been saved."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        # Without a gradient, Dynamo passes no `ctx` if it counts as many parameters here as there are inputs.
        rows, bases, down, *ups = inputs
        middle = functional.linear(rows, down)
        ctx.bases = bases
        ctx.save_for_backward(rows, middle, down, *ups)
        biases = [None if base.bias is None else base.bias.to(rows.dtype) for base in bases]
        parts = list(zip(middle.split([up.shape[1] for up in ups], 1), ups, biases, strict=True))
        if not torch.compiler.is_compiling():
            return tuple(functional.linear(*part) for part in parts)
        if isinstance(bases[0], EightBitLinear):
            pairs = zip(parts, eight_bit_outputs(rows, bases), strict=True)
            return tuple(_output(*part, None, None) + product for part, product in pairs)
        return tuple(_output(*part, rows, _weight(base, rows.dtype)) for part, base in zip(parts, bases, strict=True))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (rows, middle, down, *ups), bases = ctx.saved_tensors, ctx.bases
        narrow = _joined([gradient @ up for gradient, up in zip(gradients, ups, strict=True)], 1)
        middles = middle.split([up.shape[1] for up in ups], 1)
        of_ups = [gradient.T @ part for gradient, part in zip(gradients, middles, strict=True)]
        of_rows = _rows_gradient(list(gradients), narrow, down, ups, bases) if ctx.needs_input_grad[0] else None
        return of_rows, None, narrow.T @ rows, *of_ups


def _rows_gradient(gradients: list[Tensor], narrow: Tensor, down: Tensor, ups: list[Tensor], bases: Any) -> Tensor:
    is_compiling = torch.compiler.is_compiling()
    if isinstance(bases[0], EightBitLinear):
        total = _output(narrow, down.T, None, None, None) if is_compiling else narrow @ down
        for base, gradient in zip(bases, gradients, strict=True):
            total = total + base.input_gradient(gradient)
        return total
    weights = [base.weight for base in bases]
    scales: list[Tensor] = [base.scales for base in bases if isinstance(base, QuantisedLinear)]
    return (_opaque_input_gradient if is_compiling else _input_gradient)(gradients, narrow, down, ups, weights, scales)


@torch.library.custom_op("reeltrain::adapted_output", mutates_args=())
def _output(middle: Tensor, up: Tensor, bias: Tensor | None, rows: Tensor | None, weight: Tensor | None) -> Tensor:
    """Sums two linear layers. The compiler has no `addmm` in place, and would copy the first one's output."""
    output = functional.linear(middle, up, bias)
    return output if rows is None or weight is None else output.addmm_(rows, weight.T)


_output.register_fake(lambda middle, up, *_: middle.new_empty(middle.shape[0], up.shape[0]))


def _input_gradient(
    gradients: list[Tensor], narrow: Tensor, down: Tensor, ups: list[Tensor], stored: list[Tensor], scales: list[Tensor]
) -> Tensor:
    """Returns the gradient of the layers' input. `stored` are their weights, which are quantised if they have `scales`.

    With many rows, adding the LoRAs to the weights moves fewer bytes than a product of their own. The forward pass
    never does so, since 16 bits would round a small update out of the loss.
    """
    merges = len(narrow) > 2 * sum(map(len, ups))
    total = None if merges else narrow @ down
    downs = down.split([up.shape[1] for up in ups])
    for number, (gradient, up, weight) in enumerate(zip(gradients, ups, stored, strict=True)):
        shape, dtype = (len(up), down.shape[1]), gradient.dtype
        weight = dequantised(weight, scales[number], shape, dtype) if scales else weight.to(dtype, copy=merges)
        if merges:
            weight.addmm_(up, downs[number])
        total = gradient @ weight if total is None else total.addmm_(gradient, weight)
    assert total is not None
    return total


# As a custom op it may branch on the rows without another graph, and no dequantised weight is saved for it.
_opaque_input_gradient = torch.library.custom_op("reeltrain::adapted_input_gradient", _input_gradient, mutates_args=())
_opaque_input_gradient.register_fake(lambda _, narrow, down, *__: narrow.new_empty(narrow.shape[0], down.shape[1]))
