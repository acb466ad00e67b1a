"""Finding a Wan model's config, weights and encoders, whichever tool stored them."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from reeltrain.core.encoder import Autoencoder, TextEncoder
from reeltrain.core.errors import ReeltrainError
from reeltrain.encoders.image import ClipImage, clip_vision_file
from reeltrain.encoders.registry import TEXT_FILES, VAE_FILES, open_autoencoder, open_text_encoder
from reeltrain.encoders.text import repair_text
from reeltrain.encoders.wan import WanVae
from reeltrain.families.companions import find_companion
from reeltrain.families.source import ModelSource, has_settings
from reeltrain.model.weights.location import Location, is_local
from reeltrain.model.weights.names import Renames, under
from reeltrain.model.weights.reading import Weights, dequantised

_IN_ATTENTION = (
    ("to_q", "q"),
    ("to_k", "k"),
    ("to_v", "v"),
    ("to_out.0", "o"),
    ("norm_q", "norm_q"),
    ("norm_k", "norm_k"),
    ("add_k_proj", "k_img"),
    ("add_v_proj", "v_img"),
    ("norm_added_k", "norm_k_img"),
)
_IN_BLOCK = (
    *under("attn1", "self_attn", _IN_ATTENTION),
    *under("attn2", "cross_attn", _IN_ATTENTION),
    ("ffn.net.0.proj", "ffn.0"),
    ("ffn.net.2", "ffn.2"),
    ("norm2", "norm3"),
    ("scale_shift_table", "modulation"),
    ("proj_in", "before_proj"),
    ("proj_out", "after_proj"),
)
to_original = Renames(  # (diffusers, original)
    ("^condition_embedder.time_embedder.linear_1", "time_embedding.0"),
    ("^condition_embedder.time_embedder.linear_2", "time_embedding.2"),
    ("^condition_embedder.text_embedder.linear_1", "text_embedding.0"),
    ("^condition_embedder.text_embedder.linear_2", "text_embedding.2"),
    ("^condition_embedder.time_proj", "time_projection.1"),
    ("^condition_embedder.image_embedder.norm1", "img_emb.proj.0"),
    ("^condition_embedder.image_embedder.ff.net.0.proj", "img_emb.proj.1"),
    ("^condition_embedder.image_embedder.ff.net.2", "img_emb.proj.3"),
    ("^condition_embedder.image_embedder.norm2", "img_emb.proj.4"),
    ("^condition_embedder.image_embedder.pos_embed", "img_emb.emb_pos"),
    ("^proj_out", "head.head"),
    ("^scale_shift_table", "head.modulation"),
    *under("^*blocks.*", "*blocks.*", _IN_BLOCK),  # VACE's blocks too
)
from_original = to_original.inverse

_PREFIXES = ("model.diffusion_model.", "diffusion_model.", "pipe.dit.")
# Unsupported variants, by a prefix of the weights that only they have.
_VARIANTS = {
    "casual_audio_encoder.": "S2V",
    "audio_injector.": "S2V",
    "face_adapter.": "Animate",
    "control_adapter.": "Fun camera control",
}


def read_transformer(location: Location) -> Weights:
    """Returns the transformer's weights, dequantised and under diffusers' names."""
    stored = dequantised(location.weights(), str(location))
    return stored.renamed(network_names(stored).get)


def network_names(stored: Iterable[str]) -> dict[str, str]:
    """Maps stored names to diffusers', leaving out the other components of an all-in-one checkpoint."""
    stored = list(stored)
    prefix = next((prefix for prefix in _PREFIXES if any(name.startswith(prefix) for name in stored)), "")
    return {
        name: from_original(name.removeprefix(prefix))
        for name in stored
        # Some released files carry a norm that the network never had.
        if name.startswith(prefix) and "norm_added_q" not in name
    }


def is_wan(weight_names: Iterable[str]) -> bool:
    return {"patch_embedding.weight", "condition_embedder.time_proj.weight"} <= set(weight_names)


def may_be_expert(location: Location) -> bool:
    """Whether this is a file that could be half of a pair. No 1.3B or 5B model is, and none that takes CLIP tokens."""
    shapes = read_transformer(location).shapes if location.is_file else {}
    return is_wan(shapes) and shapes["patch_embedding.weight"][0] not in (1536, 3072) and _IMAGE_NORM not in shapes


def refuse_variants(weight_names: Iterable[str], location: Location) -> None:
    for name in weight_names:
        for start, variant in _VARIANTS.items():
            if name.startswith(start):
                raise unsupported_variant(location, variant)


def unsupported_variant(model: Location | str, variant: str) -> ReeltrainError:
    return ReeltrainError(
        f"{model} is a variant of Wan that is not supported ({variant}). Name a T2V, I2V, FLF2V, TI2V, VACE or "
        "Fun control model."
    )


CLASS_NAME, VACE_CLASS_NAME = "WanTransformer3DModel", "WanVACETransformer3DModel"
VACE, FUN = "vace", "fun control"
REFERENCE_KEY = "add_ref_conv"
"""The config key of a Fun model that takes a reference image. diffusers has no such setting."""

_HEADS, _HEAD_SIZE = "num_attention_heads", "attention_head_dim"
_RELEASED_HEAD_SIZE = 128
_CLIP_WIDTH = 1280
_IMAGE_NORM = "condition_embedder.image_embedder.norm1.weight"
_IMAGE_POSITIONS = "condition_embedder.image_embedder.pos_embed"
_CLIP_TOKENS = 257
_KINDS = ("t2v", "i2v", "flf2v", "ti2v", "vace")
_ORIGINAL_KEYS = {
    "in_dim": "in_channels",
    "out_dim": "out_channels",
    "num_heads": _HEADS,
    "vace_in_dim": "vace_in_channels",
    **{key: key for key in ("vace_layers", REFERENCE_KEY)},
    **{key: key for key in ("ffn_dim", "freq_dim", "text_dim", "num_layers", "patch_size", "eps", "text_len")},
}
# A setting, and the weight whose second axis has that size.
_INPUT_SIZES = {
    "in_channels": "patch_embedding.weight",
    "freq_dim": "condition_embedder.time_embedder.linear_1.weight",
    "text_dim": "condition_embedder.text_embedder.linear_1.weight",
    "vace_in_channels": "vace_patch_embedding.weight",
    "ffn_dim": "blocks.0.ffn.net.2.weight",
}

Config = dict[str, Any]


def is_wan_config(config: Mapping[str, Any]) -> bool:
    return config.get("_class_name") in (CLASS_NAME, VACE_CLASS_NAME) or _is_original(config)


def variant_of(architecture: Config) -> str | None:
    if architecture.get("_class_name") == VACE_CLASS_NAME or architecture.get("vace_layers"):
        return VACE
    # Beside the noisy latents are those of a control video and of given frames, which may have up to four masks.
    inputs, outputs = architecture.get("in_channels"), architecture.get("out_channels")
    return FUN if inputs and outputs and 0 <= inputs - 3 * outputs <= 4 else None


def read_architecture(location: Location, pipeline: Location | None, overrides: Mapping[str, Any]) -> Config:
    """Returns the config of the weights at `location`.

    `pipeline` is the transformer that they replace. Its config supplies what a single file's shapes cannot.
    """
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
    found = _from_shapes(shapes)
    if len(fitting.get("vace_layers") or ()) == len(found.get("vace_layers", ())):
        found.pop("vace_layers", None)
    return fitting | found | heads


def _is_original(config: Mapping[str, Any]) -> bool:
    return {"dim", "ffn_dim", "num_heads", "in_dim"} <= config.keys()


def _translated(original: Mapping[str, Any]) -> Config:
    config = {ours: original[theirs] for theirs, ours in _ORIGINAL_KEYS.items() if original.get(theirs) is not None}
    return config | {_HEAD_SIZE: original["dim"] // original["num_heads"]}


def _from_folder(location: Location, original: Mapping[str, Any]) -> Config:
    """Translates an original config, adding what it omits: the text width and the CLIP layers."""
    if (kind := original.get("model_type", _KINDS[0])) not in _KINDS:
        raise unsupported_variant(location, str(kind).upper())
    if location.repo or any(location.path.glob("*.safetensors")):
        shapes = read_transformer(location).shapes
        refuse_variants(shapes, location)
        return (_from_shapes(shapes) if is_wan(shapes) else {}) | _translated(original)
    # A folder of configs alone can still be planned for, from its list of shards.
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
    layers = max(blocks, default=0) + 1
    if side := len({name.split(".")[1] for name in shapes if name.startswith("vace_blocks.")}):
        config["vace_layers"] = [number * (layers // side) for number in range(side)]  # as in every release
    if "ref_conv.weight" in shapes:
        config[REFERENCE_KEY] = True
    return config | {
        "patch_size": patch,
        "num_layers": layers,
        "cross_attn_norm": "blocks.0.norm2.weight" in shapes,
        "image_dim": shapes[_IMAGE_NORM][0] if _IMAGE_NORM in shapes else None,
        "added_kv_proj_dim": width if _IMAGE_NORM in shapes else None,
        "pos_embed_seq_len": shapes[_IMAGE_POSITIONS][1] if _IMAGE_POSITIONS in shapes else None,
    }


def _heads(width: int, overrides: Mapping[str, Any], usual_size: int, location: Location) -> Config:
    """Returns the number and size of the attention heads, which the weights' shapes do not show."""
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


RELEASED = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
TI2V_CHANNELS = 48

_RELEASED_TI2V = "Wan-AI/Wan2.2-TI2V-5B-Diffusers"
_RELEASED_I2V = "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers"
_TEXT_ENCODER_FILE = "models_t5_umt5-xxl-enc-bf16.pth"
_TOKENIZER_FOLDER = "google/umt5-xxl"
_CLIP_FILE = "models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth"


def find_autoencoder(source: ModelSource, channels: int) -> Autoencoder:
    is_ti2v = channels == TI2V_CHANNELS
    if file := _in_release(source, "vae", "Wan2.2_VAE.pth" if is_ti2v else "Wan2.1_VAE.pth"):
        return open_autoencoder(source.as_component(file, "vae", VAE_FILES), source.vae_options)
    return source.autoencoder(_RELEASED_TI2V if is_ti2v else RELEASED, WanVae, z_dim=channels)


def find_text_encoder(source: ModelSource, default: str, length: int, width: int = 0) -> TextEncoder:
    if file := _in_release(source, "text_encoder", _TEXT_ENCODER_FILE):
        location: Location | None = source.as_component(file, "text_encoder", TEXT_FILES)
    else:
        location = source.component("text_encoder", default, TEXT_FILES, has_settings(model_type="umt5", d_model=width))
    if location and location.is_file:
        tokenizer = _tokenizer_near(source, location) or source.tokenizer(location, RELEASED)
    else:
        tokenizer = source.tokenizer(location)
    return open_text_encoder(location, tokenizer, source.text_options(length, repair_text))


def find_image_encoder(source: ModelSource, width: int) -> ClipImage:
    """Finds CLIP, and records in the recipe by its bare file name if the original release's copy is used.

    A stored run with null there used diffusers' copy, and must keep using it.
    """
    config, release = source.config, _release_folder(source)
    file = release.child(_CLIP_FILE) if release else None
    if "image_encoder" not in config.model_fields_set:
        likely = _in_release(source, "image_encoder", _CLIP_FILE)
        found = _CLIP_FILE if likely and likely.exists() else None
        if not found and source.root and source.root.is_file and not source.root.repo:
            near = find_companion(source.root, "image_encoder", [clip_vision_file], has_settings(hidden_size=width))
            found = str(near.path) if near else None
        config.image_encoder = found

    def find() -> Location:
        if file and config.image_encoder == _CLIP_FILE and not is_local(_CLIP_FILE):
            return source.as_component(file, "image_encoder", [clip_vision_file])
        if (location := source.component("image_encoder", _RELEASED_I2V, [clip_vision_file])) is None:
            raise ReeltrainError("model.image_encoder has no built-in form. Name a CLIP vision model.")
        return location

    return ClipImage(find, width)


def _release_folder(source: ModelSource) -> Location | None:
    """Returns the original release's folder. `model.name` may be that, or the transformer inside it."""
    root = source.root
    return root.parent if root and (root.is_file or root.path.name.endswith("_noise_model")) else root


def _in_release(source: ModelSource, role: str, name: str) -> Location | None:
    folder = _release_folder(source)
    if folder is None or getattr(source.config, role) or (source.root and source.root.has(role)):
        return None
    # Only a hub model's small files are on disk so far, so its tokenizer shows that it is an original release.
    return folder.child(name) if folder.has(name) or (folder.repo and folder.has(_TOKENIZER_FOLDER)) else None


def _tokenizer_near(source: ModelSource, encoder: Location) -> Location | None:
    if source.config.tokenizer:
        return None
    beside = encoder.parent
    places = [beside.child(_TOKENIZER_FOLDER), beside.child("tokenizer"), beside]
    if release := _release_folder(source):
        places.append(release.child(_TOKENIZER_FOLDER))
    return next((place for place in places if place.has_tokenizer), None)
