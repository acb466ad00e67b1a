"""Frozen networks that turn pixels or text into tensors, and requests for their work."""

import gc
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.core.geometry import Geometry, Shape

Tensors = dict[str, Tensor]

_THUMBNAIL_SIDE = 128


class Encoder(ABC):
    """A frozen encoder. The constructor reads configs only; `load` and `unload` manage the weights."""

    role: str
    """The encoder's folder name in the cache: "latents", "text"."""
    module: nn.Module | None = None
    device = torch.device("cpu")
    in_use = threading.RLock()
    """Held from `load` to `unload` while a run is going, since a loader thread may need to repair a cache entry."""

    @abstractmethod
    def settings(self) -> Mapping[str, Any]:
        """Everything besides `files` that decides the output, as JSON values."""

    def files(self) -> list[Path]:
        """The files that decide the output, downloaded if need be."""
        return []

    def read_module(self) -> nn.Module:
        return nn.Identity()

    def load(self, device: torch.device) -> nn.Module:
        if self.module is None:
            self.module = self.read_module().requires_grad_(False).eval()
        self.device = device
        return self.module.to(device)

    def unload(self) -> None:
        if self.module is not None:
            left, self.module = weakref.ref(self.module), None
            if left() is not None:  # collecting is slow, and only a module in a reference cycle needs it
                gc.collect()
            if self.device.type != "cpu":
                torch.get_device_module(self.device).empty_cache()

    @abstractmethod
    def encode(self, value: Any) -> Tensors:
        """Encode one value, deterministically, with no batch axis. The encoder must be loaded."""

    def placeholder(self, value: Any) -> Tensors:
        """Returns tensors as large as `encode`'s, for `plan`. Override it to avoid loading large weights."""
        self.load(torch.device("cpu"))
        try:
            return self.encode(value)
        finally:
            self.unload()

    def weight_bytes(self) -> int:
        """Returns the size of the weights, from the config alone."""
        return 0

    def save(self, pipeline: Path) -> dict[str, list[str]]:
        """Copy the files into a diffusers-style folder, and return their entries of `model_index.json`."""
        return {}


class Autoencoder(Encoder):
    """A VAE. Clips are [3, T, H, W] in [-1, 1], and latents [C, T, H, W], scaled for the network."""

    role = "latents"
    channels: int
    stride: Shape
    pads = False
    """Whether any shape is padded to whole latent cells. The first frame then has no cell to itself."""
    extra_keys: tuple[str, ...] = ()
    """The `model.vae_*` keys that this VAE reads, besides precision and tiling."""
    tiling = False
    """Whether VAE tiling is on. Constant: `with_tiling` returns the other variant."""

    def with_tiling(self, tiling: bool) -> "Autoencoder":
        return self if tiling == self.tiling else self._twin

    @cached_property
    def _twin(self) -> "Autoencoder":
        twin = copy(self)
        twin.tiling, twin.module = not self.tiling, None
        vars(twin)["_twin"] = self
        return twin

    @abstractmethod
    def posterior(self, pixels: Tensor) -> Tensors:
        """Returns the posterior's "mean", and its "std" if the family trains on draws from it."""

    def encode(self, value: Tensor) -> Tensors:
        # The thumbnail lets a run show its first batch without opening any video.
        return {**self.posterior(value), "thumbnail": thumbnail(value)}

    def placeholder(self, value: Tensor) -> Tensors:
        cells = Geometry(stride=self.stride, pads=self.pads).latent_shape(Shape(*value.shape[1:]))
        return {"mean": torch.zeros(self.channels, *cells)}

    @abstractmethod
    def decode(self, latents: Tensor) -> Tensor: ...

    @staticmethod
    def latents(encoded: Tensors, rng: np.random.Generator | None) -> Tensor:
        """Returns a draw from the posterior, or its mean if there is no generator or no "std"."""
        if rng is None or "std" not in encoded:
            return encoded["mean"]
        noise = rng.standard_normal(encoded["mean"].shape, dtype=np.float32)
        return encoded["mean"] + encoded["std"] * torch.from_numpy(noise)


def pad_to_cells(pixels: Tensor, cell: Shape) -> Tensor:
    """Pads [C, T, H, W] to whole cells by repeating the last frame, row and column."""
    frames, rows, columns = (-size % side for size, side in zip(pixels.shape[1:], cell, strict=True))
    return functional.pad(pixels, (0, columns, 0, rows, 0, frames), mode="replicate")


def thumbnail(pixels: Tensor) -> Tensor:
    """The first, middle and last frames, small: [T, H, W, 3] in uint8."""
    _, length, height, width = pixels.shape
    frames = pixels[:, sorted({0, length // 2, length - 1})].transpose(0, 1)
    scale = min(_THUMBNAIL_SIDE / max(height, width), 1.0)
    size = max(round(height * scale), 1), max(round(width * scale), 1)
    return to_bytes(functional.interpolate(frames, size, mode="area").transpose(0, 1))


def to_bytes(pixels: Tensor) -> Tensor:
    """Converts [3, T, H, W] in [-1, 1] to [T, H, W, 3] in uint8."""
    frames = pixels.new_empty((*pixels.shape[1:], len(pixels)), dtype=torch.uint8)
    for frame, values in zip(frames, pixels.unbind(1), strict=True):  # a frame stays in the CPU's cache
        frame.copy_((values + 1).mul_(127.5).round_().clamp_(0, 255).permute(1, 2, 0))
    return frames


class AudioEncoder(Encoder):
    """Encodes stereo sound [2, samples] at `rate` to latents of `latent_shape`, scaled for the network."""

    role = "audio"
    rate: int
    output_rate: int
    """The sample rate of `decode`'s output."""
    hop: int
    """Audio samples per latent frame."""
    frame_shape: tuple[int, int]
    """The sizes before and after a latent's axis of time."""

    def latent_shape(self, seconds: float) -> tuple[int, int, int, int]:
        """Returns four axes, with time second, so that objectives can treat audio as a clip."""
        return self.frame_shape[0], max(round(seconds * self.rate / self.hop), 1), self.frame_shape[1], 1

    def placeholder(self, value: Tensor) -> Tensors:
        return {"mean": torch.zeros(self.latent_shape(value.shape[1] / self.rate))}

    @abstractmethod
    def decode(self, latents: Tensor) -> Tensor: ...


class StillCaption(str):
    """The caption of a still, for a text encoder that has another prompt template for images."""


class TextEncoder(Encoder):
    """Encodes a string to named sequences [L, ...], of which "text" is the main one."""

    role = "text"
    width: int
    length: int
    """The maximum number of tokens."""

    def placeholder(self, value: str) -> Tensors:
        """Returns zeros for the longest caption."""
        return {"text": torch.zeros(self.length, self.width)}

    def tokenize(self, text: str) -> Tensors:
        """Returns named sequences [L] for `embed`. Only a trainable encoder needs these two methods."""
        raise NotImplementedError

    def embed(self, module: nn.Module, tokens: Mapping[str, Tensor]) -> Tensors:
        """`encode` for a padded batch, with gradients. Each name has a companion `<name>_mask`, in and out."""
        raise NotImplementedError


@dataclass(frozen=True)
class EncodeRequest:
    """A request to encode the result of `load()`. Equal keys must mean equal inputs."""

    encoder: Encoder
    key: str
    load: Callable[[], Any]
