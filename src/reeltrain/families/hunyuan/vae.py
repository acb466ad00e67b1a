from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.core.geometry import Shape
from reeltrain.encoders.vae import DiffusersVae
from reeltrain.model.layers import OverStockLayers


class FrameCausalAttention(OverStockLayers):
    """Frame by frame. diffusers' builds a mask of all pairs of cells row by row: 10 GB for 121 frames at 480p."""

    def forward(self, x: Tensor) -> Tensor:
        normed, cells = self.norm(x), x.shape[3] * x.shape[4]
        layers = (self.to_q, self.to_k, self.to_v)
        query, key, value = (layer(normed).flatten(2).mT[:, None].contiguous() for layer in layers)
        frames = [
            functional.scaled_dot_product_attention(query[:, :, end - cells : end], key[:, :, :end], value[:, :, :end])
            for end in range(cells, query.shape[2] + 1, cells)
        ]
        return x + self.proj_out(torch.cat(frames, dim=2)[:, 0].mT.reshape(x.shape))


class HunyuanVae(DiffusersVae):
    class_name = "AutoencoderKLHunyuanVideo15"

    def __init__(self, location: Any, config: dict[str, Any], options: Any) -> None:
        super().__init__(location, config, options)
        side = config.get("spatial_compression_ratio", 16)
        self.channels = config.get("latent_channels", 32)
        self.stride = Shape(config.get("temporal_compression_ratio", 4), side, side)

    def build(self) -> nn.Module:
        vae: Any = super().build()
        for middle in (vae.encoder.mid_block, vae.decoder.mid_block):
            middle.attentions = nn.ModuleList(map(FrameCausalAttention, middle.attentions))
        return vae

    def encode_batch(self, pixels: Tensor) -> dict[str, Tensor]:
        posterior, scale = self.module.encode(pixels).latent_dist, self.module.config.scaling_factor
        return {"mean": posterior.mean.float() * scale, "std": posterior.std.float() * scale}

    def decode_batch(self, latents: Tensor) -> Tensor:
        return self.module.decode((latents / self.module.config.scaling_factor).to(self.options.dtype)).sample
