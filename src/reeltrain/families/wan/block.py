"""One block of Wan, over the layers of diffusers' block."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from reeltrain.nn.adopted import Adopted
from reeltrain.nn.attention import attention
from reeltrain.nn.modulation import add_gated, modulated
from reeltrain.nn.precision import rms_norm
from reeltrain.nn.rotary import Rotary
from reeltrain.parallel.sequence import TokenSplit


class Context(NamedTuple):
    """What every block gets besides the tokens."""

    modulation: Tensor  # [B, runs, 6, D] in fp32, for equal runs of tokens that share a time
    text: Tensor  # [B, L, D]
    text_bias: Tensor | None
    image: Tensor | None  # [B, L, D], from CLIP
    rotary: Rotary
    video_bias: Tensor | None
    split: TokenSplit | None


class WanBlock(Adopted):
    def forward(self, x: Tensor, context: Context) -> Tensor:
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (self.scale_shift_table + context.modulation).unbind(2)
        x = _gated(x, self._attend_to_video(modulated_by_run(self.norm1, x, shift, scale), context), gate)
        x = x + self._attend_to_conditions(self.norm2(x), context)
        return _gated(x, self.ffn(modulated_by_run(self.norm3, x, ffn_shift, ffn_scale)), ffn_gate)

    def _attend_to_video(self, x: Tensor, context: Context) -> Tensor:
        layer = self.attn1
        query, key, value = _heads(
            layer, rms_norm(layer.norm_q, layer.to_q(x)), rms_norm(layer.norm_k, layer.to_k(x)), layer.to_v(x)
        )
        return layer.to_out[0](
            attention(query, key, value, rotary=context.rotary, bias=context.video_bias, split=context.split)
        )

    def _attend_to_conditions(self, x: Tensor, context: Context) -> Tensor:
        layer, text, image = self.attn2, context.text, context.image
        query, key, value = _heads(
            layer, rms_norm(layer.norm_q, layer.to_q(x)), rms_norm(layer.norm_k, layer.to_k(text)), layer.to_v(text)
        )
        mixed = attention(query, key, value, bias=context.text_bias)
        if image is not None:
            key, value = _heads(layer, rms_norm(layer.norm_added_k, layer.add_k_proj(image)), layer.add_v_proj(image))
            mixed = mixed + attention(query, key, value)
        return layer.to_out[0](mixed)


def modulated_by_run(norm: nn.LayerNorm, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return modulated(norm, x.unflatten(1, (shift.shape[1], -1)), shift[:, :, None], scale[:, :, None]).flatten(1, 2)


def _gated(x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
    runs = (gate.shape[1], -1)
    return add_gated(x.unflatten(1, runs), update.unflatten(1, runs), gate[:, :, None]).flatten(1, 2)


def _heads(layer: Any, *parts: Tensor) -> list[Tensor]:
    return [part.unflatten(2, (layer.heads, -1)) for part in parts]
