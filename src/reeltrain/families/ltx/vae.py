from typing import Any

from torch import Tensor

from reeltrain.core.geometry import Shape
from reeltrain.encoders.vae import DiffusersVae


class LtxVae(DiffusersVae):
    class_name = "AutoencoderKLLTXVideo"

    def __init__(self, location: Any, config: dict[str, Any], options: Any) -> None:
        super().__init__(location, config, options)
        halvings = 2 ** sum(config.get("spatio_temporal_scaling", (True, True, True, False)))
        side = config.get("spatial_compression_ratio") or config.get("patch_size", 4) * halvings
        frames = config.get("temporal_compression_ratio") or config.get("patch_size_t", 1) * halvings
        self.channels, self.stride = config.get("latent_channels", 128), Shape(frames, side, side)

    def encode_batch(self, pixels: Tensor) -> dict[str, Tensor]:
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
