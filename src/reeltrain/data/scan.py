"""Finding out what each file holds, once."""

import logging
import os
from collections.abc import Iterable
from dataclasses import astuple
from typing import Any, NamedTuple

from reeltrain.cache.memo import Memo
from reeltrain.data.records import Record
from reeltrain.files import digest_of
from reeltrain.media import read
from reeltrain.media.source import MediaError, MediaInfo, Source
from reeltrain.parallel.world import ALONE, World
from reeltrain.progress import progress
from reeltrain.threads import prefetch

logger = logging.getLogger(__name__)

_MOST_WORKERS = 16


class Media(NamedTuple):
    info: MediaInfo
    digest: str


Finding = Media | str
"""What a source holds, or the reason why it cannot be used."""


def scan(records: Iterable[Record], memo: Memo, *, trust_manifest: bool, world: World = ALONE) -> dict[Source, Finding]:
    """A file that has not changed since it was last scanned is not opened."""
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
        known = memo.get(str(source), signature)
        if trust_manifest and record.declared is not None and not isinstance(known, str):
            findings[source] = Media(record.declared, digest_of(str(source), signature[:2]))
        elif known is not None:
            findings[source] = _finding(known)
        else:
            unknown[source] = signature
    if world.size > 1:
        findings |= _probe_all({source: unknown[source] for source in unknown if world.owns(str(source))}, memo)
        world.wait()
        memo.reload()
        for source, signature in unknown.items():
            if (known := memo.get(str(source), signature)) is not None:
                findings[source] = _finding(known)
    return findings | _probe_all({source: unknown[source] for source in unknown if source not in findings}, memo)


def remember_failure(memo: Memo, error: MediaError) -> None:
    """Make later scans skip a file that passed this one, but then did not decode."""
    if os.path.exists(error.source.path):
        memo.put(str(error.source), read.signature(error.source), error.reason)


def _probe_all(signatures: dict[Source, tuple[int, ...]], memo: Memo) -> dict[Source, Finding]:
    findings = {}
    workers = min(os.cpu_count() or 1, _MOST_WORKERS)
    with progress("Scanning", len(signatures)) as advance:
        for source, finding in zip(signatures, prefetch(_probe, signatures, workers), strict=True):
            # Failures are not remembered, since a busy or unmounted drive does not change a file's signature.
            if isinstance(finding, Media):
                memo.put(str(source), signatures[source], [finding.digest, *astuple(finding.info)])
            findings[source] = finding
            advance()
    return findings


def _probe(source: Source) -> Finding:
    try:
        return Media(read.probe(source), read.content_digest(source))
    except MediaError as error:
        return error.reason


def _finding(known: Any) -> Finding:
    if isinstance(known, str):
        return known
    digest, width, height, frames, fps, constant_rate, notes = known
    return Media(MediaInfo(width, height, frames, fps, constant_rate, tuple(notes)), digest)
