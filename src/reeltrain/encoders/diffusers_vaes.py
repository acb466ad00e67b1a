"""The VAEs of Stable Diffusion, LTX-Video, HunyuanVideo and EasyAnimate V5, on diffusers' classes."""

from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.core.encoder import Tensors
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import write_json
from reeltrain.core.geometry import Shape
from reeltrain.encoders.hunyuan_files import hunyuan15_vae_file, hunyuan_vae_file
from reeltrain.encoders.ltx_files import LTX_VAE, ltx_vae_file
from reeltrain.encoders.vae import DiffusersVae, VaeOptions, scaled_posterior
from reeltrain.model.compat import clear_frame_cache
from reeltrain.model.layers import OverStockLayers
from reeltrain.model.weights.location import Location
from reeltrain.model.weights.names import Renames
from reeltrain.model.weights.reading import Weights

# Files from before diffusers 0.17, sd-vae-ft-mse among them, name the attention layers differently.
_OLD_NAMES = Renames(("query", "to_q"), ("key", "to_k"), ("value", "to_v"), ("proj_attn", "to_out.0"))


class FrameVae(DiffusersVae):
    """Stable Diffusion's image VAE, applied to each frame separately."""

    class_name = "AutoencoderKL"
    extra_keys = ("vae_frames_per_pass",)

    def __init__(self, location: Location, config: dict[str, Any], options: VaeOptions) -> None:
        super().__init__(location, config, options)
        widths = config.get("block_out_channels", [64])
        self.channels = config.get("latent_channels", 4)
        side = 2 ** (len(widths) - 1)
        self.stride = Shape(1, side, side)

    def weights(self) -> Weights:
        return super().weights().renamed(_OLD_NAMES)

    def encode_batch(self, pixels: Tensor) -> Tensors:
        offset, scale = self._statistics()
        posteriors = [self.module.encode(frames).latent_dist for frames in self._passes(pixels)]
        mean = _as_clips([posterior.mean for posterior in posteriors], len(pixels))
        log_variance = _as_clips([posterior.logvar for posterior in posteriors], len(pixels))
        return {"mean": (mean - offset) * scale, "std": (log_variance / 2).exp() * scale}

    def decode_batch(self, latents: Tensor) -> Tensor:
        offset, scale = self._statistics()
        unscaled = (latents / scale + offset).to(self.options.dtype)
        return _as_clips([self.module.decode(frames).sample for frames in self._passes(unscaled)], len(latents))

    def _passes(self, clips: Tensor) -> tuple[Tensor, ...]:
        return clips.transpose(1, 2).flatten(0, 1).split(self.options.frames_per_pass)

    def _statistics(self) -> tuple[Tensor, Tensor]:
        """Returns the offset and scale that normalise latents: (latents - offset) * scale."""
        config = self.module.config
        offset, spread = (
            torch.tensor(values, device=self.device).view(-1, 1, 1, 1)
            for values in (config.latents_mean or config.shift_factor or 0.0, config.latents_std or 1.0)
        )
        return offset, config.scaling_factor / spread


def _as_clips(passes: list[Tensor], count: int) -> Tensor:
    """Joins batches of frames [n, C, H, W] into clips [count, C, T, H, W] in fp32."""
    return torch.cat(passes).float().unflatten(0, (count, -1)).transpose(1, 2)


class LtxVae(DiffusersVae):
    class_name = LTX_VAE
    from_file = staticmethod(ltx_vae_file)

    def __init__(self, location: Location, config: dict[str, Any], options: VaeOptions) -> None:
        super().__init__(location, config, options)
        halvings = 2 ** sum(config.get("spatio_temporal_scaling", (True, True, True, False)))
        side = config.get("spatial_compression_ratio") or config.get("patch_size", 4) * halvings
        frames = config.get("temporal_compression_ratio") or config.get("patch_size_t", 1) * halvings
        self.channels, self.stride = config.get("latent_channels", 128), Shape(frames, side, side)

    def encode_batch(self, pixels: Tensor) -> Tensors:
        posterior = self.module.encode(pixels).latent_dist
        mean, scale = self._statistics()
        return {"mean": (posterior.mean.float() - mean) * scale, "std": posterior.std.float() * scale}

    def decode_batch(self, latents: Tensor) -> Tensor:
        mean, scale = self._statistics()
        latents = (latents / scale + mean).to(self.options.dtype)
        time = latents.new_zeros(len(latents)) if self.module.config.timestep_conditioning else None
        return self.module.decode(latents, time).sample

    def _statistics(self) -> tuple[Tensor, Tensor]:
        mean, std = (part.float().view(-1, 1, 1, 1) for part in (self.module.latents_mean, self.module.latents_std))
        return mean, self.module.config.scaling_factor / std


class HunyuanVae(DiffusersVae):
    class_name = "AutoencoderKLHunyuanVideo"
    default_channels, default_side = 16, 8
    from_file = staticmethod(hunyuan_vae_file)

    def __init__(self, location: Location, config: dict[str, Any], options: VaeOptions) -> None:
        super().__init__(location, config, options)
        side = config.get("spatial_compression_ratio", self.default_side)
        self.channels = config.get("latent_channels", self.default_channels)
        self.stride = Shape(config.get("temporal_compression_ratio", 4), side, side)

    def encode_batch(self, pixels: Tensor) -> Tensors:
        posterior, scale = self.module.encode(pixels).latent_dist, self.module.config.scaling_factor
        return {"mean": posterior.mean.float() * scale, "std": posterior.std.float() * scale}

    def decode_batch(self, latents: Tensor) -> Tensor:
        return self.module.decode((latents / self.module.config.scaling_factor).to(self.options.dtype)).sample


class FrameCausalAttention(OverStockLayers):
    """Causal attention, a frame at a time. diffusers' layer builds a dense mask: 10 GB for 121 frames at 480p."""

    def forward(self, x: Tensor) -> Tensor:
        normed, cells = self.norm(x), x.shape[3] * x.shape[4]
        layers = (self.to_q, self.to_k, self.to_v)
        query, key, value = (layer(normed).flatten(2).mT[:, None].contiguous() for layer in layers)
        frames = [
            functional.scaled_dot_product_attention(query[:, :, end - cells : end], key[:, :, :end], value[:, :, :end])
            for end in range(cells, query.shape[2] + 1, cells)
        ]
        return x + self.proj_out(torch.cat(frames, dim=2)[:, 0].mT.reshape(x.shape))


class Hunyuan15Vae(HunyuanVae):
    class_name = "AutoencoderKLHunyuanVideo15"
    default_channels, default_side = 32, 16
    from_file = staticmethod(hunyuan15_vae_file)

    def build(self) -> nn.Module:
        vae: Any = super().build()
        for middle in (vae.encoder.mid_block, vae.decoder.mid_block):
            middle.attentions = nn.ModuleList(map(FrameCausalAttention, middle.attentions))
        return vae


_TEMPORAL_BLOCK = "SpatialTemporalDownBlock3D"
_RELEASED_BLOCKS = ("SpatialDownBlock3D", _TEMPORAL_BLOCK, _TEMPORAL_BLOCK, _TEMPORAL_BLOCK)


class MagvitVae(DiffusersVae):
    """The causal VAE of EasyAnimate V5 and V5.1."""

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
        """Whether a config is of this VAE. The original code ignores `_class_name`, so only the block types tell."""
        return _TEMPORAL_BLOCK in config.get("down_block_types", ())

    def encode_batch(self, pixels: Tensor) -> Tensors:
        # diffusers' tiled encoder joins its tiles without removing their overlap, which displaces all but the first.
        self.set_tiling(False)
        moments = self._tiled_moments(pixels) if self.tiling else self._moments(pixels)
        return scaled_posterior(moments, self.scaling_factor)

    def decode_batch(self, latents: Tensor) -> Tensor:
        self._clear_cache()
        return self.module.decode((latents / self.scaling_factor).to(self.options.dtype)).sample

    def save(self, pipeline: Path) -> dict[str, list[str]]:
        entries = super().save(pipeline)
        write_json(pipeline / "vae" / "config.json", self.config)
        return entries

    def _clear_cache(self) -> None:
        """Clears the causal convolutions' cache, which an interrupted pass (such as out of memory) leaves filled."""
        clear_frame_cache(self.module)

    def _moments(self, pixels: Tensor) -> Tensor:
        self._clear_cache()
        return self.module.encode(pixels).latent_dist.parameters.float()

    def _tiled_moments(self, pixels: Tensor) -> Tensor:
        """Encodes overlapping tiles of the decoder's tile size, each weighted less towards its edges."""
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
