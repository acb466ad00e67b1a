"""The config of diffusers' Wan transformer, from whatever comes with the weights."""

import math
from collections.abc import Mapping
from typing import Any

from reeltrain.errors import ReeltrainError
from reeltrain.families.wan.checkpoint import (
    is_wan,
    network_names,
    read_transformer,
    refuse_variants,
    unsupported_variant,
)
from reeltrain.weights.location import Location

CLASS_NAME = "WanTransformer3DModel"

_HEADS, _HEAD_SIZE = "num_attention_heads", "attention_head_dim"
_RELEASED_HEAD_SIZE = 128
_CLIP_WIDTH = 1280
_IMAGE_NORM = "condition_embedder.image_embedder.norm1.weight"
_IMAGE_POSITIONS = "condition_embedder.image_embedder.pos_embed"
_CLIP_TOKENS = 257
_KINDS = ("t2v", "i2v", "flf2v", "ti2v")
_ORIGINAL_KEYS = {
    "in_dim": "in_channels",
    "out_dim": "out_channels",
    "num_heads": _HEADS,
    **{key: key for key in ("ffn_dim", "freq_dim", "text_dim", "num_layers", "patch_size", "eps", "text_len")},
}
# A setting, and the weight whose second axis has that size.
_INPUT_SIZES = {
    "in_channels": "patch_embedding.weight",
    "freq_dim": "condition_embedder.time_embedder.linear_1.weight",
    "text_dim": "condition_embedder.text_embedder.linear_1.weight",
    "ffn_dim": "blocks.0.ffn.net.2.weight",
}

Config = dict[str, Any]


def is_wan_config(config: Mapping[str, Any]) -> bool:
    return config.get("_class_name") == CLASS_NAME or _is_original(config)


def read_architecture(location: Location, pipeline: Location | None, overrides: Mapping[str, Any]) -> Config:
    """`pipeline` is the transformer that these weights replace. Its config tells what shapes cannot."""
    if config := location.config():
        return _from_folder(location, config) if _is_original(config) else config
    candidates = [location.parent.config() if location.is_file else {}, pipeline.config() if pipeline else {}]
    stated = [_translated(config) if _is_original(config) else config for config in candidates if is_wan_config(config)]
    shapes = read_transformer(location).shapes if location.is_file else {}
    refuse_variants(shapes, location)
    if not is_wan(shapes):  # loading the weights will say what does not fit
        return read_architecture(pipeline, None, overrides) if pipeline and pipeline != location else {}
    width = shapes["patch_embedding.weight"][0]
    fitting = next((config for config in stated if config.get(_HEADS, 0) * config.get(_HEAD_SIZE, 0) == width), {})
    heads = _heads(width, overrides, fitting.get(_HEAD_SIZE, _RELEASED_HEAD_SIZE), location)
    return fitting | _from_shapes(shapes) | heads


def _is_original(config: Mapping[str, Any]) -> bool:
    return {"dim", "ffn_dim", "num_heads", "in_dim"} <= config.keys()


def _translated(original: Mapping[str, Any]) -> Config:
    config = {ours: original[theirs] for theirs, ours in _ORIGINAL_KEYS.items() if theirs in original}
    return config | {_HEAD_SIZE: original["dim"] // original["num_heads"]}


def _from_folder(location: Location, original: Mapping[str, Any]) -> Config:
    """The original config leaves out the text's width, and whether the model takes CLIP tokens."""
    if (kind := original.get("model_type", _KINDS[0])) not in _KINDS:
        raise unsupported_variant(location, str(kind).upper())
    if location.repo is None and any(location.path.glob("*.safetensors")):
        shapes = read_transformer(location).shapes
        refuse_variants(shapes, location)
        return (_from_shapes(shapes) if is_wan(shapes) else {}) | _translated(original)
    # The list of shards is enough, so nothing large is downloaded yet.
    index = location.config("diffusion_pytorch_model.safetensors.index.json")
    listed = network_names(index.get("weight_map", {})).values()
    refuse_variants(listed, location)
    takes_clip = original.get("has_image_input") or _IMAGE_NORM in listed
    image = {"image_dim": _CLIP_WIDTH, "added_kv_proj_dim": original["dim"]} if takes_clip else {}
    positions = {"pos_embed_seq_len": 2 * _CLIP_TOKENS} if _IMAGE_POSITIONS in listed else {}
    return _translated(original) | image | positions


def _from_shapes(shapes: Mapping[str, tuple[int, ...]]) -> Config:
    width, _, *patch = shapes["patch_embedding.weight"]
    config: Config = {key: shapes[name][1] for key, name in _INPUT_SIZES.items() if name in shapes}
    if "proj_out.weight" in shapes:
        config["out_channels"] = shapes["proj_out.weight"][0] // math.prod(patch)
    blocks = [int(name.split(".")[1]) for name in shapes if name.startswith("blocks.")]
    return config | {
        "patch_size": patch,
        "num_layers": max(blocks, default=0) + 1,
        "cross_attn_norm": "blocks.0.norm2.weight" in shapes,
        "image_dim": shapes[_IMAGE_NORM][0] if _IMAGE_NORM in shapes else None,
        "added_kv_proj_dim": width if _IMAGE_NORM in shapes else None,
        "pos_embed_seq_len": shapes[_IMAGE_POSITIONS][1] if _IMAGE_POSITIONS in shapes else None,
    }


def _heads(width: int, overrides: Mapping[str, Any], usual_size: int, location: Location) -> Config:
    """No shape shows how the width is divided."""
    if _HEADS in overrides and _HEAD_SIZE in overrides:
        return {}
    key, other = (_HEADS, _HEAD_SIZE) if _HEADS in overrides else (_HEAD_SIZE, _HEADS)
    value = overrides.get(key, usual_size)
    if not isinstance(value, int) or value < 1 or width % value:
        raise ReeltrainError(
            f"{location} is {width} channels wide, which {key}={value} does not divide. "
            f"Set model.config.{_HEADS} to the model's number of heads."
        )
    return {key: value, other: width // value}
