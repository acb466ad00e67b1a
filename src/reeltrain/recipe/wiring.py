"""The objects that a resolved recipe describes, for training and sampling alike."""

from dataclasses import replace

from reeltrain.api.conditioning import Conditioning
from reeltrain.api.geometry import Geometry
from reeltrain.conditioning.captions import Label, Text
from reeltrain.conditioning.first_frame import FirstFrame
from reeltrain.conditioning.inpaint import Inpaint
from reeltrain.conditioning.references import References
from reeltrain.conditioning.shots import Shots
from reeltrain.conditioning.stills import Stills
from reeltrain.data.samples import SampleBuilder
from reeltrain.families.family import Family
from reeltrain.recipe.schema import Recipe


def training_geometry(recipe: Recipe, family: Family) -> Geometry:
    """The family's, with what the conditionings append to each clip."""
    geometry, conditioning = family.geometry, recipe.conditioning
    masks_padding = geometry.masks_padding and not conditioning.stills  # stills are found by counting from the end
    return replace(geometry, extra_frames=conditioning.extra_frames, masks_padding=masks_padding)


def sample_builder(recipe: Recipe, family: Family) -> SampleBuilder:
    config, autoencoder = recipe.conditioning, family.autoencoder
    captioners: list[Conditioning] = []
    if config.text and family.text_encoder:
        captioners.append(Text(config.text, family.text_encoder, encoder_is_trained=recipe.lora.text_encoder))
    if config.label:
        captioners.append(Label(config.label, family.classes))
    conditionings = list(captioners)
    if config.first_frame and family.frame_input:
        conditionings.append(FirstFrame(config.first_frame, autoencoder, family.frame_input))
    if config.inpaint and family.mask_input:
        conditionings.append(Inpaint(config.inpaint, autoencoder, family.mask_input))
    if config.shots:
        conditionings.append(Shots(config.shots, family.geometry))
    # Those that append frames come last.
    if config.references:
        conditionings.append(References(config.references, autoencoder, family.geometry))
    if config.stills:
        conditionings.append(Stills(config.stills, autoencoder, captioners))
    return SampleBuilder(family.geometry, autoencoder, conditionings)


def kind_of_run(recipe: Recipe, family: Family) -> str:
    if recipe.lora.rank:
        return f"a LoRA of rank {recipe.lora.rank}"
    return "fine-tuning" if family.has_weights else "from scratch"
