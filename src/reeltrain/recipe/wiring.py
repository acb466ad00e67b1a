"""The objects that a resolved recipe describes, for training and sampling alike."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from reeltrain.conditioning.captions import Label, Text
from reeltrain.conditioning.config import TextConfig
from reeltrain.conditioning.first_frame import FirstFrame
from reeltrain.conditioning.loss_mask import LossMask
from reeltrain.conditioning.references import References
from reeltrain.conditioning.shots import Shots
from reeltrain.conditioning.stills import Stills
from reeltrain.core.conditioning import Conditioning
from reeltrain.core.geometry import UNIT, Geometry
from reeltrain.core.loss import Loss
from reeltrain.core.mistakes import config_of
from reeltrain.core.objective import Objective
from reeltrain.core.plugins import load_plugin
from reeltrain.core.rng import generator
from reeltrain.core.section import class_name
from reeltrain.data.samples import SampleBuilder
from reeltrain.diffusion.config import ObjectiveConfig
from reeltrain.diffusion.ddpm import Ddpm
from reeltrain.diffusion.flow import RectifiedFlow
from reeltrain.diffusion.schedulers import choose_scheduler
from reeltrain.families.denoiser import Denoiser
from reeltrain.families.family import Family
from reeltrain.methods.config import FROM_PROMPTS
from reeltrain.methods.dmd import Dmd
from reeltrain.methods.dpo import Dpo
from reeltrain.methods.flows import RolloutMethod, guidance_scales
from reeltrain.methods.losses import NEGATIVE, Guidance, OtherCaption, Preservation
from reeltrain.methods.method import DiffusionMethod, Method
from reeltrain.methods.nft import Nft
from reeltrain.recipe.schema import Recipe

_ADAPTERS = {"lora": "LoRA", "dora": "DoRA", "lokr": "LoKr"}
_METHODS = {"diffusion": DiffusionMethod, "dmd": Dmd, "dpo": Dpo, "nft": Nft}


def training_geometry(recipe: Recipe, family: Family) -> Geometry:
    geometry = family.geometry
    for conditioning in conditionings(recipe, family):
        geometry = conditioning.training_geometry(geometry)
    has_one_rate = recipe.data.fps and not any("fps" in stage.data for stage in recipe.stages)
    # At different rates, clips of one shape differ in the length of their sound.
    return replace(geometry, alone=True) if family.audio_encoder and not has_one_rate else geometry


def plugin_classes(recipe: Recipe, family: Family) -> dict[str, Any]:
    """Returns each plug-in class that the recipe uses, by the recipe key of its settings."""
    found: dict[str, Any] = {"model.options": type(family)} if getattr(family.Config, "model_fields", None) else {}
    named = class_name(recipe.method)
    found["method"] = load_plugin("methods", "", Method, named) if named else _METHODS[recipe.method.kind]
    if recipe.objective.is_plugin:
        found["objective.options"] = load_plugin(
            "objectives", recipe.objective.kind, Objective, class_name(recipe.objective)
        )
    for key, parts, base in (("conditioning", recipe.conditioning, Conditioning), ("losses", recipe.losses, Loss)):
        for name, keys in parts.plugins.items():
            found[f"{key}.{name}"] = load_plugin(parts.group, name, base, keys.get("class"))
    return found


def build_method(recipe: Recipe, denoiser: Denoiser, losses: Mapping[str, Loss]) -> Method:
    family = denoiser.family
    kind, objective = plugin_classes(recipe, family)["method"], build_objective(recipe.objective, family)
    method: Method = kind(config_of(kind, recipe.method.model_extra or {}, "method"), denoiser, objective, losses)
    method.audio_weight, method.diffusion_weight = recipe.objective.audio_weight, recipe.losses.diffusion.weight
    return method


def method_config(recipe: Recipe) -> Any:
    """Returns the keys of a built-in method."""
    return config_of(_METHODS[recipe.method.kind], recipe.method.model_extra or {}, "method")


def build_losses(recipe: Recipe, family: Family) -> dict[str, Loss]:
    losses: dict[str, Loss] = {}
    if config := recipe.losses.preservation:
        losses["preservation"] = Preservation(config, family, _captions(recipe, family, TextConfig(dropout=0)))
    if recipe.losses.guidance and (text := _captions(recipe, family, recipe.conditioning.text)):
        losses["guidance"] = Guidance(recipe.losses.guidance, family, text)
    for name, keys in sorted(recipe.losses.plugins.items()):
        plugin = load_plugin("losses", name, Loss, keys.get("class"))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(generator(recipe.train.seed, "loss", name).integers(2**32)))
            losses[name] = plugin(config_of(plugin, keys, f"losses.{name}"), family)
    return losses


def _captions(recipe: Recipe, family: Family, config: TextConfig | None) -> Conditioning | None:
    if not (config and family.text_encoder):
        return None
    own = family.own_conditionings(recipe.conditioning.model_copy(update={"text": config}))
    return own.get("text") or Text(config, family.text_encoder, encoder_is_trained=recipe.lora.text_encoder)


def conditionings(recipe: Recipe, family: Family) -> list[Conditioning]:
    config, vae, geometry = recipe.conditioning, family.autoencoder, family.geometry
    label = Label(config.label, family.classes) if config.label else None
    captions = list(filter(None, (_captions(recipe, family, config.text), label)))
    by_key = {key: each for key, each in family.own_conditionings(config).items() if key != "text"}
    if config.first_frame and "first_frame" not in by_key:
        by_key["first_frame"] = FirstFrame(config.first_frame, vae)
    if config.shots:
        by_key.setdefault("shots", Shots(config.shots, geometry))
    for name, keys in sorted(config.plugins.items()):
        plugin = load_plugin("conditionings", name, Conditioning, keys.get("class"))
        by_key[name] = made = plugin(config_of(plugin, keys, f"conditioning.{name}"), family)
        made.name = name
    # These append frames, and so come last.
    if config.references:
        by_key.setdefault("references", References(config.references, vae, geometry))
    if config.stills:
        by_key.setdefault("stills", Stills(config.stills, vae, captions))
    return [*captions, *family.conditionings(), *filter(None, by_key.values())]


def sample_builder(recipe: Recipe, family: Family, losses: Mapping[str, Loss] | None = None) -> SampleBuilder:
    mask, geometry = recipe.data.mask_outside, family.geometry
    for_losses: list[Conditioning] = [LossMask(mask, geometry)] if mask < 1 else []
    for_losses += [each for loss in (losses or {}).values() for each in loss.conditionings()]
    applied, kind = conditionings(recipe, family), recipe.method.kind
    if issubclass(_METHODS[kind], RolloutMethod) and guidance_scales(config := method_config(recipe)) != (1, 1):
        captions = (each for each in applied if {"prompt", "label"} & {*each.request_inputs})
        for_losses += [OtherCaption(each, config.negative_prompt, NEGATIVE) for each in captions]
    return SampleBuilder(
        geometry,
        family.autoencoder,
        applied,
        for_losses,
        audio_encoder=family.audio_encoder,
        with_clips=kind not in FROM_PROMPTS,
        with_rejected=kind == "dpo",
    )


def kind_of_run(recipe: Recipe, family: Family) -> str:
    if recipe.lora.rank:
        return f"a {_ADAPTERS[recipe.lora.kind]} of rank {recipe.lora.rank}"
    return "fine-tuning" if family.has_weights else "from scratch"


def frozen_format(recipe: Recipe) -> str | None:
    """The blocks' storage format, if it is not `train.precision`."""
    return recipe.model.quantize if recipe.train.matmul == "auto" else recipe.train.matmul


def build_scheduler(recipe: Recipe, family: Family) -> Any:
    process, sampling = build_objective(recipe.objective, family).scheduler_config(), recipe.sampling
    in_pixels = family.geometry.stride == UNIT  # they have a known range, and latents do not
    own = family.scheduler_config()
    choice, has_sigmas = sampling.scheduler, bool(sampling.sigmas)
    return choose_scheduler(recipe.objective, process, own, choice, sampling.shift, in_pixels, has_sigmas=has_sigmas)


def build_objective(config: ObjectiveConfig, family: Any = None) -> Objective:
    if config.is_plugin:
        plugin = load_plugin("objectives", config.kind, Objective, class_name(config))
        return plugin(plugin.Config.model_validate(config.options), family)
    return RectifiedFlow(config) if config.kind == "flow" else Ddpm(config)
