"""The objects that a resolved recipe describes, for training and sampling alike."""

from reeltrain.conditioning.label import Label
from reeltrain.conditioning.text import Text
from reeltrain.data.samples import SampleBuilder
from reeltrain.families.family import Family
from reeltrain.interfaces.conditioning import Conditioning
from reeltrain.recipe.schema import Recipe


def sample_builder(recipe: Recipe, family: Family) -> SampleBuilder:
    config = recipe.conditioning
    conditionings: list[Conditioning] = []
    if config.text and family.text_encoder:
        conditionings.append(Text(config.text, family.text_encoder, encoder_is_trained=recipe.lora.text_encoder))
    if config.label:
        conditionings.append(Label(config.label, family.classes))
    return SampleBuilder(family.geometry, family.autoencoder, conditionings)
