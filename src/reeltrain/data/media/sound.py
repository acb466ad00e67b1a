"""Reads a video's audio, aligned with its frames."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from functools import cache, lru_cache
from itertools import chain, groupby
from typing import IO, NamedTuple, cast

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer

from reeltrain.data.media.content import is_folder, open_content, signature
from reeltrain.data.media.decoder import no_frames, open_decoder
from reeltrain.data.media.formats import image_format
from reeltrain.data.media.source import MediaError, MediaInfo, Source
from reeltrain.data.media.tracks import Tracks, choose_tracks, list_tracks, stereo_gains
from reeltrain.data.media.videos import load_timeline

_LEAD_SECONDS = 1.0  # a decoder needs the packets before the first that it gets right
_TAIL_SECONDS = 0.5  # and so do the filters, after the last
_SILENT = 1e-4  # of full scale: -80 dB
_INAUDIBLE_SPEED = 0.01
_REMEDY = "Copy the file again, re-encode it with ffmpeg, or set data.audio=false."


class Soundscape(NamedTuple):
    """What a file's audio tracks hold."""

    is_audible: bool = False
    tracks: Tracks = ()
    damage: tuple[float, ...] = ()
    """The times of the packets that do not decode, in seconds from the first frame."""


def has_sound(source: Source, info: MediaInfo) -> bool:
    return inspect_sound(source, info).is_audible


def inspect_sound(source: Source, info: MediaInfo, *, default_only: bool = False) -> Soundscape:
    """Decodes the sound. It counts as audible only if timestamps tie it to the frames."""
    if info.fps is None or is_folder(source):
        return Soundscape()
    found = _inspect(source, signature(source), default_only)
    is_in_step = found.is_audible and (info.constant_rate or not load_timeline(source, info.frames).repaired)
    return found if is_in_step else Soundscape()


@lru_cache(maxsize=256)
def _inspect(source: Source, version: tuple[int, ...], default_only: bool) -> Soundscape:
    with open_content(source) as content:
        if image_format(source, content):
            return Soundscape()
        with open_decoder(source, content) as decoder:
            tracks = list_tracks(decoder.container)[: 1 if default_only else None]
        heard = cache(lambda index: _hear(source, content, index))
        chosen = choose_tracks(tracks, lambda index: heard(index)[0])
        if not chosen:
            return Soundscape()
        times = [time for index, _ in chosen for time in heard(index)[1]]
        origin = _origin(source, content) if times else 0
    is_default = chosen == ((tracks[0].number, ""),)
    return Soundscape(True, () if is_default else chosen, tuple(sorted(time - origin for time in times)))


def _hear(source: Source, content: IO[bytes], index: int) -> tuple[bool, list[float]]:
    """Returns whether a track is audible, and the times of its damage."""
    is_audible, damage = False, list[float]()
    with open_decoder(source, content) as decoder:
        for _, run in groupby(_frames(decoder.container, index, damage.append), _format):
            first, levels = next(run), av.AudioResampler("fltp")
            for frame in chain([first], run):
                is_audible = is_audible or any(
                    np.abs(part.to_ndarray()).max(initial=0) > _SILENT for part in levels.resample(frame)
                )
            if is_audible:
                _graph(first, first.sample_rate, 1.0)  # channels that cannot be mixed fail now, not during training
    return is_audible, damage


def damaged_at(seconds: float) -> str:
    return f"The sound is damaged at {seconds:.1f} s. {_REMEDY}"


def read_sound(
    source: Source, start: float, seconds: float, rate: int, speed: float = 1.0, tracks: Tracks | None = None
) -> np.ndarray:
    """Stereo float32 [2, samples] of `seconds` from `start`, counted from the first frame. A gap is silence.

    Played `speed` times as fast, it keeps its pitch. `tracks` are those of `inspect_sound`, if they are known.
    """
    count = round(seconds / speed * rate)
    if abs(speed - 1) < _INAUDIBLE_SPEED:  # as from 23.976 fps to 24, where stretching would only add artefacts
        rate, speed = round(rate / speed), 1.0
    if tracks is None:
        tracks = _inspect(source, signature(source), False).tracks
    mixed = np.zeros((2, count), np.float32)
    indices: Sequence[int | None] = [index for index, _ in tracks] if tracks else (None,)
    with open_content(source) as content:
        for index, gains in zip(indices, stereo_gains(tracks), strict=True):
            runs = _read(source, content, index, start, seconds, rate, speed, seek=True)
            if runs is None:
                runs = _read(source, content, index, start, seconds, rate, speed, seek=False)
            for run in runs or ():
                mixed[:, : run.shape[1]] += gains * run[:, :count]
    return mixed


def _origin(source: Source, content: IO[bytes]) -> float:
    """Returns the first frame's time on the file's clock."""
    with open_decoder(source, content, draft=True) as decoder:
        if (first := next(decoder.frames(), None)) is None:
            raise no_frames(source)
        return (first[0] or 0) * decoder.tick


def _read(
    source: Source,
    content: IO[bytes],
    index: int | None,
    start: float,
    seconds: float,
    rate: int,
    speed: float,
    *,
    seek: bool,
) -> list[np.ndarray] | None:
    """Reads a track, or returns None if the seek landed too late.

    Each run of one format, such as stereo before 5.1, comes apart, with silence before it.
    """
    begin = _origin(source, content) + start

    def refuse(time: float) -> None:
        if begin <= time < begin + seconds:  # damage is normal just after a seek
            raise MediaError(source, damaged_at(time))

    with open_decoder(source, content) as decoder:
        container = decoder.container
        if not (tracks := [track.number for track in list_tracks(container) if index in (None, track.number)]):
            raise MediaError(source, f"Its sound is gone. {_REMEDY}")
        if seek := seek and start > 2 * _LEAD_SECONDS:
            container.seek(round((begin - _LEAD_SECONDS) * av.time_base))
        frames = _frames(container, tracks[0], refuse)
        head = next(frames, None)
        if seek and (head is None or _time(head) > begin - _LEAD_SECONDS / 2):
            return None
        wanted = _between(chain([head], frames), begin, begin + seconds + _TAIL_SECONDS) if head else ()
        runs = (list(_converted(run, rate, speed)) for _, run in groupby(wanted, _format))
        return [np.concatenate(parts, axis=1) for parts in runs if parts]


def _frames(container: InputContainer, index: int, on_damage: Callable[[float], None]) -> Iterator[av.AudioFrame]:
    """Yields a track's frames, and reports the time of each bad packet that lies between good ones."""
    damaged, has_decoded = list[float](), False
    packets = container.demux(cast(AudioStream, container.streams[index]))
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
            if has_decoded and packet.pts is not None:
                damaged.append(float(packet.pts * packet.time_base))
            continue
        while frames and damaged:
            on_damage(damaged.pop(0))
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


def _format(frame: av.AudioFrame) -> tuple[int, str, str]:
    return frame.sample_rate, frame.layout.name, frame.format.name


def _graph(first: av.AudioFrame, rate: int, speed: float) -> av.filter.Graph:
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
    return graph


def _converted(frames: Iterator[av.AudioFrame], rate: int, speed: float) -> Iterator[np.ndarray]:
    graph = _graph(first := next(frames), rate, speed)
    for frame in chain([first], frames, [None]):
        graph.push(frame)
        try:
            while True:
                yield graph.pull().to_ndarray()
        except (av.BlockingIOError, av.EOFError):
            continue
