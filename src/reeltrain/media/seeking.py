"""Finding frames by number without decoding all that comes before them.

A seek lands on a timestamp, and callers ask for numbers. So every frame after a seek is checked against the time at
which it is expected. On any surprise a slower and surer way takes over; the last of them counts from the first frame.
"""

from collections.abc import Generator, Iterator
from typing import IO

import av
import numpy as np

from reeltrain.media.decoder import open_decoder
from reeltrain.media.rates import time_tolerance
from reeltrain.media.source import MediaError, MediaInfo, Source
from reeltrain.media.timeline import load_timeline

_WORTH_A_SEEK = 32
"""Fewer frames than this are decoded and dropped."""
_WORTH_ANOTHER_SEEK = 300
"""The same between two wanted frames. It exceeds the usual distance between key frames, so that no seek goes back."""


def find_frames(
    source: Source,
    content: IO[bytes],
    info: MediaInfo,
    numbers: list[int],
    origin: int | None,
    declared_rates: list[float],
) -> Iterator[av.VideoFrame]:
    """The frames with these rising numbers, as far as they exist. `origin` is the first frame's timestamp."""
    wanted = numbers[::-1]  # a stack, so that each way carries on where the last gave up
    if origin is not None and info.fps and wanted[0] >= _WORTH_A_SEEK:
        # A manifest's rate may be rounded or wrong, and the error adds up along the file.
        if info.constant_rate and any(abs(fps / info.fps - 1) * wanted[0] < 0.25 for fps in declared_rates):
            yield from _by_time(source, content, np.arange(wanted[0] + 1) / info.fps, origin, wanted)
        if wanted:
            timeline = load_timeline(source, info.frames)
            if wanted[0] >= len(timeline.times):
                return
            if not timeline.repaired:
                yield from _by_time(source, content, timeline.times, origin, wanted)
    if wanted:
        yield from _by_counting(source, content, wanted, until=0)


def _by_counting(source: Source, content: IO[bytes], wanted: list[int], until: int) -> Iterator[av.VideoFrame]:
    """Yield and pop wanted frames until only `until` are left, decoding from the start."""
    with open_decoder(source, content) as decoder:
        for number, (_, frame) in enumerate(decoder.frames()):
            if number == wanted[-1]:
                wanted.pop()
                yield frame
                if len(wanted) == until:
                    return


def _by_time(
    source: Source, content: IO[bytes], times: np.ndarray, origin: int, wanted: list[int]
) -> Iterator[av.VideoFrame]:
    """Yield and pop wanted frames for as long as the file agrees with `times`."""
    lead = 0
    while wanted:
        start, until = wanted[-1] - lead, _after_run(wanted)
        if start < _WORTH_A_SEEK:
            yield from _by_counting(source, content, wanted, until)
            late = False
        else:
            late = yield from _after_seek(source, content, times, origin, wanted, start, until)
        if len(wanted) > until and not late:
            return
        # Formats without an index land near the time, not on the key frame before it.
        lead = max(16, 4 * lead) if late else 0


def _after_run(wanted: list[int]) -> int:
    """How many wanted frames lie beyond the next gap that is worth a seek."""
    return next((i for i in reversed(range(1, len(wanted))) if wanted[i - 1] - wanted[i] > _WORTH_ANOTHER_SEEK), 0)


def _after_seek(
    source: Source, content: IO[bytes], times: np.ndarray, origin: int, wanted: list[int], start: int, until: int
) -> Generator[av.VideoFrame, None, bool]:
    """Seek to frame `start`, then yield and pop wanted frames. Return whether the seek landed too late for them."""
    try:
        with open_decoder(source, content) as decoder:
            # Some decoders learn from the start of the stream, such as which encoder's bugs to imitate.
            next(decoder.frames(), None)
            decoder.seek(origin + round(times[start] / decoder.tick))
            tolerance = 1.01 * time_tolerance(decoder.tick, (len(times) - 1) / times[-1])
            number: int | None = None
            for stamp, frame in decoder.frames():
                if stamp is None:
                    return False
                time = (stamp - origin) * decoder.tick
                if number is not None:
                    number += 1
                elif time > times[wanted[-1]] + tolerance:
                    return True
                elif frame.key_frame:
                    number = int(np.abs(times - time).argmin())
                else:
                    continue  # this frame may refer to others from before the seek
                if number > wanted[-1] or abs(times[number] - time) > tolerance:
                    return False
                if number == wanted[-1]:
                    wanted.pop()
                    yield frame
                    if len(wanted) == until:
                        return False
            return number is None
    except MediaError:
        return False  # if the fault is the file's and not the seek's, counting will meet it too and report it
