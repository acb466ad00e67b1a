"""Finding a model's VAE and text encoders."""

from collections.abc import Mapping
from typing import Any

from reeltrain.encoders.magvit_vae import MagvitVae
from reeltrain.encoders.registry import WORDS
from reeltrain.encoders.text import MODEL_CLASSES
from reeltrain.encoders.vae import VaeOptions
from reeltrain.errors import ReeltrainError
from reeltrain.families.easyanimate import qwen_text
from reeltrain.families.easyanimate.padded_text import PaddedText
from reeltrain.families.easyanimate.paired_text import PairedText
from reeltrain.families.source import ModelSource
from reeltrain.interfaces.encoder import Autoencoder, TextEncoder
from reeltrain.nn.precision import DTYPES
from reeltrain.weights.location import Location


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
        first, second = _pair_member(source, "text_encoder"), _pair_member(source, "text_encoder_2")
        masked = network.get("enable_text_attention_mask", False)
        t5 = PaddedText(second, _second_tokenizer(source, second), second.config(), options, masked=masked)
        return PairedText(first, source.tokenizer(first) or first, first.config(), options, t5)
    location = source.component("text_encoder", default)
    if location and (config := location.config()).get("model_type") == qwen_text.MODEL_TYPE:
        return qwen_text.QwenText(location, source.tokenizer(location) or location, config, options)
    return source.text_encoder(default, options)


def _pair_member(source: ModelSource, role: str) -> Location:
    location = source.component(role, WORDS)
    if location is None or location.config().get("model_type") not in MODEL_CLASSES:
        raise ReeltrainError(
            f"model.{role}: {source.config.name} takes two text encoders, as V5 does, and this one is missing or of "
            f"another kind. Name a model of one of these types: {', '.join(MODEL_CLASSES)}."
        )
    return location


def _second_tokenizer(source: ModelSource, encoder: Location) -> Location:
    """The recipe's, else the one that comes with the encoder, else the pipeline's."""
    beside = Location(encoder.path.with_name(encoder.path.name.replace("text_encoder", "tokenizer")))
    own = [place for place in (encoder, beside) if place.has_tokenizer]
    found = own[0] if own and not source.config.tokenizer_2 else source.component("tokenizer_2", WORDS)
    if found is None:
        raise ReeltrainError(f"{encoder} comes with no tokenizer. Name one with model.tokenizer_2.")
    return found
