"""`OpenSoraT2V`, under the original's weight names.

With rotary positions and no downsampler, it equals diffusers' Allegro transformer.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.families.opensora.architecture import Architecture
from reeltrain.families.opensora.block import Context, OpenSoraBlock
from reeltrain.families.opensora.downsampler import subgrid, to_subgrids
from reeltrain.families.opensora.positions import absolute_positions, rotary_positions
from reeltrain.interfaces.batch import Batch
from reeltrain.interfaces.geometry import Shape
from reeltrain.nn.attention import key_bias
from reeltrain.nn.modulation import modulated
from reeltrain.nn.patches import patchify, unpatchify
from reeltrain.nn.precision import autocast
from reeltrain.nn.rotary import RotaryCache
from reeltrain.parallel.sequence import TokenSplit


class OpenSoraNetwork(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        from diffusers.models.embeddings import PixArtAlphaTextProjection
        from diffusers.models.normalization import AdaLayerNormSingle

        super().__init__()
        self.architecture = architecture
        width, patch, downsampling = architecture.width, architecture.patch, architecture.downsampling
        # The two are the same layer, but the original stores them in different shapes.
        projection = (
            nn.Conv3d(architecture.in_channels, width, patch)
            if downsampling and downsampling.spans_time
            else nn.Conv2d(architecture.in_channels, width, architecture.patch_size)
        )
        self.pos_embed: Any = nn.ModuleDict({"proj": projection})
        self.adaln_single = AdaLayerNormSingle(width)
        self.caption_projection = PixArtAlphaTextProjection(architecture.caption_channels, width)
        self.transformer_blocks = nn.ModuleList(OpenSoraBlock(architecture) for _ in range(architecture.num_layers))
        self.norm_out = nn.LayerNorm(width, eps=1e-6, elementwise_affine=False)
        self.scale_shift_table = nn.Parameter(torch.zeros(2, width))
        self.proj_out = nn.Linear(width, patch.volume * architecture.output_channels)
        self.rotary_cache = RotaryCache()

    def forward(self, noisy: Tensor, timestep: Tensor, batch: Batch) -> Tensor:
        parts = [_clips(noisy, timestep, batch), *([_stills(noisy, timestep, batch)] if batch.stills else [])]
        streams, contexts = zip(*(self._embed(*part) for part in parts), strict=True)
        for block in self.transformer_blocks:
            streams = block(streams, contexts)
        clips, *stills = (self._output(x, context) for x, context in zip(streams, contexts, strict=True))
        if not stills:
            return clips
        return torch.cat([clips, stills[0][:, :, 0].unflatten(0, (len(clips), -1)).transpose(1, 2)], dim=2)

    def _embed(self, timestep: Tensor, part: Batch) -> tuple[Tensor, Context]:
        architecture, noisy, projection = self.architecture, part.latents, self.pos_embed.proj
        patch, strides = architecture.patch, architecture.strides
        grid = subgrid(Shape(*noisy.shape[2:]), patch)
        split = TokenSplit(part.sequence_group, grid.volume)
        x = functional.linear(split.scatter(patchify(noisy, patch)), projection.weight.flatten(1), projection.bias)
        if not architecture.use_rope:
            x = (x + split.scatter(absolute_positions(architecture, grid, x.device))).type_as(x)

        with autocast(x.device, torch.float32):
            modulation, time = self.adaln_single(timestep, batch_size=len(x), hidden_dtype=torch.float32)
        video_bias = None
        if part.real is not None:
            real_tokens = patchify(part.real, patch).any(-1, keepdim=True)
            video_bias = _bias(to_subgrids(real_tokens, grid, strides)[..., 0])
        rotary = None
        if architecture.use_rope:
            rotary = self.rotary_cache.get(
                grid, x.device, lambda: rotary_positions(architecture, subgrid(grid, strides), x.device)
            )
        return x, Context(
            time[:, None, None],
            modulation.unflatten(1, (1, 6, -1)),
            self.caption_projection(part.inputs["text"].type_as(x)),
            _bias(part.inputs["text_mask"]),
            grid,
            rotary,
            video_bias,
            None if split.group is None else split,
        )

    def _output(self, x: Tensor, context: Context) -> Tensor:
        shift, scale = (self.scale_shift_table + context.time).unbind(2)
        patches = self.proj_out(modulated(self.norm_out, x, shift, scale))
        if context.split is not None:
            patches = context.split.gather(patches)
        return unpatchify(patches, context.grid, self.architecture.patch)


def _bias(visible: Tensor) -> Tensor:
    """A still or a sub-grid may be all padding. It then sees every key, as under the original's finite bias."""
    return key_bias(visible | ~visible.any(1, keepdim=True))


def _clips(noisy: Tensor, timestep: Tensor, batch: Batch) -> tuple[Tensor, Batch]:
    frames = noisy.shape[2] - batch.stills
    real = None if batch.real is None else batch.real[:, :, :frames]
    return timestep, Batch(noisy[:, :, :frames], batch.inputs, real, sequence_group=batch.sequence_group)


def _stills(noisy: Tensor, timestep: Tensor, batch: Batch) -> tuple[Tensor, Batch]:
    """Each is a sample of one frame, with its own text and its clip's time. Stills are too short to be split."""

    def as_samples(cells: Tensor) -> Tensor:
        return cells[:, :, -batch.stills :].transpose(1, 2).flatten(0, 1)[:, :, None]

    inputs = {name: batch.inputs[f"still_{name}"].flatten(0, 1) for name in ("text", "text_mask")}
    real = None if batch.real is None else as_samples(batch.real)
    return timestep[:, None].expand(-1, batch.stills).flatten(), Batch(as_samples(noisy), inputs, real)
