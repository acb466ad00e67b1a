"""The VAEs of HunyuanVideo and HunyuanVideo 1.5 from a single file, in Stable Diffusion's names or in diffusers'."""

import math
import re
from functools import partial
from typing import Any

from reeltrain.encoders.pretrained import file_weights
from reeltrain.model.weights.location import Component, Location
from reeltrain.model.weights.names import Renames, under
from reeltrain.model.weights.reading import Shapes, Weights

LDM_NAMES = Renames(  # (Stable Diffusion's original code, diffusers)
    *((f"{way}.*.block", f"{way}_blocks.*.resnets") for way in ("down", "up")),
    *((f"{way}.*.{way}sample", f"{way}_blocks.*.{way}samplers.0") for way in ("down", "up")),
    *under("mid", "mid_block", [("block_1", "resnets.0"), ("block_2", "resnets.1"), ("attn_1", "attentions.0")]),
    *((f"attentions.0.{part}", f"attentions.0.to_{part}") for part in "qkv"),
    ("nin_shortcut", "conv_shortcut"),
)
_FIRST_VERSION_NAMES = Renames(
    ("norm_out", "conv_norm_out"),
    *under("attentions.0", "attentions.0", [("norm", "group_norm"), ("proj_out", "to_out.0")]),
)
_INPUT = "decoder.conv_in.conv.weight"


def hunyuan_vae_file(file: Location) -> Component | None:
    stored = file_weights(file, "vae.")
    weights = stored.renamed(LDM_NAMES).renamed(_FIRST_VERSION_NAMES)
    marks = (_INPUT, "encoder.conv_norm_out.weight", "encoder.mid_block.attentions.0.to_q.weight", "quant_conv.weight")
    if not all(name in weights for name in marks):
        return None
    config = _sizes(weights.shapes)
    widths = config["block_out_channels"]
    if any(name.startswith("decoder.up.") for name in stored):  # numbered from the output
        last = len(widths) - 1
        weights = weights.renamed(partial(re.sub, r"(?<=up_blocks\.)\d+", lambda level: str(last - int(level[0]))))
    # Attention's layers are convolutions there, and linear here.
    linear = {name: shape[:2] for name, shape in weights.shapes.items() if ".attentions.0.to_" in name}
    readers = {name: partial(lambda name: weights[name].reshape(linear[name]), name) for name in linear}
    config |= {"_class_name": "AutoencoderKLHunyuanVideo", "norm_num_groups": math.gcd(32, *widths)}
    return Component(config, weights.overlaid(Weights(readers, linear)))


def hunyuan15_vae_file(file: Location) -> Component | None:
    weights = file_weights(file, "vae.").renamed(LDM_NAMES)
    if not all(name in weights for name in (_INPUT, "encoder.down_blocks.0.resnets.0.norm1.gamma")):
        return None
    return Component(_sizes(weights.shapes) | {"_class_name": "AutoencoderKLHunyuanVideo15"}, weights)


def level_sizes(shapes: Shapes) -> dict[str, Any]:
    """Returns the config's entries for the encoder's levels."""
    pattern = re.compile(r"encoder\.down_blocks\.(\d+)\.resnets\.(\d+)\.conv2\.(?:conv\.)?weight")
    widths = {(int(at[1]), int(at[2])): shapes[at[0]][0] for at in filter(None, map(pattern.fullmatch, shapes))}
    levels = [width for (_, layer), width in sorted(widths.items()) if layer == 0]
    return {"block_out_channels": levels, "layers_per_block": len(widths) // max(len(levels), 1)}


def _sizes(shapes: Shapes) -> dict[str, Any]:
    levels = level_sizes(shapes)
    side = 2 ** (len(levels["block_out_channels"]) - 1)
    return levels | {"latent_channels": shapes[_INPUT][1], "spatial_compression_ratio": side}
