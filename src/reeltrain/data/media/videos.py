"""Reads video frames by number, without decoding all that comes before them.

A seek lands on a timestamp, so each frame after it is checked against its expected time. On a mismatch a slower
method takes over; the last one counts from the first frame.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import IO

import av
import numpy as np

from reeltrain.data.media.colour import Renderer, frame_notes
from reeltrain.data.media.content import open_content, signature
from reeltrain.data.media.decoder import DEEPEST_REORDERING, Decoder, ffmpeg_errors, no_frames, open_decoder
from reeltrain.data.media.source import (
    MAX_VIDEO_SIDE,
    MediaError,
    MediaInfo,
    Source,
    check_size,
    constant_rate,
    time_tolerance,
)


@dataclass(frozen=True, slots=True)
class Timeline:
    times: np.ndarray
    """Rising seconds, from 0."""
    repaired: bool
    """The file's timestamps repeat or jump back, so they cannot identify a frame."""


def from_stamps(stamps: Sequence[int | None], decoder: Decoder) -> Timeline:
    period = 1 / decoder.declared_rates[0]
    if None in stamps:  # a bare stream plays at the rate that it declares
        return Timeline(np.arange(len(stamps)) * period, repaired=False)
    ticks = np.array(stamps, np.float64)
    # A stream copied out of an AVI has the right timestamps, in decoding order.
    if _only_reordered(ticks):
        return Timeline((np.sort(ticks) - ticks.min()) * decoder.tick, repaired=False)
    steps = np.diff(ticks) * decoder.tick
    rising = steps > 0
    if not rising.all():
        usual = np.median(steps[rising]) if rising.any() else period
        # If the clock ends where it should, a stretch was mislabelled, as is common in MPEG program streams.
        steps[~rising | (abs(steps.sum() / usual - len(steps)) < 0.5)] = usual
    return Timeline(np.concatenate([[0], np.cumsum(steps)]), repaired=not rising.all())


def _only_reordered(ticks: np.ndarray) -> bool:
    """Whether the timestamps are distinct, and in order except for B-frames."""
    order = np.argsort(ticks, kind="stable")
    return bool(np.abs(order - np.arange(len(order))).max() <= DEEPEST_REORDERING and np.all(np.diff(ticks[order]) > 0))


def load_timeline(source: Source, expected_frames: int) -> Timeline:
    return _load(source, signature(source), expected_frames)


@lru_cache(maxsize=256)
def _load(source: Source, version: tuple[int, ...], expected_frames: int) -> Timeline:
    with open_content(source) as content:
        with open_decoder(source, content, draft=True) as decoder:
            first, _ = next(decoder.frames(), (None, None))
        if first is not None:
            with open_decoder(source, content) as decoder:
                stamps = [stamp for stamp in decoder.packet_stamps() if stamp >= first]
                # Packets need no decoding, but do not always match frames one for one.
                if stamps and len(stamps) == expected_frames and _only_reordered(np.array(stamps)):
                    return from_stamps(stamps, decoder)
        with open_decoder(source, content, draft=True) as decoder:
            decoded = [stamp for stamp, _ in decoder.frames()]
            if not decoded:
                raise no_frames(source)
            return from_stamps(decoded, decoder)


_WORTH_A_SEEK = 32
"""The fewest frames that are skipped by seeking, not by decoding."""
_WORTH_ANOTHER_SEEK = 300
"""The same between two wanted frames. It exceeds the usual key frame interval, so no seek goes back."""


def find_frames(
    source: Source,
    content: IO[bytes],
    info: MediaInfo,
    numbers: list[int],
    origin: int | None,
    declared_rates: list[float],
) -> Iterator[av.VideoFrame]:
    """Yields the frames with these rising numbers. `origin` is the first frame's timestamp."""
    wanted = numbers[::-1]  # a stack, so that each method carries on where the last gave up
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
    """Counts the wanted frames beyond the next gap that is worth a seek."""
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


Watcher = Callable[[Decoder, int | None, av.VideoFrame], None]
"""A callback for each frame and its timestamp."""


def probe_video(source: Source, content: IO[bytes], watch: Watcher | None = None) -> MediaInfo:
    with open_decoder(source, content, draft=watch is None) as decoder:
        stamps: list[int | None] = []
        sizes = set()
        for stamp, frame in decoder.frames():
            if not stamps:
                width, height = _shown_size(decoder, frame)
                notes = frame_notes(frame)
            if watch:
                watch(decoder, stamp, frame)
            stamps.append(stamp)
            sizes.add((frame.width, frame.height))
        if not stamps:
            raise no_frames(source)
        timeline = from_stamps(stamps, decoder)
        fps, constant = _rate(decoder, timeline, last_duration=(frame.duration or 0) * decoder.tick)
        if len(sizes) > 1:
            notes.append("The frame size changes; all frames are scaled to the shape of the first.")
        notes += _header_notes(decoder, timeline, fps)
    return MediaInfo(width, height, len(stamps), fps, constant, tuple(notes))


def glance_at_video(source: Source, content: IO[bytes]) -> MediaInfo:
    with open_decoder(source, content, draft=True) as decoder:
        for _, frame in decoder.frames():
            return MediaInfo(*_shown_size(decoder, frame), 1, None)
    raise no_frames(source)


def video_frames(
    source: Source,
    content: IO[bytes],
    info: MediaInfo,
    numbers: list[int],
    size: tuple[int, int],
    as_stored: bool = False,
) -> Iterator[np.ndarray]:
    with open_decoder(source, content) as decoder:
        origin, first = next(decoder.frames(), (None, None))
        if first is None:
            raise no_frames(source)
        renderer = Renderer(first, decoder.crop())
        declared_rates = decoder.declared_rates
    with ffmpeg_errors(source):
        for frame in find_frames(source, content, info, numbers, origin, declared_rates):
            yield (renderer.stored_rgba if as_stored else renderer.render)(frame, size)


def _shown_size(decoder: Decoder, frame: av.VideoFrame) -> tuple[int, int]:
    renderer = Renderer(frame, decoder.crop())
    height, width = renderer.visible_size(frame)
    width = max(1, round(width * (decoder.stream.sample_aspect_ratio or 1)))
    check_size(decoder.source, width, height, MAX_VIDEO_SIDE)
    renderer.render(frame, (64, 64))  # a pixel format that cannot be converted fails now, not during training
    return (height, width) if renderer.transposed else (width, height)


def _rate(decoder: Decoder, timeline: Timeline, last_duration: float) -> tuple[float | None, bool]:
    times = timeline.times
    if len(times) == 1:
        return None, True
    fps = constant_rate(times, decoder.tick, decoder.declared_rates)
    if fps is not None:
        # Repaired times are never called constant: that would let a reader seek by them.
        return fps, not timeline.repaired
    return len(times) / float(times[-1] + (last_duration if last_duration > 0 else times[-1] - times[-2])), False


def _header_notes(decoder: Decoder, timeline: Timeline, fps: float | None) -> list[str]:
    count, listed = len(timeline.times), decoder.stream.frames
    # With several streams, the container's duration may be the sound's.
    promised = (decoder.container.duration or 0) / av.time_base if len(decoder.container.streams) == 1 else 0
    notes = []
    if decoder.cut_short:
        notes.append(f"The file is cut short; its {count} whole frames are used.")
    if listed and listed != count:
        notes.append(f"The header lists {listed} frames, but {count} play.")
    elif fps and promised - (decoder.container.start_time or 0) / av.time_base > (count + 2) / fps + 0.1:
        notes.append(f"The header promises {promised:.1f} s, but {count / fps:.1f} s play.")
    if timeline.repaired:
        notes.append("Timestamps repeat or jump back, so each read decodes from the start. Re-encode it for speed.")
    return notes
