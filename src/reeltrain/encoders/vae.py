"""VAEs that diffusers implements."""

import warnings
from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from reeltrain.core.encoder import AudioEncoder, Autoencoder, Tensors
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import write_json
from reeltrain.encoders.pretrained import build_with, component_files, count_values, library_class, significant
from reeltrain.model.weights.location import Location
from reeltrain.model.weights.reading import Weights, read_weights
from reeltrain.model.weights.writing import copy_files, write_weights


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
        return library_class("diffusers", self.class_name).from_config(self.config)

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


class DiffusersAudioVae(AudioEncoder):
    """It runs in fp32, since it is small, and rounding is audible."""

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
        self.parts = {"audio_vae": location}
        """By their folders in a pipeline."""

    def settings(self) -> dict[str, Any]:
        return {"config": significant(self.config)}

    def files(self) -> list[Path]:
        return self.location.weight_files()

    def read_module(self) -> nn.Module:
        return nn.ModuleDict({name: read_diffusers(part, torch.float32) for name, part in self.parts.items()})

    def weight_bytes(self) -> int:
        return torch.float32.itemsize * sum(count_values(partial(build_diffusers, p)) for p in self.parts.values())

    def save(self, pipeline: Path) -> dict[str, list[str]]:
        return {name: copy_diffusers(part, pipeline / name) for name, part in self.parts.items()}


def build_diffusers(location: Location) -> nn.Module:
    if not (config := location.config()):
        raise ReeltrainError(f"{location} has no config.json. Download the whole model, in diffusers' layout.")
    name = config["_class_name"]
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of torch's, to diffusers
        return library_class("diffusers.pipelines.ltx2" if _is_of_pipeline(name) else "diffusers", name).from_config(
            config
        )


def read_diffusers(location: Location, dtype: torch.dtype) -> nn.Module:
    return build_with(partial(build_diffusers, location), read_weights(location.weight_files()), dtype, location)


def copy_diffusers(location: Location, folder: Path) -> list[str]:
    """Its entry of `model_index.json`."""
    copy_files(component_files(location), folder, location.variant)
    name = location.config()["_class_name"]
    return ["ltx2" if _is_of_pipeline(name) else "diffusers", name]


def _is_of_pipeline(name: str) -> bool:
    """LTX-2's vocoder is not among diffusers' top-level names, nor in older versions its connectors."""
    import diffusers

    return name.startswith("LTX2") and not hasattr(diffusers, name)
