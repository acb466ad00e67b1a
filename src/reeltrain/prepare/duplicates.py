"""Near-duplicates: copies that were scaled, compressed, trimmed, graded or put between bars.

Two clips must also move alike, so that two takes before the same background are both kept.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from reeltrain.prepare.analysis import Analysis
from reeltrain.prepare.measures import pooling

_CANDIDATES = 6
_MAX_SIGNATURES = 15
_PRODUCTS_AT_ONCE = 1 << 24
_PROBES = 12
_ALIKE = 0.8
_SAME_PICTURE = 0.975
_SAME_MOTION = 0.85
_SAME_COLOUR = 7.0
_NO_MOTION = 0.012
_LARGEST_CHANGE = 0.9
_TRIMS = (0.0, 0.02, 0.04)


class Stretch(NamedTuple):
    analysis: Analysis
    start: int
    end: int
    name: str
    """The file's name, since identical files share an analysis."""


def find_duplicates(stretches: Sequence[Stretch], originals: int | None = None) -> dict[int, int]:
    """Maps the index of each duplicate to that of its earlier original. `originals` admits only the first so many."""
    found: dict[int, int] = {}
    for stills in (True, False):
        places = [place for place, each in enumerate(stretches) if (each.end - each.start == 1) == stills]
        signatures = [_signatures(stretches[place]) for place in places]
        is_original = np.array(places, int) < (len(stretches) if originals is None else originals)
        for row, alike in enumerate(_likeness_to_earlier(signatures)):
            if originals is not None and is_original[row]:
                continue
            near = np.flatnonzero((alike > _ALIKE) & is_original[:row])
            for other in near[np.argsort(-alike[near], kind="stable")[:_CANDIDATES]]:
                if (_same_still if stills else _same_clip)(stretches[places[row]], stretches[places[other]]):
                    found[places[row]], is_original[row] = places[other], False
                    break
    return found


def _signatures(stretch: Stretch) -> np.ndarray:
    """Returns the mean picture of one-second windows, since the mean of a whole pan resembles no part of it."""
    analysis, start, end, _ = stretch
    length = min(max(round(analysis.fps), 1), end - start)
    count = min(2 * (end - start - length) // length + 1, _MAX_SIGNATURES) | 1  # so that one is in the middle
    starts = np.linspace(start, end - length, count).astype(int).tolist()
    return _unit(np.stack([analysis.frames(first, first + length)["luma"].mean(axis=0) for first in starts]))


def _likeness_to_earlier(signatures: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Yields the correlation of each clip's middle with the most similar part of each earlier clip."""
    if not signatures:
        return
    parts, bounds = np.concatenate(signatures), np.cumsum([0, *map(len, signatures)])
    rows = max(_PRODUCTS_AT_ONCE // len(parts), 1)
    for first in range(0, len(signatures), rows):
        end = min(first + rows, len(signatures))
        products = np.stack([own[len(own) // 2] for own in signatures[first:end]]) @ parts[: bounds[end]].T
        block = np.maximum.reduceat(products, bounds[:end], axis=1)
        yield from (alike[: first + row] for row, alike in enumerate(block))


def _unit(pictures: np.ndarray) -> np.ndarray:
    """Flattens and normalises pictures, so that dot products are correlations."""
    rows = pictures.reshape(len(pictures), -1).astype(np.float32)
    rows -= rows.mean(axis=1, keepdims=True)
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-3)


def _same_colours(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(np.abs(first["chroma"].astype(int) - second["chroma"]).mean() < _SAME_COLOUR)


def _same_still(own: Stretch, other: Stretch) -> bool:
    frames = [each.analysis.frames(each.start, each.end) for each in (own, other)]
    poolings = np.stack([pooling(trim, 1 - trim, 16, 12) for trim in _TRIMS])
    first, second = (_unit(poolings @ each["luma"] @ poolings.swapaxes(1, 2)) for each in frames)
    errors = first[:, None] - second
    # One part that differs much is another pose or another subject, however alike the rest is.
    is_same = ((errors**2).sum(axis=2) < 1 - _SAME_PICTURE) & (12 * np.abs(errors).max(axis=2) < _LARGEST_CHANGE)
    return bool(is_same.any()) and _same_colours(*frames)


def _same_clip(own: Stretch, other: Stretch) -> bool:
    """Whether all of `own` occurs in order in the other file, and at least half of it inside `other`."""
    probes = own.analysis.frames(own.start, own.end)
    probes = probes[np.linspace(0, len(probes) - 1, _PROBES + 2)[1:-1].round().astype(int)]
    moments = probes["time"] - probes["time"][0]
    reach = int(moments[-1] * other.analysis.fps * 0.55)
    first = max(other.start - reach, 0)
    frames = other.analysis.frames(first, other.end + reach)
    times, period = frames["time"], 1 / other.analysis.fps
    # For each frame at which it could begin, the frames that the probes would then be.
    starts = times[times + moments[-1] <= times[-1] + period]
    matches = np.searchsorted(times, starts[:, None] + moments - period / 2).clip(max=len(times) - 1)
    if own.name == other.name and own[1:3] != other[1:3]:
        matches = matches[(first + matches[:, -1] < own.start) | (first + matches[:, 0] >= own.end)]
    if not len(matches):
        return False
    mine, theirs = _unit(probes["luma"]), _unit(frames["luma"])
    alike = (mine @ theirs.T)[np.arange(_PROBES), matches].mean(axis=1)
    best = matches[alike.argmax()]
    if alike.max() < _SAME_PICTURE or not _same_colours(probes, frames[best]):
        return False
    motions = [pictures - pictures.mean(axis=0) for pictures in (mine, theirs[best])]
    sizes = [float(np.sqrt(np.mean(np.sum(motion**2, axis=1)))) for motion in motions]
    if max(sizes) < _NO_MOTION:
        return bool(np.array_equal(probes["luma"], frames["luma"][best]))
    return bool(np.sum(motions[0] * motions[1]) / _PROBES > _SAME_MOTION * max(sizes) ** 2)
