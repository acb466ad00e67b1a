"""A short forward pass over the layers of diffusers' EasyAnimate transformer.

It has the original's rotary positions and a sequence split, and otherwise equals the stock one.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.families.easyanimate.block import Context, EasyAnimateBlock
from reeltrain.families.easyanimate.positions import video_rotary
from reeltrain.interfaces.batch import Batch
from reeltrain.nn.adopted import Adopted
from reeltrain.nn.modulation import fp32_norm, modulated
from reeltrain.nn.patches import patchify, unpatchify
from reeltrain.nn.precision import autocast
from reeltrain.nn.rotary import RotaryCache
from reeltrain.parallel.sequence import TokenSplit


class EasyAnimateNetwork(Adopted):
    def __init__(self, stock: Any, text_length: int | None) -> None:
        """`text_length` is what text is padded to with zeros; None if it arrives padded."""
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
            video, text = block(video, text, context)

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
        """There is no text mask, so a fixed length is what keeps a sample independent of the rest of its batch."""
        text = batch.inputs["text"].float()
        if self.text_length is not None:
            text = functional.pad(text, (0, 0, 0, self.text_length - text.shape[1]))
        if not self.has_second_text:
            return self.text_proj(text)
        return torch.cat([self.text_proj(text), self.text_proj_t5(batch.inputs["text_2"].float())], dim=1)
