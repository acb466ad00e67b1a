"""How much two thumbnails differ once motion and lighting are allowed for."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_REACH = 4
_BLOCK = 8
_UNLIT = 3
_NOISE = 2.0


class Difference(NamedTuple):
    overall: float
    """What motion leaves unexplained, as a share of the pictures' contrast: 0 for the same, over 0.3 if unrelated."""
    local: float
    """The same in the part that differs most."""


def halved(pixels: np.ndarray) -> np.ndarray:
    """[..., H, W] in uint8 to [..., H / 2, W / 2] in float32."""
    rows = pixels[..., ::2, :].astype(np.uint16) + pixels[..., 1::2, :]
    return (rows[..., ::2] + rows[..., 1::2]) * np.float32(0.25)


def lit_part(brightest: np.ndarray) -> tuple[slice, slice]:
    """The rows and columns inside any black bars, which would make any two pictures look alike."""
    lit, spans = brightest > _UNLIT, []
    for lines in (lit.max(axis=1), lit.max(axis=0)):
        first, end = int(lines.argmax()), len(lines) - int(lines[::-1].argmax())
        # A bar's edge falls inside a pixel.
        spans.append(slice(first + (first > 0), end - (end < len(lines))) if end - first >= _BLOCK + 2 else slice(None))
    return spans[0], spans[1]


def difference(first: np.ndarray, second: np.ndarray) -> Difference:
    """Of two [32, 32] in float32. Each block of one is matched with the best of its shifts in the other."""
    inner = lit_part(np.maximum(first, second))
    first, second = _standardised(first[inner]), _standardised(second[inner])
    height, width = first.shape
    rows, columns = (np.arange(side) * (side // _BLOCK) // side for side in first.shape)
    by_row, by_column = (_averaging(blocks) for blocks in (rows, columns))
    shifted = sliding_window_view(_padded(second), (height, width)).reshape(-1, height, width)
    errors = (by_row @ np.abs(shifted - first) @ by_column.T).min(axis=0)
    return Difference(float(errors.mean()), float(errors.max()))


def _standardised(frame: np.ndarray) -> np.ndarray:
    centred = frame - frame.mean()
    return centred / (np.abs(centred).mean() + _NOISE)


def _averaging(blocks: np.ndarray) -> np.ndarray:
    members = (blocks == np.arange(blocks[-1] + 1)[:, None]).astype(np.float32)
    return members / members.sum(axis=1, keepdims=True)


def _padded(frame: np.ndarray) -> np.ndarray:
    rows, columns = (np.arange(-_REACH, side + _REACH).clip(0, side - 1) for side in frame.shape)
    return frame[rows][:, columns]
