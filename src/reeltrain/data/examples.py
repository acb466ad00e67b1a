"""Turns a dataset's items into `Example`s."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from reeltrain.core import rng
from reeltrain.core.example import Example, Known, Pixels
from reeltrain.core.geometry import Shape
from reeltrain.data.clips import Clip, ClipSampler, Item, Picture, Size
from reeltrain.data.paired import REJECTED

_KEY_FORMAT = 1
"""Never raise this: pixel keys seed the masks of stored runs. The cache adds the decoder's version itself."""


def to_pixels(frames: np.ndarray) -> Tensor:
    """Converts [T, H, W, 3] in uint8 to [3, T, H, W] in [-1, 1]."""
    return torch.from_numpy(frames).permute(3, 0, 1, 2).float().contiguous() / 127.5 - 1


def example_of(clip_sampler: ClipSampler, item: Item, variant: int) -> Example:
    if item.record.is_prompt:
        return _prompted(clip_sampler, item, variant)
    if not item.shots:
        return cut_example(item, clip_sampler.clip(item, variant), variant)
    shots = tuple(map(cut_example, item.shots, clip_sampler.shots(item, variant)))
    return replace(
        shots[0],
        shape=clip_sampler.shape(item, variant),
        captions=(),
        clip=None,
        variant=variant,
        shots=shots,
        paired={},
        columns=item.record.columns or {},
    )


def _prompted(clip_sampler: ClipSampler, item: Item, variant: int) -> Example:
    """Returns a prompt's example as sampling would build it."""
    clip, first = clip_sampler.clip(item, variant), None
    if item.record.source.member is None:
        still = replace(item, info=replace(item.info, frames=1, fps=None))
        first = clip_pixels(still, clip_sampler.clip(still, variant, clip.shape[1:]))
    pixels = composed(clip.shape, None, first, None)
    return replace(cut_example(item, clip, variant), clip=pixels, known=Known(first is not None))


def composed(shape: Shape, video: Pixels | None, first: Pixels | None, last: Pixels | None) -> Pixels | None:
    """Returns a clip of the given parts, and grey elsewhere."""

    def load() -> Tensor:
        clip = video.load() if video else torch.zeros(3, *shape)
        for index, frame in ((0, first), (-1, last)):
            if frame:
                clip[:, index] = frame.load()[:, 0]
        return clip

    keys = [part and part.key for part in (video, first, last)]
    return Pixels(f"{shape} from {keys}", load) if any(keys) else None


def as_pair(example: Example) -> Example:
    """Turns a paired rejected clip into an example of its own, which has all else from the chosen one."""
    if REJECTED not in example.paired:
        return example
    chosen = replace(example, paired={role: own for role, own in example.paired.items() if role != REJECTED})
    return replace(chosen, rejected=replace(chosen, clip=example.paired[REJECTED]))


def cut_example(item: Item, clip: Clip, variant: int | None = None) -> Example:
    pixels = clip_pixels(item, clip)
    return Example(
        clip.shape,
        item.captions,
        item.record.label,
        pixels,
        variant,
        paired={
            role: _paired_pixels(item, clip, file, f"{file.digest} cut like {pixels.key}") for role, file in item.paired
        },
        fps=item.info.fps / clip.window.step if item.info.fps and clip.shape.frames > 1 else None,
        trigger=item.trigger,
        is_prior=item.is_prior,
        columns=item.record.columns or {},
    )


def reference_views(item: Item, variant: int, count: int, size: Size) -> tuple[tuple[Pixels, ...], ...]:
    """Returns up to `count` pictures of each identity. Variants take turns through a seeded order."""
    identities = []
    for views in item.references:
        if len(views) > count:
            order = rng.generator(item.digest, "views").permutation(len(views))
            views = tuple(views[order[(variant * count + place) % len(views)]] for place in range(count))
        identities.append(tuple(picture_pixels(view, size) for view in views))
    return tuple(identities)


def stills_from_clip(clip_sampler: ClipSampler, item: Item, variant: int, count: int) -> tuple[Example, ...]:
    """Frames spread evenly over the clip."""
    clip, phase = clip_sampler.clip(item, variant), clip_sampler.draw(item, variant, "still")
    window, shape = clip.window, clip.shape._replace(frames=1)
    offsets = [window.offset + int((place + phase) * window.frames / count) for place in range(count)]
    frames = [clip._replace(shape=shape, window=window._replace(offset=offset, frames=1)) for offset in offsets]
    return tuple(cut_example(item, frame) for frame in frames)


def picture_pixels(picture: Picture, size: Size) -> Pixels:
    return Pixels(f"{picture.key} {_KEY_FORMAT} letterbox {size}", lambda: to_pixels(picture.letterboxed(size)))


def clip_pixels(item: Item, clip: Clip) -> Pixels:
    window = clip.window
    # A still is the same at any rate, and a clip of constant rate is the same whether it is cut by time or by count.
    timing = (window.step, window.by_time and not item.info.constant_rate) if item.length > 1 else ()
    cut = (*clip.shape, window.first, window.end, window.offset, *timing, *clip.scaled, *clip.corner, clip.flipped)
    cut += item.record.crop or ()
    return Pixels(f"{item.digest} {_KEY_FORMAT} {cut}", partial(_load, item, clip))


def mask_pixels(item: Item, clip: Clip, kind: str) -> Pixels:
    """`clip_pixels` of an item that is itself a mask."""
    file = Picture(item.record.source, item.info, item.digest, item.stamp, kind=kind)
    return _paired_pixels(item, clip, file, clip_pixels(item, clip).key)


def _paired_pixels(item: Item, clip: Clip, file: Picture, key: str) -> Pixels:
    return Pixels(f"{key} by {file.kind}" if file.kind else key, partial(_load, item, clip, file))


def _load(item: Item, clip: Clip, paired: Picture | None = None) -> Tensor:
    return to_pixels(clip.read(item, paired))
