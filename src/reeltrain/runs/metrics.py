"""Logs with one JSON row per step, which stay that way across a resume."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any


class StepLog:
    def __init__(self, path: Path, last_step: int) -> None:
        """Rows after `last_step` are dropped: a killed run logged them, and they are about to be run again."""
        self._path = path
        self.last_step: int | None = None
        kept = 0
        for line, row in _rows(path):
            if row["step"] > last_step:
                break
            kept, self.last_step = kept + len(line), row["step"]
        if path.exists():
            os.truncate(path, kept)

    def append(self, row: Mapping[str, Any]) -> None:
        with open(self._path, "ab") as file:
            file.write(json.dumps(_without_nan(row)).encode() + b"\n")
        self.last_step = row["step"]

    def sync(self) -> None:
        with open(self._path, "ab") as file:
            os.fsync(file.fileno())


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    return (row for _, row in _rows(path))


def _without_nan(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, Mapping):
        return {key: _without_nan(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_without_nan(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _rows(path: Path) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """Up to a torn last line. A damaged line further up stays in the file, as part of the next row."""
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
