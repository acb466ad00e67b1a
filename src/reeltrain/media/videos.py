"""Video files."""

from collections.abc import Iterator
from typing import IO

import av
import numpy as np

from reeltrain.media.decoder import Decoder, ffmpeg_errors, no_frames, open_decoder
from reeltrain.media.limits import MAX_VIDEO_SIDE, check_size
from reeltrain.media.rates import constant_rate
from reeltrain.media.seeking import find_frames
from reeltrain.media.source import MediaInfo, Source
from reeltrain.media.timeline import Timeline, from_stamps
from reeltrain.media.video_pixels import Renderer, frame_notes


def probe_video(source: Source, content: IO[bytes]) -> MediaInfo:
    with open_decoder(source, content, draft=True) as decoder:
        stamps: list[int | None] = []
        sizes = set()
        for stamp, frame in decoder.frames():
            if not stamps:
                width, height = _shown_size(decoder, frame)
                notes = frame_notes(frame)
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


def video_frames(
    source: Source, content: IO[bytes], info: MediaInfo, numbers: list[int], size: tuple[int, int]
) -> Iterator[np.ndarray]:
    with open_decoder(source, content) as decoder:
        origin, first = next(decoder.frames(), (None, None))
        if first is None:
            raise no_frames(source)
        renderer = Renderer(first)
        declared_rates = decoder.declared_rates
    with ffmpeg_errors(source):
        for frame in find_frames(source, content, info, numbers, origin, declared_rates):
            yield renderer.render(frame, size)


def _shown_size(decoder: Decoder, frame: av.VideoFrame) -> tuple[int, int]:
    width = max(1, round(frame.width * (decoder.stream.sample_aspect_ratio or 1)))
    check_size(decoder.source, width, frame.height, MAX_VIDEO_SIDE)
    renderer = Renderer(frame)
    renderer.render(frame, (64, 64))  # a pixel format that cannot be converted fails now, not during training
    return (frame.height, width) if renderer.transposed else (width, frame.height)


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
