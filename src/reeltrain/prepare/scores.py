"""How blurred, bright and lively footage is."""

import numpy as np

MEASURES = np.dtype([("time", "<f8"), ("motion", "<f4"), ("luma", "u1", (16, 16)), ("chroma", "u1", (2, 4, 4))])
"""Of a frame: its second, the share of it that is changing, and a tiny copy by which it is recognised."""

_BLUR_SIDE = 256
"""Blur is measured as if the frame's shorter side had at most so many pixels, so that 4K is not held against it."""
_BLUR_LINES = 24
_REACH = 12
_FAINTEST_EDGE = 12
_INSET = 3


def edge_width(luma: np.ndarray) -> float | None:
    """The width of the sharpest edges in pixels, which is 2.5 times a Gaussian blur's sigma. None with no edges.

    Only the sharpest count, so a subject before a blurred background is sharp.
    """
    luma = luma[_INSET:-_INSET, _INSET:-_INSET]
    if min(luma.shape) < 2 * _REACH:
        return None
    scale = max(min(luma.shape) / _BLUR_SIDE, 1)
    heights, slopes = [], []
    for plane in (luma, luma.T):
        lines = plane[len(plane) // (2 * _BLUR_LINES) :: max(len(plane) // _BLUR_LINES, 1)]
        sums = np.cumsum(lines, axis=1, dtype=np.int32)
        bounds = np.arange(0, sums.shape[1] - 0.5, scale).round().astype(int)
        lines = np.diff(sums[:, bounds]) / np.diff(bounds).astype(np.float32)
        heights.append(np.abs(lines[:, _REACH:] - lines[:, :-_REACH]).ravel())
        slopes.append(np.abs(lines[:, 2:] - lines[:, :-2]).ravel() / 2)
    height, slope = _top(np.concatenate(heights), 0.005), _top(np.concatenate(slopes), 0.001)
    return height / slope if height > _FAINTEST_EDGE else None


def _top(values: np.ndarray, share: float) -> float:
    count = max(int(len(values) * share), 1)
    return float(np.partition(values, -count)[-count:].mean())


def measure(luma: np.ndarray, chroma: np.ndarray, part: tuple[float, ...], lag: int) -> np.ndarray:
    """Of consecutive thumbnails of one shot, inside `part`: its left, top, right and bottom as shares of the frame."""
    left, top, right, bottom = part
    measures = np.zeros(len(luma), MEASURES)
    for name, planes in (("luma", luma), ("chroma", chroma)):
        size, side = planes.shape[-1], MEASURES[name].shape[-1]
        measures[name] = (pooling(top, bottom, size, side) @ planes @ pooling(left, right, size, side).T).round()
    numbers, lag = np.arange(len(luma)), max(min(lag, len(luma) // 2), 1)
    others = luma[np.where(numbers >= lag, numbers - lag, numbers + lag).clip(max=len(luma) - 1)]
    noticeable = np.uint8(np.clip(0.12 * measures["luma"].std(), 2, 5))
    changes = np.maximum(luma, others) - np.minimum(luma, others) > noticeable
    measures["motion"] = np.count_nonzero(changes, axis=(1, 2)) / (luma[0].size * (right - left) * (bottom - top))
    return measures


def pooling(start: float, end: float, size: int, cells: int) -> np.ndarray:
    """The matrix [cells, size] that averages the stretch between these shares of `size` pixels into equal cells."""
    edges = np.linspace(start * size, end * size, cells + 1)
    pixels = np.arange(size)
    cover = (np.minimum(edges[1:, None], pixels + 1) - np.maximum(edges[:-1, None], pixels)).clip(0)
    return (cover / cover.sum(axis=1, keepdims=True)).astype(np.float32)
