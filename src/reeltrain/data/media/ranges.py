"""The bytes of a source that is read by range: a clip in an indexed shard, or a file behind a URL."""

import io
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from functools import partial
from typing import IO, Any

import xxhash

from reeltrain.core.errors import is_url
from reeltrain.core.storage import StorageError
from reeltrain.data import remote
from reeltrain.data.media.source import MediaError, Source, Span

_KEPT_BYTES = 256 << 20
_LARGEST_WHOLE = 128 << 20
"""Of a larger file, only the parts that the decoder asks for are fetched."""
_BLOCK_BYTES = 4 << 20


class Slice(io.RawIOBase):
    """A byte range of a file. It has no name from which a decoder could guess a format."""

    def __init__(self, read: Callable[[int, int], bytes], start: int, size: int) -> None:
        """`read` takes an offset and a count."""
        self.size = size
        self._read = read
        self._start = start
        self._position = 0

    @classmethod
    def of(cls, file: IO[bytes], start: int, size: int) -> "Slice":
        def read(offset: int, count: int) -> bytes:
            file.seek(offset)
            return file.read(count)

        return cls(read, start, size)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}[whence]
        self._position = max(0, origin + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self.size - self._position)
        if count <= 0:
            return 0
        data = self._read(self._start + self._position, count)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class _Recent:
    """The latest reads, since a clip is opened several times to decode it, and is fetched ahead of that."""

    def __init__(self) -> None:
        self._kept: OrderedDict[object, tuple[Any, int]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()
        self._fetching: dict[object, threading.Lock] = {}

    def get(self, key: object, fetch: Callable[[], Any], size: Callable[[Any], int] = len) -> Any:
        with self._fetching.setdefault(key, threading.Lock()):
            with self._lock:
                kept = self._kept.get(key)
            try:
                kept = kept or (value := fetch(), size(value))
                with self._lock:
                    self._bytes += kept[1] * (key not in self._kept)
                    self._kept[key] = kept
                    self._kept.move_to_end(key)
                    while self._bytes > _KEPT_BYTES and len(self._kept) > 1:
                        self._bytes -= self._kept.popitem(last=False)[1][1]
            finally:
                self._fetching.pop(key, None)
        return kept[0]


_recent = _Recent()


def is_ranged(source: Source) -> bool:
    return source.span is not None or is_url(source.path)


def listed(source: Source) -> remote.Stored:
    try:
        return remote.as_listed(source.path)
    except FileNotFoundError:
        raise MediaError(source, "The file does not exist. Correct the path, or restore the file.") from None


def open_stored(file: remote.Stored, start: int = 0, size: int | None = None, block: int = _BLOCK_BYTES) -> IO[bytes]:
    return io.BufferedReader(Slice(partial(remote.read_range, file), start, size or file.size), block)


def open_ranged(source: Source) -> IO[bytes]:
    """Opens the source's span, or else its whole file."""
    if (span := source.span) is None:
        file = listed(source)
        if file.size > _LARGEST_WHOLE or source.member is not None:
            return open_stored(file)
        return io.BytesIO(_recent.get(file, lambda: remote.read_range(file, 0, file.size)))
    if span.cell:
        return io.BytesIO(_recent.get(source, lambda: _cell(source, span)))
    if span.size > _LARGEST_WHOLE:
        return open_stored(_shard(source), span.offset, span.size)
    shard = remote.Stored(source.path, 0, "")  # the digest pins it
    return io.BytesIO(_recent.get(source, lambda: remote.read_range(shard, span.offset, span.size, span.digest)))


def _shard(source: Source) -> remote.Stored:
    try:
        return remote.as_listed(source.path)
    except FileNotFoundError:
        raise StorageError(f"{source.path} is gone. Put it back.") from None


def _cell(source: Source, span: Span) -> bytes:
    """A compressed Parquet column can be read only a row group at a time."""
    from pyarrow.parquet import ParquetFile

    assert span.cell
    (column, group), file = span.cell, _shard(source)

    def read() -> Any:
        return ParquetFile(open_stored(file, block=1 << 16)).read_row_group(group, [column], use_threads=False)[0]

    value = _recent.get((file, span.cell), read, lambda cells: cells.nbytes)[span.offset].as_py()
    data = value["bytes"] if isinstance(value, dict) else value
    if xxhash.xxh3_128_hexdigest(data or b"") != span.digest:
        raise remote.changed(file)
    return data


def read_ahead(sources: Iterable[Source]) -> None:
    """Fetches the sources all at once, so that their decoders wait for one request and not for each."""
    behind_urls = {source for source in sources if is_url(source.path) and (source.span or source.member is None)}
    remote.concurrently(open_ranged, behind_urls)
