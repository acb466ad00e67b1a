"""Filling in what a recipe leaves out, from the model's files."""

from pathlib import Path
from typing import NamedTuple

from reeltrain.core.errors import ReeltrainError, is_url
from reeltrain.core.mistakes import config_of
from reeltrain.core.storage import public
from reeltrain.data.hub import with_commits
from reeltrain.data.latents.index import open_latents
from reeltrain.data.latents.reading import cut_keys
from reeltrain.data.prepared import read_prepared
from reeltrain.encoders.registry import BUILT_IN
from reeltrain.families.config import COMPONENTS, ModelConfig
from reeltrain.families.family import Family
from reeltrain.families.loras import expert_to_continue, loras_under, place_loras, start_file
from reeltrain.families.registry import open_family
from reeltrain.methods.config import PreservationConfig
from reeltrain.model.adapters.reading import LoraFile
from reeltrain.model.weights.location import is_local
from reeltrain.recipe.changes import upgraded_notes
from reeltrain.recipe.checks import check_against_family, check_keys
from reeltrain.recipe.overlay import make_paths_absolute, overlay
from reeltrain.recipe.post_training import check_method, check_method_keys, distilled_defaults, method_defaults
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.sections import with_schedule
from reeltrain.recipe.stages import settle_stages, stage_recipes
from reeltrain.recipe.trees import Tree, flatten, merge
from reeltrain.recipe.wiring import plugin_classes
from reeltrain.runs.ref import RunRef

_LORA_RANK = 32
_FINE_TUNING_LR = 1e-5


class Resolved(NamedTuple):
    recipe: Recipe
    family: Family


def resolve(recipe: Recipe, settled: Tree | None = None) -> Resolved:
    """Fills in and checks the recipe. `settled` holds a resumed run's defaults, and is None for a new run."""
    given, is_new, settled = recipe.given(), settled is None, settled or {}
    model = ModelConfig(**given.get("model", {}))
    model.options = settled.get("model", {}).get("options", {}) | model.options
    if model.name == settled.get("model", {}).get("name"):
        model.revision = model.revision or settled["model"].get("revision")
    for role, stored in settled.get("model", {}).items():  # a run keeps the files that it found, unless they have moved
        is_there = not (isinstance(stored, str) and Path(stored).is_absolute()) or is_local(stored)
        if role in COMPONENTS and role != "name" and getattr(model, role) is None and is_there:
            setattr(model, role, stored)
    if "conventions" in settled.get("model", {}) and "conventions" not in model.model_fields_set:
        model.conventions = settled["model"]["conventions"]
    wanted = merge(settled.get("conditioning", {}), given.get("conditioning", {}))
    conditions, start = [name for name, keys in wanted.items() if keys is not None], recipe.lora.init_from
    if is_new and model.expert is None:
        model.model_fields_set.discard("expert")
    elif "expert" in settled.get("model", {}):  # the name of a file may have chosen it
        model.expert = model.expert or settled["model"]["expert"]
    new_start = start if is_new and start and RunRef(start).exists else None
    if start and "loras" not in given.get("model", {}):  # the frozen LoRAs that it was trained on come along
        model.loras = loras_under(new_start) if new_start else settled.get("model", {}).get("loras", [])
    family = open_family(model, conditions)
    if new_start and (expert := expert_to_continue(new_start, family)) != model.expert:
        model.expert = expert  # type: ignore[assignment]
        family = open_family(model, conditions)
    model.loras = place_loras(model.loras, family, model.expert, "model.loras")
    defaults = merge(_general_defaults(recipe, family), _model_defaults(family), distilled_defaults(family))
    if model.from_scratch:  # an untrained model cannot use the release's negative prompt or noise levels
        defaults = merge(defaults, {"sampling": {"negative_prompt": "", "sigmas": None}})
    if not defaults["lora"]["rank"]:
        defaults["lora"].pop("targets", None)
    if new_start:
        defaults = merge(defaults, family.lora_defaults(LoraFile(start_file(new_start, family))))
    if "kind" in given.get("objective", {}):
        defaults = _for_objective(defaults, recipe.objective.kind)
    if recipe.objective.prediction == "clean" and defaults.get("sampling", {}).get("scheduler") == "euler_ancestral":
        defaults = merge(defaults, {"sampling": {"scheduler": "auto"}})
    check_method_keys(recipe)
    defaults = merge(defaults, method_defaults(recipe, family, defaults))
    if recipe.optimizer.name == "prodigy":
        defaults = merge(defaults, {"optimizer": {"lr": 1.0}})
    if is_new:
        defaults = merge(defaults, _defaults_of_latents(recipe))
    resolved = _combine(
        merge(defaults, {key: value for key, value in settled.items() if key != "model"}),
        given,
        takes_text=bool(family.text_encoder),
    )
    resolved.model = _pinned(model, family)
    if start and RunRef(start).is_step:  # `RUN/best` may be another step tomorrow
        if model.expert == "both":
            raise ReeltrainError(
                f"lora.init_from: {start} is a step of each of two experts. Set model.expert to high or low, "
                "or start both with train.start_from."
            )
        resolved.lora.init_from = start_file(start, family).absolute()
    if resolved.lora.rank and resolved.lora.alpha is None:
        resolved.lora.alpha = resolved.lora.rank
    _settle_plugin_keys(resolved, family)
    for stage in stage_recipes(resolved):
        check_method(stage, family)
        check_against_family(stage, family)
    _check_frozen_loras(resolved, family)
    return Resolved(resolved, family)


def resolve_without_model(recipe: Recipe) -> Recipe:
    return _combine(_defaults_of_latents(recipe), recipe.given())


def _defaults_of_latents(recipe: Recipe) -> Tree:
    """Returns the settings that made a dataset of latents. A stored recipe has every key, and so opens no data."""
    if recipe.data.model_fields_set.issuperset(cut_keys(recipe.data)) or not (
        latents := open_latents(recipe.data.path)
    ):
        return {}
    index = latents.index
    data = index.data if recipe.stages else index.stages[-1].data
    more = [part | {"path": str(recipe.data.path)} for part in data["more"]]
    return {"data": data | {"more": more}, "cache": {"variants": index.variants}}


def _combine(defaults: Tree, given: Tree, *, takes_text: bool = True) -> Recipe:
    recipe = overlay(defaults, given := with_commits(given))
    if takes_text and recipe.data.use_prepared:
        _adopt_triggers(recipe, given)
    if any(part.prior for part in recipe.data.datasets) and "losses.preservation" not in flatten(given):
        recipe.losses.preservation = recipe.losses.preservation or PreservationConfig()
    settle_stages(recipe, given)
    for stage in stage_recipes(recipe):
        check_keys(stage)
    return recipe


def _adopt_triggers(recipe: Recipe, given: Tree) -> None:
    """Writes each prepared dataset's trigger word into the recipe, unless it is set, so that the run stores it."""
    for part in recipe.data.datasets:
        if "trigger" not in part.model_fields_set and (word := read_prepared(part.path).trigger):
            part.trigger = word
    for stage in () if "trigger" in given.get("data", {}) else recipe.stages:
        if isinstance(path := stage.data.get("path"), str):
            word = read_prepared(public(path) if is_url(path) else Path(path).expanduser()).trigger
            if word or recipe.data.trigger:  # a stage on other data must not inherit this dataset's word
                stage.data = {"trigger": word} | stage.data


def _general_defaults(recipe: Recipe, family: Family) -> Tree:
    lora: Tree = {"rank": _LORA_RANK if family.has_weights and "weights" not in recipe.train.model_fields_set else 0}
    if (start := recipe.lora.init_from) and RunRef(start).exists:
        lora |= LoraFile(start_file(start, family)).implied_settings()
    if "rank" in recipe.lora.model_fields_set:
        lora["rank"] = recipe.lora.rank
    defaults: Tree = {
        "lora": lora,
        "conditioning": {
            name: {} for name in (family.conditions & {"text", "label", "inpaint"}) | family.required_conditions
        },
    }
    if not family.has_weights:
        defaults["ema"] = {"decay": 0.999}
    elif not lora["rank"]:
        defaults["optimizer"] = {"lr": _FINE_TUNING_LR}
    return defaults


def _model_defaults(family: Family) -> Tree:
    """Returns the family's defaults, whose sigmas outrank its steps and shift, under those of an exported model."""
    own, exported = family.defaults(), upgraded_notes(family.source.notes.get("defaults", {}))
    sigmas = {"sampling": {"sigmas": own.get("sampling", {}).get("sigmas")}}
    return merge(own, with_schedule(sigmas), with_schedule(exported))


def _check_frozen_loras(recipe: Recipe, family: Family) -> None:
    for lora in recipe.model.loras:
        if not family.has_weights:
            raise ReeltrainError(f"model.loras: {recipe.model.name} starts from random weights. Remove the key.")
        if LoraFile(lora.file).adapts_text_encoder and not recipe.lora.text_encoder:
            raise ReeltrainError(
                f"model.loras: {lora.file} also adapts the text encoder, which this run leaves as it is. To train a "
                "LoRA on top of it, set lora.text_encoder=true. To sample with it, give it as --lora."
            )


def _settle_plugin_keys(recipe: Recipe, family: Family) -> None:
    for key, plugin in plugin_classes(recipe, family).items():
        parent, _, name = key.partition(".")
        section = getattr(recipe, parent)
        values = getattr(section, name) if name else section.model_extra
        config = family.options if parent == "model" else config_of(plugin, values, key)
        make_paths_absolute(config)
        settled = {"class": values["class"]} if "class" in values else {}
        settled |= config.model_dump(mode="json")
        for each, value in {name: settled}.items() if name else settled.items():
            setattr(section, each, value)


def _for_objective(defaults: Tree, kind: str) -> Tree:
    """Drops the family's objective defaults if the user chose another kind."""
    own = defaults.get("objective", {})
    if own.get("kind", "flow") == kind:
        return defaults
    of_process = ("scheduler", "shift", "sigmas")
    sampling = {key: value for key, value in defaults.get("sampling", {}).items() if key not in of_process}
    if kind not in ("flow", "ddpm"):
        return {**defaults, "objective": {}, "sampling": sampling}
    # Pixel-space models predict the clean clip because they must, under either kind.
    prediction = "clean" if own.get("prediction") == "clean" else "noise" if kind == "ddpm" else "velocity"
    return {**defaults, "objective": {"prediction": prediction}, "sampling": sampling}


def _pinned(model: ModelConfig, family: Family) -> ModelConfig:
    """Returns the config with absolute paths and the hub commit, so that it means the same later."""
    pinned, root = model.model_copy(), family.source.root
    for role in COMPONENTS:
        name = getattr(model, role)
        if name and name not in (family.source.size, *BUILT_IN) and is_local(name):
            setattr(pinned, role, str(Path(name).expanduser().absolute()))
    if root and root.repo:
        pinned.revision = root.root.name
    return pinned
