"""Reads a mask as white on black, however it marks its subject: by brightness, opacity, colour or label numbers."""

from collections.abc import Callable
from contextlib import closing
from itertools import groupby
from typing import NamedTuple

import numpy as np

from reeltrain.data.media import read
from reeltrain.data.media.source import MediaInfo, Source

_HALF = 128
_NOISE = 32  # what compression can leave in black, and the highest label number
_MOST_LABELS = 8
_GLANCE_SIDE, _FAINTEST = 128, 4


def _over_black(rgba: np.ndarray) -> np.ndarray:
    return np.rint(rgba[..., :3].mean(2) * rgba[..., 3] / 255).astype(np.uint8)


def _marks(rgba: np.ndarray, floor: int) -> np.ndarray:
    return (rgba[..., :3].max(2) > floor) * np.uint8(255)


LEVELS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "brightness": _over_black,
    "opacity": lambda rgba: rgba[..., 3],
    "faint brush": lambda rgba: (rgba[..., 3] > 0) * np.uint8(255),
    "transparency": lambda rgba: 255 - rgba[..., 3],
    "colour": lambda rgba: _marks(rgba, _NOISE),
    "labels": lambda rgba: _marks(rgba, 0),
}
"""Each kind of mask's way from RGBA [H, W, 4] to grey [H, W]. The names are part of cache keys."""


class Mask(NamedTuple):
    kind: str
    """A key of `LEVELS`, or "" if the file is right as a player shows it."""
    blank: list[list[int]]
    """The first and last frame of each stretch that marks nothing."""

    def is_blank(self, first: int, last: int) -> bool:
        return any(start <= first and last <= end for start, end in self.blank)


def inspect_mask(source: Source, info: MediaInfo) -> Mask:
    kind = _kind(source, info)
    if kind is None:
        return Mask("", [[0, info.frames - 1]])
    if info.frames == 1:
        return Mask(kind, [])
    size = min(info.height, _GLANCE_SIDE), min(info.width, _GLANCE_SIDE)
    frames = read.each_frame(source, info, range(info.frames), size, levels=LEVELS.get(kind))
    stretches = groupby(enumerate(frames), lambda frame: bool(frame[1].max() < _FAINTEST))
    numbers = ([number for number, _ in stretch] for is_blank, stretch in stretches if is_blank)
    return Mask(kind, [[own[0], own[-1]] for own in numbers])


def _kind(source: Source, info: MediaInfo) -> str | None:
    """Returns the kind, by the first frame that tells; None if no frame marks anything."""
    greys = np.zeros(256, bool)
    with closing(read.stored_frames(source, info)) as frames:
        for number, rgba in enumerate(frames):
            brightest, opaque = rgba[..., :3].max(2), rgba[..., 3] >= _HALF
            if not rgba[..., 3].any():
                continue
            if rgba[..., 3].max() <= _HALF:
                return "faint brush"
            coloured = brightest - rgba[..., :3].min(2) > _NOISE
            if not opaque.all():
                kind = _kind_of_transparent(brightest[opaque], coloured[opaque])
            elif coloured.any() and brightest.min() <= _NOISE:
                return "colour"
            elif brightest.max() >= _HALF:
                kind = "brightness"
            else:
                greys[brightest] = True
                continue
            return "" if kind == "brightness" and _shows_as(rgba, source, info, number, bool(greys.any())) else kind
    values = np.flatnonzero(greys)
    if not values.any():
        return None
    return "labels" if greys[0] and (values[-1] <= _NOISE or len(values) <= _MOST_LABELS) else ""


def _kind_of_transparent(brightest: np.ndarray, coloured: np.ndarray) -> str:
    """Tells by the opaque pixels whether it is a mask in black and white, or a cut-out or a coloured brush."""
    if brightest.max() <= _NOISE:
        return "transparency"
    is_plain = ~coloured & ((brightest <= _NOISE) | (brightest > 255 - _NOISE))
    return "brightness" if is_plain.mean() > 0.9 else "opacity"


def _shows_as(rgba: np.ndarray, source: Source, info: MediaInfo, number: int, starts_opaque: bool) -> bool:
    """Whether a player shows the mask's brightness. Transparency, 16 bits or a palette can hide it."""
    if rgba[..., 3].min() < _HALF or (number and not starts_opaque):
        return False
    [shown] = read.read_frames(source, info, [number], (info.height, info.width))
    return bool(np.abs(shown.astype(np.int16) - rgba[..., :3]).max() < 2 * _NOISE)
