"""Frozen linear layers with quantised weights.

`QuantisedLinear` stores 8 or 4 bits and multiplies in 16 or 32 (`model.quantize`). `EightBitLinear` also multiplies in
int8 or fp8 (`train.matmul`), with a scale for each token, so that no result depends on the rest of the batch.
"""

import importlib
import importlib.util
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.model.compat import convert_tensors, fp8_product, int8_product, lacks_vnni
from reeltrain.model.names import is_adapter
from reeltrain.model.precision import autocast, compute_dtype

_NF4_BLOCK = 64
_SIDE_MULTIPLE, _FEWEST_ROWS = 16, 32  # cuBLAS requires these
_GROUP = 64
ROW_FORMATS = {"fp8": (torch.float8_e4m3fn, 448.0), "int8": (torch.int8, 127.0)}
BYTES_PER_VALUE = {"fp8": 1.0, "int8": 1.0, "nf4": 0.5 + 4 / _NF4_BLOCK}


def require_quantiser(format_name: str | None) -> None:
    if format_name == "nf4" and importlib.util.find_spec("bitsandbytes") is None:
        raise ReeltrainError("model.quantize=nf4 needs a package: pip install bitsandbytes")


class QuantisedLinear(nn.Module):
    """A linear layer with a scale per row (fp8, int8) or per 64 values (NF4). It starts on the meta device."""

    def __init__(self, layer: nn.Linear, format_name: str) -> None:
        super().__init__()
        self.format_name = format_name
        self.shape = (layer.out_features, layer.in_features)
        self.bias = layer.bias
        if format_name == "nf4":
            require_quantiser(format_name)
            importlib.import_module("bitsandbytes")  # it registers its operators
            count = layer.weight.numel()
            codes, scales = torch.empty(-(-count // 2), 1, dtype=torch.uint8, device="meta"), (-(-count // _NF4_BLOCK),)
        else:
            codes, scales = torch.empty(self.shape, dtype=ROW_FORMATS[format_name][0], device="meta"), self.shape[:1]
        self.weight = nn.Parameter(codes, requires_grad=False)
        self.scales = nn.Parameter(torch.empty(scales, device="meta"), requires_grad=False)

    @torch.no_grad()
    def fill(self, weight: Tensor) -> None:
        weight = weight.float().contiguous()
        if self.format_name == "nf4":
            codes, scales = torch.ops.bitsandbytes.quantize_4bit(weight, _NF4_BLOCK, "nf4", torch.uint8)
        else:
            dtype, largest = ROW_FORMATS[self.format_name]
            scales = weight.abs().amax(1).clamp(min=1e-20) / largest
            codes = (weight / scales[:, None]).clamp(-largest, largest)
            codes = (codes if dtype.is_floating_point else codes.round()).to(dtype)
        self.weight.copy_(codes.view_as(self.weight))
        self.scales.copy_(scales)

    def dequantised(self, dtype: torch.dtype) -> Tensor:
        opaque = self.format_name == "fp8" and torch.compiler.is_compiling()
        return (_opaquely_dequantised if opaque else dequantised)(self.weight, self.scales, self.shape, dtype)

    def forward(self, x: Tensor) -> Tensor:
        output = _Product.apply(x.to(compute_dtype(x)), self)
        return output if self.bias is None else output + self.bias.type_as(output)


def dequantised(codes: Tensor, scales: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    if codes.dtype == torch.uint8:
        return torch.ops.bitsandbytes.dequantize_4bit(codes, scales, _NF4_BLOCK, "nf4", shape, dtype).view(*shape)
    return codes.to(dtype).mul_(scales[:, None])  # every code is exact in 16 bits, and the product is taken in 32


@torch.library.custom_op("reeltrain::dequantised", mutates_args=())
def _opaquely_dequantised(codes: Tensor, scales: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Dequantises outside the compiled kernels, since Triton cannot read fp8 on older GPUs such as the A100."""
    return dequantised(codes, scales, shape, dtype)


_opaquely_dequantised.register_fake(lambda codes, scales, shape, dtype: scales.new_empty(shape, dtype=dtype))


@torch.library.custom_op("reeltrain::input_gradient", mutates_args=())
def _input_gradient(gradient: Tensor, codes: Tensor, scales: Tensor, shape: Sequence[int]) -> Tensor:
    """Returns the input's gradient. As a custom op, it keeps the compiler from saving the dequantised weight."""
    return gradient @ dequantised(codes, scales, shape, gradient.dtype)


_input_gradient.register_fake(lambda gradient, codes, scales, shape: gradient.new_empty(*gradient.shape[:-1], shape[1]))


class _Product(torch.autograd.Function):
    """A linear layer that dequantises again in the backward pass, where autograd would save the full weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: QuantisedLinear) -> Tensor:
        ctx.layer = layer
        return functional.linear(x, layer.dequantised(x.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _input_gradient(gradient, ctx.layer.weight, ctx.layer.scales, ctx.layer.shape), None


def frozen_linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and not layer.weight.requires_grad and not is_adapter(name)
    }


def quantise_loaded(model: nn.Module, format_name: str) -> nn.Module:
    """Quantises a loaded model's frozen linear layers in place, freeing each weight before the next."""
    for name in list(frozen_linear_layers(model)):
        layer: Any = model.get_submodule(name)
        quantised = QuantisedLinear(layer, format_name)
        convert_tensors(quantised, placing(layer.weight.device))
        quantised.fill(layer.weight)
        model.set_submodule(name, quantised)
    return model


def placing(device: torch.device) -> Callable[[Tensor], Tensor]:
    """Returns a converter that allocates meta tensors on `device`, and moves the others with their values."""
    return lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device)


class EightBitLinear(QuantisedLinear):
    """A linear layer whose forward product and input gradient are computed in int8 or fp8.

    A few channels of a transformer are a hundred times the others, which int8 would round to zero.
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
        output = _EightBitProduct.apply(x.to(compute_dtype(x)).flatten(0, -2), self).unflatten(0, x.shape[:-1])
        return output if self.bias is None else output + self.bias.type_as(output)

    def input_gradient(self, gradient: Tensor) -> Tensor:
        """The weight's scales belong to the axis that is summed here, so they go on the gradient."""
        codes, scales = self.coded(self.rotated(gradient) * self.scales)
        product = _eight_bit_product(codes, self.weight.T.contiguous(), self.sum_dtype(gradient))
        return self.rotated((product * scales).type_as(gradient))

    def coded(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Returns `rows` in 8 bits, and each row's scale. Unlike a tensor's, it fuses with what made the row."""
        dtype, largest = self.weight.dtype, self.largest_input
        scales = rows.abs().amax(1, keepdim=True).float().clamp(min=1e-30) / largest
        codes = (rows / scales).clamp_(-largest, largest)
        return (codes if dtype.is_floating_point else codes.round_()).to(dtype), scales

    def sum_dtype(self, rows: Tensor) -> torch.dtype:
        return torch.int32 if self.format_name == "int8" else torch.promote_types(rows.dtype, torch.bfloat16)

    def rotated(self, rows: Tensor) -> Tensor:
        """Applies the Hadamard rotation, which is its own inverse, to each group of channels."""
        if not self.rotates:
            return rows
        group = _GROUP if rows.shape[1] % _GROUP == 0 else _SIDE_MULTIPLE
        return (rows.reshape(-1, group) @ _hadamard(group, rows)).view(rows.shape)

    def _on_both_sides(self, weight: Tensor) -> Tensor:
        with autocast(weight.device, torch.float32):
            return self.rotated(self.rotated(weight).T).T


def _hadamard(size: int, like: Tensor) -> Tensor:
    """Returns a regular Hadamard matrix of size 4^n. Sylvester's would gather a token's mean in one channel."""
    matrix = four = 0.5 - torch.eye(4, dtype=like.dtype, device=like.device)
    for _ in range(round(math.log(size, 4)) - 1):
        matrix = torch.kron(matrix, four)
    return matrix


@torch.library.custom_op("reeltrain::eight_bit_product", mutates_args=())
def _eight_bit_product(rows: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns rows @ weight.T, the one layout that the fast kernels take. As a custom op, it pads with no guard."""
    count = len(rows)
    if count < _FEWEST_ROWS:
        rows = functional.pad(rows.view(torch.uint8), (0, 0, 0, _FEWEST_ROWS - count)).view(rows.dtype)
    rows, columns = rows.contiguous(), weight.contiguous().T
    return (int8_product(rows, columns) if dtype == torch.int32 else fp8_product(rows, columns, dtype))[:count]


_eight_bit_product.register_fake(
    lambda rows, weight, dtype: rows.new_empty(rows.shape[0], weight.shape[0], dtype=dtype)
)


def eight_bit_outputs(rows: Tensor, layers: Sequence[EightBitLinear]) -> Iterator[Tensor]:
    """Yields each layer's product, without its bias, from one quantised copy of `rows`."""
    codes, scales = layers[0].coded(layers[0].rotated(rows))
    for layer in layers:
        product = _eight_bit_product(codes, layer.weight, layer.sum_dtype(rows)) * scales
        yield layer.rotated(product.mul_(layer.scales).type_as(rows))


class _EightBitProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, layer: EightBitLinear) -> Tensor:
        ctx.layer = layer
        output = next(eight_bit_outputs(rows, [layer]))
        # Compiled by torch 2.11, a Function that returns a tensor which it wrote in place gets zero gradients.
        return output.clone() if torch.compiler.is_compiling() else output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.input_gradient(gradient), None


def require_kernel(format_name: str, device: torch.device) -> None:
    """Raises unless a trial 8-bit product runs, since support depends on the GPU and the build of torch."""
    try:
        codes = torch.zeros(_FEWEST_ROWS, _FEWEST_ROWS, device=device).to(ROW_FORMATS[format_name][0])
        _eight_bit_product(codes, codes, torch.int32 if format_name == "int8" else torch.bfloat16)
    except (RuntimeError, TypeError) as error:
        other = "fp8 needs an RTX 40 series card, an H100 or newer. Use int8" if format_name == "fp8" else "Use auto"
        raise ReeltrainError(
            f"train.matmul={format_name} does not run on this device ({first_line(error)}). {other}."
        ) from error
