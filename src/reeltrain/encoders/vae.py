"""VAEs that diffusers implements."""

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from reeltrain.api.encoder import Autoencoder, Tensors
from reeltrain.encoders.pretrained import build_with, component_files, count_values, significant
from reeltrain.files import write_json
from reeltrain.weights.location import Location
from reeltrain.weights.reading import Weights, read_weights
from reeltrain.weights.writing import copy_files, write_weights


@dataclass(frozen=True)
class VaeOptions:
    dtype: torch.dtype = torch.float32
    frames_per_pass: int = 16
    """For VAEs that encode each frame alone."""
    tile_overlap: float | None = None
    """For the causal VAE of Open-Sora-Plan."""


class DiffusersVae(Autoencoder):
    """A subclass sets `channels` and `stride` from `config`, and scales the latents."""

    class_name: str
    module: Any

    def __init__(self, location: Location, config: dict[str, Any], options: VaeOptions) -> None:
        self.location = location
        self.config = config
        self.options = options

    @abstractmethod
    def encode_batch(self, pixels: Tensor) -> Tensors:
        """`posterior` with a batch axis, on the device and in the VAE's precision."""

    @abstractmethod
    def decode_batch(self, latents: Tensor) -> Tensor:
        """`decode` with a batch axis, on the device. The latents arrive in fp32, to be unscaled before rounding."""

    def build(self) -> nn.Module:
        import diffusers

        return getattr(diffusers, self.class_name).from_config(self.config)

    def weights(self) -> Weights:
        """Under the names that `build` uses."""
        return read_weights(self.files())

    def settings(self) -> dict[str, Any]:
        return {"config": significant(self.config), "dtype": str(self.options.dtype), "tiling": self.tiling}

    def files(self) -> list[Path]:
        return self.location.weight_files()

    def read_module(self) -> nn.Module:
        return build_with(self.build, self.weights(), self.options.dtype, self.location)

    def weight_bytes(self) -> int:
        return count_values(self.build) * self.options.dtype.itemsize

    def set_tiling(self, enabled: bool) -> None:
        self.module.enable_tiling() if enabled else self.module.disable_tiling()

    @torch.no_grad()
    def posterior(self, pixels: Tensor) -> Tensors:
        self.set_tiling(self.tiling)
        encoded = self.encode_batch(pixels[None].to(self.device, self.options.dtype))
        return {name: tensor[0].float().cpu().contiguous() for name, tensor in encoded.items()}

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        self.set_tiling(self.tiling)
        return self.decode_batch(latents[None].to(self.device))[0].float().clamp(-1, 1).cpu()

    def save(self, pipeline: Path) -> dict[str, list[str]]:
        if self.location.is_file:
            write_json(pipeline / "vae" / "config.json", {"_class_name": self.class_name, **self.config})
            write_weights(pipeline / "vae", self.weights(), torch.float32)
        else:
            copy_files(component_files(self.location), pipeline / "vae", self.location.variant)
        return {"vae": ["diffusers", self.class_name]}
