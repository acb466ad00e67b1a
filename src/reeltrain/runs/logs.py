"""Logs with one JSON row per step, which stay that way across a resume."""

import json
import logging
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

_ROW_END = b"}\n"


class StepLog:
    """An append-only log. A failed write never ends a run: rows wait in memory."""

    def __init__(self, path: Path, last_step: int) -> None:
        """Drops the rows after `last_step`, which a resumed run repeats."""
        self._path = path
        self.last_step: int | None = None
        self._length = 0
        for line, row in _rows(path):
            if row["step"] > last_step:
                break
            self._length, self.last_step = self._length + len(line), row["step"]
        self._file: FileIO | None = None
        self._waiting = bytearray()
        self._has_warned = False
        if path.exists():
            os.truncate(path, self._length)
            self._file = FileIO(path, "a+")

    def append(self, row: Mapping[str, Any]) -> None:
        self._waiting += json.dumps(_without_nan(row)).encode() + b"\n"
        self.last_step = row["step"]
        self._write()

    def amend(self, step: int, values: Mapping[str, Any]) -> None:
        """Add to the last row, if it is `step`'s. This is one write, so a kill cannot tear it."""
        if self.last_step != step:
            return
        more = b", " + json.dumps(_without_nan(values)).encode()[1:] + b"\n"
        if self._waiting:  # a full disk has held back this row, or at least its end
            self._waiting[-len(_ROW_END) :] = more
            return
        try:
            with open(self._path, "r+b", buffering=0) as file:
                file.seek(self._length - len(_ROW_END))
                if file.read() == _ROW_END:  # and not moved away, nor edited
                    file.seek(-len(_ROW_END), os.SEEK_END)
                    self._length += file.write(more) - len(_ROW_END)
        except OSError as error:
            logger.warning("Cannot add to step %d in %s: %s. Training goes on.", step, self._path, error.strerror)

    def sync(self) -> None:
        """Flush to disk, and rewrite the file if it was moved or deleted."""
        if self._file and not (
            self._path.exists() and os.path.samestat(self._path.stat(), os.fstat(self._file.fileno()))
        ):
            self._file.seek(0)
            self._waiting[:0], self._length = self._file.readall()[: self._length], 0
            self.close()
        if self._waiting or self._file:
            self._write(durable=True)

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # a network drive reports a failed write once more
                self._file.close()
        self._file = None

    def _write(self, *, durable: bool = False) -> None:
        try:
            if self._file is None:
                self._file = FileIO(self._path, "a+")
                self._file.truncate(self._length)
            while self._waiting:
                written = self._file.write(self._waiting)
                self._length += written
                del self._waiting[:written]
            if durable:
                os.fsync(self._file.fileno())
            self._has_warned = False
        except OSError as error:
            if not self._has_warned:
                logger.warning("Cannot write %s: %s. Training goes on, and its rows wait.", self._path, error.strerror)
            self._has_warned = True


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    return (row for _, row in _rows(path))


def _without_nan(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_nan(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_without_nan(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _rows(path: Path) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """Yields each row with its bytes. A damaged line counts among the next row's bytes, or is dropped if last."""
    if not path.exists():
        return
    pending = b""
    with open(path, "rb") as file:
        for line in file:
            try:
                row = json.loads(line) if line.endswith(b"\n") else None
            except ValueError:
                row = None
            pending += line
            if isinstance(row, dict) and isinstance(row.get("step"), int):
                yield pending, row
                pending = b""
