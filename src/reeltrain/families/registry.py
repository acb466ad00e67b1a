"""Finding the family of a model."""

import inspect
import pkgutil
from collections.abc import Collection
from functools import cache
from importlib import import_module
from pathlib import Path

from reeltrain.core.errors import ReeltrainError, log_once, suggest
from reeltrain.core.plugins import load_plugin, plugin_names
from reeltrain.core.section import class_name
from reeltrain.families.config import ModelConfig
from reeltrain.families.family import Family
from reeltrain.families.source import ModelSource
from reeltrain.model.compat import import_bitsandbytes_quietly
from reeltrain.model.weights.location import is_local

_MODEL_MARKS = ("model_index.json", "reeltrain.json", "config.json")


@cache
def built_in_families() -> list[type[Family]]:
    """Returns this package's families, subclasses before their bases."""
    package = import_module(__package__)
    modules = [import_module(found.name) for found in pkgutil.walk_packages(package.__path__, f"{__package__}.")]
    classes = (each for module in modules for _, each in inspect.getmembers(module, inspect.isclass))
    found = [c for c in dict.fromkeys(classes) if issubclass(c, Family) and not inspect.isabstract(c)]
    return sorted((each for each in found if not each.__name__.startswith("_")), key=lambda each: -len(each.__mro__))


def families() -> list[type[Family]]:
    """Plug-ins come first, and so take precedence."""
    plugins = []
    for name in plugin_names("families"):
        try:
            plugins.append(load_plugin("families", name, Family))
        except ReeltrainError as error:
            log_once(f"{error} Other models are not affected.")
    return [*plugins, *built_in_families()]


def _recognises(family: type[Family], source: ModelSource) -> bool:
    try:
        return family.recognises(source)
    except Exception as error:
        if family in built_in_families() or isinstance(error, ReeltrainError):
            raise
        log_once(f"The plug-in {family.__qualname__} failed on {source.config.name}, and is passed over: {error!r}.")
        return False


def models_that_take(condition: str) -> list[str]:
    return sorted({family.takes[condition] for family in families() if condition in family.takes}, reverse=True)


def open_family(config: ModelConfig, conditions: Collection[str] = ()) -> Family:
    """Returns the model that `config` names, from configs alone. From scratch, it is built to take `conditions`."""
    import_bitsandbytes_quietly()
    named = class_name(config)
    known = [load_plugin("families", "", Family, named)] if named else families()
    sizes = {size: family for family in reversed(known) for size in family.sizes}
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
    chosen = (
        known[0]
        if named
        else sizes.get(config.name) or next((family for family in known if _recognises(family, source)), None)
    )
    if chosen is None and (stored := source.notes.get("class")):
        chosen = load_plugin("families", "", Family, str(stored))
    if chosen is None:
        raise ReeltrainError(f"model.name: {config.name} {_what_it_holds(source)}. " + _remedy(source, known))
    _settle_conventions(source, chosen)
    with source.blaming_config():
        family = chosen(source)
    if config.expert and not family.expert:
        raise ReeltrainError(f"model.expert is for models with two experts, and {config.name} has one. Remove the key.")
    return family


def _settle_conventions(source: ModelSource, family: type[Family]) -> None:
    config, latest = source.config, family.latest_conventions
    if "conventions" not in config.model_fields_set:
        config.conventions = source.notes.get("conventions", 1) if source.notes else latest
    if config.conventions > latest:
        raise ReeltrainError(
            f"model.conventions={config.conventions} is unknown for {config.name}, whose latest is {latest}. "
            "Remove the key, or upgrade reeltrain."
        )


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
    return f"Name a model of one of these families: {', '.join(sorted({family.name for family in known}))}."
