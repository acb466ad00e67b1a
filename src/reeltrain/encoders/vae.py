"""Base classes for video and audio VAEs that are stored in diffusers' layout."""

import warnings
from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from reeltrain.core.encoder import AudioEncoder, Autoencoder, Tensors
from reeltrain.core.errors import ReeltrainError
from reeltrain.encoders.pretrained import build_with, count_values, library_class, save_component, significant
from reeltrain.model.weights.location import Component, Location
from reeltrain.model.weights.reading import Weights, read_weights


@dataclass(frozen=True)
class VaeOptions:
    """The recipe's `model.vae_*` keys."""

    dtype: torch.dtype = torch.float32
    frames_per_pass: int = 16
    tile_overlap: float | None = None


class DiffusersVae(Autoencoder):
    """A video VAE. A subclass sets `channels` and `stride` from `config`, and normalises the latents."""

    class_name: str
    module: Any

    def __init__(self, location: Location, config: dict[str, Any], options: VaeOptions) -> None:
        self.location = location
        self.config = config
        self.options = options

    @staticmethod
    def from_file(file: Location) -> Component | None:
        """Returns the VAE in a single file such as ComfyUI's, or None if the file holds no VAE of this class."""
        return None

    @abstractmethod
    def encode_batch(self, pixels: Tensor) -> Tensors:
        """`posterior` with a batch axis, on the device and in the VAE's precision."""

    @abstractmethod
    def decode_batch(self, latents: Tensor) -> Tensor:
        """`decode` with a batch axis, on the device. The latents arrive in fp32, to be unscaled before rounding."""

    def build(self) -> nn.Module:
        return library_class("diffusers", self.class_name).from_config(self.config)

    def weights(self) -> Weights:
        """Returns the stored weights, under the names that `build` uses."""
        return self.location.weights() if self.location.component else read_weights(self.files())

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
        save_component(self.location, pipeline / "vae", torch.float32)
        return {"vae": ["diffusers", self.class_name]}


def scaled_posterior(moments: Tensor, scale: float) -> Tensors:
    """Returns the "mean" and "std" of latents, from an encoder's mean and log-variance along the channel axis."""
    mean, log_variance = moments.float().chunk(2, dim=1)
    return {"mean": mean * scale, "std": (log_variance.clamp(-30, 20) / 2).exp() * scale}


@dataclass(frozen=True)
class DiffusersPart:
    """A pipeline's component, built by the class that its config names."""

    location: Location
    pipeline: str = ""
    """The package in `diffusers.pipelines` that has the class, if diffusers does not export it."""

    def build(self) -> nn.Module:
        library, name = self._index_entry()
        package = library if library == "diffusers" else f"diffusers.pipelines.{library}"
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # diffusers uses deprecated torch APIs
            return library_class(package, name).from_config(self.location.config())

    def read(self, dtype: torch.dtype) -> nn.Module:
        return build_with(self.build, self.location.weights(), dtype, self.location)

    def copy_to(self, folder: Path) -> list[str]:
        """Copies its files, and returns its entry of `model_index.json`."""
        save_component(self.location, folder, torch.float32)
        return self._index_entry()

    def _index_entry(self) -> list[str]:
        import diffusers

        if not (config := self.location.config()):
            raise ReeltrainError(f"{self.location} has no config.json. Download the whole model, in diffusers' layout.")
        name = config["_class_name"]
        return [self.pipeline if self.pipeline and not hasattr(diffusers, name) else "diffusers", name]


class DiffusersAudioVae(AudioEncoder):
    """Audio VAEs always run in fp32: they are small, and rounding is audible."""

    class_name: str
    module: Any

    def __init__(self, location: Location | None) -> None:
        config = location.config() if location else {}
        if location is None or config.get("_class_name") != self.class_name:
            raise ReeltrainError(
                f"model.audio_vae: {location} holds no {self.class_name}. Name the audio_vae folder of the model, in "
                "diffusers' layout."
            )
        self.location, self.config = location, config
        self.parts = {"audio_vae": DiffusersPart(location)}
        """The networks to load, by their folder in a pipeline."""

    def settings(self) -> dict[str, Any]:
        return {"config": significant(self.config)}

    def files(self) -> list[Path]:
        return self.location.weight_files()

    def read_module(self) -> nn.Module:
        return nn.ModuleDict({name: part.read(torch.float32) for name, part in self.parts.items()})

    def weight_bytes(self) -> int:
        return torch.float32.itemsize * sum(count_values(part.build) for part in self.parts.values())

    def save(self, pipeline: Path) -> dict[str, list[str]]:
        return {name: part.copy_to(pipeline / name) for name, part in self.parts.items()}
