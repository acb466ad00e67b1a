"""From shots to clips of the model's length, each with its scores and any reason to leave it out."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

import numpy as np

from reeltrain.data.media.source import Box
from reeltrain.data.records import Record
from reeltrain.prepare.analysis import Analysis, Shot

_STILL = 0.001
"""The share of the picture that may change in a frame that counts as standing still."""
_FROZEN = 0.75


@dataclass(frozen=True)
class Settings:
    """A dataset remembers them, so that adding footage later takes no flags."""

    seconds: float = 81 / 16
    """The longest clip. The default is Wan's."""
    frames: int | None = None
    """In place of `seconds`, for a model that counts the source's frames."""
    min_seconds: float = 1.0
    max_blur: float = 5.0
    trigger: str = ""
    instruction: str = "general"


@dataclass
class Clip:
    record: Record
    analysis: Analysis
    start: int
    end: int
    crop: Box | None
    scores: dict[str, float]
    left_out: str = ""

    @property
    def is_still(self) -> bool:
        return self.analysis.info.frames == 1


def choose_clips(record: Record, analysis: Analysis, settings: Settings) -> Iterator[Clip]:
    times = analysis.times()
    for shot in analysis.shots:
        start, last = max(shot.start, record.start_frame), min(shot.end, record.end_frame or shot.end)
        first = start
        while start < last:
            # The first frame that is shown at or after that time, so that the model's last frame is inside.
            end = (
                start + settings.frames
                if settings.frames
                else int(times.searchsorted(times[start] + settings.seconds - 1e-6))
            )
            end = last if shot.is_blank else min(max(end, start + 1), last)
            yield _judged(record, analysis, shot._replace(start=start, end=end), start > first, times, settings)
            start = end


def _judged(
    record: Record, analysis: Analysis, part: Shot, is_rest: bool, times: np.ndarray, settings: Settings
) -> Clip:
    start, end = part.start, part.end
    frames, seconds = analysis.frames(start, min(end, start + 10_000)), float(times[end] - times[start])
    clip = Clip(record, analysis, start, end, record.crop or part.crop, {})
    if not clip.is_still:
        clip.scores = {"start_second": round(float(times[start]), 2), "seconds": round(seconds, 2)}
        clip.scores["motion"] = round(100 * min(float(frames["motion"].mean()), 1), 1)
    clip.scores["brightness"] = round(float(frames["luma"].mean()))
    if blurs := analysis.blur[bisect_left(analysis.blur, (start,)) : bisect_left(analysis.blur, (end,))]:
        clip.scores["blur"] = round(median(blur for _, blur in blurs), 1)
    is_whole = end - start == settings.frames or seconds >= settings.seconds - 1e-6
    if part.is_blank:
        clip.left_out = "black" if clip.scores["brightness"] < 128 else "white"
    elif not clip.is_still and not is_whole and seconds < settings.min_seconds - 1e-6:
        clip.left_out = "too short: the rest of a long shot" if is_rest else "too short"
    elif not clip.is_still and np.mean(frames["motion"] < _STILL) > _FROZEN:
        clip.left_out = "frozen"
    elif clip.scores.get("blur", 0) > settings.max_blur:
        clip.left_out = "blurred"
    return clip
