"""The causal VAE of EasyAnimate V5 and V5.1."""

from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from reeltrain.core.encoder import Tensors
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import write_json
from reeltrain.core.geometry import Shape
from reeltrain.encoders.vae import DiffusersVae, VaeOptions
from reeltrain.model.compat import clear_frame_cache
from reeltrain.model.weights.location import Location

_TEMPORAL_BLOCK = "SpatialTemporalDownBlock3D"
_RELEASED_BLOCKS = ("SpatialDownBlock3D", _TEMPORAL_BLOCK, _TEMPORAL_BLOCK, _TEMPORAL_BLOCK)


class MagvitVae(DiffusersVae):
    class_name = "AutoencoderKLMagvit"

    def __init__(self, location: Location, config: dict[str, Any], options: VaeOptions) -> None:
        blocks = config.get("down_block_types", _RELEASED_BLOCKS)
        is_sliced = config.get("slice_compression_vae") or config.get("cache_compression_vae")
        if blocks[:-1].count(_TEMPORAL_BLOCK) != 2 or not config.get("cache_mag_vae", not is_sliced):
            raise ReeltrainError(f"{location} is not causal with a stride of 4 frames. Name the VAE of V5 or V5.1.")
        if config.get("mid_block_use_attention"):
            raise ReeltrainError(f"{location} has attention layers, which are not built. Name the VAE of V5 or V5.1.")
        # diffusers' inpainting pipeline reads `cache_mag_vae`, which its VAE does not write.
        super().__init__(location, config | {"_class_name": self.class_name, "cache_mag_vae": True}, options)
        self.channels = config.get("latent_channels", 16)
        self.scaling_factor: float = config.get("scaling_factor", 0.7125)
        side = 2 ** (len(blocks) - 1)
        self.stride = Shape(4, side, side)

    @staticmethod
    def describes(config: dict[str, Any]) -> bool:
        """The original code ignores a config's class name, so only the blocks are sure to tell."""
        return _TEMPORAL_BLOCK in config.get("down_block_types", ())

    def encode_batch(self, pixels: Tensor) -> Tensors:
        # diffusers' tiled encoder joins its tiles without removing their overlap, which displaces all but the first.
        self.set_tiling(False)
        mean, log_variance = (self._tiled_moments(pixels) if self.tiling else self._moments(pixels)).chunk(2, dim=1)
        std = (log_variance.clamp(-30, 20) / 2).exp()
        return {"mean": mean * self.scaling_factor, "std": std * self.scaling_factor}

    def decode_batch(self, latents: Tensor) -> Tensor:
        self._forget_frames()
        return self.module.decode((latents / self.scaling_factor).to(self.options.dtype)).sample

    def save(self, pipeline: Path) -> dict[str, list[str]]:
        entries = super().save(pipeline)
        write_json(pipeline / "vae" / "config.json", self.config)
        return entries

    def _forget_frames(self) -> None:
        """A pass that was cut short, as by a lack of memory, leaves its last frames in the convolutions."""
        clear_frame_cache(self.module)

    def _moments(self, pixels: Tensor) -> Tensor:
        self._forget_frames()
        return self.module.encode(pixels).latent_dist.parameters.float()

    def _tiled_moments(self, pixels: Tensor) -> Tensor:
        """Overlapping tiles of the decoder's size, each weighted less towards its edges."""
        side = self.stride.height
        tile, step = self.module.tile_sample_min_height // side, self.module.tile_sample_stride_height // side
        height, width = pixels.shape[3] // side, pixels.shape[4] // side
        if max(height, width) <= tile:
            return self._moments(pixels)
        frames = (pixels.shape[2] - 1) // self.stride.frames + 1
        total = torch.zeros(len(pixels), 2 * self.channels, frames, height, width, device=pixels.device)
        weights = torch.zeros(height, width, device=pixels.device)
        for rows, columns in product(_spans(height, tile, step), _spans(width, tile, step)):
            crop = pixels[..., rows.start * side : rows.stop * side, columns.start * side : columns.stop * side]
            weight = torch.outer(_taper(rows), _taper(columns)).to(pixels.device)
            total[..., rows, columns] += self._moments(crop) * weight
            weights[rows, columns] += weight
        return total / weights


def _spans(size: int, tile: int, step: int) -> list[slice]:
    last = max(size - tile, 0)
    return [slice(start, min(start + tile, size)) for start in (*range(0, last, step), last)]


def _taper(span: slice) -> Tensor:
    rising = torch.arange(1.0, span.stop - span.start + 1)
    return torch.minimum(rising, rising.flip(0))
