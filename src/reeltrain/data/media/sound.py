"""Reads a video's audio, aligned with its frames."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import chain
from typing import IO

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer
from av.stream import Disposition

from reeltrain.data.media.content import is_folder, open_content
from reeltrain.data.media.decoder import no_frames, open_decoder
from reeltrain.data.media.formats import image_format
from reeltrain.data.media.source import MediaError, MediaInfo, Source
from reeltrain.data.media.videos import load_timeline

_LEAD_SECONDS = 1.0  # a decoder needs the packets before the first that it gets right
_TAIL_SECONDS = 0.5  # and so do the filters, after the last
_SILENT = 1e-4  # of full scale: -80 dB
_INAUDIBLE_SPEED = 0.01
_REMEDY = "Copy the file again, re-encode it with ffmpeg, or set data.audio=false."


def has_sound(source: Source, info: MediaInfo) -> bool:
    """Whether the file has an audible track, and timestamps that tie it to the frames."""
    if info.fps is None or is_folder(source):
        return False
    with open_content(source) as content:
        if image_format(source, content):
            return False
        with open_decoder(source, content) as decoder:
            if (track := _track(decoder.container)) is None:
                return False
            levels = av.AudioResampler("fltp")
            frames = (
                part for frame in _frames(source, decoder.container, track, 0, 0) for part in levels.resample(frame)
            )
            is_audible = any(np.abs(frame.to_ndarray()).max(initial=0) > _SILENT for frame in frames)
    return is_audible and (info.constant_rate or not load_timeline(source, info.frames).repaired)


def read_sound(source: Source, start: float, seconds: float, rate: int, speed: float = 1.0) -> np.ndarray:
    """Stereo float32 [2, samples] of `seconds` from `start`, counted from the first frame. A gap is silence.

    Played `speed` times as fast, it keeps its pitch.
    """
    count = round(seconds / speed * rate)
    if abs(speed - 1) < _INAUDIBLE_SPEED:  # as from 23.976 fps to 24, where stretching would only add artefacts
        rate, speed = round(rate / speed), 1.0
    with open_content(source) as content:
        parts = _read(source, content, start, seconds, rate, speed, seek=True)
        if parts is None:
            parts = _read(source, content, start, seconds, rate, speed, seek=False)
    samples = np.concatenate(parts, axis=1)[:, :count] if parts else np.zeros((2, 0), np.float32)
    return np.pad(np.broadcast_to(samples, (2, samples.shape[1])), ((0, 0), (0, count - samples.shape[1])))


def _read(
    source: Source, content: IO[bytes], start: float, seconds: float, rate: int, speed: float, *, seek: bool
) -> list[np.ndarray] | None:
    """Reads the audio, or returns None if the seek landed too late."""
    with open_decoder(source, content, draft=True) as decoder:
        if (first := next(decoder.frames(), None)) is None:
            raise no_frames(source)
        begin = (first[0] or 0) * decoder.tick + start
    with open_decoder(source, content) as decoder:
        container = decoder.container
        if (track := _track(container)) is None:
            raise MediaError(source, f"Its sound is gone. {_REMEDY}")
        if seek := seek and start > 2 * _LEAD_SECONDS:
            container.seek(round((begin - _LEAD_SECONDS) * av.time_base))
        frames = _frames(source, container, track, begin, begin + seconds)
        head = next(frames, None)
        if seek and (head is None or _time(head) > begin - _LEAD_SECONDS / 2):
            return None
        wanted = _between(chain([head], frames), begin, begin + seconds + _TAIL_SECONDS) if head else ()
        return list(_converted(source, wanted, rate, speed))


def _track(container: InputContainer) -> AudioStream | None:
    tracks = [track for track in container.streams.audio if track.codec_context is not None]
    return min(tracks, key=lambda track: not track.disposition & Disposition.default, default=None)


def _frames(
    source: Source, container: InputContainer, track: AudioStream, begin: float, end: float
) -> Iterator[av.AudioFrame]:
    """Yields audio frames. Damage is normal after a seek, so it is refused only from `begin` to `end`."""
    damaged, has_decoded = None, False
    packets = container.demux(track)
    while True:
        try:
            packet = next(packets, None)
        except av.InvalidDataError:  # the file is cut short
            return
        if packet is None:
            return
        try:
            frames = packet.decode()
        except av.FFmpegError:
            time = None if packet.pts is None else float(packet.pts * packet.time_base)
            damaged = time if has_decoded and time is not None and begin <= time < end else damaged
            continue
        if frames and damaged is not None:
            raise MediaError(source, f"The sound is damaged at {damaged:.1f} s. {_REMEDY}")
        has_decoded = has_decoded or bool(frames)
        yield from frames


def _time(frame: av.AudioFrame) -> float:
    return float((frame.pts or 0) * (frame.time_base or 0))


def _between(frames: Iterable[av.AudioFrame], begin: float, end: float) -> Iterator[av.AudioFrame]:
    """Yields the frames in this range, restamped in samples from `begin`."""
    time = 0.0
    for frame in frames:
        time = time if frame.pts is None else _time(frame)
        if time >= end:
            return
        frame.pts, frame.time_base = round((time - begin) * frame.sample_rate), Fraction(1, frame.sample_rate)
        time += frame.samples / frame.sample_rate
        if time > begin:
            yield frame


def _converted(source: Source, frames: Iterable[av.AudioFrame], rate: int, speed: float) -> Iterator[np.ndarray]:
    if (first := next(frames := iter(frames), None)) is None:
        return
    graph = av.filter.Graph()
    graph.threads = 1
    # FFmpeg would spread a mono track over both sides 3 dB quieter.
    layout = "mono" if first.layout.nb_channels == 1 else "stereo"
    graph.link_nodes(
        graph.add_abuffer(
            sample_rate=first.sample_rate, format=first.format.name, layout=first.layout.name, time_base=first.time_base
        ),
        # It trims or pads the start to time 0, and fills what the timestamps skip.
        graph.add("aresample", f"{rate}:ochl={layout}:async=1:min_hard_comp=0.01:first_pts=0:rematrix_maxval=1"),
        *([graph.add("atempo", str(speed))] if speed != 1 else []),
        graph.add("aformat", "sample_fmts=fltp"),
        graph.add("abuffersink"),
    ).configure()
    for frame in chain([first], frames, [None]):
        if frame and (frame.sample_rate, frame.layout.name) != (first.sample_rate, first.layout.name):
            raise MediaError(source, f"The sound changes its rate or its channels. {_REMEDY}")
        graph.push(frame)
        try:
            while True:
                yield graph.pull().to_ndarray()
        except (av.BlockingIOError, av.EOFError):
            continue
