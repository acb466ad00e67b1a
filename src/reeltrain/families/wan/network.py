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
    image: Tensor | None  # [B, L, D], from CLIP
    rotary: Rotary
    video_bias: Tensor | None
    split: TokenSplit | None


class WanBlock(Adopted):
    def forward(self, x: Tensor, context: Context) -> Tensor:
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (self.scale_shift_table + context.modulation).unbind(2)

        normed = _modulated(self.norm1, x, shift, scale)
        mixed = self._attend_to_video(normed, context)
        x = torch.addcmul(x, mixed, gate).type_as(x)

        x = x + self._attend_to_conditions(self.norm2(x), context)

        return torch.addcmul(x, self.ffn(_modulated(self.norm3, x, ffn_shift, ffn_scale)), ffn_gate).type_as(x)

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


def _modulated(norm: nn.Module, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, norm(x.float()), 1 + scale).type_as(x)


def _heads(layer: Any, *parts: Tensor) -> list[Tensor]:
    return [part.unflatten(2, (layer.heads, -1)) for part in parts]


def _position_waves(positions: Tensor, width: int) -> Tensor:
    """Rotary positions are only relative. A small network learns many times faster when it also knows where it is."""
    count = width // 6
    angles = (positions[..., None] * 2 * 32.0 ** -(torch.arange(count, device=positions.device) / count)).flatten(2)
    return functional.pad(torch.cat([angles.sin(), angles.cos()], dim=2), (0, width - 6 * count))


class WanNetwork(Adopted):
    def __init__(self, stock: Any, text_length: int, *, in_pixels: bool = False) -> None:
        """No stock pipeline runs a model `in_pixels`, so it is free to add absolute positions and mask its text."""
        super().__init__(stock)
        del self.rope
        self.blocks = nn.ModuleList(WanBlock(block) for block in stock.blocks)
        self.patch = tuple(stock.config.patch_size)
        self.text_length = text_length
        self.in_pixels = in_pixels
        side = 2 * (stock.config.attention_head_dim // 6)
        self.rotary_channels = (stock.config.attention_head_dim - 2 * side, side, side)

    def forward(self, noisy: Tensor, timestep: Tensor, batch: Batch) -> Tensor:
        frames = noisy.shape[2]
        if "condition_latents" in batch.inputs:
            noisy = torch.cat([noisy, batch.inputs["condition_latents"]], dim=1)
        if missing := -frames % self.patch[0]:
            noisy = functional.pad(noisy, (0, 0, 0, 0, 0, missing))
        grid = [size // patch for size, patch in zip(noisy.shape[2:], self.patch, strict=True)]
        tokens = patchify(noisy, self.patch)  # [B, N, C x patch]
        split = TokenSplit(batch.sequence_group, tokens.shape[1])
        x = functional.linear(split.scatter(tokens), self.patch_embedding.weight.flatten(1), self.patch_embedding.bias)

        embedder = self.condition_embedder
        with autocast(x.device, torch.float32):
            time = embedder.time_embedder(embedder.timesteps_proj(timestep))[:, None]  # [B, 1, D]
            modulation = embedder.time_proj(functional.silu(time)).unflatten(2, (6, -1))
        text, mask = batch.inputs["text"], batch.inputs["text_mask"]
        text, text_bias = (text, key_bias(mask)) if self.in_pixels else collapse_padding(text, mask, self.text_length)
        positions = grid_positions([torch.arange(size, device=x.device) for size in grid])
        if self.in_pixels:
            x = x + split.scatter(_position_waves(positions, x.shape[2])).type_as(x)
        context = Context(
            modulation,
            embedder.text_embedder(text.type_as(x)),
            text_bias,
            embedder.image_embedder(batch.inputs["image_tokens"].type_as(x))
            if "image_tokens" in batch.inputs
            else None,
            rotary_tables(positions, self.rotary_channels),
            None if batch.real is None else key_bias(token_mask(batch.real, self.patch)),
            None if split.group is None else split,
        )
        for block in self.blocks:
            x = block(x, context)

        shift, scale = (self.scale_shift_table + time[:, :, None]).unbind(2)
        patches = split.gather(self.proj_out(_modulated(self.norm_out, x, shift, scale)))
        return unpatchify(patches, grid, self.patch)[:, :, :frames]
