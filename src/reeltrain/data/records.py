"""A dataset's listing, before any media is opened."""

import gc
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

from reeltrain.data.media.source import Box, MediaInfo, Source


@dataclass(frozen=True, slots=True)
class Record:
    """A clip or a still, with its captions."""

    source: Source
    captions: tuple[str, ...] = ()
    label: str | None = None
    start_frame: int = 0
    end_frame: int | None = None
    """One past the last frame to use."""
    declared: MediaInfo | None = None
    """The size, length and frame rate, if the manifest gives them all."""
    extras: Mapping[str, Any] | None = None
    """Columns that conditionings read, such as reference images."""
    crop: Box | None = None
    columns: Mapping[str, Any] | None = None
    """The row's other cells, where a plug-in may read them."""
    is_prompt: bool = False
    """Whether there is no clip. `source` is then the first frame, or else a line of the file of prompts."""


@dataclass(frozen=True, slots=True)
class Skip:
    """A file or row that is left out. `reason` gives the cause and the remedy."""

    path: str
    reason: str


class Unusable(Exception):
    """Raised with the reason for a `Skip`."""


@dataclass(slots=True)
class Listing:
    """Everything found at one dataset path, in the same order on every file system."""

    layout: str
    records: list[Record] = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.records)

    def __bool__(self) -> bool:
        return True

    def keep(self, marks: Iterable[bool]) -> None:
        self.records = list(compress(self.records, marks))

    def extend(self, other: "Listing") -> None:
        self.records += other.records
        self.skipped += other.skipped
        self.notes += other.notes


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses the garbage collector, which would walk millions of acyclic records again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
