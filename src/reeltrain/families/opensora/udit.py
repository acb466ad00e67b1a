"""`UDiTT2V`: Open-Sora-Plan's blocks in a U-Net of three levels, each of twice the width and half the resolution."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.core.batch import Batch
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.families.opensora.family import OpenSora
from reeltrain.families.opensora.loading import UNSCALED, Architecture
from reeltrain.families.opensora.network import Context, OpenSoraBlock, absolute_positions, rotary_positions
from reeltrain.families.source import ModelSource
from reeltrain.model.attention import key_bias
from reeltrain.model.layers import fp32_norm, modulated, patchify, unpatchify
from reeltrain.model.precision import autocast
from reeltrain.model.rotary import RotaryCache

_STAGES = {"encoder_level_1": 1, "encoder_level_2": 2, "latent": 3, "decoder_level_2": 2, "decoder_level_1": 1}
_UNUSED_KEYS = ("num_layers", "downsampler")


class UDiTArchitecture(Architecture, frozen=True):
    class_name: ClassVar[str] = "UDiTT2V"

    attention_head_dim: PositiveInt = 24
    depth: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt, PositiveInt] = (2, 5, 8, 5, 2)

    def at_level(self, level: int) -> Architecture:
        return self.model_copy(update={"attention_head_dim": self.attention_head_dim << (level - 1)})


def _by_frame(layer: Any, cells: Tensor) -> Tensor:
    """Applies a 2D convolution to each frame of [B, T, H, W, D]."""
    return layer.body(cells.flatten(0, 1).movedim(3, 1)).movedim(1, 3).unflatten(0, cells.shape[:2])


def _padded(cells: Tensor, modulus: int) -> Tensor:
    """Zero-pads height and width to even sizes. Like the original, it adds `size % modulus`, not the shortfall."""
    return functional.pad(cells, (0, 0, 0, cells.shape[3] % modulus, 0, cells.shape[2] % modulus))


def _pooled(real: Tensor, side: int) -> Tensor:
    rows, columns = (size // side for size in real.shape[2:4])
    whole = real[:, :, : rows * side, : columns * side]
    return whole.unflatten(3, (columns, side)).any(4).unflatten(2, (rows, side)).any(3)


def _doubled(cells: Tensor) -> Tensor:
    return cells[:, :, :, None, :, None].expand(-1, -1, -1, 2, -1, 2, -1).flatten(4, 5).flatten(2, 3)


class UDiTNetwork(nn.Module):
    """Tokens are [B, T, H, W, D] between the stages, and their mask is [B, T, H, W, 1]."""

    def __init__(self, architecture: UDiTArchitecture) -> None:
        from diffusers.models.embeddings import PixArtAlphaTextProjection
        from diffusers.models.normalization import AdaLayerNormSingle

        super().__init__()
        self.architecture, self.rotary_caches = architecture, {level: RotaryCache() for level in (1, 2, 3)}
        self.pos_embed: Any = nn.ModuleDict(
            {"proj": nn.Conv2d(architecture.in_channels, architecture.width, architecture.patch_size)}
        )
        layers: dict[str, nn.Module] = {}
        for (name, level), depth in zip(_STAGES.items(), architecture.depth, strict=True):
            layers[name] = nn.ModuleList(OpenSoraBlock(architecture.at_level(level)) for _ in range(depth))
        for level in (1, 2, 3):
            width = architecture.at_level(level).width
            layers[f"adaln_single_{level}"] = AdaLayerNormSingle(width)
            layers[f"caption_projection_{level}"] = PixArtAlphaTextProjection(architecture.caption_channels, width)
            if level < 3:
                down, up = (
                    nn.Conv2d(width, 2 * width, 3, 2, 1, bias=False),
                    nn.Conv2d(2 * width, width, 3, 1, 1, bias=False),
                )
                layers[f"down{level}_{level + 1}"] = nn.ModuleDict({"body": down})
                layers[f"up{level + 1}_{level}"] = nn.ModuleDict({"body": up})
                layers[f"reduce_chan_level{level}_norm"] = nn.LayerNorm(2 * width, 1e-6)
                layers[f"reduce_chan_level{level}"] = nn.Linear(2 * width, width)
        for name, layer in layers.items():
            self.add_module(name, layer)
        self.norm_out = nn.LayerNorm(architecture.width, eps=1e-6, elementwise_affine=False)
        self.scale_shift_table = nn.Parameter(torch.zeros(2, architecture.width))
        self.proj_out = nn.Linear(architecture.width, architecture.patch.volume * architecture.output_channels)

    def forward(self, noisy: Tensor, timestep: Tensor, batch: Batch) -> Tensor:
        architecture, projection, side = self.architecture, self.pos_embed.proj, self.architecture.patch_size
        frames, height, width = noisy.shape[2:]
        real = torch.ones_like(noisy[:, :1], dtype=torch.bool) if batch.real is None else batch.real
        real = _pooled(_padded(real.movedim(1, 4), 2 * side), side)
        masked = batch.real is not None or bool(height % (8 * side) or width % (8 * side))  # otherwise no level pads
        grid = Shape(frames, *real.shape[2:4])
        extra = (0, grid.width * side - width, 0, grid.height * side - height, 0, 0)
        # The original fails on a side too short to be reflected.
        cells = functional.pad(noisy, extra, "reflect" if extra[1] < width and extra[3] < height else "replicate")
        x = functional.linear(patchify(cells, architecture.patch), projection.weight.flatten(1), projection.bias)
        if not architecture.use_rope:
            x = (x + absolute_positions(architecture, grid, x.device)).type_as(x)
        x = x.unflatten(1, grid)

        skips, conditions, before = [], {level: self._conditions(level, timestep, batch) for level in (1, 2, 3)}, 1
        for name, level in _STAGES.items():
            if level > before:
                skips.append(x)
                x = _by_frame(self.get_submodule(f"down{before}_{level}"), _padded(x, 4))
                real = _pooled(_padded(real, 4), 2)
            elif level < before:
                x, real = self._upsample(level, x, real, skips.pop())
            x, before = self._stage(name, x, real if masked else None, conditions[level]), level
        shift, scale = (self.scale_shift_table + conditions[1][0]).unbind(2)
        patches = self.proj_out(modulated(self.norm_out, x.flatten(1, 3), shift, scale))
        return unpatchify(patches, grid, architecture.patch)[..., :height, :width]

    def _conditions(self, level: int, timestep: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns a level's time, modulation, text and text bias: the first fields of a `Context`."""
        embed, project = (self.get_submodule(f"{name}_{level}") for name in ("adaln_single", "caption_projection"))
        with autocast(timestep.device, torch.float32):
            modulation, time = embed(timestep, batch_size=len(timestep), hidden_dtype=torch.float32)
        text, bias = project(batch.inputs["text"].float()), key_bias(batch.inputs["text_mask"])
        return time[:, None, None], modulation.unflatten(1, (1, 6, -1)), text, bias

    def _stage(
        self, name: str, x: Tensor, real: Tensor | None, conditions: tuple[Tensor, Tensor, Tensor, Tensor]
    ) -> Tensor:
        level, grid, rotary = _STAGES[name], Shape(*x.shape[1:4]), None
        if self.architecture.use_rope:
            own = self.architecture.at_level(level)
            rotary = self.rotary_caches[level].get(grid, x.device, lambda: rotary_positions(own, grid, x.device))
        context = Context(*conditions, grid, rotary, None if real is None else key_bias(real.flatten(1)), None)
        streams = (x.flatten(1, 3),)
        for block in self.get_submodule(name).children():
            streams = block(streams, (context,))
        return streams[0].unflatten(1, grid)

    def _upsample(self, level: int, x: Tensor, real: Tensor, skip: Tensor) -> tuple[Tensor, Tensor]:
        """Upsamples and joins the skip. As in the original, the mask is upsampled too, which exposes some padding."""
        rows, columns = skip.shape[2:4]
        x = _by_frame(self.get_submodule(f"up{level + 1}_{level}"), _doubled(x))[:, :, :rows, :columns]
        norm: Any = self.get_submodule(f"reduce_chan_level{level}_norm")
        joined = fp32_norm(norm, torch.cat([x, skip], dim=4)).type_as(x)
        return self.get_submodule(f"reduce_chan_level{level}")(joined), _doubled(real)[:, :, :rows, :columns]


def _size(heads: int, depth: list[int], patch: int = 2) -> dict[str, Any]:
    return {"num_attention_heads": heads, "depth": depth, "patch_size": patch, "use_rope": True, **UNSCALED}


class UDiT(OpenSora):
    name = "udit"
    size_configs: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "udit-s": _size(16, [2, 5, 8, 5, 2]),
        "udit-b": _size(24, [2, 5, 10, 5, 2]),
        "udit-l": _size(32, [4, 8, 12, 8, 4]),
        "udit-xl": _size(48, [4, 8, 12, 8, 4], patch=1),
    }
    sizes = tuple(size_configs)
    takes: ClassVar[Mapping[str, str]] = {}
    presets: Mapping[str, Sequence[str]] = {"projections": ["attn1", "attn2", "ff"], "attention": ["attn1", "attn2"]}
    architecture_class = UDiTArchitecture
    architecture: UDiTArchitecture

    def __init__(self, source: ModelSource) -> None:
        for key in source.config.config.keys() & _UNUSED_KEYS:
            raise ReeltrainError(f"model.config.{key} has no effect on UDiT, whose blocks `depth` counts. Remove it.")
        super().__init__(source)
        self.splits_tokens, self.conditions = False, frozenset({"text"})

    def _base_config(self) -> dict[str, Any]:
        base = super()._base_config()
        return {key: base[key] for key in base.keys() - {*_UNUSED_KEYS, "cross_attention_dim"}}

    def _geometry(self) -> Geometry:
        # The convolutions would carry another clip's padding into the real tokens.
        return Geometry(self.autoencoder.channels, self.autoencoder.stride, self.architecture.patch)

    def build(self) -> nn.Module:
        return UDiTNetwork(self.architecture)

    def blocks(self, network: Any) -> list[nn.Module]:
        return [block for name in _STAGES for block in network.get_submodule(name)]

    def initial_weight(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
        return super().initial_weight(re.sub(r"^adaln_single_\d", "adaln_single", name), shape, rng)

    def keeps_fp32(self, name: str) -> bool:
        return name.startswith("adaln_single_") or super().keeps_fp32(name)
