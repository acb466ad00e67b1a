"""The encoders that go with a Wan transformer: the recipe's, else the model's own, else the released ones."""

from reeltrain.encoders.clip_image import ClipImage
from reeltrain.encoders.registry import open_autoencoder, open_text_encoder
from reeltrain.encoders.text import repair_text
from reeltrain.encoders.vae import VaeOptions
from reeltrain.errors import ReeltrainError
from reeltrain.families.source import ModelSource
from reeltrain.families.wan.sizes import RELEASED
from reeltrain.interfaces.encoder import Autoencoder, TextEncoder
from reeltrain.nn.precision import DTYPES
from reeltrain.weights.location import Location

TI2V_CHANNELS = 48

_RELEASED_TI2V = "Wan-AI/Wan2.2-TI2V-5B-Diffusers"
_RELEASED_I2V = "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers"
_TEXT_ENCODER_FILE = "models_t5_umt5-xxl-enc-bf16.pth"
_TOKENIZER_FOLDER = "google/umt5-xxl"


def find_autoencoder(source: ModelSource, channels: int) -> Autoencoder:
    is_ti2v = channels == TI2V_CHANNELS
    if file := _in_release(source, "vae", "Wan2.2_VAE.pth" if is_ti2v else "Wan2.1_VAE.pth"):
        return open_autoencoder(file, VaeOptions(DTYPES[source.config.vae_precision]))
    return source.autoencoder(_RELEASED_TI2V if is_ti2v else RELEASED)


def find_text_encoder(source: ModelSource, default: str, length: int) -> TextEncoder:
    location = _in_release(source, "text_encoder", _TEXT_ENCODER_FILE) or source.component("text_encoder", default)
    if location and location.is_file:
        tokenizer = _tokenizer_near(source, location) or source.tokenizer(location, RELEASED)
    else:
        tokenizer = source.tokenizer(location)
    return open_text_encoder(location, tokenizer, source.text_options(length, repair_text))


def find_image_encoder(source: ModelSource, width: int) -> ClipImage:
    def find() -> Location:
        if (location := source.component("image_encoder", _RELEASED_I2V)) is None:
            raise ReeltrainError("model.image_encoder has no built-in form. Name a CLIP vision model.")
        return location

    return ClipImage(find, width)


def _release_folder(source: ModelSource) -> Location | None:
    """`model.name` may be the original release's folder, or only the transformer inside it."""
    root = source.root
    return root.parent if root and (root.is_file or root.path.name.endswith("_noise_model")) else root


def _in_release(source: ModelSource, role: str, name: str) -> Location | None:
    folder = _release_folder(source)
    if folder is None or getattr(source.config, role) or (source.root and source.root.has(role)):
        return None
    # Of a hub model only the small files are on disk so far, the tokenizer among them.
    return folder.child(name) if folder.has(name) or (folder.repo and folder.has(_TOKENIZER_FOLDER)) else None


def _tokenizer_near(source: ModelSource, encoder: Location) -> Location | None:
    if source.config.tokenizer:
        return None
    beside = encoder.parent
    places = [beside.child(_TOKENIZER_FOLDER), beside.child("tokenizer"), beside]
    if release := _release_folder(source):
        places.append(release.child(_TOKENIZER_FOLDER))
    return next((place for place in places if place.has_tokenizer), None)
