"""Choosing the class for the VAE or text encoder that a folder or file holds. Any family can use any of them."""

from reeltrain.core.encoder import Autoencoder, TextEncoder
from reeltrain.core.errors import ReeltrainError
from reeltrain.encoders.builtin import CosineBlocks, PixelSpace, WordVectors
from reeltrain.encoders.causal_vae import CausalVae
from reeltrain.encoders.clip_files import clip_text_file
from reeltrain.encoders.decoder_files import decoder_file
from reeltrain.encoders.diffusers_vaes import FrameVae, Hunyuan15Vae, HunyuanVae, LtxVae, MagvitVae
from reeltrain.encoders.t5_files import t5_file
from reeltrain.encoders.text import MODEL_CLASSES, PretrainedText, TextOptions
from reeltrain.encoders.vae import DiffusersVae, VaeOptions
from reeltrain.encoders.wan import WanVae
from reeltrain.model.weights.location import Convert, Location

PIXELS = "pixels"
DCT = "dct"
WORDS = "words"
BUILT_IN = (PIXELS, DCT, WORDS)

_VAES: dict[str, type[DiffusersVae]] = {
    vae.class_name: vae for vae in (WanVae, FrameVae, CausalVae, MagvitVae, LtxVae, HunyuanVae, Hunyuan15Vae)
}


VAE_FILES: list[Convert] = [vae.from_file for vae in _VAES.values()]
TEXT_FILES: list[Convert] = [t5_file, decoder_file, clip_text_file]
"""The kinds of text encoder that load from a single file."""


def open_autoencoder(
    location: Location | None, options: VaeOptions, own: type[DiffusersVae] | None = None
) -> Autoencoder:
    """Returns the VAE at `location`, or pixel space for None. `own` is a family's class, which is tried first."""
    config = {"_class_name": PIXELS} if location is None else location.config()
    kind = config.get("_class_name", "")
    if location is None or kind == PIXELS:
        return PixelSpace()
    if kind == DCT:
        return CosineBlocks()
    if own and kind == own.class_name:
        return own(location, config, options)
    if kind not in _VAES:
        raise ReeltrainError(
            f"model.vae: {location} holds {kind or 'no VAE config'}. Name one of these VAEs: "
            f"{', '.join(_VAES)}; {DCT}, which is built in; or {PIXELS} for none."
        )
    return _VAES[kind](location, config, options)


def open_text_encoder(location: Location | None, tokenizer: Location | None, options: TextOptions) -> TextEncoder:
    """Returns the text encoder at `location`, or the built-in word vectors for None."""
    config = {"model_type": WORDS} if location is None else location.config()
    kind = config.get("model_type")
    if location is None or kind == WORDS:
        return WordVectors(options.length)
    if kind not in MODEL_CLASSES:
        raise ReeltrainError(
            f"model.text_encoder: {location} holds {kind or 'no text encoder config'}. Name a model of one of these "
            f"types: {', '.join(MODEL_CLASSES)}; or {WORDS} for the built-in word vectors."
        )
    return PretrainedText(location, tokenizer or location, config, options)
