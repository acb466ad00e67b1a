"""A short forward pass over the layers of diffusers' Latte-1 transformer.

It equals the stock one, and adds text masks, clips shorter than the temporal table, and joint stills. The frames of a
clip share one set of text keys, where the stock one projects the text again for each frame.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from reeltrain.families.latte.factorised import across_frames, attend_in_groups
from reeltrain.interfaces.batch import Batch
from reeltrain.nn.adopted import Adopted
from reeltrain.nn.attention import key_bias
from reeltrain.nn.modulation import add_gated, modulated
from reeltrain.nn.patches import unpatchify
from reeltrain.nn.precision import autocast


class Captions(NamedTuple):
    """The text of a run of `frames` frames: one caption for them all, or one for each."""

    frames: int
    text: Tensor  # [B, captions, L, D]
    bias: Tensor


class LatteTextBlock(Adopted):
    """Attends within each group of `x` [B, groups, tokens, D], and then, if it is a spatial block, to the text."""

    def forward(self, x: Tensor, modulation: Tensor, captions: tuple[Captions, ...] = ()) -> Tensor:
        shift, scale, gate, ff_shift, ff_scale, ff_gate = (self.scale_shift_table + modulation).unbind(3)
        normed = modulated(self.norm1, x, shift, scale)
        x = add_gated(x, _attend(self.attn1, normed, normed), gate)
        if captions:
            runs = x.split([run.frames for run in captions], dim=1)
            read = [self._attend_to_text(*pair) for pair in zip(runs, captions, strict=True)]
            x = x + (read[0] if len(read) == 1 else torch.cat(read, dim=1))
        return add_gated(x, self.ff(modulated(self.norm2, x, ff_shift, ff_scale)), ff_gate)

    def _attend_to_text(self, x: Tensor, captions: Captions) -> Tensor:
        by_caption = x.reshape(*captions.text.shape[:2], -1, x.shape[-1])
        return _attend(self.attn2, by_caption, captions.text, captions.bias).view_as(x)


def _attend(layer: Any, x: Tensor, context: Tensor, bias: Tensor | None = None) -> Tensor:
    return layer.to_out[0](attend_in_groups(layer.to_q(x), layer.to_k(context), layer.to_v(context), layer.heads, bias))


class LatteTextNetwork(Adopted):
    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        self.transformer_blocks = nn.ModuleList(map(LatteTextBlock, stock.transformer_blocks))
        self.temporal_transformer_blocks = nn.ModuleList(map(LatteTextBlock, stock.temporal_transformer_blocks))
        self.register_buffer("temp_pos_embed", stock.temp_pos_embed, persistent=False)
        self.patch = (1, stock.config.patch_size, stock.config.patch_size)

    def forward(self, noisy: Tensor, timestep: Tensor, batch: Batch) -> Tensor:
        grid = [size // patch for size, patch in zip(noisy.shape[2:], self.patch, strict=True)]
        frames = grid[0] - batch.stills
        x = self.pos_embed(noisy.transpose(1, 2).flatten(0, 1)).unflatten(0, (-1, grid[0])).contiguous()  # [B, T, N, D]
        with autocast(x.device, torch.float32):
            modulation, time = self.adaln_single(timestep, hidden_dtype=torch.float32)
        modulation = modulation.view(len(x), 1, 1, 6, -1)
        captions = self._captions(batch, frames, x.dtype)

        table = self.temp_pos_embed if frames > 1 else None  # Latte-1 makes images without a temporal position
        for spatial, temporal in zip(self.transformer_blocks, self.temporal_transformer_blocks, strict=True):
            x = across_frames(temporal, spatial(x, modulation, captions), frames, table, modulation)
            table = None

        shift, scale = (self.scale_shift_table + time[:, None, None, None]).unbind(3)
        return unpatchify(self.proj_out(modulated(self.norm_out, x, shift, scale)).flatten(1, 2), grid, self.patch)

    def _captions(self, batch: Batch, frames: int, dtype: torch.dtype) -> tuple[Captions, ...]:
        def run(length: int, text: Tensor, mask: Tensor) -> Captions:
            return Captions(length, self.caption_projection(text.to(dtype)), key_bias(mask.flatten(0, 1)))

        clip = batch.inputs["text"][:, None], batch.inputs["text_mask"][:, None]
        if batch.stills and "still_text" in batch.inputs:
            return run(frames, *clip), run(batch.stills, batch.inputs["still_text"], batch.inputs["still_text_mask"])
        return (run(frames + batch.stills, *clip),)
