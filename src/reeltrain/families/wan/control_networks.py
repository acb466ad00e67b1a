"""Wan's forward pass with VACE's side branch, and with Fun control's reference frame."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.core.batch import Batch
from reeltrain.families.wan.network import Context, WanBlock, WanNetwork
from reeltrain.model.layers import patchify
from reeltrain.parallel.sequence import TokenSplit


class SideBlock(WanBlock):
    def forward(self, streams: Any, context: Context) -> Any:
        """Returns a hint for the main branch, and the side branch's tokens. The first block also takes the clip's."""
        tokens = self.proj_in(streams[0]) + streams[1] if isinstance(streams, tuple) else streams
        tokens = super().forward(tokens, context)
        return self.proj_out(tokens), tokens


class VaceNetwork(WanNetwork):
    """Wan with VACE's side branch. Each side block runs just before its hint is needed, so only one is held."""

    def __init__(self, stock: Any, text_length: int | None) -> None:
        super().__init__(stock, text_length)
        self.vace_blocks = nn.ModuleList(SideBlock(block) for block in stock.vace_blocks)
        self.side_of = {layer: number for number, layer in enumerate(sorted(stock.config.vace_layers))}

    def running_order(self) -> list[nn.Module]:
        order = []
        for layer, block in enumerate(self.blocks):
            order += [self.vace_blocks[self.side_of[layer]], block] if layer in self.side_of else [block]
        return order

    def run_blocks(self, x: Tensor, context: Context, batch: Batch, split: TokenSplit) -> Tensor:
        entry, patches = self.vace_patch_embedding, split.scatter(patchify(batch.inputs["control_latents"], self.patch))
        streams = functional.linear(patches, entry.weight.flatten(1), entry.bias), x
        strength = batch.inputs["control_strength"].type_as(x)[:, None, None]
        for layer, block in enumerate(self.blocks):
            if layer in self.side_of:
                hint, streams = self.vace_blocks[self.side_of[layer]](streams, context)
                x = torch.addcmul(block(x, context), hint, strength).type_as(x)
            else:
                x = block(x, context)
        return x


class ReferenceNetwork(WanNetwork):
    """Wan with one more frame of tokens before the clip: the reference's latent, or zeros, through its own layer."""

    def __init__(self, stock: Any, text_length: int | None) -> None:
        super().__init__(stock, text_length)
        channels, width = stock.config.out_channels, self.patch_embedding.out_channels
        self.ref_conv = nn.Conv2d(channels, width, self.patch[1:], self.patch[1:])

    def forward(self, noisy: Tensor, timestep: Tensor, batch: Batch) -> Tensor:
        def with_frame(clip: Tensor) -> Tensor:
            return functional.pad(clip, (0, 0, 0, 0, 1, 0))

        noisy, real, given = with_frame(noisy), batch.real, batch.given
        if (reference := batch.inputs.get("reference_latents")) is not None:
            noisy[:, :, :1, : reference.shape[3], : reference.shape[4]] = reference
        batch = replace(
            batch.with_inputs(condition_latents=with_frame(batch.inputs["condition_latents"])),
            real=None if real is None else torch.cat([real[:, :, :1], real], dim=2),
            given=None if given is None else with_frame(given),
        )
        return super().forward(noisy, timestep, batch)[:, :, 1:]

    def embed(self, patches: Tensor, frame_of_token: Tensor, positions: Callable[[], Tensor]) -> Tensor:
        weight = self.ref_conv.weight.flatten(1)
        reference = functional.linear(patches[..., : weight.shape[1]], weight, self.ref_conv.bias)
        return torch.where(frame_of_token[:, None] == 0, reference, super().embed(patches, frame_of_token, positions))
