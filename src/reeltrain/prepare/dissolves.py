"""Dissolves: stretches that are a blend of the two unrelated frames at their ends.

A blend of unrelated pictures loses contrast along a parabola, to half in its middle, however the pictures move.
"""

from typing import NamedTuple

import numpy as np

from reeltrain.prepare.likeness import difference, lit_part

_LENGTHS = (3, 4, 5, 6, 8, 10, 12, 14, 17, 20, 24, 28, 33, 39, 46, 54, 64, 76)
"""In frames, at about 30 fps or less."""
# Points outside the stretch must be like its ends, or a part of a dissolve would fit as well as all of it.
_POINTS = np.array([-0.3, -0.15, 0.15, 0.3, 0.5, 0.7, 0.85, 1.15, 1.3])
_MIDDLE = slice(3, 6)
_MOST_ALIKE = 0.6
_WORST_PARABOLA = 0.3
_WEIGHT = 2.0
_GOOD_FIT, _FAIR_FIT = 0.8, 1.0
_UNRELATED = 0.5
_GAIN = 1.3
_SHORT = 4
"""Motion mimics a stretch of so few frames easily, so its misfit counts double."""


class _Fit(NamedTuple):
    misfit: float
    start: int
    end: int
    """The clean frames at its two ends."""


def find_dissolves(frames: np.ndarray) -> list[tuple[int, int]]:
    """In [T, 32, 32] with no cut: the first blended frame of each, and the first clean one after it."""
    rows, columns = lit_part(frames.max(axis=0))
    inner = frames[:, rows, columns]
    steps = inner[:, 2:, 1:-1] - inner[:, :-2, 1:-1] + inner[:, 1:-1, 2:] - inner[:, 1:-1, :-2]
    # Motion blur takes only the detail, and something plain that passes by mostly the tones.
    views = [steps.reshape(len(frames), -1), inner[:, ::2, ::2].reshape(len(frames), -1)]
    views[1] = views[1] - views[1].mean(axis=1, keepdims=True)
    energies = [np.einsum("td,td->t", view, view) + view.shape[1] / 4 for view in views]  # with a floor for noise
    fits = sorted(fit for length in _LENGTHS if length + 4 < len(frames) for fit in _fits(views, energies, length))

    def strength(fit: _Fit) -> float:
        return float(energies[0][fit.start] * energies[0][fit.end])

    found: list[_Fit] = []
    for fit in (fit for fit in fits if fit.misfit * (1 + _SHORT / (fit.end - fit.start)) < _GOOD_FIT):
        is_new = all(fit.end <= other.start or fit.start >= other.end for other in found)
        if is_new and difference(frames[fit.start], frames[fit.end]).overall > _UNRELATED:
            # Where a picture moves, a part fits better than the whole, but its ends have less contrast.
            for wider in sorted(fits, key=lambda fit: fit.end - fit.start):
                covers = wider.start <= fit.start + 1 and wider.end >= fit.end - 1
                if covers and strength(wider) > _GAIN * strength(fit):
                    fit = wider
            found.append(fit)
    # Its ends are faint, and hard to place.
    return [(max(start + 1 - (end - start + 5) // 8, 0), end + (end - start + 5) // 8) for _, start, end in found]


def _fits(views: list[np.ndarray], energies: list[np.ndarray], length: int) -> list[_Fit]:
    """The stretches of this length that may be dissolves."""
    count = len(energies[0])
    starts = np.arange(count - length)
    offsets = (_POINTS * length).round().astype(int)
    share = (offsets / length).clip(0, 1).astype(np.float32)
    points = starts[:, None] + offsets
    may_be = (points[:, 1] > 0) & (points[:, -2] < count - 1)
    parabola = np.zeros(len(starts))
    for view, energy in zip(views, energies, strict=True):
        first, last, found = energy[:-length, None], energy[length:, None], energy[points.clip(0, count - 1)]
        shared = np.einsum("td,td->t", view[:-length], view[length:])[:, None]
        expected = (1 - share) ** 2 * first + share**2 * last + 2 * share * (1 - share) * shared
        parabola += np.sqrt(np.mean(np.log(found / expected) ** 2, axis=1)) / len(views)
        if view is views[0]:
            may_be &= ((shared < _MOST_ALIKE * np.sqrt(first * last)) & (found[:, 4:5] < 0.4 * (first + last)))[:, 0]
    starts = starts[may_be & (parabola < _WORST_PARABOLA)]
    old, change = views[0][starts], views[0][starts + length] - views[0][starts]
    errors = views[0][points[starts, _MIDDLE]] - old[:, None] - share[_MIDDLE, None] * change[:, None]
    misfits = np.mean(errors**2, axis=(1, 2)) / np.mean(change**2, axis=1) + _WEIGHT * parabola[starts]
    pairs = zip(misfits.tolist(), starts.tolist(), strict=True)
    return [_Fit(misfit, start, start + length) for misfit, start in pairs if misfit < _FAIR_FIT]
