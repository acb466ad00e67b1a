"""Builds an `Example` from a prompt and its files, which are read as training reads its clips."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from reeltrain.conditioning.config import ReferencesConfig
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.example import Example, Known, Pixels
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.data.clips import Clip, ClipSampler, Item, Picture, frame_size, share_out
from reeltrain.data.config import DataConfig
from reeltrain.data.examples import clip_pixels, composed, mask_pixels, picture_pixels
from reeltrain.data.media import read
from reeltrain.data.media.masks import inspect_mask
from reeltrain.data.media.source import Source
from reeltrain.data.paired import pictures_in
from reeltrain.data.records import Record
from reeltrain.families.family import Family
from reeltrain.recipe.prompt_data import WIDESCREEN, sampling_fps
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.sections import Prompt, ShotPrompt

logger = logging.getLogger(__name__)

Warn = Callable[..., None]


def open_item(path: Path | str) -> Item:
    source = Source(str(Path(path).absolute()))
    if not Path(path).exists():
        raise ReeltrainError(f"{path} does not exist. Give the path of an image or a video.")
    return Item(Record(source), read.probe(source), read.content_digest(source), ())


def _at_rate_of(data: DataConfig) -> ClipSampler:
    return ClipSampler(DataConfig(fps=data.fps, stride=data.stride), Geometry())


def _cut(path: Path, shape: Shape, data: DataConfig) -> tuple[Item, Clip]:
    """Cuts a file from its start at the data's rate, cropped to fill the frame. A short video holds its last frame."""
    item, clip_sampler = open_item(path), _at_rate_of(data)
    clip = clip_sampler.clip(item, 0, size=shape[1:])
    return item, clip._replace(shape=shape, window=clip.window._replace(frames=shape.frames))


def _fitted(path: Path, shape: Shape, data: DataConfig) -> Pixels:
    return clip_pixels(*_cut(path, shape, data))


def _mask(path: Path, shape: Shape, data: DataConfig, warn: Warn) -> Pixels:
    item, clip = _cut(path, shape, data)
    mask = inspect_mask(item.record.source, item.info)
    if mask.is_blank(0, clip.window.indices(item.record.source, item.info)[-1]):
        warn("The mask %s is empty, so nothing is generated anew. Paint it white where the video is to change.", path)
    return mask_pixels(item, clip, mask.kind)


def _references(
    given: list[Path | list[Path]], config: ReferencesConfig, shape: Shape
) -> tuple[tuple[Pixels, ...], ...]:
    """Returns each identity's views. A list or a folder is one identity, and single pictures fill places in order."""
    identities: list[list[Path | str]] = []
    is_open = False
    for entry in given:
        if isinstance(entry, list):
            identities.append(list(entry))
        elif entry.is_dir():
            identities.append([source.path for source in pictures_in(entry)])
            if not identities[-1]:
                raise ReeltrainError(f"{entry} holds no pictures. Name pictures, or a folder of them.")
        elif is_open and len(identities[-1]) < config.views:
            identities[-1].append(entry)
        else:
            identities.append([entry])
        is_open = not (isinstance(entry, list) or entry.is_dir())
    if len(identities) > config.identities or any(len(views) > config.views for views in identities):
        raise ReeltrainError(
            f"The model has room for {config.identities} x {config.views} references (identities x views), and "
            f"{' + '.join(str(len(views)) for views in identities)} are given. Give fewer."
        )
    items = [[open_item(path) for path in views] for views in identities]
    return tuple(
        tuple(picture_pixels(Picture(item.record.source, item.info, item.digest), shape[1:]) for item in views)
        for views in items
    )


def sampling_shape(
    recipe: Recipe, geometry: Geometry, warn: Warn = logger.warning, source_size: tuple[int, int] = WIDESCREEN
) -> Shape:
    """Returns the shape of a sample. Where the recipe gives no size, the aspect is that of `source_size`."""
    sampling, data = recipe.sampling, recipe.data
    height, width = frame_size(geometry, source_size, None, data.resolution, data.max_pixels)
    asked = Shape(
        sampling.frames or geometry.legal_frames(data.frames), sampling.height or height, sampling.width or width
    )
    legal = Shape(geometry.legal_frames(asked.frames), *geometry.legal_size(asked.height, asked.width))
    if legal != asked:
        warn("This model cannot make %s (frames x height x width), so it makes %s.", asked, legal)
    return legal


def requested_example(recipe: Recipe, family: Family, prompt: Prompt, warn: Warn = logger.warning) -> Example:
    shape = _shape_for(prompt, recipe, family.geometry, warn)
    parts = [Example(shape, (prompt.prompt or "",), prompt.label)]
    if prompt.shots:
        parts = _shots(prompt.shots, shape, family.geometry, warn)
        latent_frames = sum(family.geometry.latent_shape(part.shape).frames for part in parts)
        shape = shape._replace(frames=family.geometry.pixel_frames(latent_frames))

    first, last = (
        _fitted(path, shape._replace(frames=1), recipe.data) if path else None
        for path in (prompt.image, prompt.last_image)
    )
    video, control = (_fitted(path, shape, recipe.data) if path else None for path in (prompt.video, prompt.control))
    mask = _mask(prompt.mask, shape, recipe.data, warn) if prompt.mask else None
    video = video or (mask and control)  # what a mask keeps then comes from the control video
    for number, part in enumerate(parts):
        ends = first if number == 0 else None, last if number == len(parts) - 1 else None
        parts[number] = replace(part, clip=composed(part.shape, video, *ends))
    config = recipe.conditioning.references
    return replace(
        parts[0] if len(parts) == 1 else Example(shape, shots=tuple(parts)),
        fps=sampling_fps(recipe),
        known=Known(first is not None, last is not None, mask),
        paired={"control": control} if control else {},
        references=_references(prompt.references, config, shape) if config else (),
    )


def _shape_for(prompt: Prompt, recipe: Recipe, geometry: Geometry, warn: Warn) -> Shape:
    clip = prompt.video or prompt.control
    path = clip or prompt.image or prompt.last_image
    if path is None:
        return sampling_shape(recipe, geometry, warn)
    item = open_item(path)
    shape = sampling_shape(recipe, geometry, warn, (item.info.height, item.info.width))
    if clip and item.length > 1 and (length := _at_rate_of(recipe.data).available(item)) < shape.frames:
        shape = shape._replace(frames=geometry.legal_frames(length))
        warn("%s gives %d frames at the model's rate, so the sample has %d.", path, length, shape.frames)
    return shape


def _shots(shots: list[ShotPrompt], whole: Shape, geometry: Geometry, warn: Warn) -> list[Example]:
    """Shots without a length share the remaining frames."""
    lengths = [shot.frames and geometry.latent_shape(whole._replace(frames=shot.frames)).frames for shot in shots]
    left, free = geometry.latent_shape(whole).frames - sum(filter(None, lengths)), lengths.count(None)
    if free and left < free:
        raise ReeltrainError(f"{whole.frames} frames are too few for these shots. Give more, or each shot's frames.")
    shares = iter(share_out(left, [left] * free))
    frames = [geometry.pixel_frames(length or next(shares)) for length in lengths]
    if any(shot.frames not in (None, count) for shot, count in zip(shots, frames, strict=True)):
        warn("Cuts fall between latent frames, so the shots get %s frames.", ", ".join(map(str, frames)))
    return [Example(whole._replace(frames=count), (shot.prompt,)) for shot, count in zip(shots, frames, strict=True)]
