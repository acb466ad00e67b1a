"""Which frames of a video make up a clip."""

import math
from typing import NamedTuple

import numpy as np

from reeltrain.data.config import DataConfig
from reeltrain.media import read
from reeltrain.media.source import MediaInfo, Source

_SNAP = 0.005  # 23.976 fps is taken for 24, rather than repeating one frame in a thousand
_ROUNDING = 1e-6
_TIMESTAMP_ROUNDING = 1e-3  # Matroska keeps whole milliseconds


class Window(NamedTuple):
    """`frames` frames, `step` source frames apart, from `offset` such steps after `first`, and before `end`."""

    first: int
    end: int
    step: float
    offset: int
    frames: int
    by_time: bool
    """Whether steps are stretches of time, which matters only when the source's rate varies."""

    def indices(self, source: Source, info: MediaInfo) -> list[int]:
        distances = (self.offset + np.arange(self.frames)) * self.step
        if self.by_time and info.fps is not None and not info.constant_rate:
            times = read.frame_times(source, info)
            moments = times[self.first] + distances / info.fps + _TIMESTAMP_ROUNDING
            showing = np.searchsorted(times, moments, side="right") - 1
        else:
            showing = self.first + np.floor(distances + _ROUNDING).astype(int)
        return np.minimum(showing, self.end - 1).tolist()


def source_step(config: DataConfig, info: MediaInfo, length: int, wanted: int) -> float:
    """Source frames per clip frame, for a range of `length` frames of which `wanted` are asked."""
    step = float(config.stride or 1)
    if config.fps is not None and info.fps is not None:
        step = info.fps / config.fps
        if abs(step - round(step)) <= _SNAP * step:
            step = float(round(step))
    return step if config.speed == 1 else step * min(max(length / (step * wanted), 1.0), config.speed)


def resampled_length(length: int, step: float) -> int:
    return max(math.ceil(length / step - _ROUNDING), 1)
