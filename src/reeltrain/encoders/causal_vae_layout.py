"""The config of Open-Sora-Plan's VAE, which names the class of every layer."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from reeltrain.encoders import causal_vae_layers as layers
from reeltrain.errors import ReeltrainError
from reeltrain.interfaces.geometry import Shape

Layer = Callable[..., nn.Module]

_CONVOLUTIONS: dict[str, Layer] = {"Conv2d": layers.FrameConv, "CausalConv3d": layers.CausalConv}
_RESIDUALS: dict[str, Layer] = {"ResnetBlock2D": layers.FrameResidual, "ResnetBlock3D": layers.ClipResidual}
_ATTENTIONS: dict[str, Layer] = {"AttnBlock3DFix": layers.FrameAttention}
_NOTHING: dict[str, Layer] = {"": nn.Identity}
_SINGLE = {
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
_BY_LEVEL: dict[str, dict[str, Layer]] = {
    "encoder_resnet_blocks": _RESIDUALS,
    "decoder_resnet_blocks": _RESIDUALS,
    "encoder_spatial_downsample": {
        "Downsample": layers.SpaceDownsample,
        "Spatial2xTime2x3DDownsample": layers.SpaceTimeDownsample,
        **_NOTHING,
    },
    "decoder_spatial_upsample": {
        "SpatialUpsample2x": layers.SpaceUpsample,
        "Spatial2xTime2x3DUpsample": layers.SpaceTimeUpsample,
        **_NOTHING,
    },
    "encoder_temporal_downsample": _NOTHING,
    "decoder_temporal_upsample": _NOTHING,
}
_SIZES = ("hidden_size", "hidden_size_mult", "num_res_blocks", "z_channels", "embed_dim")
_REMEDY = "Name the VAE of Open-Sora-Plan v1.2, with its own config.json."


class Layout:
    """A config that has been checked. `origin` names it in errors."""

    def __init__(self, config: Mapping[str, Any], origin: str) -> None:
        self._config, self._origin = config, origin
        # The original's defaults describe an older VAE, so nothing is assumed in place of a missing key.
        if missing := [key for key in (*_SIZES, *_SINGLE, *_BY_LEVEL) if key not in config]:
            raise self._error(f"{missing[0]} is missing")
        if config.get("attn_resolutions") or not config.get("double_z", True):
            raise self._error("only attn_resolutions=[] and double_z=true are supported")
        self.stem_width: int = config["hidden_size"]
        self.widths: list[int] = [self.stem_width * factor for factor in config["hidden_size_mult"]]
        if any(width % layers.NORM_GROUPS for width in (self.stem_width, *self.widths)):
            raise self._error(f"hidden_size is not a multiple of {layers.NORM_GROUPS}")
        if uneven := [key for key in _BY_LEVEL if len(config[key]) != len(self.widths)]:
            raise self._error(f"{uneven[0]} does not have one entry for each of hidden_size_mult")
        self.blocks: int = config["num_res_blocks"]
        self.inner_channels: int = config["z_channels"]
        self.has_quant_layers: bool = config.get("use_quant_layer", True)
        self.channels: int = config["embed_dim"] if self.has_quant_layers else self.inner_channels
        self.single = {key: self._layer(key, config[key], choices) for key, choices in _SINGLE.items()}
        self.by_level = {
            key: [self._layer(key, name, choices) for name in config[key]] for key, choices in _BY_LEVEL.items()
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
