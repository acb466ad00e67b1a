"""Opening local files, and parts of them, as plain bytes."""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from reeltrain.errors import first_line
from reeltrain.media.source import MediaError, Source


def unreachable(source: Source, error: OSError | ValueError) -> MediaError:
    """The error for a path that the system would not open."""
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return MediaError(source, "The file does not exist. Correct the path, or restore the file.")
    cause = getattr(error, "strerror", None) or first_line(error)
    return MediaError(source, f"The file cannot be read ({cause}). Check its path and permissions.")


def status(source: Source) -> os.stat_result:
    try:
        return os.stat(source.path)
    except (OSError, ValueError) as error:
        raise unreachable(source, error) from error


def fingerprint(found: os.stat_result) -> tuple[int, int, int]:
    return found.st_size, found.st_mtime_ns, found.st_ctime_ns


@contextmanager
def open_regular(source: Source) -> Iterator[IO[bytes]]:
    """Open `source.path`, unless it is a pipe or a device, which could block for ever."""
    if not stat.S_ISREG(status(source).st_mode):
        raise MediaError(source, "This is not a regular file. Give the path of a file.")
    try:
        with open(source.path, "rb") as file:
            yield file
    except OSError as error:
        raise unreachable(source, error) from error


class Slice(io.RawIOBase):
    """A range of a file, read as if it were a whole one. It has no name from which a decoder could guess anything."""

    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self.size = size
        self._file = file
        self._start = start
        self._position = 0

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
        self._file.seek(self._start + self._position)
        data = self._file.read(count)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
