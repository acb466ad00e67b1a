"""A network and a batch of the right shapes, made with no weights and no data."""

from functools import partial

import torch

from reeltrain.families.denoiser import Denoiser
from reeltrain.families.family import Family
from reeltrain.interfaces.batch import Batch
from reeltrain.interfaces.example import Example, Pixels
from reeltrain.interfaces.geometry import Shape
from reeltrain.lora.adapters import add_adapters
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.wiring import sample_builder


def outline(recipe: Recipe, family: Family, dtype: torch.dtype) -> Denoiser:
    """The denoiser on the meta device, without any text encoder that trains along with it."""
    denoiser = Denoiser(family, dtype)
    if recipe.lora.rank:
        add_adapters(denoiser, denoiser.lora_layers(recipe.lora), recipe.lora)
    else:
        denoiser.train_only(recipe.train.weights)
    denoiser.set_storage()
    return denoiser


def stand_in_example(recipe: Recipe, shape: Shape) -> Example:
    def blank(shape: Shape, *stills: Example) -> Example:
        clip = Pixels(str(shape), partial(torch.zeros(()).expand, 3, *shape))
        return Example(shape, ("",), clip=clip, stills=stills)

    count = recipe.conditioning.stills.count if recipe.conditioning.stills else 0
    return blank(shape, *[blank(shape._replace(frames=1))] * count)


def stand_in_batch(recipe: Recipe, family: Family, shape: Shape) -> Batch:
    frozen_text = recipe.model_copy(update={"lora": recipe.lora.model_copy(update={"text_encoder": False})})
    return sample_builder(frozen_text, family).build(
        stand_in_example(recipe, shape), lambda encoding: encoding.encoder.placeholder(encoding.load()), None
    )
