"""From what a user asks for to the examples that the conditionings take."""

import logging
from dataclasses import replace
from typing import NamedTuple

from reeltrain.data.buckets import frame_size
from reeltrain.data.shots import share_out
from reeltrain.errors import ReeltrainError
from reeltrain.families.family import Family
from reeltrain.interfaces.example import Example, Known
from reeltrain.interfaces.geometry import Geometry, Shape
from reeltrain.recipe.prompts import Prompt, ShotPrompt
from reeltrain.recipe.schema import Recipe
from reeltrain.sampling import inputs
from reeltrain.sampling.refusals import require_usable

logger = logging.getLogger(__name__)

_WIDESCREEN = (1080, 1920)
_DEFAULT_FPS = 8.0


class Term(NamedTuple):
    """The guided prediction is the sum, over its terms, of weight x the prediction for the example."""

    weight: float
    example: Example


def sampling_shape(recipe: Recipe, geometry: Geometry, own_size: tuple[int, int] = _WIDESCREEN) -> Shape:
    """A model that no run has given a size follows `own_size`, as its training would."""
    sampling, data = recipe.sampling, recipe.data
    height, width = frame_size(geometry, own_size, None, data.resolution, data.max_pixels)
    asked = Shape(
        sampling.frames or geometry.legal_frames(data.frames), sampling.height or height, sampling.width or width
    )
    legal = Shape(geometry.legal_frames(asked.frames), *geometry.legal_size(asked.height, asked.width))
    if legal != asked:
        logger.warning("This model cannot make %s (frames x height x width), so it makes %s.", asked, legal)
    return legal


def sampling_fps(recipe: Recipe) -> float:
    return recipe.sampling.fps or recipe.data.fps or _DEFAULT_FPS


def requested_example(recipe: Recipe, family: Family, prompt: Prompt) -> Example:
    require_usable(prompt, recipe, family)
    shape = _shape_for(prompt, recipe, family.geometry)
    parts = [Example(shape, (prompt.prompt or "",), prompt.label)]
    if prompt.shots:
        parts = _shots(prompt.shots, shape, family.geometry)
        latent_frames = sum(family.geometry.latent_shape(part.shape).frames for part in parts)
        shape = shape._replace(frames=family.geometry.pixel_frames(latent_frames))

    first, last = (
        inputs.fitted(path, shape._replace(frames=1), recipe.data) if path else None
        for path in (prompt.image, prompt.last_image)
    )
    video, mask = (inputs.fitted(path, shape, recipe.data) if path else None for path in (prompt.video, prompt.mask))
    for number, part in enumerate(parts):
        ends = first if number == 0 else None, last if number == len(parts) - 1 else None
        parts[number] = replace(part, clip=inputs.composed(part.shape, video, *ends))
    config = recipe.conditioning.references
    return replace(
        parts[0] if len(parts) == 1 else Example(shape, shots=tuple(parts)),
        known=Known(first is not None, last is not None, mask),
        references=inputs.references(prompt.references, config, shape) if config else (),
    )


def guidance_terms(recipe: Recipe, wanted: Example) -> list[Term]:
    """The first term is the request itself. Text and references each pull away from the prediction without them."""
    sampling = recipe.sampling
    if sampling.guidance == 1 and sampling.negative_prompt:
        raise ReeltrainError("A negative prompt has no effect at guidance 1. Raise the guidance, or remove it.")
    bare = replace(wanted, references=())
    negatives = tuple(replace(part, captions=(sampling.negative_prompt,), label=None) for part in bare.parts)
    unwanted = replace(bare, shots=negatives) if bare.shots else negatives[0]
    of_references = sampling.guidance if sampling.reference_guidance is None else sampling.reference_guidance
    weights = {wanted: of_references}
    for example, weight in ((bare, sampling.guidance - of_references), (unwanted, 1 - sampling.guidance)):
        weights[example] = weights.get(example, 0.0) + weight
    return [Term(weight, example) for example, weight in weights.items() if weight or example is wanted]


def _shape_for(prompt: Prompt, recipe: Recipe, geometry: Geometry) -> Shape:
    path = prompt.video or prompt.image or prompt.last_image
    if path is None:
        return sampling_shape(recipe, geometry)
    item = inputs.open_item(path)
    shape = sampling_shape(recipe, geometry, (item.info.height, item.info.width))
    if prompt.video and item.length > 1 and (length := inputs.video_length(item, recipe.data)) < shape.frames:
        shape = shape._replace(frames=geometry.legal_frames(length))
        logger.warning("%s gives %d frames at the model's rate, so the sample has %d.", path, length, shape.frames)
    return shape


def _shots(shots: list[ShotPrompt], whole: Shape, geometry: Geometry) -> list[Example]:
    """Those with no length of their own share what the others leave."""
    lengths = [shot.frames and geometry.latent_shape(whole._replace(frames=shot.frames)).frames for shot in shots]
    left, free = geometry.latent_shape(whole).frames - sum(filter(None, lengths)), lengths.count(None)
    if free and left < free:
        raise ReeltrainError(f"{whole.frames} frames are too few for these shots. Give more, or each shot's frames.")
    shares = iter(share_out(left, [left] * free))
    frames = [geometry.pixel_frames(length or next(shares)) for length in lengths]
    if any(shot.frames not in (None, count) for shot, count in zip(shots, frames, strict=True)):
        logger.warning("Cuts fall between latent frames, so the shots get %s frames.", ", ".join(map(str, frames)))
    return [Example(whole._replace(frames=count), (shot.prompt,)) for shot, count in zip(shots, frames, strict=True)]
