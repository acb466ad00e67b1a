"""Stable Diffusion's image VAE, applied to each frame alone."""

import re
from typing import Any

import torch
from torch import Tensor

from reeltrain.core.encoder import Tensors
from reeltrain.core.geometry import Shape
from reeltrain.encoders.vae import DiffusersVae, VaeOptions
from reeltrain.model.weights.location import Location
from reeltrain.model.weights.reading import Weights

# Files from before diffusers 0.17, sd-vae-ft-mse among them, name the attention layers differently.
_OLD_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
_OLD_NAME = re.compile(rf"(?<=\.)({'|'.join(_OLD_NAMES)})(?=\.)")


class FrameVae(DiffusersVae):
    class_name = "AutoencoderKL"

    def __init__(self, location: Location, config: dict[str, Any], options: VaeOptions) -> None:
        super().__init__(location, config, options)
        widths = config.get("block_out_channels", [64])
        self.channels = config.get("latent_channels", 4)
        side = 2 ** (len(widths) - 1)
        self.stride = Shape(1, side, side)

    def weights(self) -> Weights:
        return super().weights().renamed(lambda name: _OLD_NAME.sub(lambda old: _OLD_NAMES[old[0]], name))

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
        """What is subtracted from the latents, and what they are then multiplied by."""
        config = self.module.config
        offset, spread = (
            torch.tensor(values, device=self.device).view(-1, 1, 1, 1)
            for values in (config.latents_mean or config.shift_factor or 0.0, config.latents_std or 1.0)
        )
        return offset, config.scaling_factor / spread


def _as_clips(passes: list[Tensor], count: int) -> Tensor:
    """From runs of frames [n, C, H, W] to [count, C, T, H, W] in fp32."""
    return torch.cat(passes).float().unflatten(0, (count, -1)).transpose(1, 2)
