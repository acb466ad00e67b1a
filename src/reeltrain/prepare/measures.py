"""Measures of frames: blur, brightness, motion and black bars.

A bar is a flat, dark margin that ends in a straight edge. A dark scene has no such edge, and is left alone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reeltrain.data.media.source import Box

MEASURES = np.dtype([("time", "<f8"), ("motion", "<f4"), ("luma", "u1", (16, 16)), ("chroma", "u1", (2, 4, 4))])
"""A frame's time, the share of it that changes, and a tiny copy for finding duplicates."""

_BLUR_SIDE = 256
"""Blur is measured with the shorter side scaled down to this, so that 4K is not penalised."""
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
    """Measures consecutive thumbnails of a shot, inside `part`: left, top, right and bottom as shares."""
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
    """Returns the matrix [cells, size] that average-pools the range between two shares of `size` pixels."""
    edges = np.linspace(start * size, end * size, cells + 1)
    pixels = np.arange(size)
    cover = (np.minimum(edges[1:, None], pixels + 1) - np.maximum(edges[:-1, None], pixels)).clip(0)
    return (cover / cover.sum(axis=1, keepdims=True)).astype(np.float32)


_LINES = 64
_GREYEST = 20  # levels above black: bars are grey in video whose range is tagged wrongly, and in analogue captures
_NOISE = 5
_FLAT = 2
_SOFTNESS = 4  # pixels over which scaling and compression smear an edge
_SMALLEST_SHARE = 0.15
_AGREEMENT = 0.85
_WIDEST_LONE_BAR = 0.25
_TEXT = 80  # levels above the bar


class Margin(NamedTuple):
    """One side's margin in one frame, in pixels."""

    dark: int
    """The distance to the first line that is not dark and flat."""
    edge: int
    """The distance to the picture's straight edge, past any subtitle or logo; 0 if there is none."""


Margins = tuple[Margin, Margin, Margin, Margin]
"""Left, right, top and bottom."""


def find_margins(luma: np.ndarray, black: int) -> Margins:
    """Measures the margins of uint8 `luma` [H, W], whose black level is `black`."""
    across, down = (np.ascontiguousarray(lines[:: max(len(lines) // _LINES, 1)]) for lines in (luma, luma.T))
    top, bottom = (_past_subtitles(lines, _margin(lines, black), black) for lines in (down, down[:, ::-1]))
    return _margin(across, black), _margin(across[:, ::-1], black), top, bottom


def _margin(lines: np.ndarray, black: int) -> Margin:
    level = int(np.sort(lines[:, 0])[len(lines) * 3 // 4])
    length = lines.shape[1]
    if level > black + _GREYEST or length < 4 * _SOFTNESS:
        return Margin(0, 0)
    lit = np.count_nonzero(lines > max(level, black) + _NOISE, axis=0)
    # A dark picture is not flat: it differs from its rim by more than the grain there.
    grain = min(_FLAT + 3 * float(np.abs(np.diff(lines[:, :_SOFTNESS].astype(np.int16))).mean()), _NOISE)
    is_uneven = np.abs(lines.clip(black).astype(np.int16) - max(level, black)) > grain
    uneven = np.count_nonzero(is_uneven, axis=0)
    dark = int(np.argmax(np.append(uneven > 0.05 * max(uneven.max(), len(lines) / 4), True)))
    lit = lit / max(lit.max(), len(lines) / 4)  # the other sides' bars shorten every line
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


def _past_subtitles(lines: np.ndarray, margin: Margin, black: int) -> Margin:
    """Finds a bar whose text is too much for `_margin`, or reaches into the picture, by the lines beside the text."""
    level = max(int(np.median(lines[:, 0])), black)
    if level > black + _GREYEST:
        return margin
    half = lines[:, : lines.shape[1] // 2]
    inside = np.flatnonzero((half > level + _NOISE).any(axis=1))
    if len(inside) < _LINES // 4:
        return margin
    lines, half = (each[inside[0] : inside[-1] + 1] for each in (lines, half))
    is_lit = half > level + _NOISE
    depths, flank = np.where(is_lit.any(axis=1), is_lit.argmax(axis=1), half.shape[1]), len(lines) // 10
    left, right = (int(np.sort(each)[-2]) for each in (depths[: flank + 1], depths[-flank - 1 :]))
    depth = min(left, right)
    is_clear = depths >= depth - 2 * _SOFTNESS
    if depth <= margin.edge + 4 * _SOFTNESS or is_clear.all() or depth + _SOFTNESS >= half.shape[1]:
        return margin
    bar = half[:, : depth - _SOFTNESS]
    is_text = np.mean(bar > level + _TEXT) > 0.2 * np.mean(bar > level + _NOISE) and np.mean(bar > level + _NOISE) < 0.4
    edge = _margin(lines[is_clear].repeat(_LINES // int(is_clear.sum()) + 1, axis=0), black).edge if is_text else 0
    return margin._replace(edge=edge) if abs(edge - depth) <= 2 * _SOFTNESS and edge else margin


def find_crop(own: Sequence[Margins], file_edges: Sequence[Sequence[int]], width: int, height: int) -> Box | None:
    """Returns a shot's crop from its frames' margins. A dark shot borrows edges from the file's other shots."""
    depths = []
    for side in range(4):
        margins = [frame[side] for frame in own]
        for edges in (steady_edges(own, side), steady_edges(own, side ^ 1), file_edges[side]):
            if depth := max((edge for edge in edges if margins and _fits(edge, margins)), default=0):
                break
        depths.append(depth)
    for side in range(4):  # the file's bars come in pairs, so a lone dark side is not one
        if file_edges[side ^ 1] and not depths[side ^ 1] and not steady_edges(own, side):
            depths[side] = 0
    for side, length in enumerate((width, width, height, height)):
        seen = sum(abs(frame[side].edge - depths[side]) <= _SOFTNESS for frame in own if frame[side].edge)
        if not depths[side ^ 1] and (2 * seen < len(own) or depths[side] > _WIDEST_LONE_BAR * length):
            depths[side] = 0  # more likely the dark half of a dark picture
    left, right, top, bottom = depths
    if width - left - right < _SMALLEST_SHARE * width or height - top - bottom < _SMALLEST_SHARE * height:
        return None
    return Box(left, top, width - left - right, height - top - bottom) if any(depths) else None


def steady_edges(frames: Sequence[Margins], side: int) -> list[int]:
    """Returns the outermost edge, since dark objects may touch a bar, and the median edge if it is close."""
    edges = sorted(frame[side].edge for frame in frames if frame[side].edge)
    if not edges:
        return []
    usual = edges[len(edges) // 2]
    return [edges[0], usual] if usual - edges[0] <= _SOFTNESS else [edges[0]]


def bar_edges(frames: Sequence[Margins], side: int) -> list[int]:
    """Returns the edges that all of a shot bears out, which the file's other shots may borrow."""
    return [edge for edge in steady_edges(frames, side) if _fits(edge, [frame[side] for frame in frames])]


def _fits(edge: int, margins: Sequence[Margin]) -> bool:
    # Compression rings on the black side of an edge, for up to a block.
    fitting = sum(
        margin.edge >= edge - 2 if margin.edge else margin.dark >= max(edge - 2 * _SOFTNESS, edge / 2)
        for margin in margins
    )
    return fitting >= _AGREEMENT * len(margins)
