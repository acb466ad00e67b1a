"""When each frame of a video appears."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from reeltrain.media.content import open_content, signature
from reeltrain.media.decoder import DEEPEST_REORDERING, Decoder, no_frames, open_decoder
from reeltrain.media.source import Source


@dataclass(frozen=True, slots=True)
class Timeline:
    times: np.ndarray
    """Rising seconds, from 0."""
    repaired: bool
    """The file's timestamps repeat or jump back, so they cannot identify a frame."""


def from_stamps(stamps: Sequence[int | None], decoder: Decoder) -> Timeline:
    """The timeline of frames that left the decoder with these timestamps."""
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
    """Whether the timestamps all differ, and are no further out of order than B-frames can put them."""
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
