"""Wan's network for training from scratch: the built-in sizes, and the built-in `pixels` and `dct` autoencoders."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.core.geometry import UNIT
from reeltrain.encoders.registry import BUILT_IN, DCT, PIXELS
from reeltrain.families.scratch import Size, scratch_defaults
from reeltrain.families.source import ModelSource
from reeltrain.families.wan import experts
from reeltrain.families.wan.control import WanFunControl, WanVace
from reeltrain.families.wan.family import Wan
from reeltrain.families.wan.loading import RELEASED, Config, find_text_encoder
from reeltrain.families.wan.network import WanNetwork

SIZES = {
    "tiny": Size(2, 4, 32, 1.5e-3, vae="pixels", text_encoder="words", text_length=64),
    "small": Size(12, 6, 64, 5e-4),
    "base": Size(12, 12, 64, 3e-4),
    "large": Size(24, 16, 64, 2e-4),
}
_TINY_ON_DCT = SIZES["tiny"]._replace(heads=6, lr=2e-3, vae=DCT)


_BY_FRAME = ("first_frame", "references", "shots")


def size_config(size: Size) -> dict[str, Any]:
    return size.config() | {"ffn_dim": 4 * size.width, "freq_dim": min(size.width // 4, 256)}


class TinyNetwork(WanNetwork):
    """Wan with absolute positions and masked text. No stock pipeline runs it, so it is free to differ."""

    def __init__(self, stock: Any, detail: int) -> None:
        """`detail` is the width of a second output head, or 0.

        A linear head alone confines every patch to as many dimensions as the network is wide, which blurs motion.
        """
        super().__init__(stock, None)
        width, values = stock.proj_out.in_features, stock.proj_out.out_features
        self.detail = nn.Sequential(nn.Linear(width, detail), nn.GELU(), nn.Linear(detail, values)) if detail else None

    def embed(self, patches: Tensor, frame_of_token: Tensor, positions: Callable[[], Tensor]) -> Tensor:
        x = super().embed(patches, frame_of_token, positions)
        return x + _position_waves(positions(), x.shape[2]).type_as(x)

    def project(self, x: Tensor) -> Tensor:
        return self.proj_out(x) if self.detail is None else self.proj_out(x) + self.detail(x)


def _position_waves(positions: Tensor, width: int) -> Tensor:
    """Sinusoidal absolute positions. A small network learns many times faster with them than with RoPE alone."""
    count = width // 6
    angles = (positions[..., None] * 2 * 32.0 ** -(torch.arange(count, device=positions.device) / count)).flatten(2)
    return functional.pad(torch.cat([angles.sin(), angles.cos()], dim=2), (0, width - 6 * count))


class Tiny(Wan):
    sizes: ClassVar[Collection[str]] = tuple(SIZES)

    def __init__(self, source: ModelSource, transformer: experts.Transformer | None = None) -> None:
        config, self._size = source.config, SIZES.get(source.size or "")
        self._by_frame = any(map(source.learns, _BY_FRAME))
        if source.size == "tiny":
            # It learns fastest on dct, but conditions on frames need pixels, and a customised network keeps them.
            # The recipe records the choice, so that a later default cannot change the run.
            config.vae = config.vae or (PIXELS if config.config or config.transformer or self._by_frame else DCT)
            self._size = _TINY_ON_DCT if config.vae == DCT else self._size
        super().__init__(source, transformer)
        pads = self.autoencoder.pads
        self._is_stock = not (pads or self.autoencoder.stride == UNIT)
        self.geometry = replace(self.geometry, any_length=not self._is_stock, pads=pads)
        self.conditions -= {"references", "shots"} if pads else set()

    @classmethod
    def recognises(cls, source: ModelSource) -> bool:
        vae = source.config.vae or (source.root and source.root.has("vae"))
        location = source.component("vae", PIXELS) if vae else None
        is_built_in = location is None or (not location.is_file and location.config().get("_class_name") in BUILT_IN)
        return bool(vae) and is_built_in and super().recognises(source)

    def _open_encoders(self) -> Config:
        if (size := self._size) is None:
            return super()._open_encoders()
        self.autoencoder = self.source.autoencoder(size.vae or RELEASED)
        self.text_encoder = find_text_encoder(self.source, size.text_encoder, size.text_length)
        config = self._fitted_to_encoders(size_config(size))
        if self.autoencoder.stride == UNIT:
            config["patch_size"] = [1 if self._by_frame else 2, 8, 8]
        elif self.autoencoder.pads:
            config["patch_size"] = list(UNIT)
        return config

    def defaults(self) -> dict[str, Any]:
        return scratch_defaults(self, self._size.lr) if self._size else super().defaults()

    def scheduler_config(self) -> dict[str, Any]:
        return {} if self._size else super().scheduler_config()

    def build(self) -> nn.Module:
        if self._is_stock:
            return super().build()
        network = type("TinyNetwork", (TinyNetwork, self.network_type), {})
        return network(self._stock(), self.autoencoder.channels * self.autoencoder.pads)

    def initial_weight(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
        if name.startswith("detail.2."):
            return torch.zeros(shape)
        louder = self.autoencoder.pads and name == f"{self.patch_layer}.weight"  # dct latents are no larger than noise
        return super().initial_weight(name, shape, rng) * (10 if louder else 1)


class TinyVace(Tiny, WanVace):
    sizes = ()


class TinyFunControl(Tiny, WanFunControl):
    sizes = ()
