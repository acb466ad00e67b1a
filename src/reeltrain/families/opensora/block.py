"""One block of `OpenSoraT2V`, over the layers of diffusers' Allegro block."""

from typing import Any, NamedTuple

from torch import Tensor

from reeltrain.families.opensora.architecture import Architecture
from reeltrain.families.opensora.downsampler import ConvFeedForward, LocalMixer, from_subgrids, to_subgrids
from reeltrain.families.opensora.positions import as_adjacent_pairs
from reeltrain.interfaces.geometry import Shape
from reeltrain.nn.adopted import Adopted
from reeltrain.nn.attention import attention
from reeltrain.nn.modulation import add_gated, modulated
from reeltrain.nn.rotary import Rotary
from reeltrain.parallel.sequence import TokenSplit


class Context(NamedTuple):
    """What every block gets besides the tokens. With a downsampler, `rotary` and `video_bias` are per sub-grid."""

    time: Tensor  # [B, 1, 1, D], fp32
    modulation: Tensor  # [B, 1, 6, D], fp32
    text: Tensor  # [B, L, D]
    text_bias: Tensor
    grid: Shape
    rotary: Rotary | None
    video_bias: Tensor | None
    split: TokenSplit | None


class OpenSoraBlock(Adopted):
    def __init__(self, architecture: Architecture) -> None:
        from diffusers.models.transformers.transformer_allegro import AllegroTransformerBlock

        stock = AllegroTransformerBlock(
            architecture.width,
            architecture.num_attention_heads,
            architecture.attention_head_dim,
            cross_attention_dim=architecture.width,
            activation_fn=architecture.activation_fn,
            attention_bias=architecture.attention_bias,
            norm_elementwise_affine=architecture.norm_elementwise_affine,
            norm_eps=architecture.norm_eps,
        )
        super().__init__(stock)
        del self.norm3  # never used
        self.heads = architecture.num_attention_heads
        self.downsampling = architecture.downsampling
        if self.downsampling:
            self.attn1.downsampler = LocalMixer(architecture.width, self.downsampling)
            self.ff = ConvFeedForward(architecture.width)

    def forward(self, streams: tuple[Tensor, ...], contexts: tuple[Context, ...]) -> tuple[Tensor, ...]:
        """The clips and any stills pass in one call, so that a sharded block is gathered once."""
        return tuple(self._advance(x, context) for x, context in zip(streams, contexts, strict=True))

    def _advance(self, x: Tensor, context: Context) -> Tensor:
        shift, scale, gate, ff_shift, ff_scale, ff_gate = (self.scale_shift_table + context.modulation).unbind(2)

        mixed = self._attend_to_video(modulated(self.norm1, x, shift, scale), context)
        x = add_gated(x, mixed, gate)

        x = x + self.attn2.to_out[0](attention(*self._heads(self.attn2, x, context.text), bias=context.text_bias))

        normed = modulated(self.norm2, x, ff_shift, ff_scale)
        mixed = self.ff(normed, context.grid) if self.downsampling else self.ff(normed)
        return add_gated(x, mixed, ff_gate)

    def _attend_to_video(self, x: Tensor, context: Context) -> Tensor:
        if self.downsampling:
            x = to_subgrids(self.attn1.downsampler(x, context.grid), context.grid, self.downsampling.strides)
        query, key, value = self._heads(self.attn1, x, x)
        if context.rotary is not None:
            query, key = as_adjacent_pairs(query), as_adjacent_pairs(key)
        mixed = attention(query, key, value, rotary=context.rotary, bias=context.video_bias, split=context.split)
        if self.downsampling:
            mixed = from_subgrids(mixed, context.grid, self.downsampling.strides)
        return self.attn1.to_out[0](mixed)

    def _heads(self, layer: Any, x: Tensor, source: Tensor) -> list[Tensor]:
        parts = layer.to_q(x), layer.to_k(source), layer.to_v(source)
        return [part.unflatten(2, (self.heads, -1)) for part in parts]
