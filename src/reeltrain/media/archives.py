"""Members of tar archives, read in place."""

import io
import lzma
import tarfile
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, cast

from reeltrain.errors import first_line
from reeltrain.media.access import Slice, fingerprint, open_regular, status
from reeltrain.media.source import MediaError, Source

MAX_TEXT_BYTES = 16 << 20
MAX_COMPRESSED_MEMBER_BYTES = 1 << 30

_DAMAGE = (tarfile.TarError, EOFError, OSError, ValueError, zlib.error, lzma.LZMAError)


@dataclass(slots=True)
class _Index:
    version: tuple[int, ...]
    spans: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The offset and size of each member's bytes."""
    compressed: bool = False
    damage: str | None = None


_indexes: dict[str, _Index] = {}
_locks: dict[str, threading.Lock] = {}


def list_members(archive: str) -> list[str]:
    """Names of the regular files, in the archive's order and without a leading `./`."""
    return list(_index(Source(archive)).spans)


def is_compressed(source: Source) -> bool:
    return _index(source).compressed


def read_member(source: Source, limit: int = MAX_TEXT_BYTES) -> bytes:
    """All the bytes of a small member, such as a caption."""
    with open_member(source, limit) as member:
        return member.readall()


@contextmanager
def open_member(source: Source, limit: int | None = None) -> Iterator[Slice]:
    index = _index(source)
    span = index.spans.get(_plain_name(source.member or ""))
    if span is None:
        raise MediaError(source, "The archive does not hold a file of this name. Correct the name.")
    start, size = span
    if limit is not None and size > limit:
        raise MediaError(source, f"The file has {size:,} bytes, over the limit of {limit:,}. Shorten or remove it.")
    with open_regular(source) as file:
        if index.compressed:
            yield Slice(io.BytesIO(_decompress(source, file, start, size)), 0, size)
        else:
            yield Slice(file, start, size)


def _decompress(source: Source, file: IO[bytes], start: int, size: int) -> bytes:
    # Decoders seek back and forth, and each step back would decompress the archive from its start again.
    if size > MAX_COMPRESSED_MEMBER_BYTES:
        raise MediaError(
            source,
            f"The file has {size:,} bytes, over the limit of {MAX_COMPRESSED_MEMBER_BYTES:,} in a compressed archive. "
            "Decompress the archive to a plain .tar.",
        )
    try:
        with tarfile.open(fileobj=file) as tar:
            stream = cast(IO[bytes], tar.fileobj)
            stream.seek(start)
            return stream.read(size)
    except _DAMAGE as error:
        raise MediaError(source, _damaged(error)) from error


def _index(source: Source) -> _Index:
    version = fingerprint(status(source))
    with _locks.setdefault(source.path, threading.Lock()):
        index = _indexes.get(source.path)
        if index is None or index.version != version:
            index = _indexes[source.path] = _read_index(source, version)
    if index.damage is not None:
        raise MediaError(source, index.damage)
    return index


def _read_index(source: Source, version: tuple[int, ...]) -> _Index:
    with open_regular(source) as file:
        try:
            with tarfile.open(fileobj=file, encoding="utf-8") as tar:
                spans = {_plain_name(m.name): (m.offset_data, m.size) for m in tar if m.isreg() and not m.issparse()}
                # tarfile takes a damaged header for the end, which would drop the remaining members in silence.
                stream = cast(IO[bytes], tar.fileobj)
                stream.seek(tar.offset)
                if any(stream.read(tarfile.BLOCKSIZE)):
                    raise tarfile.ReadError(f"bad header at byte {tar.offset:,}")
                return _Index(version, spans, compressed=stream is not file)
        except _DAMAGE as error:
            return _Index(version, damage=_damaged(error))


def _damaged(error: Exception) -> str:
    cause = first_line(error).rstrip(":")
    return f"The archive is cut short, damaged or not a tar file ({cause}). Copy or download it again."


def _plain_name(name: str) -> str:
    while name.startswith("./"):
        name = name[2:]
    return name
