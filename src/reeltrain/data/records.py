"""What a dataset says, before any media is opened."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from reeltrain.data.media.source import Box, MediaInfo, Source


@dataclass(frozen=True, slots=True)
class Record:
    """A clip or still together with its captions, so that the two can never drift apart."""

    source: Source
    captions: tuple[str, ...] = ()
    label: str | None = None
    start_frame: int = 0
    end_frame: int | None = None
    """One past the last frame to use."""
    declared: MediaInfo | None = None
    """The manifest's own size, length and rate, where it gives all of them."""
    extras: Mapping[str, Any] | None = None
    """Columns that conditionings read, such as reference images."""
    crop: Box | None = None


@dataclass(frozen=True, slots=True)
class Skip:
    """A file or row that is left out. `reason` gives the cause and the remedy."""

    path: str
    reason: str


class Unusable(Exception):
    """Raised with the reason for a `Skip`."""


@dataclass(slots=True)
class Listing:
    """Everything found at one dataset path, in an order that depends on no file system."""

    layout: str
    records: list[Record] = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Records and items hold no cycles, yet it would walk a million of them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
