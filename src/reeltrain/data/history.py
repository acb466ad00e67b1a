"""What a run recorded about its data, so that it resumes on the same items."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import xxhash

from reeltrain.core.errors import is_url
from reeltrain.data.cache.folder import Memo
from reeltrain.data.config import DataConfig
from reeltrain.data.media import read
from reeltrain.data.media.content import is_folder, open_content
from reeltrain.data.media.source import Source
from reeltrain.data.remote import base_of
from reeltrain.data.scan import Finding, Media, trusted_digest

_SAMPLE_BYTES = 16 << 10


class Earlier(NamedTuple):
    """A file as the run recorded it."""

    path: str
    digest: str
    sample: str | None


@dataclass(frozen=True)
class History:
    """A run's record of its data. Files are named by `Places`, so the data may move."""

    files: Mapping[str, Earlier] = field(default_factory=dict)
    """The files by place, needed only with `trust_manifest`."""
    left_out: frozenset[str] = frozenset()
    """Files that the run skipped, and must keep skipping to resume exactly."""
    held_out: frozenset[str] = frozenset()
    """The digests of the held-out videos."""
    is_exact: bool = False
    """Whether the run must keep its items, and so ignores the undecodable files that other runs have since found."""


class Places:
    """Names a file by the number of its dataset and its path below that dataset's folder."""

    def __init__(self, config: DataConfig) -> None:
        self._roots = [
            (number, f"{folder}/" if is_url(str(folder)) else os.path.join(folder, ""))
            for number, part in enumerate(config.datasets)
            if part.path is not None
            for base in [base_of(str(part.path))]
            for folder in filter(None, (part.root, base, os.path.dirname(base)))
        ]
        self._roots.sort(key=lambda pair: -len(pair[1]))

    def of(self, path: str) -> str:
        return next(
            (f"{n}:{Path(path[len(root) :]).as_posix()}" for n, root in self._roots if path.startswith(root)), path
        )


def sample_digest(source: Source, memo: Memo) -> str:
    """Hashes a file's size, start, middle and end, to recognise a copy without reading all of it."""
    name, signature = f"sample {source}", read.signature(source)
    if (digest := memo.get(name, signature)) is not None:
        return digest
    if is_folder(source):
        digest = read.content_digest(source)
    else:
        with open_content(source) as content:
            size = content.seek(0, os.SEEK_END)
            parts = xxhash.xxh3_128(str(size).encode())
            for start in (0, size // 2 - _SAMPLE_BYTES // 2, size - _SAMPLE_BYTES):
                content.seek(max(start, 0))
                parts.update(content.read(_SAMPLE_BYTES))
        digest = parts.hexdigest()
    memo.put(name, signature, digest)
    return digest


def recognise_moved(findings: dict[Source, Finding], history: History, places: Places, memo: Memo) -> None:
    """Gives moved files their old digests. A trusted file's digest depends on its path, and seeds its crops."""
    for source, found in findings.items():
        earlier = history.files.get(places.of(str(source)))
        if earlier is None or not isinstance(found, Media) or found.digest == earlier.digest:
            continue
        kept_its_date = trusted_digest(earlier.path, read.signature(source)) == earlier.digest
        if kept_its_date or (earlier.sample and earlier.sample == sample_digest(source, memo)):
            findings[source] = found._replace(digest=earlier.digest)
