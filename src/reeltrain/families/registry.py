"""Finding the family of a model."""

import logging
from collections.abc import Collection
from functools import cache
from pathlib import Path

from reeltrain.core.errors import ReeltrainError, suggest
from reeltrain.core.plugins import load_plugin, plugin_names
from reeltrain.families.config import ModelConfig
from reeltrain.families.easyanimate.family import EasyAnimate
from reeltrain.families.easyanimate.older import EasyAnimateHunyuan, EasyAnimatePixArt
from reeltrain.families.family import Family
from reeltrain.families.hunyuan.family import HunyuanVideo15
from reeltrain.families.latte.family import Latte
from reeltrain.families.latte.text_family import LatteText
from reeltrain.families.ltx import LtxVideo
from reeltrain.families.ltx2.family import Ltx2
from reeltrain.families.minimax.family import MiniMaxH3
from reeltrain.families.opensora.family import OpenSora
from reeltrain.families.opensora.udit import UDiT
from reeltrain.families.source import ModelSource
from reeltrain.families.wan.control import WanFunControl, WanVace
from reeltrain.families.wan.family import Wan
from reeltrain.model.compat import import_bitsandbytes_quietly
from reeltrain.model.weights.location import is_local

logger = logging.getLogger(__name__)


_MODEL_MARKS = ("model_index.json", "reeltrain.json", "config.json")
_FIRST: tuple[type[Family], ...] = (Wan, Latte, LatteText, OpenSora, EasyAnimate)
_NEWER: tuple[type[Family], ...] = (
    LtxVideo,
    EasyAnimatePixArt,
    EasyAnimateHunyuan,
    UDiT,
    WanVace,
    WanFunControl,
    HunyuanVideo15,
    Ltx2,
    MiniMaxH3,
)


def families() -> list[type[Family]]:
    """In the order in which they are asked. A plug-in outranks the families that may be newer than it."""
    plugins = []
    for name in plugin_names("families"):
        try:
            plugins.append(load_plugin("families", name, Family))
        except ReeltrainError as error:
            _warn_once(f"{error} Other models are not affected.")
    return [*_FIRST, *plugins, *_NEWER]


@cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


def _recognises(family: type[Family], source: ModelSource) -> bool:
    try:
        return family.recognises(source)
    except Exception as error:
        if family in _FIRST or isinstance(error, ReeltrainError):
            raise
        _warn_once(f"The plug-in {family.__qualname__} failed on {source.config.name}, and is passed over: {error!r}.")
        return False


def models_that_take(condition: str) -> list[str]:
    return [family.takes[condition] for family in families() if condition in family.takes]


def open_family(config: ModelConfig, conditions: Collection[str] = ()) -> Family:
    """A network that is trained from scratch is built to take `conditions`."""
    import_bitsandbytes_quietly()
    known = families()
    sizes = {size: family for family in known for size in family.sizes}
    if config.name in sizes and any(Path(config.name, mark).exists() for mark in _MODEL_MARKS):
        raise ReeltrainError(
            f"model.name: {config.name} is both a built-in size and a model folder here. Write ./{config.name} for "
            "the folder, or rename it."
        )
    if not config.name or (config.name not in sizes and "/" not in config.name and not is_local(config.name)):
        problem = f"{config.name} does not exist" if config.name else "no model is named"
        raise ReeltrainError(
            f"model.name (--model): {problem}.{suggest(config.name, sizes)} Give a path, a hub id such as "
            f"Wan-AI/Wan2.1-T2V-1.3B-Diffusers, or a built-in size: {', '.join(sizes)}."
        )
    source = ModelSource(config, sizes, conditions)
    chosen = sizes.get(config.name) or next((family for family in known if _recognises(family, source)), None)
    if chosen is None:
        raise ReeltrainError(f"model.name: {config.name} {_what_it_holds(source)}. " + _remedy(source, known))
    with source.blaming_config():
        family = chosen(source)
    if config.options and not family.has_options:
        raise ReeltrainError(
            f"model.options is for a plug-in's keys, and the {family.name} family has none. Remove it."
        )
    if config.expert and not family.expert:
        raise ReeltrainError(f"model.expert is for models with two experts, and {config.name} has one. Remove the key.")
    if config.image_encoder and not any(encoder.role == "image" for encoder in family.encoders):
        raise ReeltrainError(f"model.image_encoder: {config.name} takes no image tokens. Remove the key.")
    if config.vae_tile_overlap is not None and "vae_tile_overlap" not in family.autoencoder.extra_keys:
        raise ReeltrainError("model.vae_tile_overlap is for Open-Sora-Plan's VAE, and this is another. Remove the key.")
    return family


def _what_it_holds(source: ModelSource) -> str:
    config = source.transformer_config()
    kind = config.get("_class_name") or config.get("model_type") or source.index.get("_class_name")
    return f"holds a {kind}, which is not supported" if kind else "holds no model that can be recognised"


def _remedy(source: ModelSource, known: list[type[Family]]) -> str:
    if source.root and source.root.has("final"):
        return "To build on a run, name its final/ folder (a full run), or use train.start_from."
    is_lora_file = source.single_file and any("lora" in name for name in source.single_file)
    if is_lora_file or (source.root and source.root.has("pytorch_lora_weights.safetensors")):
        return "This is a LoRA: name its base model, and give the LoRA as --lora, or in `train` as lora.init_from."
    return f"Name a model of one of these families: {', '.join(family.name for family in known)}."
