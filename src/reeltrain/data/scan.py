"""Probes each file once, and detects files that later change or fail to decode."""

import errno
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from reeltrain.core.files import digest_of
from reeltrain.core.progress import progress
from reeltrain.core.threads import prefetch
from reeltrain.data.cache.folder import CacheFolder, Memo
from reeltrain.data.media import read
from reeltrain.data.media.read import DECODER_VERSION
from reeltrain.data.media.source import MediaError, MediaInfo, Source
from reeltrain.data.records import Record

if TYPE_CHECKING:  # World imports torch, which cutting a clip does not need
    from reeltrain.parallel.world import World


_MAX_WORKERS = 16
# A drive or a network causes these, not the file, so they are remembered only briefly.
_IO_ERRORS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EMFILE, errno.ENOMEM)
_IO_ERROR_SECONDS = 600


class Media(NamedTuple):
    info: MediaInfo
    digest: str
    stamp: int
    """Hash of the file's size and times at the scan."""


def dataset_memo(cache: CacheFolder, dataset: Path | str) -> Memo:
    return Memo(cache.memos / digest_of(str(dataset), DECODER_VERSION))


def remember(memo: Memo, source: Source, signature: tuple[int, ...], digest: str, info: MediaInfo) -> None:
    memo.put(str(source), signature, [digest, *astuple(info)])


def recall(memo: Memo, source: Source, signature: tuple[int, ...]) -> Media | None:
    if (known := memo.get(str(source), signature)) is None:
        return None
    digest, width, height, frames, fps, constant_rate, notes = known
    return Media(MediaInfo(width, height, frames, fps, constant_rate, tuple(notes)), digest, hash(signature))


Finding = Media | str
"""What a source holds, or why it is unusable."""


def scan(records: Iterable[Record], memo: Memo, *, trust_manifest: bool, world: "World") -> dict[Source, Finding]:
    """Probes the records' files, except those that are unchanged since an earlier scan."""
    findings: dict[Source, Finding] = {}
    unknown: dict[Source, tuple[int, ...]] = {}
    for record in records:
        source = record.source
        if source in findings or source in unknown:
            continue
        try:
            signature = read.signature(source)
        except MediaError as error:
            findings[source] = error.reason
            continue
        if trust_manifest and record.declared is not None:
            findings[source] = Media(record.declared, trusted_digest(str(source), signature), hash(signature))
        elif (known := recall(memo, source, signature)) is not None:
            findings[source] = known
        else:
            unknown[source] = signature
    if world.size > 1:
        findings |= _probe_all({source: unknown[source] for source in unknown if world.owns(str(source))}, memo)
        world.wait()
        memo.reload()
        for source, signature in unknown.items():
            if (known := recall(memo, source, signature)) is not None:
                findings[source] = known
    return findings | _probe_all({source: unknown[source] for source in unknown if source not in findings}, memo)


def trusted_digest(path: str, signature: tuple[int, ...]) -> str:
    """Hashes the path, size and mtime of a file whose content is not read."""
    return digest_of(path, signature[:2])


class SourceChanged(MediaError):
    pass


class Undecodable(MediaError):
    """A read failed in a file that passed the scan."""

    def __init__(self, error: MediaError, record: Record, media: Media) -> None:
        super().__init__(record.source, error.reason if error.source == record.source else str(error))
        self.record, self.media = record, media
        self.is_io_error = isinstance(error.__cause__, OSError) and error.__cause__.errno in _IO_ERRORS


@contextmanager
def reading(record: Record, info: MediaInfo, digest: str, stamp: int | None) -> Iterator[None]:
    """Guards a read that is cached under `digest`: raises if the file has changed since the scan."""
    if stamp is None:
        yield
        return
    source = record.source
    try:
        yield
        is_same = hash(read.signature(source)) == stamp or read.content_digest(source) == digest
    except MediaError as error:
        raise Undecodable(error, record, Media(info, digest, stamp)) from error
    if not is_same:
        raise SourceChanged(source, "It has changed since it was scanned. Wait until it is fully written.")


def remember_failure(memo: Memo, error: Undecodable, cut: str) -> None:
    """Makes later scans skip the file, until it, its manifest row or the `cut` changes."""
    until = time.time() + _IO_ERROR_SECONDS if error.is_io_error else None
    facts = [error.reason, [error.record.start_frame, error.record.end_frame], until]
    memo.put(f"failed {error.source}", _failure_signature(error.media, cut), facts)


def recall_failures(records: Iterable[Record], findings: dict[Source, Finding], memo: Memo, cut: str) -> None:
    for record in records:
        if (name := f"failed {record.source}") in memo and isinstance(media := findings[record.source], Media):
            reason, frames, until = memo.get(name, _failure_signature(media, cut)) or (None, None, None)
            if frames == [record.start_frame, record.end_frame] and (until is None or time.time() < until):
                findings[record.source] = str(reason)


def _failure_signature(media: Media, cut: str) -> list[int]:
    return [media.stamp, int(digest_of(astuple(media.info), cut)[:15], 16)]


def _probe_all(signatures: dict[Source, tuple[int, ...]], memo: Memo) -> dict[Source, Finding]:
    findings = {}
    workers = min(os.cpu_count() or 1, _MAX_WORKERS)
    with progress("Scanning", len(signatures)) as advance:
        for source, finding in zip(signatures, prefetch(_probe, signatures.items(), workers), strict=True):
            # Failures are not remembered, since a busy or unmounted drive does not change a file's signature.
            if isinstance(finding, Media):
                remember(memo, source, signatures[source], finding.digest, finding.info)
            findings[source] = finding
            advance()
    return findings


def _probe(signed: tuple[Source, tuple[int, ...]]) -> Finding:
    source, signature = signed
    try:
        return Media(read.probe(source), read.content_digest(source), hash(signature))
    except MediaError as error:
        return error.reason
