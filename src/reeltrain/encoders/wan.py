"""Wan's causal VAEs (2.1 with 16 channels, 2.2 TI2V with 48), from a folder or a single file."""

import math
import re
from collections.abc import Mapping
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from reeltrain.core.encoder import Tensors
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.geometry import Shape
from reeltrain.encoders.pretrained import file_weights
from reeltrain.encoders.vae import DiffusersVae, VaeOptions
from reeltrain.model.weights.location import Component, Location
from reeltrain.model.weights.names import Renames, under

# fmt: off
STATISTICS: dict[int, dict[str, list[float]]] = {
    16: {},  # Wan 2.1's are the defaults of diffusers
    48: {
        "latents_mean": [
            -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542, 0.2813, 0.0891,
            0.1570, -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502,
            -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.1230, -0.0313, -0.1649, 0.0117, 0.0723,
            -0.2839, -0.2083, -0.0520, 0.3748, 0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
        ],
        "latents_std": [
            0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.4990, 0.4818, 0.5013, 0.8158, 1.0344, 0.5894, 1.0901,
            0.6885, 0.6165, 0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659,
            0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093, 0.5709, 0.6065, 0.6415, 0.4944,
            0.5726, 1.2042, 0.5458, 1.6887, 0.3971, 1.0600, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744,
        ],
    },
}
# fmt: on
"""The released VAEs' latent statistics as config entries, by the number of latent channels."""


class WanVae(DiffusersVae):
    class_name = "AutoencoderKLWan"

    def __init__(self, location: Location, config: dict[str, Any], options: VaeOptions) -> None:
        super().__init__(location, config, options)
        self.channels = config.get("z_dim", 16)
        patch = config.get("patch_size") or 1
        side = 2 ** (len(config.get("dim_mult", range(4))) - 1) * patch
        self.stride = Shape(4, side, side)
        if len(config.get("latents_mean", range(16))) != self.channels:
            raise ReeltrainError(
                f"{location}: latents_mean in config.json does not have z_dim = {self.channels} entries. "
                "Restore the VAE's own config."
            )

    @staticmethod
    def from_file(file: Location) -> Component | None:
        weights = file_weights(file, "vae.").renamed(_VAE_NAMES)
        listed = filter(None, map(_LISTED_IN_DECODER.fullmatch, weights))
        if upsamplers := [int(match[1]) for match in listed if match[2].startswith("resample")]:
            weights = weights.renamed(partial(_by_level, min(upsamplers) + 1))
        config = _inferred_config(weights.shapes)
        return Component(config, weights) if config else None

    def load(self, device: torch.device) -> nn.Module:
        module = super().load(device)
        if device.type in ("cpu", "cuda"):  # oneDNN and cuDNN convolve with the channels last, or convert each time
            for layer in module.modules():
                if isinstance(layer, nn.Conv3d):
                    layer.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
        return module

    def encode_batch(self, pixels: Tensor) -> Tensors:
        mean, std = self._statistics()
        return {"mean": (self.module.encode(pixels).latent_dist.mode().float() - mean) / std}

    def decode_batch(self, latents: Tensor) -> Tensor:
        mean, std = self._statistics()
        return self.module.decode((latents * std + mean).to(self.options.dtype)).sample

    def _statistics(self) -> Tensor:
        config = self.module.config
        return torch.tensor([config.latents_mean, config.latents_std], device=self.device).view(2, 1, -1, 1, 1, 1)


_VAE_NAMES = Renames(  # (original, diffusers)
    ("^conv1", "quant_conv"),
    ("^conv2", "post_quant_conv"),
    ("^*coder.conv1", "*coder.conv_in"),
    ("head.0", "norm_out"),
    ("head.2", "conv_out"),
    *under("middle", "mid_block", [("0", "resnets.0"), ("1", "attentions.0"), ("2", "resnets.1")]),
    # Wan 2.2 groups its layers by level, and Wan 2.1 has one flat list.
    *(
        (f"{way}samples.*.{way}samples.*.{layer}", f"{way}_blocks.*.{way}sampler.{layer}")
        for way, layer in product(("down", "up"), ("resample", "time_conv"))
    ),
    *((f"{way}samples.*.{way}samples", f"{way}_blocks.*.resnets") for way in ("down", "up")),
    ("downsamples", "down_blocks"),
    ("residual.0", "norm1"),
    ("residual.2", "conv1"),
    ("residual.3", "norm2"),
    ("residual.6", "conv2"),
    ("shortcut", "conv_shortcut"),
)
_LISTED_IN_DECODER = re.compile(r"decoder\.upsamples\.(\d+)\.(.+)")
_DOWNSAMPLER = re.compile(r"(encoder\.down_blocks\.(\d+)\.(?:downsampler\.)?)resample\.1\.weight")
_VAE_SIGNATURE = ("encoder.conv_in.weight", "encoder.norm_out.gamma", "decoder.conv_in.weight")


def _by_level(level_length: int, name: str) -> str:
    """Renames a layer of Wan 2.1's flat decoder list into diffusers' levels, each of which ends with its upsampler."""
    match = _LISTED_IN_DECODER.fullmatch(name)
    if match is None:
        return name
    level, place = divmod(int(match[1]), level_length)
    part = "upsamplers.0" if place == level_length - 1 else f"resnets.{place}"
    return f"decoder.up_blocks.{level}.{part}.{match[2]}"


def _inferred_config(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    if not all(name in shapes for name in _VAE_SIGNATURE) or shapes["decoder.conv_in.weight"][1] not in STATISTICS:
        return {}
    (base, inputs, *_), (deepest, *_), (decoder_deepest, channels, *_) = (shapes[name] for name in _VAE_SIGNATURE)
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
