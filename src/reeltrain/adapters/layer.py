"""peft's LoRA layer, with cheaper arithmetic."""

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.model.precision import compute_dtype


class LoraLinear(lora.Linear):
    """The scale goes on the narrow middle, and the base's product is added in place, so no wide tensor is made twice.

    The base comes last so that recomputation can stop before it, where its output is not needed.
    """

    def forward(self, x: Tensor) -> Tensor:
        base, scale = self.base_layer, self.scaling["default"]
        is_plain = isinstance(base, nn.Linear)
        dtype = compute_dtype(base.weight if is_plain else x)
        down, up = (part["default"].weight.to(dtype) for part in (self.lora_A, self.lora_B))
        rows = x.to(dtype).flatten(0, -2)
        middle = functional.linear(rows, down)
        middle = middle if scale == 1 else middle * scale
        if is_plain:
            output = functional.linear(middle, up, None if base.bias is None else base.bias.to(dtype))
            weight = base.weight.to(dtype).T
            output = torch.addmm(output, rows, weight) if torch.compiler.is_compiling() else output.addmm_(rows, weight)
        else:
            output = functional.linear(middle, up) + base(rows)
        return output.unflatten(0, x.shape[:-1])
