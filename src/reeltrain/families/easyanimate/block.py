"""One block of EasyAnimate: text and video attend to each other, through their own layers or through shared ones."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from reeltrain.nn.adopted import Adopted
from reeltrain.nn.attention import attention
from reeltrain.nn.modulation import add_gated, fp32_norm, modulated
from reeltrain.nn.rotary import Rotary, rotate
from reeltrain.parallel.sequence import TokenSplit


class Context(NamedTuple):
    """What every block gets besides the tokens."""

    time: Tensor  # [B, E], after its activation
    rotary: Rotary
    # Split apart, so that every rank holds tokens of both kinds and so uses every weight.
    video_split: TokenSplit
    text_split: TokenSplit


class Modulation(NamedTuple):
    shift: Tensor
    scale: Tensor
    gate: Tensor


class EasyAnimateBlock(Adopted):
    def __init__(self, stock: Any, *, is_last: bool) -> None:
        super().__init__(stock)
        self.is_last = is_last
        self.is_dual = stock.txt_ff is not None
        self.has_after_norm = stock.norm3 is not None

    def idle_weights(self) -> list[nn.Parameter]:
        """Those that only update the text, which nothing reads after the last block."""
        if not (self.is_last and self.is_dual):
            return []
        layers = (self.attn1.add_q_proj, self.attn1.norm_added_q, self.attn1.to_add_out, self.txt_ff)
        return [weight for layer in layers for weight in layer.parameters()]

    def forward(self, video: Tensor, text: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        for_video, for_text = _modulations(self.norm1, context.time)
        video_update, text_update = self._attend(
            modulated(self.norm1.norm, video, for_video.shift, for_video.scale),
            modulated(self.norm1.norm, text, for_text.shift, for_text.scale),
            context,
        )
        video_ff, text_ff = _modulations(self.norm2, context.time)
        video = self._feed_forward(self.ff, add_gated(video, video_update, for_video.gate), video_ff)
        if text_update is not None:
            layer = self.txt_ff if self.is_dual else self.ff
            text = self._feed_forward(layer, add_gated(text, text_update, for_text.gate), text_ff)
        # The original's LoRA files adapt idle layers too, and ranks wait for a gradient of every trained weight.
        if adapters := [weight.sum() for weight in self.idle_weights() if weight.requires_grad]:
            video = video + 0 * torch.stack(adapters).sum().type_as(video)
        return video, text

    def _feed_forward(self, layer: nn.Module, x: Tensor, modulation: Modulation) -> Tensor:
        update = layer(modulated(self.norm2.norm, x, modulation.shift, modulation.scale))
        return add_gated(x, fp32_norm(self.norm3, update) if self.has_after_norm else update, modulation.gate)

    def _attend(self, video: Tensor, text: Tensor, context: Context) -> tuple[Tensor, Tensor | None]:
        layer, video_split, text_split = self.attn1, context.video_split, context.text_split
        shared = (layer.to_q, layer.norm_q), (layer.to_k, layer.norm_k), (layer.to_v, None)
        for_text = shared
        if self.is_dual:
            for_text = (
                (layer.add_q_proj, layer.norm_added_q),
                (layer.add_k_proj, layer.norm_added_k),
                (layer.add_v_proj, None),
            )

        def heads(x: Tensor, split: TokenSplit, projection: nn.Module, norm: nn.LayerNorm | None) -> Tensor:
            projected = projection(x).unflatten(2, (layer.heads, -1))
            return split.to_heads(projected if norm is None else fp32_norm(norm, projected).type_as(projected))

        query, key, value = (heads(video, video_split, *part) for part in shared)
        query, key = rotate(query, context.rotary), rotate(key, context.rotary)
        key = torch.cat([heads(text, text_split, *for_text[1]), key], dim=1)
        value = torch.cat([heads(text, text_split, *for_text[2]), value], dim=1)
        if not self.is_last:
            query = torch.cat([heads(text, text_split, *for_text[0]), query], dim=1)
        mixed = attention(query, key, value).unflatten(2, query.shape[2:])

        video = layer.to_out[0](video_split.to_tokens(mixed[:, -video_split.tokens :], layer.heads).flatten(2))
        if self.is_last:
            return video, None
        text = text_split.to_tokens(mixed[:, : text_split.tokens], layer.heads).flatten(2)
        return video, layer.to_add_out(text) if self.is_dual else text  # shared layers give the text no output layer


def _modulations(layer: Any, time: Tensor) -> tuple[Modulation, Modulation]:
    """For video and for text, each part [B, 1, D] in fp32."""
    parts = layer.linear(time).float()[:, None].chunk(6, dim=2)
    return Modulation(*parts[:3]), Modulation(*parts[3:])
