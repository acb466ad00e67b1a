"""The transformer's config: from either code base's file or a built-in size, checked for what can be built."""

from collections.abc import Mapping
from typing import Any

from reeltrain.errors import ReeltrainError
from reeltrain.families.easyanimate.paired_text import PairedText
from reeltrain.families.source import ModelSource
from reeltrain.interfaces.encoder import Autoencoder, TextEncoder
from reeltrain.interfaces.geometry import UNIT

CLASS_NAME = "EasyAnimateTransformer3DModel"

# diffusers writes every key, so a missing one means what it does in the original.
_ORIGINAL_DEFAULTS = {"mmdit_layers": 10_000, "add_noise_in_inpaint_model": False}
_WITHOUT_EFFECT = ("dropout", "sample_height", "sample_width", "time_position_encoding_type")
_PIXEL_PATCH = 8
_LARGEST_PATCH = 60  # the rotary box must hold one


def inpainting_channels(latent_channels: int) -> int:
    """The noisy clip, a mask, and the masked clip."""
    return 2 * latent_channels + 1


def network_config(
    source: ModelSource, stored: Mapping[str, Any], autoencoder: Autoencoder, text_encoder: TextEncoder
) -> dict[str, Any]:
    from diffusers import EasyAnimateTransformer3DModel

    base = {**_ORIGINAL_DEFAULTS, **stored}
    if isinstance(text_encoder, PairedText):
        base["enable_text_attention_mask"] = text_encoder.masked
    if source.size or source.config.from_scratch:
        channels = autoencoder.channels
        inpaints = source.learns("inpaint") or stored.get("in_channels") == inpainting_channels(
            stored.get("out_channels") or 0
        )
        base |= {
            "in_channels": inpainting_channels(channels) if inpaints else channels,
            "out_channels": channels,
            "text_embed_dim": text_encoder.width,
            "text_embed_dim_t5": text_encoder.second.width if isinstance(text_encoder, PairedText) else None,
        }
    if source.size and autoencoder.stride == UNIT:
        base["patch_size"] = _PIXEL_PATCH
    config = source.network_config(base, EasyAnimateTransformer3DModel.__init__)
    _check(source, stored, config, has_pair=isinstance(text_encoder, PairedText))
    return {"_class_name": CLASS_NAME, **config}


def _check(source: ModelSource, stored: Mapping[str, Any], config: Mapping[str, Any], *, has_pair: bool) -> None:
    name = source.config.name
    for key in _WITHOUT_EFFECT:
        if key in source.config.config:
            raise ReeltrainError(f"model.config.{key} has no effect on this network. Remove it.")
    for key in ("in_channels", "out_channels", "patch_size", "num_layers", "num_attention_heads", "attention_head_dim"):
        if not isinstance(config[key], int) or config[key] < 1:
            raise ReeltrainError(f"{name} has {key} = {config[key]}. Set model.config.{key} to one positive integer.")
    if config["patch_size"] > _LARGEST_PATCH:
        raise ReeltrainError(f"model.config.patch_size is {config['patch_size']}. Lower it to {_LARGEST_PATCH}.")
    if config["attention_head_dim"] % 16:
        raise ReeltrainError("Rotary positions split a head 2:3:3. Make model.config.attention_head_dim 16, 32, 48...")
    if stored.get("swa_layers"):
        raise ReeltrainError(
            f"{name} has sliding-window layers, which are not supported. To give them full attention, as diffusers "
            "does, remove swa_layers from the transformer's config.json."
        )
    if bool(config["text_embed_dim_t5"]) != has_pair:
        raise ReeltrainError("model.config.text_embed_dim_t5 follows from model.text_encoder_2. Remove it.")
    if has_pair and config["add_norm_text_encoder"] and config["text_embed_dim_t5"] != config["text_embed_dim"]:
        raise ReeltrainError(
            "add_norm_text_encoder needs two text encoders of one width. Set model.config.add_norm_text_encoder=false."
        )
