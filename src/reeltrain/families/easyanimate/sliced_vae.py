"""The VAE of EasyAnimate V2 to V4. The three share one layout, and differ in how they cut a clip into slices."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.core.encoder import Tensors
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.encoders.vae import DiffusersVae, VaeOptions, scaled_posterior
from reeltrain.families.config import NetworkConfig
from reeltrain.model.attention import attention
from reeltrain.model.weights.location import Location

_SIDE = 8
_SLICES = {2: (9, 3), 3: (8, 2), 4: (8, 2)}  # frames, and their latent frames


def slicing_version(config: Mapping[str, Any]) -> int | None:
    """Returns 2, 3 or 4 from the config's flags, or None for another VAE. V3's `_class_name` is misleading."""
    flags = {"cache_mag_vae": None, "cache_compression_vae": 4, "slice_compression_vae": 3, "slice_mag_vae": 2}
    # A config that diffusers wrote for V5 has none of the flags, but does have `spatial_group_norm`.
    implied = {"slice_mag_vae": not config.get("spatial_group_norm")}
    if "SpatialTemporalDownBlock3D" not in config.get("down_block_types", ()):
        return None
    return next((version for flag, version in flags.items() if config.get(flag, implied.get(flag))), None)


@dataclass(frozen=True)
class SlicedGeometry(Geometry):
    """A clip is one frame, or whole slices."""

    slice_frames: int = 0
    """Frames in a slice, or 0 with a VAE that does not slice."""
    lone_start: bool = False
    """Whether one frame may precede the slices. The original never trains that way, so clips are not cut to it."""
    window: int = 1
    """Rows and columns of patches must be multiples of this."""

    @property
    def side_multiples(self) -> tuple[int, int]:
        rows, columns = super().side_multiples
        return rows * self.window, columns * self.window

    def pixel_frames(self, latent_frames: int) -> int:
        in_slices = latent_frames * self.stride.frames
        is_whole = self.slice_frames and not in_slices % self.slice_frames
        return in_slices if is_whole else super().pixel_frames(latent_frames)

    def legal_frames(self, frames: int) -> int:
        if not self.slice_frames:
            return super().legal_frames(frames)
        frames = min(frames, self.max_frames or frames)
        rest = frames % self.slice_frames
        return frames if self.lone_start and rest == 1 else max(frames - rest, 1)


class Layout(NetworkConfig, frozen=True):
    block_out_channels: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] | None = None
    ch: PositiveInt = 128
    ch_mult: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] = (1, 2, 4, 4)
    latent_channels: PositiveInt = 4
    layers_per_block: PositiveInt = 2
    norm_num_groups: PositiveInt = 32
    scaling_factor: float = 0.18215
    use_tiling: bool = False
    tile_sample_min_size: int = Field(default=384, ge=32, multiple_of=32)
    tile_overlap_factor: float = Field(default=0.25, ge=0.25, le=0.25)
    mid_block_use_attention: Literal[True] = True
    mid_block_attention_type: Literal["3d"] = "3d"
    mid_block_num_attention_heads: Literal[1] = 1
    spatial_group_norm: Literal[False] = False
    act_fn: Literal["silu"] = "silu"


Convolve = Callable[[nn.Module, Tensor], Tensor]
"""Pads a clip in time, and runs a convolution on it."""


def _centred(layer: nn.Module, x: Tensor) -> Tensor:
    return layer(functional.pad(x, (0, 0, 0, 0, 1, 1)))


def _causal() -> Convolve:
    """Returns causal padding: a layer's last two frames from the previous call, or copies of its first frame."""
    carried: dict[nn.Module, Tensor] = {}

    def convolve(layer: nn.Module, x: Tensor) -> Tensor:
        x = torch.cat([carried[layer] if layer in carried else x[:, :, :1].expand(-1, -1, 2, -1, -1), x], dim=2)
        carried[layer] = x[:, :, -2:].clone()
        return layer(x)

    return convolve


def _convolution(inputs: int, outputs: int) -> nn.Conv3d:
    return nn.Conv3d(inputs, outputs, 3, padding=(0, 1, 1))


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(groups, inputs, 1e-6), _convolution(inputs, outputs)
        self.norm2, self.conv2 = nn.GroupNorm(groups, outputs, 1e-6), _convolution(outputs, outputs)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv3d(inputs, outputs, 1)

    def forward(self, x: Tensor, convolve: Convolve) -> Tensor:
        hidden = convolve(self.conv1, functional.silu(self.norm1(x)))
        return self.shortcut(x) + convolve(self.conv2, functional.silu(self.norm2(hidden)))


class _Middle(nn.Module):
    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(_Residual(width, width, groups) for _ in range(2))
        layers: dict[str, nn.Module] = {f"to_{part}": nn.Linear(width, width) for part in ("q", "k", "v", "out")}
        self.attentions: Any = nn.ModuleList(
            [nn.ModuleDict(layers | {"group_norm": nn.GroupNorm(groups, width, 1e-6)})]
        )

    def forward(self, x: Tensor, convolve: Convolve) -> Tensor:
        x, layer = self.convs[0](x, convolve), self.attentions[0]
        cells = layer.group_norm(x).flatten(2).mT[:, :, None]
        mixed = layer.to_out(attention(layer.to_q(cells), layer.to_k(cells), layer.to_v(cells)))
        return self.convs[1](x + mixed.mT.reshape(x.shape), convolve)


class _Coder(nn.Module):
    """The encoder or the decoder."""

    def __init__(self, layout: Layout, *, encodes: bool) -> None:
        super().__init__()
        widths = (layout.block_out_channels or [layout.ch * factor for factor in layout.ch_mult])[
            :: 1 if encodes else -1
        ]
        groups, latent, levels = layout.norm_num_groups, layout.latent_channels, nn.ModuleList()
        for number, (inputs, width) in enumerate(pairwise([widths[0], *widths])):
            sides = [inputs] + [width] * (layout.layers_per_block - encodes)
            level = nn.ModuleDict({"convs": nn.ModuleList(_Residual(side, width, groups) for side in sides)})
            if number < 3 and encodes:
                level["downsampler"] = nn.ModuleDict({"conv": nn.Conv3d(width, width, 3, (2 if number else 1, 2, 2))})
            elif number < 3:
                level["upsampler"] = nn.ModuleDict({"conv": _convolution(width, width)})
            levels.append(level)
        self.add_module("down_blocks" if encodes else "up_blocks", levels)
        self.conv_in = _convolution(3 if encodes else latent, widths[0])
        self.mid_block = _Middle(widths[-1 if encodes else 0], groups)
        self.conv_norm_out = nn.GroupNorm(groups, widths[-1], 1e-6)
        self.conv_out = _convolution(widths[-1], 2 * latent if encodes else 3)

    def end(self, x: Tensor, convolve: Convolve) -> Tensor:
        return convolve(self.conv_out, functional.silu(self.conv_norm_out(x)))


class SlicedVaeNetwork(nn.Module):
    def __init__(self, layout: Layout, version: int) -> None:
        super().__init__()
        self.version, latent = version, layout.latent_channels
        self.encoder: Any = _Coder(layout, encodes=True)
        self.decoder: Any = _Coder(layout, encodes=False)
        self.quant_conv, self.post_quant_conv = nn.Conv3d(2 * latent, 2 * latent, 1), nn.Conv3d(latent, latent, 1)

    def encode(self, pixels: Tensor) -> Tensor:
        """Returns the mean and then the log-variance, along the channel axis."""
        length = _SLICES[self.version][0]
        lone = pixels.shape[2] % length
        slices = pixels.split([lone] * lone + [length] * (pixels.shape[2] // length), dim=2)
        return torch.cat([self._encode_slice(part) for part in slices], dim=2)

    def decode(self, latents: Tensor) -> Tensor:
        return torch.cat(list(self._decoded_slices(self.post_quant_conv(latents))), dim=2)

    def _padding(self) -> Convolve:
        return _causal() if self.version == 2 else _centred

    def _encode_slice(self, x: Tensor) -> Tensor:
        x = self._padding()(self.encoder.conv_in, x)
        for level in self.encoder.down_blocks:
            for block in level.convs:
                x = block(x, self._padding())
            if "downsampler" in level:
                x = self._padding()(level.downsampler.conv, functional.pad(x, (0, 1, 0, 1)))
        return self.quant_conv(self.encoder.end(self.encoder.mid_block(x, self._padding()), self._padding()))

    def _decoded_slices(self, latents: Tensor) -> Iterator[Tensor]:
        length, carrying = _SLICES[self.version][1], _causal()
        if latents.shape[2] % length:
            yield self._decode_slice(latents[:, :, :1], slice(None), self._padding())
            latents = latents[:, :, 1:]
        reach = length if self.version == 3 else 0  # V3's first layers also see the slices on both sides
        for start in range(0, latents.shape[2], length):
            before = min(reach, start)
            seen, own = latents[:, :, start - before : start + length + reach], slice(before, before + length)
            yield self._decode_slice(seen, own, carrying if self.version == 4 else self._padding())

    def _decode_slice(self, seen: Tensor, own: slice, convolve: Convolve) -> Tensor:
        x = self.decoder.mid_block(convolve(self.decoder.conv_in, seen), convolve)[:, :, own]
        for number, level in enumerate(self.decoder.up_blocks):
            for block in level.convs:
                x = block(x, convolve)
            if "upsampler" in level:
                x = convolve(level.upsampler.conv, functional.interpolate(x, scale_factor=(1, 2, 2)))
            if number in (1, 2) and x.shape[2] > 1:
                kept = int(self.version == 2)
                doubled = functional.interpolate(x[:, :, kept:], scale_factor=(2, 1, 1), mode="trilinear")
                x = torch.cat([x[:, :, :kept], doubled], dim=2)
        return self.decoder.end(x, convolve)


class SlicedVae(DiffusersVae):
    class_name = "AutoencoderKLMagvit"

    def __init__(
        self, location: Location, config: dict[str, Any], options: VaeOptions, version: int, *, may_tile: bool
    ) -> None:
        super().__init__(location, config, options)
        self.layout, self.version = Layout.checked(config, str(location), "vae/config.json: "), version
        self.slice_frames, latent_frames = sizes = _SLICES[version]
        if (config.get("mini_batch_encoder", sizes[0]), config.get("mini_batch_decoder", sizes[1])) != sizes:
            raise ReeltrainError(
                f"{location} slices as V{version} does, so its config needs mini_batch_encoder {sizes[0]} and "
                f"mini_batch_decoder {sizes[1]}. Restore the model's own config."
            )
        self.channels = self.layout.latent_channels
        self.stride = Shape(self.slice_frames // latent_frames, _SIDE, _SIDE)
        # Tiles change the latents, and a model whose config asks for them was trained on such latents.
        self._always_tiles = may_tile and self.layout.use_tiling

    def build(self) -> nn.Module:
        return SlicedVaeNetwork(self.layout, self.version)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"tiling": self.tiling or self._always_tiles}

    def set_tiling(self, enabled: bool) -> None:
        """Does nothing: this class cuts the tiles."""

    def encode_batch(self, pixels: Tensor) -> Tensors:
        return scaled_posterior(self._moments(pixels), self.layout.scaling_factor)

    def decode_batch(self, latents: Tensor) -> Tensor:
        pixels = self.unsmoothed((latents / self.layout.scaling_factor).to(self.options.dtype)).clamp(-1, 1)
        if self.version < 4 and pixels.shape[2] > self.slice_frames:
            # As in the makers' pipelines, a second pass whose slices straddle the seams is averaged in.
            middle = pixels[:, :, 4 : 4 - self.slice_frames]
            middle.lerp_(self.unsmoothed(self._moments(middle)[:, : self.channels]), 0.5)
        return pixels

    def unsmoothed(self, latents: Tensor) -> Tensor:
        side = self.layout.tile_sample_min_size // _SIDE
        if not self._needs_tiles(latents, side):
            return self.module.decode(latents)
        pixels = _in_tiles(self.module.decode, latents, side, side * _SIDE)
        corner = self.module.decode(latents[..., -side:, -side:])  # since the last tiles can be slivers
        rows, columns = (torch.linspace(0, 1, size, device=corner.device) for size in corner.shape[3:])
        pixels[..., -len(rows) :, -len(columns) :].lerp_(corner, torch.minimum(rows[:, None], columns).type_as(corner))
        return pixels

    def _moments(self, pixels: Tensor) -> Tensor:
        side = self.layout.tile_sample_min_size
        if self._needs_tiles(pixels, side):
            return _in_tiles(self.module.encode, pixels, side, side // _SIDE)
        return self.module.encode(pixels)

    def _needs_tiles(self, clip: Tensor, side: int) -> bool:
        return (self.tiling or self._always_tiles) and max(clip.shape[3:]) > side


def _in_tiles(run: Callable[[Tensor], Tensor], clip: Tensor, side: int, result_side: int) -> Tensor:
    """Runs on tiles that overlap by a quarter, each blended into its upper and then its left neighbour."""
    step, kept, fade = side * 3 // 4, result_side * 3 // 4, result_side // 4
    above: list[Tensor] = []
    strips = []
    for top in range(0, clip.shape[3], step):
        row = [run(clip[..., top : top + side, left : left + side]) for left in range(0, clip.shape[4], step)]
        for column, tile in enumerate(row):
            if above:
                _fade_in(tile.mT, above[column].mT, fade)
            if column:
                _fade_in(tile, row[column - 1], fade)
        strips.append(torch.cat([tile[..., :kept, :kept] for tile in row], dim=4))
        above = row
    return torch.cat(strips, dim=3)


def _fade_in(tile: Tensor, left: Tensor, length: int) -> None:
    length = min(length, tile.shape[4], left.shape[4])
    own = torch.arange(length, device=tile.device) / length
    tile[..., :length].lerp_(left[..., -length:], (1 - own).type_as(tile))
