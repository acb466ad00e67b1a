"""The video VAEs of LTX-Video and LTX-2 from Lightricks' or ComfyUI's single files, and those files' headers."""

import json
import math
import re
from typing import Any, NamedTuple

import torch

from reeltrain.core.errors import ReeltrainError
from reeltrain.encoders.pretrained import file_weights
from reeltrain.model.weights.location import Component, Location
from reeltrain.model.weights.names import Renames, count_blocks
from reeltrain.model.weights.reading import Shapes, Weights

LTX_VAE, LTX2_VAE = "AutoencoderKLLTXVideo", "AutoencoderKLLTX2Video"
ORIGIN = "_name_or_path"
"""The config key that tells which file a component is from. Versions of equal shapes differ only in that."""

_STATISTICS = Renames(
    ("^per_channel_statistics.mean-of-means", "latents_mean"), ("^per_channel_statistics.std-of-means", "latents_std")
)
_LAYERS = Renames(
    ("res_blocks", "resnets"),
    ("conv_shortcut", "conv_shortcut.conv"),
    ("norm3.norm", "norm3"),
    ("last_time_embedder", "time_embedder"),
    ("last_scale_shift_table", "scale_shift_table"),
)
_LISTED = re.compile(r"(encoder\.down_blocks|decoder\.up_blocks)\.(\d+)\.(.+)")
_RESAMPLING = {2: "temporal", 4: "spatial", 8: "spatiotemporal"}  # by the cells that become one
_TIME_SCALE = "decoder.timestep_scale_multiplier"


def header_json(file: Location, key: str) -> dict[str, Any]:
    """Returns a JSON object from a file's metadata; empty if there is no such key."""
    try:
        return dict(json.loads(file.metadata().get(key, "{}")))
    except (ValueError, TypeError) as error:
        raise ReeltrainError(f"The header of {file} has a {key} that is no JSON object. Download it again.") from error


def header_config(file: Location, part: str) -> dict[str, Any]:
    """Returns one component's settings from the `config` that Lightricks writes into a file's header."""
    return header_json(file, "config").get(part) or {}


def origin(file: Location) -> dict[str, str]:
    version = file.metadata().get("model_version")
    return {ORIGIN: f"LTX-{version} {file.path.name}" if version else file.path.name}


def with_statistics(weights: Weights) -> Weights:
    """Gives the latents' mean and deviation diffusers' names, and drops the statistics that nothing reads."""
    return weights.renamed(_STATISTICS).renamed(lambda name: None if "per_channel_statistics" in name else name)


class _Level(NamedTuple):
    width: int
    layers: int
    resampler: tuple[int, ...] | None
    """The shape of the convolution that changes the resolution."""
    has_noise: bool


def ltx_vae_file(file: Location) -> Component | None:
    """Reads every version of the convolutional VAE. diffusers' converters know neither LTX-2.3's nor the configs."""
    stored = with_statistics(file_weights(file, "vae."))
    needed = (f"{blocks}.0.res_blocks.0.conv1.conv.weight" for blocks in ("encoder.down_blocks", "decoder.up_blocks"))
    if not all(name in stored for name in (*needed, "latents_std", "encoder.conv_in.conv.weight")):
        return None
    places = _places(stored.shapes)

    def by_level(name: str) -> str:
        match = _LISTED.fullmatch(name)
        return _LAYERS(f"{places[match[1], int(match[2])]}.{match[3]}" if match else name)

    weights = stored.renamed(by_level)
    config = _config(weights.shapes, header_config(file, "vae"))
    if config["timestep_conditioning"]:  # the first such files leave it out
        weights = Weights.of({_TIME_SCALE: torch.tensor(1000.0)}).overlaid(weights)
    return Component(config | origin(file), weights)


def _places(shapes: Shapes) -> dict[tuple[str, int], str]:
    """Maps each block of Lightricks' two flat lists to its place in diffusers' levels."""
    places = {}
    for blocks, way, widening in (("encoder.down_blocks", "down", "conv_out"), ("decoder.up_blocks", "up", "conv_in")):
        count, level = count_blocks(shapes, f"{blocks}."), -1
        for index in range(count):
            is_stack = f"{blocks}.{index}.res_blocks.0.conv1.conv.weight" in shapes
            level += is_stack and way == "down"  # a stack of residual blocks begins a level there, and ends one here
            inside = widening if f"{blocks}.{index}.conv1.conv.weight" in shapes else f"{way}samplers.0"
            is_middle = index == (count - 1 if way == "down" else 0)
            place = f"{blocks}.{level}" if is_stack else f"{blocks}.{level}.{inside}"
            places[blocks, index] = f"{blocks.split('.')[0]}.mid_block" if is_middle else place
            level += is_stack and way == "up"
    return places


def _levels(shapes: Shapes, coder: str, way: str) -> list[_Level]:
    """Returns the levels in the order of diffusers' configs: from the pixels inwards, with the middle block last."""
    blocks = [f"{coder}.{way}_blocks.{index}" for index in range(count_blocks(shapes, f"{coder}.{way}_blocks."))]
    return [
        _Level(
            shapes[f"{block}.resnets.0.conv1.conv.weight"][0],
            count_blocks(shapes, f"{block}.resnets."),
            shapes.get(f"{block}.{way}samplers.0.conv.conv.weight"),
            f"{block}.resnets.0.per_channel_scale1" in shapes,
        )
        for block in (*(blocks if way == "down" else reversed(blocks)), f"{coder}.mid_block")
    ]


def _config(shapes: Shapes, header: dict[str, Any]) -> dict[str, Any]:
    """What shapes cannot show comes from the header, and else is as in the released VAE of that build."""
    down, up = _levels(shapes, "encoder", "down"), _levels(shapes, "decoder", "up")
    widths, patch = [level.width for level in down], math.isqrt(shapes["encoder.conv_in.conv.weight"][1] // 3)
    # From 0.9.5 on, the encoder moves cells into channels. Before, its convolutions had a stride.
    kinds = [_RESAMPLING[wide // at.resampler[0]] for at, wide in zip(down, widths[1:], strict=False) if at.resampler]
    scaled = [f"encoder.down_blocks.{index}.downsamplers.0.conv.weight" in shapes for index in range(len(down) - 1)]
    factors = [level.resampler[1] // level.width if level.resampler else 1 for level in up[:-1]]
    has_time = "decoder.scale_shift_table" in shapes
    is_ltx2 = bool(kinds) and not has_time
    upsampling = [_RESAMPLING[level.resampler[0] // level.width] for level in reversed(up) if level.resampler]
    is_later = set(upsampling) != {"spatiotemporal"}  # LTX-2.3
    stated = [keys for kind, keys in header.get("decoder_blocks", ()) if kind.startswith("compress")]
    residual = [isinstance(keys, dict) and keys.get("residual", False) for keys in stated]
    config: dict[str, Any] = {
        "_class_name": LTX2_VAE if is_ltx2 else LTX_VAE,
        "latent_channels": shapes["latents_std"][0],
        "patch_size": patch,
        "block_out_channels": widths[1:] if is_ltx2 else widths if kinds else widths[:-1],
        "layers_per_block": [level.layers for level in down],
        "spatio_temporal_scaling": [True] * len(kinds) or scaled,
        "decoder_block_out_channels": [level.width * factor for level, factor in zip(up, factors, strict=False)],
        "decoder_layers_per_block": [level.layers for level in up],
        "decoder_spatio_temporal_scaling": [bool(level.resampler) for level in up[:-1]],
        "decoder_inject_noise": [level.has_noise for level in up],
        "upsample_factor": factors,
        "upsample_residual": residual if len(residual) == len(factors) else [f > 1 and not is_later for f in factors],
        "timestep_conditioning": has_time,
        "scaling_factor": header.get("scaling_factor", 1.0),
        "decoder_causal": header.get("causal_decoder", False),
    }
    if kinds:
        config |= {
            "down_block_types": ["LTX2VideoDownBlock3D" if is_ltx2 else "LTXVideo095DownBlock3D"] * len(kinds),
            "downsample_type": kinds,
            "spatial_compression_ratio": patch * 2 ** sum(kind != "temporal" for kind in kinds),
            "temporal_compression_ratio": 2 ** sum(kind != "spatial" for kind in kinds),
        }
    if is_ltx2:
        padding = header.get("spatial_padding_mode", "zeros" if is_later else "reflect")
        config |= {"upsample_type": upsampling, "decoder_spatial_padding_mode": padding}
    return config
