"""The causal VAEs of Wan 2.1 (16 channels) and Wan 2.2 TI2V (48 channels)."""

from typing import Any

import torch
from torch import Tensor, nn

from reeltrain.encoders.vae import PretrainedVae, VaeOptions
from reeltrain.errors import ReeltrainError
from reeltrain.interfaces.encoder import Tensors
from reeltrain.interfaces.geometry import Shape
from reeltrain.weights.location import Location


class WanVae(PretrainedVae):
    class_name = "AutoencoderKLWan"

    def __init__(self, location: Location, config: dict[str, Any], options: VaeOptions) -> None:
        super().__init__(location, config, options)
        self.channels = config.get("z_dim", 16)
        patch = config.get("patch_size") or 1
        side = 2 ** (len(config.get("dim_mult", range(4))) - 1) * patch
        self.stride = Shape(4, side, side)
        # It works on four frames at a time, and every convolution keeps the last two of its input.
        self.bytes_per_pixel = 400 * (config.get("decoder_base_dim") or config.get("base_dim", 96)) // patch**2
        if len(config.get("latents_mean", range(16))) != self.channels:
            raise ReeltrainError(
                f"{location}: latents_mean in config.json does not have z_dim = {self.channels} entries. "
                "Restore the VAE's own config."
            )

    def load(self, device: torch.device) -> nn.Module:
        module = super().load(device)
        if device.type == "cpu":  # oneDNN's convolutions are faster with the channels last
            for layer in module.modules():
                if isinstance(layer, nn.Conv3d):
                    layer.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
        return module

    def encode_batch(self, pixels: Tensor) -> Tensors:
        mean, std = self._statistics()
        return {"mean": (self.module.encode(pixels).latent_dist.mode().float() - mean) / std}

    def decode_batch(self, latents: Tensor) -> Tensor:
        mean, std = self._statistics()
        return self.module.decode((latents * std + mean).to(self.options.dtype)).sample

    def _statistics(self) -> Tensor:
        config = self.module.config
        return torch.tensor([config.latents_mean, config.latents_std], device=self.device).view(2, 1, -1, 1, 1, 1)
