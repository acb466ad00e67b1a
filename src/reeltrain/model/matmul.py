"""Frozen linear layers that multiply in int8 or fp8, in the forward pass and for the gradient of their input.

Each token has its own scale, so a result does not depend on the rest of the batch.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.model.compat import fp8_product, int8_product, lacks_vnni
from reeltrain.model.precision import autocast, compute_dtype
from reeltrain.model.quantised import ROW_FORMATS, QuantisedLinear

_SIDE_MULTIPLE, _ROW_MULTIPLE = 16, 32  # that cuBLAS takes
_GROUP = 64


class EightBitLinear(QuantisedLinear):
    """A few channels of a transformer are a hundred times the others, and int8 would round those others to zero.

    So an orthogonal matrix first spreads each group of channels over the group (QuaRot, Ashkboos et al. 2024), and the
    weight is stored with the inverse. That is done on both sides, since gradients have such channels too. fp8 has an
    exponent for each value, and needs none of this.
    """

    def __init__(self, layer: nn.Linear, format_name: str) -> None:
        super().__init__(layer, format_name)
        self.rotates = format_name == "int8"
        self.largest_input = ROW_FORMATS[format_name][1]

    @staticmethod
    def takes(layer: nn.Linear) -> bool:
        return not (layer.in_features % _SIDE_MULTIPLE or layer.out_features % _SIDE_MULTIPLE)

    def fill(self, weight: Tensor) -> None:
        super().fill(self._on_both_sides(weight.float()))
        if self.format_name == "int8" and lacks_vnni(weight.device):
            self.largest_input = 63.0

    def dequantised(self, dtype: torch.dtype) -> Tensor:
        return self._on_both_sides(super().dequantised(torch.float32)).to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        output = _Product.apply(x.to(compute_dtype(x)).flatten(0, -2), self).unflatten(0, x.shape[:-1])
        return output if self.bias is None else output + self.bias.type_as(output)

    def rotated(self, rows: Tensor) -> Tensor:
        """The rotation is its own inverse."""
        if not self.rotates:
            return rows
        group = _GROUP if rows.shape[1] % _GROUP == 0 else _SIDE_MULTIPLE
        return (rows.reshape(-1, group) @ _hadamard(group, rows)).view(rows.shape)

    def _on_both_sides(self, weight: Tensor) -> Tensor:
        with autocast(weight.device, torch.float32):
            return self.rotated(self.rotated(weight).T).T


def _hadamard(size: int, like: Tensor) -> Tensor:
    """For a power of 4. All its rows have one sum, where Sylvester's would gather a token's mean in one channel."""
    matrix = four = 0.5 - torch.eye(4, dtype=like.dtype, device=like.device)
    for _ in range(round(math.log(size, 4)) - 1):
        matrix = torch.kron(matrix, four)
    return matrix


def _quantised(rows: Tensor, dtype: torch.dtype, largest: float) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(1, keepdim=True).float().clamp(min=1e-30) / largest
    codes = (rows / scales).clamp_(-largest, largest)
    return (codes if dtype.is_floating_point else codes.round_()).to(dtype), scales


@torch.library.custom_op("reeltrain::eight_bit_product", mutates_args=())
def _product(rows: Tensor, codes: Tensor, backwards: bool, dtype: torch.dtype) -> Tensor:
    """It is opaque to the compiler, which would otherwise keep the transposed weight from the forward pass."""
    columns, count = codes.T.contiguous().T if backwards else codes.T, len(rows)  # the fast kernels read by column
    if count % _ROW_MULTIPLE:
        rows = functional.pad(rows.view(torch.uint8), (0, 0, 0, -count % _ROW_MULTIPLE)).view(rows.dtype)
    rows = rows.contiguous()
    return (int8_product(rows, columns) if dtype == torch.int32 else fp8_product(rows, columns, dtype))[:count]


_product.register_fake(
    lambda rows, codes, backwards, dtype: rows.new_empty(rows.shape[0], codes.shape[int(backwards)], dtype=dtype)
)


def _multiplied(rows: Tensor, layer: EightBitLinear, *, backwards: bool) -> Tensor:
    """The weight's scales belong to its outputs, so they follow the forward product and precede the backward one."""
    rotated = layer.rotated(rows)
    codes, scales = _quantised(
        rotated * layer.scales if backwards else rotated, layer.weight.dtype, layer.largest_input
    )
    del rotated
    sums = torch.int32 if layer.format_name == "int8" else torch.promote_types(rows.dtype, torch.bfloat16)
    product = _product(codes, layer.weight, backwards, sums) * scales
    return layer.rotated((product if backwards else product.mul_(layer.scales)).type_as(rows))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, layer: EightBitLinear) -> Tensor:
        ctx.layer = layer
        return _multiplied(rows, layer, backwards=False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _multiplied(gradient, ctx.layer, backwards=True), None


def require_kernel(format_name: str, device: torch.device) -> None:
    """Trying is the test that holds for every card and build of torch."""
    try:
        codes = torch.zeros(_ROW_MULTIPLE, _ROW_MULTIPLE, device=device).to(ROW_FORMATS[format_name][0])
        _product(codes, codes, True, torch.int32 if format_name == "int8" else torch.bfloat16)
    except (RuntimeError, TypeError) as error:
        other = "fp8 needs an RTX 40 series card, an H100 or newer. Use int8" if format_name == "fp8" else "Use auto"
        raise ReeltrainError(
            f"train.matmul={format_name} does not run on this device ({first_line(error)}). {other}."
        ) from error
