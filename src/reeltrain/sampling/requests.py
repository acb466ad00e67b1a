"""From what a user asks for to the examples that the conditionings take."""

import logging
from dataclasses import replace
from typing import NamedTuple

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.example import Example, Known
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.data.clips import frame_size, share_out
from reeltrain.data.config import DataConfig
from reeltrain.families.family import Family
from reeltrain.families.registry import models_that_take
from reeltrain.recipe.checks import refuse
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.sections import Prompt, ShotPrompt
from reeltrain.recipe.wiring import sample_builder
from reeltrain.sampling import inputs

logger = logging.getLogger(__name__)


_WIDESCREEN = (1080, 1920)
_DEFAULT_FPS = 8.0


class GuidanceBranch(NamedTuple):
    """The guided prediction is the sum, over its branches, of weight x the prediction for the example."""

    weight: float
    example: Example
    low_noise_weight: float = 0.0
    """Takes the place of `weight` at the times that a low-noise expert serves."""
    audio_weight: float = 0.0


class Request(NamedTuple):
    """One video to make."""

    branches: list[GuidanceBranch]
    seed: int
    steps: int
    title: str = ""

    @property
    def example(self) -> Example:
        return self.branches[0].example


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


def with_trigger(prompt: Prompt, data: DataConfig) -> Prompt:
    """The trigger word in place of its placeholder."""
    if not (data.placeholder and data.placeholder in prompt.title):
        return prompt
    if not data.trigger_word:
        logger.warning("%s stays as typed in a prompt, since the recipe has no data.trigger.", data.placeholder)
        return prompt

    def filled(text: str | None) -> dict[str, str | None]:
        return {"prompt": text and text.replace(data.placeholder, data.trigger_word)}

    shots = [shot.model_copy(update=filled(shot.prompt)) for shot in prompt.shots]
    return prompt.model_copy(update={**filled(prompt.prompt), "shots": shots})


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
    video, mask, control = (
        inputs.fitted(path, shape, recipe.data) if path else None
        for path in (prompt.video, prompt.mask, prompt.control)
    )
    video = video or (mask and control)  # what a mask keeps then comes from the control video
    for number, part in enumerate(parts):
        ends = first if number == 0 else None, last if number == len(parts) - 1 else None
        parts[number] = replace(part, clip=inputs.composed(part.shape, video, *ends))
    config = recipe.conditioning.references
    return replace(
        parts[0] if len(parts) == 1 else Example(shape, shots=tuple(parts)),
        fps=sampling_fps(recipe),
        known=Known(first is not None, last is not None, mask),
        paired={"control": control} if control else {},
        references=inputs.references(prompt.references, config, shape) if config else (),
    )


def guidance_branches(recipe: Recipe, wanted: Example) -> list[GuidanceBranch]:
    """The first branch is the request itself. Text and references each pull away from the prediction without them."""
    sampling = recipe.sampling
    bare = wanted if recipe.conditioning.control_video else replace(wanted, references=())
    captions = (sampling.negative_prompt if recipe.conditioning.text else "",)
    negatives = tuple(replace(part, captions=captions, label=None) for part in bare.parts)
    unwanted = replace(bare, shots=negatives) if bare.shots else negatives[0]
    if recipe.conditioning.clip_image:
        unwanted = replace(unwanted, without=frozenset({"clip_image"}))

    skipped = frozenset(f"self_attention {block}" for block in sampling.stg_blocks)
    perturbed = [
        (replace(wanted, without=skipped), sampling.stg),
        (replace(wanted, without=frozenset({"cross_modal"})), sampling.modality_guidance - 1),
    ]

    def weights(guidance: float) -> dict[Example, float]:
        of_references = guidance if sampling.reference_guidance is None else sampling.reference_guidance
        found = {wanted: of_references + sum(scale for _, scale in perturbed)}
        others = (bare, guidance - of_references), (unwanted, 1 - guidance), *((one, -s) for one, s in perturbed)
        for example, weight in others:
            found[example] = found.get(example, 0.0) + weight
        return found

    high, low = map(weights, _guidance_by_expert(recipe))
    audio = high if sampling.audio_guidance is None else weights(sampling.audio_guidance)
    branches = (GuidanceBranch(high[one], one, low[one], audio[one]) for one in high)
    return [branch for branch in branches if branch.weight or any(branch[2:]) or branch.example is wanted]


def require_guided(recipe: Recipe, family: Family) -> None:
    is_unguided = _guidance_by_expert(recipe) == (1, 1) and recipe.sampling.audio_guidance in (None, 1)
    if is_unguided and _has_own_negative_prompt(recipe, family):
        raise ReeltrainError("A negative prompt has no effect at guidance 1. Raise the guidance, or remove it.")


def _guidance_by_expert(recipe: Recipe) -> tuple[float, float]:
    guidance = recipe.sampling.guidance
    return guidance if isinstance(guidance, tuple) else (guidance, guidance)


def _has_own_negative_prompt(recipe: Recipe, family: Family) -> bool:
    """The makers' is nobody's request, so it may go unused."""
    negative = recipe.sampling.negative_prompt
    return bool(negative) and negative != family.defaults().get("sampling", {}).get("negative_prompt")


def _shape_for(prompt: Prompt, recipe: Recipe, geometry: Geometry) -> Shape:
    clip = prompt.video or prompt.control
    path = clip or prompt.image or prompt.last_image
    if path is None:
        return sampling_shape(recipe, geometry)
    item = inputs.open_item(path)
    shape = sampling_shape(recipe, geometry, (item.info.height, item.info.width))
    if clip and item.length > 1 and (length := inputs.video_length(item, recipe.data)) < shape.frames:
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


def takes_mask(recipe: Recipe, family: Family) -> bool:
    return bool(recipe.conditioning.inpaint or (family.control_input and family.control_input.takes_mask))


def require_usable(prompt: Prompt, recipe: Recipe, family: Family) -> None:
    config, frame_input, control = recipe.conditioning, family.frame_input, family.control_input
    has_text = prompt.prompt or prompt.shots or _has_own_negative_prompt(recipe, family)
    masks_control = prompt.mask and prompt.control and control and control.side_branch
    require_guided(recipe, family)

    def lacks(is_lacking: object, what: str, *conditions: str) -> tuple[object, str]:
        if not is_lacking:  # listing the families takes too long to do for each of thousands of prompts
            return False, ""
        if own := family.conditions.intersection(conditions):
            remedy = f"Train and sample it with conditioning.{min(own)}=true."
            return True, f"This model is not set up for {what}. {remedy}"
        able = "; ".join(models for condition in conditions for models in models_that_take(condition))
        return True, f"This model cannot take {what}. These can: {able}."

    refuse(
        (
            has_text and not config.text,
            "This model takes no text. Leave out the prompt" + (", and give a label." if config.label else "."),
        ),
        (
            prompt.label is not None and not config.label,
            "This model has no classes. Leave out the label" + (", and give a prompt." if config.text else "."),
        ),
        (
            prompt.prompt is None and not prompt.shots and config.text,
            'This model needs a prompt. Give one (--prompt), or "" for none.',
        ),
        (prompt.prompt is not None and prompt.shots, "Each shot has its own prompt. Give a prompt or shots, not both."),
        lacks(len(prompt.shots) > 1 and not config.shots, "several shots", "shots"),
        lacks(prompt.references and not config.references, "references", "references"),
        lacks(
            (prompt.last_image or (prompt.image and not config.clip_image))
            and not (config.first_frame or config.inpaint or control),
            "an image",
            "first_frame",
            "inpaint",
        ),
        lacks(
            (prompt.video or prompt.mask) and not takes_mask(recipe, family), "a video and a mask", "inpaint", "mask"
        ),
        (
            takes_mask(recipe, family) and bool(prompt.video or masks_control) != bool(prompt.mask),
            "A video and a mask go together. Give both (--video, --mask); white in the mask is generated anew.",
        ),
    )
    if prompt.control:
        refuse(
            (
                "control" not in sample_builder(recipe, family).paired_roles,
                "This model takes no control video. Leave it out (--control), or name Wan VACE, Fun control or LTX-2.",
            ),
            (len(prompt.shots) > 1, "A control video cannot span several shots. Give one or the other."),
        )
    if (config.first_frame or control) and frame_input:
        is_optional = control or not frame_input.in_channels or (config.first_frame and config.first_frame.dropout)
        refuse(
            (
                not prompt.image
                and ((prompt.last_image and not (control or frame_input.as_tokens)) or not is_optional),
                "This model starts from an image. Give one (--image).",
            ),
            (
                prompt.last_image and not frame_input.takes_last,
                "This model takes a first image only. Leave out the last one.",
            ),
            (
                prompt.image and frame_input.encodes_last and not prompt.last_image,
                "This model needs the last frame too. Give it (--last-image).",
            ),
        )
