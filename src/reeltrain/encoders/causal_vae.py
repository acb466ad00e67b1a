"""Open-Sora-Plan v1.2's `CausalVAEModel`, under the original's weight names. Layers act on [B, C, T, H, W]."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.core.encoder import Tensors
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import write_json
from reeltrain.core.geometry import Shape
from reeltrain.encoders.vae import DiffusersVae, VaeOptions, scaled_posterior
from reeltrain.model.weights.location import WEIGHT_SUFFIXES, Location
from reeltrain.model.weights.reading import Weights
from reeltrain.model.weights.writing import write_weights

NORM_GROUPS = 32


def _by_frame(layer: Callable[[Tensor], Tensor], clip: Tensor) -> Tensor:
    return layer(clip.transpose(1, 2).flatten(0, 1)).unflatten(0, (len(clip), -1)).transpose(1, 2)


def group_norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(NORM_GROUPS, channels, eps=1e-6)


class FrameConv(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__(inputs, outputs, kernel, padding=kernel // 2)

    def forward(self, input: Tensor) -> Tensor:
        return _by_frame(super().forward, input)


class CausalConv(nn.Module):
    """A convolution that sees no later frame. The clip is padded at its start with copies of the first frame."""

    def __init__(self, inputs: int, outputs: int, kernel: int, *, frames: int | None = None, stride: int = 1) -> None:
        super().__init__()
        padding = kernel // 2 if stride == 1 else 0
        self.conv = nn.Conv3d(inputs, outputs, (frames or kernel, kernel, kernel), stride, (0, padding, padding))

    def forward(self, x: Tensor) -> Tensor:
        past = self.conv.kernel_size[0] - 1
        return self.conv(torch.cat([x[:, :, :1]] * past + [x], dim=2) if past else x)


class ClipResidual(nn.Module):
    """A residual block. Its norms span the whole clip, so the VAE is not strictly causal."""

    convolution: Callable[..., nn.Module] = CausalConv

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = group_norm(inputs), self.convolution(inputs, outputs, 3)
        self.norm2, self.conv2 = group_norm(outputs), self.convolution(outputs, outputs, 3)
        self.nin_shortcut = nn.Identity() if inputs == outputs else self.convolution(inputs, outputs, 1)

    def normed(self, norm: nn.Module, x: Tensor) -> Tensor:
        return norm(x)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.conv1(functional.silu(self.normed(self.norm1, x)))
        return self.conv2(functional.silu(self.normed(self.norm2, hidden))) + self.nin_shortcut(x)


class FrameResidual(ClipResidual):
    convolution = FrameConv

    def normed(self, norm: nn.Module, x: Tensor) -> Tensor:
        return _by_frame(norm, x)


class FrameAttention(nn.Module):
    """Single-head attention within each frame, after a norm over the whole clip."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = group_norm(channels)
        self.q, self.k, self.v, self.proj_out = (CausalConv(channels, channels, 1) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        query, key, value = (
            layer(normed).flatten(3).permute(0, 2, 3, 1).contiguous()  # [B, T, H x W, C]
            for layer in (self.q, self.k, self.v)
        )
        mixed = functional.scaled_dot_product_attention(query, key, value)
        return x + self.proj_out(mixed.permute(0, 3, 1, 2).reshape(x.shape))


class SpaceDownsample(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return _by_frame(self.conv, functional.pad(x, (0, 1, 0, 1)))


class SpaceTimeDownsample(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = CausalConv(channels, channels, 3, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(functional.pad(x, (0, 1, 0, 1)))


class SpaceUpsample(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = CausalConv(channels, channels, 3, frames=1)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x.repeat_interleave(2, dim=3).repeat_interleave(2, dim=4))


class SpaceTimeUpsample(nn.Module):
    """Doubles height and width, and every frame but the first."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = CausalConv(channels, channels, 3)

    def forward(self, x: Tensor) -> Tensor:
        parts = [functional.interpolate(x[:, :, :1], scale_factor=(1, 2, 2), mode="trilinear")]
        if x.shape[2] > 1:
            parts.append(functional.interpolate(x[:, :, 1:], scale_factor=2, mode="trilinear"))
        return self.conv(torch.cat(parts, dim=2))


Layer = Callable[..., nn.Module]

_CONVOLUTIONS: dict[str, Layer] = {"Conv2d": FrameConv, "CausalConv3d": CausalConv}
_RESIDUALS: dict[str, Layer] = {"ResnetBlock2D": FrameResidual, "ResnetBlock3D": ClipResidual}
_ATTENTIONS: dict[str, Layer] = {"AttnBlock3DFix": FrameAttention}
_NO_LAYER: dict[str, Layer] = {"": nn.Identity}
_LAYER_KEYS = {
    "q_conv": _CONVOLUTIONS,
    **{
        f"{half}_{part}": choices
        for half in ("encoder", "decoder")
        for part, choices in [
            ("conv_in", _CONVOLUTIONS),
            ("conv_out", _CONVOLUTIONS),
            ("mid_resnet", _RESIDUALS),
            ("attention", _ATTENTIONS),
        ]
    },
}
_LEVEL_KEYS: dict[str, dict[str, Layer]] = {
    "encoder_resnet_blocks": _RESIDUALS,
    "decoder_resnet_blocks": _RESIDUALS,
    "encoder_spatial_downsample": {
        "Downsample": SpaceDownsample,
        "Spatial2xTime2x3DDownsample": SpaceTimeDownsample,
        **_NO_LAYER,
    },
    "decoder_spatial_upsample": {
        "SpatialUpsample2x": SpaceUpsample,
        "Spatial2xTime2x3DUpsample": SpaceTimeUpsample,
        **_NO_LAYER,
    },
    "encoder_temporal_downsample": _NO_LAYER,
    "decoder_temporal_upsample": _NO_LAYER,
}
_SIZES = ("hidden_size", "hidden_size_mult", "num_res_blocks", "z_channels", "embed_dim")
_REMEDY = "Name the VAE of Open-Sora-Plan v1.2, with its own config.json."


class Layout:
    """The validated config, with its layer names resolved to classes. `origin` names it in errors."""

    def __init__(self, config: Mapping[str, Any], origin: str) -> None:
        self._config, self._origin = config, origin
        # The original's defaults describe an older VAE, so nothing is assumed in place of a missing key.
        if missing := [key for key in (*_SIZES, *_LAYER_KEYS, *_LEVEL_KEYS) if key not in config]:
            raise self._error(f"{missing[0]} is missing")
        if config.get("attn_resolutions") or not config.get("double_z", True):
            raise self._error("only attn_resolutions=[] and double_z=true are supported")
        self.stem_width: int = config["hidden_size"]
        self.widths: list[int] = [self.stem_width * factor for factor in config["hidden_size_mult"]]
        if any(width % NORM_GROUPS for width in (self.stem_width, *self.widths)):
            raise self._error(f"hidden_size is not a multiple of {NORM_GROUPS}")
        if uneven := [key for key in _LEVEL_KEYS if len(config[key]) != len(self.widths)]:
            raise self._error(f"{uneven[0]} does not have one entry for each of hidden_size_mult")
        self.blocks: int = config["num_res_blocks"]
        self.inner_channels: int = config["z_channels"]
        self.has_quant_layers: bool = config.get("use_quant_layer", True)
        self.channels: int = config["embed_dim"] if self.has_quant_layers else self.inner_channels
        self.single = {key: self._layer(key, config[key], choices) for key, choices in _LAYER_KEYS.items()}
        self.by_level = {
            key: [self._layer(key, name, choices) for name in config[key]] for key, choices in _LEVEL_KEYS.items()
        }
        self.stride = self._factors("encoder_spatial_downsample")
        if self.stride != self._factors("decoder_spatial_upsample"):
            raise self._error("decoder_spatial_upsample does not undo encoder_spatial_downsample")

    def _layer(self, key: str, name: str, choices: Mapping[str, Layer]) -> Layer:
        if name not in choices:
            raise self._error(f"{key} names the layer {name!r}, but only {list(choices)} are supported there")
        return choices[name]

    def _factors(self, key: str) -> Shape:
        names = [name for name in self._config[key] if name]
        return Shape(2 ** sum("Time2x" in name for name in names), 2 ** len(names), 2 ** len(names))

    def _error(self, problem: str) -> ReeltrainError:
        return ReeltrainError(f"model.vae: in the config of {self._origin}, {problem}. {_REMEDY}")


_COLOURS = 3


def _chain(**parts: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(parts))


def _residuals(block: Layer, count: int, inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(*(block(outputs if index else inputs, outputs) for index in range(count)))


def _middle(layout: Layout, half: str) -> nn.Sequential:
    block, attention, width = layout.single[f"{half}_mid_resnet"], layout.single[f"{half}_attention"], layout.widths[-1]
    return _chain(block_1=block(width, width), attn_1=attention(width), block_2=block(width, width))


def _encoder(layout: Layout) -> nn.Sequential:
    levels, width = nn.Sequential(), layout.stem_width
    blocks, resizers = layout.by_level["encoder_resnet_blocks"], layout.by_level["encoder_spatial_downsample"]
    for block, resizer, outputs in zip(blocks, resizers, layout.widths, strict=True):
        levels.append(_chain(block=_residuals(block, layout.blocks, width, outputs), downsample=resizer(outputs)))
        width = outputs
    return _chain(
        conv_in=layout.single["encoder_conv_in"](_COLOURS, layout.stem_width, 3),
        down=levels,
        mid=_middle(layout, "encoder"),
        norm_out=group_norm(width),
        activation=nn.SiLU(),
        conv_out=layout.single["encoder_conv_out"](width, 2 * layout.inner_channels, 3),
    )


def _decoder(layout: Layout) -> nn.Sequential:
    levels, width = {}, layout.widths[-1]
    blocks, resizers = layout.by_level["decoder_resnet_blocks"], layout.by_level["decoder_spatial_upsample"]
    # Levels keep the encoder's numbers, and run from the last to the first.
    for level, outputs in reversed(list(enumerate(layout.widths))):
        residuals = _residuals(blocks[level], layout.blocks + 1, width, outputs)
        levels[str(level)] = _chain(block=residuals, upsample=resizers[level](outputs))
        width = outputs
    return _chain(
        conv_in=layout.single["decoder_conv_in"](layout.inner_channels, layout.widths[-1], 3),
        mid=_middle(layout, "decoder"),
        up=_chain(**levels),
        norm_out=group_norm(width),
        activation=nn.SiLU(),
        conv_out=layout.single["decoder_conv_out"](width, _COLOURS, 3),
    )


class CausalVaeNetwork(nn.Module):
    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.encoder, self.decoder = _encoder(layout), _decoder(layout)
        pointwise: Layer = layout.single["q_conv"] if layout.has_quant_layers else nn.Identity
        self.quant_conv = pointwise(2 * layout.inner_channels, 2 * layout.channels, 1)
        self.post_quant_conv = pointwise(layout.channels, layout.inner_channels, 1)

    def encode(self, pixels: Tensor) -> Tensor:
        """Returns the posterior's mean and then its log-variance, along the channel axis."""
        return self.quant_conv(self.encoder(pixels))

    def decode(self, latents: Tensor) -> Tensor:
        return self.decoder(self.post_quant_conv(latents))


Convert = Callable[[Tensor], Tensor]


def in_pieces(convert: Convert, clip: Tensor, *, frames: int, side: int, overlap: int) -> Tensor:
    """Runs `convert` on chunks of `frames`, cut into square tiles. Sizes are in the units of `clip`."""
    by_columns = partial(_in_strips, convert, axis=4, size=side, overlap=overlap)
    by_tiles = partial(_in_strips, by_columns, axis=3, size=side, overlap=overlap)
    # A chunk's first frame comes out as a still, so each later chunk starts one frame early and drops that output.
    starts = range(0, max(clip.shape[2] - 1, 1), frames - 1)
    return torch.cat([by_tiles(clip[:, :, start : start + frames])[:, :, min(start, 1) :] for start in starts], dim=2)


def _in_strips(convert: Convert, clip: Tensor, *, axis: int, size: int, overlap: int) -> Tensor:
    """Runs `convert` on overlapping strips along `axis`, and blends neighbours linearly."""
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
    extra_keys = ("vae_tile_overlap",)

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
        """The `.ckpt` file, if there is one. As in the original, it is preferred to the folder's other weights."""
        found = sorted(self.location.path.glob("*.ckpt"))[-1:]
        is_cached = any(file.suffix in WEIGHT_SUFFIXES for file in self.location.path.iterdir())
        if self.location.repo and not is_cached and (file := self.location.child(_HUB_CHECKPOINT).fetch()):
            return [file]
        return found

    def weights(self) -> Weights:
        # Training checkpoints also hold the discriminator and the perceptual network.
        return super().weights().renamed(lambda name: None if "loss" in name else name)

    def set_tiling(self, enabled: bool) -> None:
        """Does nothing: `encode_batch` and `decode_batch` cut the tiles."""

    def encode_batch(self, pixels: Tensor) -> Tensors:
        if self.tiling:
            side, overlap = _TILE_CELLS * self.stride.height, self._overlap * self.stride.height
            moments = in_pieces(self.module.encode, pixels, frames=_ENCODED_FRAMES, side=side, overlap=overlap)
        else:
            moments = self.module.encode(pixels)
        return scaled_posterior(moments, LATENT_SCALE)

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
