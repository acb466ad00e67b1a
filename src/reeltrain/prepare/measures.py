"""How blurred, bright and lively footage is."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reeltrain.data.media.source import Box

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


_LINES = 64
_GREYEST = 20  # levels above black: bars are grey in video whose range is tagged wrongly, and in analogue captures
_NOISE = 5
_SOFTNESS = 4  # pixels over which scaling and compression smear an edge
_SMALLEST_SHARE = 0.15
_AGREEMENT = 0.85


class Margin(NamedTuple):
    """One side of one frame, in pixels from that side."""

    dark: int
    """Up to the first line with anything on it."""
    edge: int
    """Up to the picture's straight edge, past any subtitle or logo; 0 if there is none."""


Margins = tuple[Margin, Margin, Margin, Margin]
"""Left, right, top and bottom."""


def find_margins(luma: np.ndarray, black: int) -> Margins:
    """`luma` is [H, W] in uint8, and `black` its level for black."""
    across, down = (np.ascontiguousarray(lines[:: max(len(lines) // _LINES, 1)]) for lines in (luma, luma.T))
    return _margin(across, black), _margin(across[:, ::-1], black), _margin(down, black), _margin(down[:, ::-1], black)


def _margin(lines: np.ndarray, black: int) -> Margin:
    """Of the side at which the `lines` begin."""
    level = int(np.sort(lines[:, 0])[len(lines) * 3 // 4])
    length = lines.shape[1]
    if level > black + _GREYEST or length < 4 * _SOFTNESS:
        return Margin(0, 0)
    lit = np.count_nonzero(lines > max(level, black) + _NOISE, axis=0)
    if not lit.any():
        return Margin(length, 0)
    lit = lit / max(lit.max(), len(lines) / 4)  # the other sides' bars shorten every line
    dark = int(np.argmax(lit > 0.05))
    depths = np.arange(1, length // 2)
    before = np.maximum(depths - _SOFTNESS, 0)
    is_edge = (lit[before] < 0.15) & (lit[depths] - lit[before] > 0.45) & (lit[depths + _SOFTNESS] > 0.45)
    # Subtitles may lie in the bar, but leave most of it black.
    is_edge &= (np.cumsum(lit)[before] < 0.12 * depths) & (np.maximum.accumulate(lit)[before] < 0.7)
    if not is_edge.any():
        return Margin(dark, 0)
    start = int(before[is_edge][-1])
    steps = np.diff(lines[:, start : start + 4 * _SOFTNESS].mean(axis=0) - level, prepend=0)
    steepest = int(steps[: 2 * _SOFTNESS].argmax())
    # Where the steepest rise ends, so that no half-dark line remains. The rim of a pool of light goes on rising.
    rest = int(np.argmin(np.append(steps[steepest + 1 :], 0) > 0.25 * steps[steepest]))
    return Margin(dark, start + steepest + rest if rest <= 1.5 * _SOFTNESS else 0)


def find_crop(own: Sequence[Margins], of_file: Sequence[Sequence[int]], width: int, height: int) -> Box | None:
    """What remains of a shot with these frames. Where it is too dark to show an edge, the file's other shots do."""
    depths = []
    for side in range(4):
        margins = [frame[side] for frame in own]
        for edges in (own_edges(own, side), own_edges(own, side ^ 1), of_file[side]):
            if depth := max((edge for edge in edges if margins and _fits(edge, margins)), default=0):
                break
        depths.append(depth)
    for side in range(4):  # a dark side is no bar of the file's if its twin is missing
        if of_file[side ^ 1] and not depths[side ^ 1] and not own_edges(own, side):
            depths[side] = 0
    left, right, top, bottom = depths
    if width - left - right < _SMALLEST_SHARE * width or height - top - bottom < _SMALLEST_SHARE * height:
        return None
    return Box(left, top, width - left - right, height - top - bottom) if any(depths) else None


def own_edges(frames: Sequence[Margins], side: int) -> list[int]:
    """The edge that stays in place, and the nearest to the side, since dark things may lie next to a bar."""
    edges = sorted(frame[side].edge for frame in frames if frame[side].edge)
    if not edges:
        return []
    usual = edges[len(edges) // 2]
    return [edges[0], usual] if usual - edges[0] <= _SOFTNESS else [edges[0]]


def _fits(edge: int, margins: Sequence[Margin]) -> bool:
    # Compression rings on the black side of an edge, for up to a block.
    fitting = sum(
        margin.edge >= edge - 2 if margin.edge else margin.dark >= max(edge - 2 * _SOFTNESS, edge / 2)
        for margin in margins
    )
    return fitting >= _AGREEMENT * len(margins)
