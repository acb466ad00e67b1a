"""An EasyAnimate model's config, weight names and encoders, from diffusers' layout or the original's."""

from collections.abc import Mapping
from typing import Any

from reeltrain.core.encoder import Autoencoder, TextEncoder
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.geometry import UNIT
from reeltrain.encoders.text import MODEL_CLASSES
from reeltrain.encoders.vae import VaeOptions
from reeltrain.families.components import WORDS
from reeltrain.families.easyanimate.encoders import MODEL_TYPE, PaddedText, PairedText, QwenText
from reeltrain.families.easyanimate.vae import MagvitVae
from reeltrain.families.source import ModelSource
from reeltrain.model.precision import DTYPES
from reeltrain.model.weights.location import Location

# (diffusers, original)
_TEXT_ATTENTION = (
    ("attn1.add_q_proj", "attn2.to_q"),
    ("attn1.add_k_proj", "attn2.to_k"),
    ("attn1.add_v_proj", "attn2.to_v"),
    ("attn1.to_add_out", "attn2.to_out.0"),
    ("attn1.norm_added_q", "attn2.norm_q"),
    ("attn1.norm_added_k", "attn2.norm_k"),
)


def to_original(name: str) -> str:
    for ours, theirs in _TEXT_ATTENTION:
        name = name.replace(ours, theirs)
    return name


def from_original(name: str) -> str:
    for ours, theirs in _TEXT_ATTENTION:
        name = name.replace(theirs, ours)
    return name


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


def find_autoencoder(source: ModelSource, default: str) -> Autoencoder:
    location, model = source.component("vae", default), source.config
    # A file of weights replaces those of the model's own VAE.
    described = source.root.child("vae") if location and location.is_file and source.root else location
    if location and described and MagvitVae.describes(config := described.config()):
        return MagvitVae(location, config, VaeOptions(DTYPES[model.vae_precision], model.vae_frames_per_pass))
    return source.autoencoder(default)


def find_text_encoder(source: ModelSource, default: str, length: int, network: Mapping[str, Any]) -> TextEncoder:
    """`network` is the transformer's config."""
    model, options = source.config, source.text_options(length)
    takes_two = bool(network.get("text_embed_dim_t5"))
    if source.size or model.from_scratch:  # the network is then made to fit the encoders
        takes_two = bool(model.text_encoder_2) or (takes_two and not model.text_encoder)
    if not takes_two and (model.text_encoder_2 or model.tokenizer_2):
        raise ReeltrainError(f"model.text_encoder_2 and tokenizer_2: {model.name} has one text encoder. Remove them.")

    if takes_two:
        first, second = pair_member(source, "text_encoder"), pair_member(source, "text_encoder_2")
        masked = network.get("enable_text_attention_mask", False)
        t5 = PaddedText(second, second_tokenizer(source, second), second.config(), options, masked=masked)
        return PairedText(first, source.tokenizer(first) or first, first.config(), options, t5)
    location = source.component("text_encoder", default)
    if location and (config := location.config()).get("model_type") == MODEL_TYPE:
        return QwenText(location, source.tokenizer(location) or location, config, options)
    return source.text_encoder(default, options)


def pair_member(source: ModelSource, role: str, default: str = WORDS) -> Location:
    location = source.component(role, default)
    if location is None or location.config().get("model_type") not in MODEL_CLASSES:
        raise ReeltrainError(
            f"model.{role}: {source.config.name} takes two text encoders, and this one is missing or of "
            f"another kind. Name a model of one of these types: {', '.join(MODEL_CLASSES)}."
        )
    return location


def second_tokenizer(source: ModelSource, encoder: Location) -> Location:
    """The recipe's, else the one that comes with the encoder, else the pipeline's."""
    beside = Location(encoder.path.with_name(encoder.path.name.replace("text_encoder", "tokenizer")))
    own = [place for place in (encoder, beside) if place.has_tokenizer]
    found = own[0] if own and not source.config.tokenizer_2 else source.component("tokenizer_2", WORDS)
    if found is None:
        raise ReeltrainError(f"{encoder} comes with no tokenizer. Name one with model.tokenizer_2.")
    return found
