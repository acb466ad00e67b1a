"""A Wan VAE in one file, which has no config, and mostly the names of the original code."""

import math
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from reeltrain.encoders.vae import VaeOptions
from reeltrain.encoders.wan_statistics import STATISTICS
from reeltrain.encoders.wan_vae import WanVae
from reeltrain.errors import ReeltrainError
from reeltrain.weights.fp8 import dequantised
from reeltrain.weights.location import Location
from reeltrain.weights.reading import Weights, read_weights

_CHECKPOINT_PREFIX = "vae."
# (original, diffusers), applied in this order.
_RENAMES = (
    (r"^conv1\.", "quant_conv."),
    (r"^conv2\.", "post_quant_conv."),
    (r"^(encoder|decoder)\.conv1\.", r"\1.conv_in."),
    (r"\.head\.0\.", ".norm_out."),
    (r"\.head\.2\.", ".conv_out."),
    (r"\.middle\.0\.", ".mid_block.resnets.0."),
    (r"\.middle\.1\.", ".mid_block.attentions.0."),
    (r"\.middle\.2\.", ".mid_block.resnets.1."),
    # Wan 2.2 groups its layers by level, and Wan 2.1 has one list.
    (r"\.(down|up)samples\.(\d+)\.\1samples\.\d+\.(?=resample|time_conv)", r".\1_blocks.\2.\1sampler."),
    (r"\.(down|up)samples\.(\d+)\.\1samples\.", r".\1_blocks.\2.resnets."),
    (r"\.downsamples\.", ".down_blocks."),
    (r"\.residual\.0\.", ".norm1."),
    (r"\.residual\.2\.", ".conv1."),
    (r"\.residual\.3\.", ".norm2."),
    (r"\.residual\.6\.", ".conv2."),
    (r"\.shortcut\.", ".conv_shortcut."),
)
_LISTED_IN_DECODER = re.compile(r"decoder\.upsamples\.(\d+)\.(.+)")
_DOWNSAMPLER = re.compile(r"(encoder\.down_blocks\.(\d+)\.(?:downsampler\.)?)resample\.1\.weight")
_TELLING = ("encoder.conv_in.weight", "encoder.norm_out.gamma", "decoder.conv_in.weight")


class WanVaeFile(WanVae):
    def __init__(self, location: Location, options: VaeOptions) -> None:
        self.location = location
        super().__init__(location, _inferred_config(self.weights().shapes, location), options)

    def weights(self) -> Weights:
        stored = dequantised(read_weights(self.files()), str(self.location))
        if any(name.startswith(_CHECKPOINT_PREFIX) for name in stored):
            stored = stored.renamed(_inside_checkpoint)
        renamed = stored.renamed(_library_name)
        listed = filter(None, map(_LISTED_IN_DECODER.fullmatch, renamed))
        upsamplers = [int(match[1]) for match in listed if match[2].startswith("resample")]
        return renamed.renamed(partial(_by_level, min(upsamplers) + 1)) if upsamplers else renamed


def _inside_checkpoint(name: str) -> str | None:
    return name.removeprefix(_CHECKPOINT_PREFIX) if name.startswith(_CHECKPOINT_PREFIX) else None


def _library_name(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _by_level(level_length: int, name: str) -> str:
    """diffusers cuts the list of Wan 2.1's decoder into levels, each of which ends with its upsampler."""
    match = _LISTED_IN_DECODER.fullmatch(name)
    if match is None:
        return name
    level, place = divmod(int(match[1]), level_length)
    part = "upsamplers.0" if place == level_length - 1 else f"resnets.{place}"
    return f"decoder.up_blocks.{level}.{part}.{match[2]}"


def _inferred_config(shapes: Mapping[str, tuple[int, ...]], location: Location) -> dict[str, Any]:
    if not all(name in shapes for name in _TELLING) or shapes["decoder.conv_in.weight"][1] not in STATISTICS:
        raise ReeltrainError(
            f"model.vae: {location} is not the VAE of Wan 2.1 or 2.2, the only ones that load from a single file. "
            "Name such a file, or a diffusers folder."
        )
    (base, inputs, *_), (deepest, *_), (decoder_deepest, channels, *_) = (shapes[name] for name in _TELLING)
    downsamplers = sorted(filter(None, map(_DOWNSAMPLER.fullmatch, shapes)), key=lambda match: int(match[2]))
    multipliers = [*(shapes[match[0]][0] // base for match in downsamplers), deepest // base]
    patch = math.isqrt(inputs // 3)
    first_level = [name for name in shapes if name.startswith("decoder.up_blocks.0.resnets.")]
    return {
        "_class_name": WanVae.class_name,
        "base_dim": base,
        "decoder_base_dim": decoder_deepest // multipliers[-1],
        "z_dim": channels,
        "dim_mult": multipliers,
        "num_res_blocks": sum(name.endswith("conv1.weight") for name in first_level) - 1,
        "temperal_downsample": [f"{match[1]}time_conv.weight" in shapes for match in downsamplers],
        "is_residual": any(".downsampler." in name for name in shapes),
        "in_channels": inputs,
        "out_channels": inputs,
        "patch_size": patch if patch > 1 else None,
        "scale_factor_spatial": patch * 2 ** len(downsamplers),
        **STATISTICS[channels],
    }
