"""The objects that a resolved recipe describes, for training and sampling alike."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from reeltrain.conditioning.captions import Label, Text
from reeltrain.conditioning.clip_image import ClipImage, EncodedMaskInpaint
from reeltrain.conditioning.config import TextConfig
from reeltrain.conditioning.control import FunControl, Vace
from reeltrain.conditioning.first_frame import FirstFrame
from reeltrain.conditioning.inpaint import Inpaint
from reeltrain.conditioning.loss_mask import LossMask
from reeltrain.conditioning.references import References
from reeltrain.conditioning.shots import Shots
from reeltrain.conditioning.stills import Stills
from reeltrain.core.conditioning import Conditioning
from reeltrain.core.geometry import Geometry
from reeltrain.core.loss import Loss
from reeltrain.core.objective import Objective
from reeltrain.core.plugins import load_plugin
from reeltrain.core.rng import generator
from reeltrain.core.section import Section
from reeltrain.data.samples import SampleBuilder
from reeltrain.families.family import Family
from reeltrain.methods.guidance import Guidance
from reeltrain.methods.preservation import Preservation
from reeltrain.recipe.schema import Recipe

_ADAPTERS = {"lora": "LoRA", "dora": "DoRA", "lokr": "LoKr"}


def training_geometry(recipe: Recipe, family: Family) -> Geometry:
    """The family's, with what the conditionings append to each clip."""
    geometry, conditioning = family.geometry, recipe.conditioning
    if family.control_input:  # it knows of its references
        return geometry
    if family.audio_encoder:  # clips of one shape may differ in the length of their sound, or in having a control video
        has_one_rate = recipe.data.fps and not any("fps" in stage.data for stage in recipe.stages)
        return replace(geometry, alone=geometry.alone or bool(conditioning.control_video) or not has_one_rate)
    return replace(geometry, extra_frames=conditioning.extra_frames)


def plugin_sections(recipe: Recipe, family: Family) -> dict[str, type[Section]]:
    """The `Config` of each plug-in that the recipe uses, by the key under which its values stand."""
    sections = {"model.options": family.Config} if family.has_options else {}
    if recipe.objective.is_plugin:
        sections["objective.options"] = load_plugin("objectives", recipe.objective.kind, Objective).Config
    for name in recipe.conditioning.plugins:
        sections[f"conditioning.{name}"] = load_plugin("conditionings", name, Conditioning).Config
    return sections | {f"losses.{name}": load_plugin("losses", name, Loss).Config for name in recipe.losses.plugins}


def build_losses(recipe: Recipe, family: Family) -> dict[str, Loss]:
    losses: dict[str, Loss] = {}
    if config := recipe.losses.preservation:
        losses["preservation"] = Preservation(config, family, _captions(recipe, family, TextConfig(dropout=0)))
    if recipe.losses.guidance and (text := _captions(recipe, family, recipe.conditioning.text)):
        losses["guidance"] = Guidance(recipe.losses.guidance, family, text)
    for name, keys in sorted(recipe.losses.plugins.items()):
        plugin = load_plugin("losses", name, Loss)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(generator(recipe.train.seed, "loss", name).integers(2**32)))
            losses[name] = plugin(plugin.Config.model_validate(keys), family)
    return losses


def _captions(recipe: Recipe, family: Family, config: TextConfig | None) -> Conditioning | None:
    if not (config and family.text_encoder):
        return None
    own = family.own_conditionings(recipe.conditioning.model_copy(update={"text": config}))
    return own.get("text") or Text(config, family.text_encoder, encoder_is_trained=recipe.lora.text_encoder)


def sample_builder(recipe: Recipe, family: Family, losses: Mapping[str, Loss] | None = None) -> SampleBuilder:
    config, autoencoder = recipe.conditioning, family.autoencoder
    captioners = list(filter(None, [_captions(recipe, family, config.text)]))
    own = family.own_conditionings(config)
    if config.label:
        captioners.append(Label(config.label, family.classes))
    conditionings = [
        *captioners,
        *family.conditionings(),
        *(each for key, each in own.items() if each and key != "text"),
    ]
    if (control := family.control_input) and family.frame_input:
        parts = config, autoencoder, family.geometry
        conditionings.append(Vace(*parts) if control.side_branch else FunControl(*parts, control, family.frame_input))
    elif config.first_frame and family.frame_input and "first_frame" not in own:
        conditionings.append(FirstFrame(config.first_frame, autoencoder, family.frame_input))
    if config.inpaint and family.mask_input:
        kind = EncodedMaskInpaint if family.mask_input.encoded else Inpaint
        conditionings.append(kind(config.inpaint, autoencoder, family.mask_input))
    if config.clip_image and family.mask_input and family.mask_input.image_encoder:
        conditionings.append(ClipImage(config.clip_image, family.mask_input.image_encoder))
    if config.shots:
        conditionings.append(Shots(config.shots, family.geometry))
    for name, keys in sorted(config.plugins.items()):
        plugin = load_plugin("conditionings", name, Conditioning)
        conditionings.append(plugin(plugin.Config.model_validate(keys), family))
        conditionings[-1].name = name
    # Those that append frames come last.
    if config.references and not control:
        conditionings.append(References(config.references, autoencoder, family.geometry))
    if config.stills:
        conditionings.append(Stills(config.stills, autoencoder, captioners))
    for_losses: list[Conditioning] = []
    if recipe.data.mask_outside < 1:
        for_losses.append(LossMask(recipe.data.mask_outside, family.geometry))
    for_losses += [each for loss in (losses or {}).values() for each in loss.conditionings()]
    return SampleBuilder(family.geometry, autoencoder, conditionings, for_losses, audio_encoder=family.audio_encoder)


def kind_of_run(recipe: Recipe, family: Family) -> str:
    if recipe.lora.rank:
        return f"a {_ADAPTERS[recipe.lora.kind]} of rank {recipe.lora.rank}"
    return "fine-tuning" if family.has_weights else "from scratch"


def frozen_format(recipe: Recipe) -> str | None:
    """In which the blocks' frozen linear layers are stored during training, if not in `train.precision`."""
    return recipe.model.quantize if recipe.train.matmul == "auto" else recipe.train.matmul
