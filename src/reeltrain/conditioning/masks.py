"""Masks over pixels, [T, H, W], true where the clip is hidden. The kinds are those that EasyAnimate trains on."""

from collections.abc import Callable

import numpy as np

from reeltrain.interfaces.geometry import Shape

Painter = Callable[[np.ndarray, np.random.Generator], None]

_MOST_KEPT_FRAMES = 4


def draw_mask(kind: str, shape: Shape, rng: np.random.Generator) -> np.ndarray:
    mask = np.zeros(shape, bool)
    _PAINTERS[kind](mask, rng)
    return mask


def _between(low: int, high: int, rng: np.random.Generator) -> int:
    """From `low` to `high`, and at least 1, so that very small frames work too."""
    return int(rng.integers(max(low, 1), max(high, low, 1), endpoint=True))


def _rectangle(mask: np.ndarray, rng: np.random.Generator) -> None:
    spans = []
    for size in mask.shape[1:]:
        side = _between(size // 4, 3 * size // 4, rng)
        start = int(rng.integers(size)) - side // 2
        spans.append(slice(max(start, 0), start + side))
    mask[:, spans[0], spans[1]] = True


def _everything(mask: np.ndarray, rng: np.random.Generator) -> None:
    mask[:] = True


def _after_start(mask: np.ndarray, rng: np.random.Generator) -> None:
    mask[_between(1, min(_MOST_KEPT_FRAMES, len(mask) - 1), rng) :] = True


def _between_ends(mask: np.ndarray, rng: np.random.Generator) -> None:
    kept = _between(1, min(_MOST_KEPT_FRAMES, (len(mask) - 1) // 2), rng)
    mask[kept:-kept] = True


def _passing_rectangle(mask: np.ndarray, rng: np.random.Generator) -> None:
    middle = len(mask) // 2
    _rectangle(mask[rng.integers(middle) : rng.integers(middle, len(mask))], rng)


def _pixels(mask: np.ndarray, rng: np.random.Generator) -> None:
    mask[:] = rng.integers(2, size=mask.shape, dtype=bool)


def _boxes(mask: np.ndarray, rng: np.random.Generator) -> None:
    for frame in rng.permutation(len(mask))[: _between(1, len(mask) // 2, rng)]:
        height, width = (_between(1, size // 4, rng) for size in mask.shape[1:])
        top, left = rng.integers(mask.shape[1] - height + 1), rng.integers(mask.shape[2] - width + 1)
        mask[frame, top : top + height, left : left + width] = True


def _oval(mask: np.ndarray, rng: np.random.Generator, *, is_round: bool) -> None:
    short = min(mask.shape[1:])
    radii = [_between(short // 8, short // 4, rng) for _ in range(2)]
    rows, columns = (
        (np.arange(size) - rng.integers(size)) / (radii[0] if is_round else radius)
        for size, radius in zip(mask.shape[1:], radii, strict=True)
    )
    mask[:] = rows[:, None] ** 2 + columns**2 < 1


def _frames(mask: np.ndarray, rng: np.random.Generator) -> None:
    mask[rng.random(len(mask)) < 0.5] = True


_PAINTERS: dict[str, Painter] = {
    "rectangle": _rectangle,
    "everything": _everything,
    "after_start": _after_start,
    "between_ends": _between_ends,
    "passing_rectangle": _passing_rectangle,
    "pixels": _pixels,
    "boxes": _boxes,
    "ellipse": lambda mask, rng: _oval(mask, rng, is_round=False),
    "disc": lambda mask, rng: _oval(mask, rng, is_round=True),
    "frames": _frames,
}
