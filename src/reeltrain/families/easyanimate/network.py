"""EasyAnimate V5's forward pass over diffusers' layers, with the original's RoPE and sequence parallelism."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.core.batch import Batch
from reeltrain.model.layers import (
    JointBlock,
    JointContext,
    OverStockLayers,
    add_gated,
    depending_on,
    fp32_norm,
    modulated,
    patchify,
    unpatchify,
)
from reeltrain.model.precision import autocast
from reeltrain.model.rotary import Rotary, RotaryCache, grid_positions, rotary_tables
from reeltrain.parallel.sequence import TokenSplit

_BOX_CELLS = (60, 90)  # the latent of a 480 x 720 frame


def video_rotary(grid: Sequence[int], patch: int, head_size: int, device: torch.device) -> Rotary:
    """Returns the original's RoPE: rows and columns are fitted and centred in a fixed box at any resolution.

    diffusers' positions differ at every aspect ratio but 2:3.
    """
    frames, rows, columns = grid
    box_rows, box_columns = (cells // patch for cells in _BOX_CELLS)
    if rows / columns > box_rows / box_columns:
        height, width = box_rows, round(box_rows / rows * columns)
    else:
        height, width = round(box_columns / columns * rows), box_columns

    def axis(count: int, length: int, box: int) -> torch.Tensor:
        return round((box - length) / 2) + torch.arange(count, device=device) * length / count

    axes = [axis(frames, frames, frames), axis(rows, height, box_rows), axis(columns, width, box_columns)]
    side = head_size // 8 * 3
    return rotary_tables(grid_positions(axes), (head_size // 4, side, side))


class EasyAnimateBlock(JointBlock):
    attention_name, text_ff_name = "attn1", "txt_ff"

    def forward(self, streams: tuple[Tensor, Tensor], context: JointContext) -> tuple[Tensor, Tensor]:
        (video, text), norm = streams, self.norm1.norm
        # Each is the video's shift, scale and gate, then the text's: [B, 1, D] in fp32.
        first, second = (layer.linear(context.time).float()[:, None].chunk(6, 2) for layer in (self.norm1, self.norm2))
        normed = modulated(norm, video, *first[:2]), modulated(norm, text, *first[3:5])
        video_update, text_update = self.attend_jointly(*normed, context, fp32_norm)
        video = self._feed_forward(self.ff, add_gated(video, video_update, first[2]), *second[:3])
        if text_update is not None:
            layer = self.txt_ff if self.is_dual else self.ff
            text = self._feed_forward(layer, add_gated(text, text_update, first[5]), *second[3:])
        return depending_on(video, self.unused_weights()), text

    def _feed_forward(self, layer: nn.Module, x: Tensor, shift: Tensor, scale: Tensor, gate: Tensor) -> Tensor:
        update = layer(modulated(self.norm2.norm, x, shift, scale))
        return add_gated(x, fp32_norm(self.norm3, update) if hasattr(self, "norm3") else update, gate)


class EasyAnimateNetwork(OverStockLayers):
    def __init__(self, stock: Any, text_length: int | None) -> None:
        """Text is zero-padded to `text_length`, which is None if the encoder pads it."""
        super().__init__(stock)
        del self.rope_embedding
        last = stock.transformer_blocks[-1]
        blocks = [EasyAnimateBlock(block, is_last=block is last) for block in stock.transformer_blocks]
        self.transformer_blocks = nn.ModuleList(blocks)
        self.patch = (1, stock.config.patch_size, stock.config.patch_size)
        self.head_size = stock.config.attention_head_dim
        self.has_second_text = stock.text_proj_t5 is not None
        self.text_length = text_length
        self.rotary_cache = RotaryCache()

    def forward(self, noisy: Tensor, timestep: Tensor, batch: Batch) -> Tensor:
        grid = [size // patch for size, patch in zip(noisy.shape[2:], self.patch, strict=True)]
        tokens = patchify(self._with_inpainting(noisy, batch), self.patch)  # [B, N, C x patch]
        video_split = TokenSplit(batch.sequence_group, tokens.shape[1])
        video = functional.linear(video_split.scatter(tokens), self.proj.weight.flatten(1), self.proj.bias)
        text = self._embed_text(batch)
        text_split = TokenSplit(batch.sequence_group, text.shape[1])
        text = text_split.scatter(text)

        with autocast(noisy.device, torch.float32):
            time = functional.silu(self.time_embedding(self.time_proj(timestep)))  # [B, E]
        rotary = self.rotary_cache.get(
            grid, noisy.device, lambda: video_rotary(grid, self.patch[1], self.head_size, noisy.device)
        )
        context = JointContext(time, rotary, video_split, text_split)
        for block in self.transformer_blocks:
            video, text = block((video, text), context)

        shift, scale = self.norm_out.linear(time).float()[:, None].chunk(2, dim=2)
        normed = modulated(self.norm_out.norm, fp32_norm(self.norm_final, video), shift, scale)
        patches = video_split.gather(self.proj_out(normed))
        channel_last = patches.unflatten(2, (-1, self.patch[1] * self.patch[2])).transpose(2, 3)
        return unpatchify(channel_last.flatten(2), grid, self.patch)

    def _with_inpainting(self, noisy: Tensor, batch: Batch) -> Tensor:
        extra = self.proj.in_channels - noisy.shape[1]
        if not extra:
            return noisy
        if "inpaint_latents" in batch.inputs:
            return torch.cat([noisy, batch.inputs["inpaint_latents"]], dim=1)
        return functional.pad(noisy, (0, 0, 0, 0, 0, 0, 0, extra))  # zeros mean text to video

    def _embed_text(self, batch: Batch) -> Tensor:
        """Pads to a fixed length. There is no text mask, so a sample would otherwise depend on its batch."""
        text = batch.inputs["text"].float()
        if self.text_length is not None:
            text = functional.pad(text, (0, 0, 0, self.text_length - text.shape[1]))
        if not self.has_second_text:
            return self.text_proj(text)
        return torch.cat([self.text_proj(text), self.text_proj_t5(batch.inputs["text_2"].float())], dim=1)
