"""A short forward pass over the layers of diffusers' Wan transformer.

It equals the stock one, and adds padding masks, a sequence split and cheaper text.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.families.wan.text_padding import collapse_padding
from reeltrain.interfaces.batch import Batch
from reeltrain.nn.adopted import Adopted
from reeltrain.nn.attention import attention, key_bias, token_mask
from reeltrain.nn.patches import patchify, unpatchify
from reeltrain.nn.precision import autocast, rms_norm
from reeltrain.nn.rotary import Rotary, grid_positions, rotary_tables
from reeltrain.parallel.sequence import TokenSplit


class Context(NamedTuple):
    """What every block gets besides the tokens."""

    modulation: Tensor  # [B, 1, 6, D], fp32
    text: Tensor  # [B, L, D]
    text_bias: Tensor
    rotary: Rotary
    video_bias: Tensor | None
    split: TokenSplit | None


class WanBlock(Adopted):
    def forward(self, x: Tensor, context: Context) -> Tensor:
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (self.scale_shift_table + context.modulation).unbind(2)

        normed = _modulated(self.norm1, x, shift, scale)
        mixed = _attend(self.attn1, normed, normed, rotary=context.rotary, bias=context.video_bias, split=context.split)
        x = torch.addcmul(x, mixed, gate).type_as(x)

        x = x + _attend(self.attn2, self.norm2(x), context.text, bias=context.text_bias)

        return torch.addcmul(x, self.ffn(_modulated(self.norm3, x, ffn_shift, ffn_scale)), ffn_gate).type_as(x)


def _modulated(norm: nn.Module, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, norm(x.float()), 1 + scale).type_as(x)


def _attend(layer: Any, x: Tensor, source: Tensor, **options: Any) -> Tensor:
    parts = rms_norm(layer.norm_q, layer.to_q(x)), rms_norm(layer.norm_k, layer.to_k(source)), layer.to_v(source)
    query, key, value = (part.unflatten(2, (layer.heads, -1)) for part in parts)
    return layer.to_out[0](attention(query, key, value, **options))


class WanNetwork(Adopted):
    def __init__(self, stock: Any, text_length: int) -> None:
        super().__init__(stock)
        del self.rope
        self.blocks = nn.ModuleList(WanBlock(block) for block in stock.blocks)
        self.patch = tuple(stock.config.patch_size)
        self.text_length = text_length
        side = 2 * (stock.config.attention_head_dim // 6)
        self.rotary_channels = (stock.config.attention_head_dim - 2 * side, side, side)

    def forward(self, noisy: Tensor, timestep: Tensor, batch: Batch) -> Tensor:
        grid = [size // patch for size, patch in zip(noisy.shape[2:], self.patch, strict=True)]
        tokens = patchify(noisy, self.patch)  # [B, N, C x patch]
        split = TokenSplit(batch.sequence_group, tokens.shape[1])
        x = functional.linear(split.scatter(tokens), self.patch_embedding.weight.flatten(1), self.patch_embedding.bias)

        embedder = self.condition_embedder
        with autocast(x.device, torch.float32):
            time = embedder.time_embedder(embedder.timesteps_proj(timestep))[:, None]  # [B, 1, D]
            modulation = embedder.time_proj(functional.silu(time)).unflatten(2, (6, -1))
        text, text_bias = collapse_padding(batch.inputs["text"], batch.inputs["text_mask"], self.text_length)
        positions = grid_positions([torch.arange(size, device=x.device) for size in grid])
        context = Context(
            modulation,
            embedder.text_embedder(text.type_as(x)),
            text_bias,
            rotary_tables(positions, self.rotary_channels),
            None if batch.real is None else key_bias(token_mask(batch.real, self.patch)),
            None if split.group is None else split,
        )
        for block in self.blocks:
            x = block(x, context)

        shift, scale = (self.scale_shift_table + time[:, :, None]).unbind(2)
        return unpatchify(split.gather(self.proj_out(_modulated(self.norm_out, x, shift, scale))), grid, self.patch)
