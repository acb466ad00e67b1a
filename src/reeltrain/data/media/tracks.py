"""Chooses the audio tracks that hold a file's sound. Cameras and editors often write a mono track for each channel."""

from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import numpy as np
from av.container import InputContainer
from av.stream import Disposition

Tracks = tuple[tuple[int, str], ...]
"""Stream numbers, each with its channel's name, or "" for a track that is whole. None at all means the default one."""

_ALTERNATIVE = Disposition.comment | Disposition.dub | Disposition.visual_impaired | Disposition.hearing_impaired
_SIDE = 0.5**0.5  # FFmpeg's downmix, which follows ITU-R BS.775
_GAINS = {"": (1.0, 1.0), "FC": (_SIDE, _SIDE), "BC": (0.5, 0.5), "LFE": (0.0, 0.0)}
_GAINS |= dict.fromkeys(("FL", "FLC", "DL"), (1.0, 0.0)) | dict.fromkeys(("FR", "FRC", "DR"), (0.0, 1.0))
_GAINS |= dict.fromkeys(("BL", "SL"), (_SIDE, 0.0)) | dict.fromkeys(("BR", "SR"), (0.0, _SIDE))


class Track(NamedTuple):
    number: int
    channel: str | None
    """A mono track's channel, which is "FC" if it has no label. None if there are several."""
    programme: tuple[str, int]
    """The language and the purpose. Only tracks with the same ones play together."""


def list_tracks(container: InputContainer) -> list[Track]:
    """Returns the tracks that can be decoded, the default one first."""
    streams = [stream for stream in container.streams.audio if stream.codec_context is not None]
    tracks = []
    for stream in sorted(streams, key=lambda stream: not stream.disposition & Disposition.default):
        names = [channel.name if channel.name in _GAINS else "FC" for channel in stream.layout.channels]
        programme = stream.language or "und", (stream.disposition & _ALTERNATIVE).value
        tracks.append(Track(stream.index, names[0] if len(names) == 1 else None, programme))
    return tracks


def choose_tracks(tracks: list[Track], is_audible: Callable[[int], bool]) -> Tracks:
    """Returns the first audible track, with the mono tracks that are its other channels. Silence gives none."""
    first = next((track for track in tracks if is_audible(track.number)), None)
    if first is None:
        return ()
    monos = sorted(track for track in tracks if first.channel and track.channel and track.programme == first.programme)
    labelled = {track.channel or "": track.number for track in reversed(monos)}
    if len(labelled) > 1 and first.number in labelled.values():
        return tuple(sorted((number, channel) for channel, number in labelled.items()))
    pair = list(islice((track.number for track in monos if is_audible(track.number)), 2))
    return tuple(zip(pair, ("FL", "FR"), strict=True)) if len(pair) == 2 else ((first.number, ""),)


def stereo_gains(tracks: Tracks) -> np.ndarray:
    """Returns each track's gain on the two sides, as [tracks, 2, 1], scaled so that the mix cannot clip."""
    gains = np.array([_GAINS[channel] for _, channel in tracks] or [_GAINS[""]], np.float32)
    return (gains / max(gains.sum(0).max(), 1))[..., None]
