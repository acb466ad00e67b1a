"""The causal VAE of Open-Sora-Plan v1.2, which no library implements."""

from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from reeltrain.core.encoder import Tensors
from reeltrain.core.files import write_json
from reeltrain.encoders.vae import DiffusersVae, VaeOptions
from reeltrain.families.opensora.vae_network import CausalVaeNetwork, Layout
from reeltrain.model.weights.location import WEIGHT_SUFFIXES, Location
from reeltrain.model.weights.reading import Weights
from reeltrain.model.weights.writing import write_weights

Convert = Callable[[Tensor], Tensor]


def in_pieces(convert: Convert, clip: Tensor, *, frames: int, side: int, overlap: int) -> Tensor:
    """`convert` on chunks of `frames`, cut into square tiles. Sizes count cells of `clip`, [B, C, T, H, W]."""
    by_columns = partial(_in_strips, convert, axis=4, size=side, overlap=overlap)
    by_tiles = partial(_in_strips, by_columns, axis=3, size=side, overlap=overlap)
    # A chunk's first frame comes out as a still, so each later chunk starts one frame early and drops that output.
    starts = range(0, max(clip.shape[2] - 1, 1), frames - 1)
    return torch.cat([by_tiles(clip[:, :, start : start + frames])[:, :, min(start, 1) :] for start in starts], dim=2)


def _in_strips(convert: Convert, clip: Tensor, *, axis: int, size: int, overlap: int) -> Tensor:
    """Neighbouring strips fade into each other linearly."""
    length = clip.shape[axis]
    joined: list[Tensor] = []
    for start in range(0, max(length - overlap, 1), size - overlap):
        cells = min(size, length - start)
        strip = convert(clip.narrow(axis, start, cells)).movedim(axis, -1)
        if joined and overlap:
            shared = overlap * strip.shape[-1] // cells
            ramp = (torch.arange(shared, device=strip.device) / shared).type_as(strip)
            joined[-1][..., -shared:].lerp_(strip[..., :shared], ramp)
            strip = strip[..., shared:]
        joined.append(strip)
    return torch.cat(joined, dim=-1).movedim(-1, axis)


LATENT_SCALE = 0.18215

_HUB_CHECKPOINT = "checkpoint.ckpt"
_TILE_CELLS, _OVERLAP = 32, 0.125  # 256 pixels, and an eighth of that
_ENCODED_FRAMES, _DECODED_LATENT_FRAMES = 33, 16


class CausalVae(DiffusersVae):
    class_name = "CausalVAEModel"

    def __init__(self, location: Location, config: dict[str, Any], options: VaeOptions) -> None:
        super().__init__(location, config, options)
        self.layout = Layout(config, str(location))
        self.channels, self.stride = self.layout.channels, self.layout.stride
        self._overlap = int(_TILE_CELLS * (_OVERLAP if options.tile_overlap is None else options.tile_overlap))

    def build(self) -> nn.Module:
        return CausalVaeNetwork(self.layout)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"overlap": self._overlap}

    def files(self) -> list[Path]:
        return self._checkpoint or super().files()

    @cached_property
    def _checkpoint(self) -> list[Path]:
        """As in the original, a `.ckpt` outranks the folder's other weights."""
        found = sorted(self.location.path.glob("*.ckpt"))[-1:]
        is_cached = any(file.suffix in WEIGHT_SUFFIXES for file in self.location.path.iterdir())
        if self.location.repo and not is_cached and (file := self.location.child(_HUB_CHECKPOINT).fetch()):
            return [file]
        return found

    def weights(self) -> Weights:
        # Training checkpoints also hold the discriminator and the perceptual network.
        return super().weights().renamed(lambda name: None if "loss" in name else name)

    def set_tiling(self, enabled: bool) -> None:
        """The network knows no tiles: the two methods below cut them."""

    def encode_batch(self, pixels: Tensor) -> Tensors:
        if self.tiling:
            side, overlap = _TILE_CELLS * self.stride.height, self._overlap * self.stride.height
            moments = in_pieces(self.module.encode, pixels, frames=_ENCODED_FRAMES, side=side, overlap=overlap)
        else:
            moments = self.module.encode(pixels)
        mean, log_variance = moments.float().chunk(2, dim=1)
        return {"mean": mean * LATENT_SCALE, "std": (log_variance.clamp(-30, 20) / 2).exp() * LATENT_SCALE}

    def decode_batch(self, latents: Tensor) -> Tensor:
        latents = (latents / LATENT_SCALE).to(self.options.dtype)
        if not self.tiling:
            return self.module.decode(latents)
        return in_pieces(
            self.module.decode, latents, frames=_DECODED_LATENT_FRAMES, side=_TILE_CELLS, overlap=self._overlap
        )

    def save(self, pipeline: Path) -> dict[str, list[str]]:
        if self._checkpoint:
            write_json(pipeline / "vae" / "config.json", self.config)
            write_weights(pipeline / "vae", self.weights(), torch.float32)
        else:
            super().save(pipeline)
        return {}  # no diffusers class can load it
