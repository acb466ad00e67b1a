"""Weights stored in 8-bit floats, plain or with the scales that ComfyUI keeps beside them."""

import math
from functools import partial

import torch
from torch import Tensor

from reeltrain.errors import ReeltrainError
from reeltrain.weights.reading import Weights

_SCALES = ("scale_weight", "weight_scale")
# Marks of the format, and scales for activations, which only fp8 matrix products use.
_NOTES = ("scaled_fp8", "comfy_quant", "scale_input", "input_scale")
_FOUR_BIT_MARKS = ("weight_scale_2", "absmax")
_REMEDY = "Name the model's fp8, fp16, bf16 or fp32 safetensors file."


def refuse_gguf(name: str) -> None:
    if name.lower().endswith(".gguf"):
        raise ReeltrainError(f"{name} is a GGUF file, which cannot be loaded. {_REMEDY}")


def dequantised(stored: Weights, origin: str) -> Weights:
    """The weights without scales or marks. Each fp8 one becomes fp32 as it is read. `origin` is for messages."""

    def unsupported(name: str) -> ReeltrainError:
        return ReeltrainError(f"{origin} is quantised in a way that cannot be loaded (see {name}). {_REMEDY}")

    scales = {}
    for name, shape in stored.shapes.items():
        layer, _, leaf = name.rpartition(".")
        if leaf in _FOUR_BIT_MARKS:
            raise unsupported(name)
        if leaf in _SCALES and (weight := f"{layer}.weight") in stored:
            rows = stored.shapes[weight][0]
            if math.prod(shape) != 1 and shape not in ((rows,), (rows, 1)):
                raise unsupported(name)
            scales[weight] = name

    def read(name: str) -> Tensor:
        tensor = stored[name]
        if not tensor.is_floating_point():
            raise unsupported(name)
        if name in scales:
            return tensor.float() * stored[scales[name]].float().reshape(-1, *[1] * (tensor.ndim - 1))
        return tensor.to(torch.float32) if tensor.dtype.itemsize == 1 else tensor

    shapes = {name: shape for name, shape in stored.shapes.items() if name.rpartition(".")[2] not in _SCALES + _NOTES}
    return Weights({name: partial(read, name) for name in shapes}, shapes)
