"""EasyAnimate V5's forward pass over diffusers' layers, with the original's RoPE and sequence parallelism."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.core.batch import Batch
from reeltrain.model.attention import attention
from reeltrain.model.layers import OverStockLayers, add_gated, fp32_norm, modulated, patchify, unpatchify
from reeltrain.model.precision import autocast
from reeltrain.model.rotary import Rotary, RotaryCache, grid_positions, rotary_tables, rotate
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


class EasyAnimateBlock(OverStockLayers):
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

    def forward(self, streams: tuple[Tensor, Tensor], context: Context) -> tuple[Tensor, Tensor]:
        video, text = streams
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


class EasyAnimateNetwork(OverStockLayers):
    def __init__(self, stock: Any, text_length: int | None) -> None:
        """Text is zero-padded to `text_length`, which is None if the encoder pads it."""
        super().__init__(stock)
        del self.rope_embedding
        last = stock.transformer_blocks[-1]
        blocks = [EasyAnimateBlock(block, is_last=block is last) for block in stock.transformer_blocks]
        for weight in blocks[-1].idle_weights():
            weight.requires_grad_(False)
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
        context = Context(time, rotary, video_split, text_split)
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
