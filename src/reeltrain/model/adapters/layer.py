"""peft's layers, with forward passes that use less VRAM, take a quantised base, and have a strength and a switch."""

from typing import Any, ClassVar

import peft
import torch
from peft.tuners import lokr, lora
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.model.adapters.updates import row_norms
from reeltrain.model.names import DEFAULT
from reeltrain.model.precision import autocast
from reeltrain.model.products import Factors, multiply


class LoraLinear(lora.Linear):
    """LoRA on a frozen base, with no wide temporary. `model/products.py` has its arithmetic."""

    strength = 1.0
    adapter: str | None = DEFAULT

    def factors(self) -> Factors | None:
        """Returns the matrices of the adapter that runs, or None unless there is one on a frozen base."""
        base = self.base_layer
        if self.adapter is None or base.weight.requires_grad or (base.bias is not None and base.bias.requires_grad):
            return None
        return Factors(base, *self._matrices(self.adapter))

    def forward(self, x: Tensor) -> Tensor:
        if (factors := self.factors()) is not None:
            return next(multiply(x, [factors]))
        plain = self.base_layer(x)
        if self.adapter is None:
            return plain
        down, up = (part.type_as(plain) for part in self._matrices(self.adapter))
        return plain + functional.linear(functional.linear(x.type_as(plain), down), up)

    def _matrices(self, adapter: str) -> tuple[Tensor, Tensor]:
        down, scale = self.lora_A[adapter].weight, self.strength * self.scaling[DEFAULT]
        return down if scale == 1 else down * scale, self.lora_B[adapter].weight


class DoraLinear(lora.Linear):
    """DoRA. As in the paper and in peft, no gradient passes through the rows' norms."""

    strength = 1.0
    adapter: str | None = DEFAULT

    def forward(self, x: Tensor) -> Tensor:
        base, scale = self.base_layer, self.scaling[DEFAULT]
        plain = base(x)
        if self.adapter is None:
            return plain
        down, up = self.lora_A[self.adapter].weight, self.lora_B[self.adapter].weight
        with torch.no_grad(), autocast(x.device, torch.float32):
            weight = base.weight.float() if isinstance(base, nn.Linear) else base.dequantised(torch.float32)
            norms = row_norms(torch.addmm(weight, up.float(), down.float(), alpha=scale))
        gains = self.lora_magnitude_vector[self.adapter].weight.float() / norms
        # A gain is near 1, where 16 bits would round away most of what was learned, so only its excess is applied.
        excess, up = (self.strength * (gains - 1)).type_as(plain), up * (self.strength * scale * gains)[:, None]
        turned = functional.linear(functional.linear(x.type_as(plain), down.type_as(plain)), up.type_as(plain))
        return plain + torch.addcmul(turned, plain if base.bias is None else plain - base.bias.type_as(plain), excess)


class LokrLinear(lokr.Linear):
    """LoKr with its two factors applied in turn. peft builds their product, which is as large as the base weight."""

    strength = 1.0
    adapter: str | None = DEFAULT

    def forward(self, x: Tensor) -> Tensor:
        plain = self.base_layer(x)
        if self.adapter is None:
            return plain
        small = self.lokr_w1[self.adapter] * (self.strength * self.scaling[DEFAULT])
        groups = x.type_as(plain).unflatten(-1, (small.shape[1], -1))
        for factor in [self.lokr_w2] if DEFAULT in self.lokr_w2 else [self.lokr_w2_b, self.lokr_w2_a]:
            groups = functional.linear(groups, factor[self.adapter].type_as(plain))
        return plain + functional.linear(groups.mT, small.type_as(plain)).mT.flatten(-2)


class LokrTuner(peft.LoKrModel):
    layers_mapping: ClassVar[dict[type, Any]] = {nn.Linear: LokrLinear}
