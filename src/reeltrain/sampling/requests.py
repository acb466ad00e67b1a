"""From what a user asks for to the examples that the conditionings take."""

import logging
from dataclasses import replace
from typing import NamedTuple

from reeltrain.data.buckets import frame_size
from reeltrain.errors import ReeltrainError
from reeltrain.interfaces.example import Example
from reeltrain.interfaces.geometry import Geometry, Shape
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.sections import Prompt

logger = logging.getLogger(__name__)

_WIDESCREEN = (1080, 1920)
_DEFAULT_FPS = 8.0


class Term(NamedTuple):
    """The guided prediction is the sum, over its terms, of weight x the prediction for the example."""

    weight: float
    example: Example


def sampling_shape(recipe: Recipe, geometry: Geometry) -> Shape:
    sampling, data = recipe.sampling, recipe.data
    height, width = frame_size(geometry, _WIDESCREEN, None, data.resolution, data.max_pixels)
    asked = Shape(
        sampling.frames or geometry.legal_frames(data.frames), sampling.height or height, sampling.width or width
    )
    legal = Shape(geometry.legal_frames(asked.frames), *geometry.legal_size(asked.height, asked.width))
    if legal != asked:
        logger.warning("This model cannot make %s (frames x height x width), so it makes %s.", asked, legal)
    return legal


def sampling_fps(recipe: Recipe) -> float:
    return recipe.sampling.fps or recipe.data.fps or _DEFAULT_FPS


def guidance_terms(recipe: Recipe, prompt: Prompt, shape: Shape) -> list[Term]:
    """The first term is the request itself."""
    sampling, active = recipe.sampling, recipe.conditioning.active
    _refuse_unusable(prompt, active, sampling.negative_prompt)
    wanted = Example(shape, (prompt.prompt or "",), prompt.label)
    unwanted = replace(wanted, captions=(sampling.negative_prompt,), label=None)
    if sampling.guidance == 1 and sampling.negative_prompt:
        raise ReeltrainError("A negative prompt has no effect at guidance 1. Raise the guidance, or remove it.")
    if sampling.guidance == 1 or wanted == unwanted:
        return [Term(1.0, wanted)]
    return [Term(sampling.guidance, wanted), Term(1 - sampling.guidance, unwanted)]


def _refuse_unusable(prompt: Prompt, active: list[str], negative_prompt: str) -> None:
    if (prompt.prompt or negative_prompt) and "text" not in active:
        raise ReeltrainError(
            "This model takes no text. Leave out the prompt" + (", and give a label." if "label" in active else ".")
        )
    if prompt.label is not None and "label" not in active:
        raise ReeltrainError(
            "This model has no classes. Leave out the label" + (", and give a prompt." if "text" in active else ".")
        )
    if prompt.prompt is None and "text" in active:
        raise ReeltrainError('This model needs a prompt. Give one (--prompt), or "" for none.')
