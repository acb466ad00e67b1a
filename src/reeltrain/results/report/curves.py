"""A log of any length as curves of a few hundred points, kept up to date by reading only its new rows."""

from collections.abc import Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json

BINS = 600
_CHUNK_BYTES = 1 << 20


class Points(NamedTuple):
    """A point per bin. The extremes keep a one-step spike visible."""

    steps: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Curve:
    """Bins of equally many values. When all are full, neighbours merge."""

    def __init__(self) -> None:
        self.count = 0
        self.last, self.last_step = 0.0, 0
        self._width = 1
        self._sums = np.zeros((BINS, 3))  # of ones, steps and values
        self._low = np.full(BINS, np.inf)
        self._high = np.full(BINS, -np.inf)

    def extend(self, steps: np.ndarray, values: np.ndarray) -> None:
        while self.count + len(values) > self._width * BINS:
            self._merge_neighbours()
        bins, starts = np.unique((self.count + np.arange(len(values))) // self._width, return_index=True)
        self._sums[bins] += np.add.reduceat(np.stack([np.ones_like(values), steps, values], 1), starts)
        self._low[bins] = np.minimum(self._low[bins], np.minimum.reduceat(values, starts))
        self._high[bins] = np.maximum(self._high[bins], np.maximum.reduceat(values, starts))
        self.count, self.last, self.last_step = self.count + len(values), float(values[-1]), int(steps[-1])

    def _merge_neighbours(self) -> None:
        half = BINS // 2
        self._sums = np.concatenate([self._sums.reshape(half, 2, 3).sum(1), np.zeros((half, 3))])
        self._low = np.concatenate([self._low.reshape(half, 2).min(1), np.full(half, np.inf)])
        self._high = np.concatenate([self._high.reshape(half, 2).max(1), np.full(half, -np.inf)])
        self._width *= 2

    @property
    def total(self) -> float:
        return float(self._sums[:, 2].sum())

    def running_total(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns each bin's last step and the cumulative sum. The curve must have a value at every step."""
        counts, steps, values = self._sums[self._sums[:, 0] > 0].T
        return steps / counts + (counts - 1) / 2, values.cumsum()

    def points(self) -> Points:
        used = self._sums[:, 0] > 0
        counts, steps, values = self._sums[used].T
        return Points(steps / counts, values / counts, self._low[used], self._high[used])


class LogCurves:
    """A curve for each of a log's `keys` and `key/NAME`s, and `key.0`, `key.1`, ... for each of its `lists`.

    If `keys` is None, every number has a curve, however it is nested.
    """

    def __init__(self, path: Path, keys: Sequence[str] | None, lists: Sequence[str] = ()) -> None:
        self.curves: dict[str, Curve] = {}
        self._path, self._keys, self._lists = path, keys, lists
        self._offset = 0

    def catch_up(self) -> None:
        if not self._path.exists():
            return
        with open(self._path, "rb") as file:
            file.seek(self._offset)
            while lines := [line for line in file.readlines(_CHUNK_BYTES) if line.endswith(b"\n")]:
                self._add([row for row in map(parse_row, lines) if isinstance(row.get("step"), int)])
                self._offset += sum(map(len, lines))

    def _columns(self, rows: list[dict[str, Any]]) -> dict[str, Sequence[Any]]:
        if self._keys is None:
            return {key: column for key, column in _numbers(rows).items() if key != "step"}
        columns: dict[str, Sequence[Any]] = {key: [row.get(key) for row in rows] for key in self._keys}
        terms = {key for key in set().union(*rows) if key.partition("/")[0] in self._keys}
        columns |= {key: [row.get(key) for row in rows] for key in sorted(terms - columns.keys())}
        for key in self._lists:
            entries = zip_longest(*(row.get(key) or () for row in rows))
            columns |= {f"{key}.{number}": column for number, column in enumerate(entries)}
        return columns

    def _add(self, rows: list[dict[str, Any]]) -> None:
        steps = np.array([row["step"] for row in rows], float)
        for key, column in self._columns(rows).items():
            values = np.array(column, float)  # null becomes NaN
            if (known := np.isfinite(values)).any():
                self.curves.setdefault(key, Curve()).extend(steps[known], values[known])


def _numbers(rows: list[dict[str, Any]]) -> dict[str, Sequence[Any]]:
    columns: dict[str, Sequence[Any]] = {}
    for key in dict.fromkeys(chain.from_iterable(rows)):
        column = [row.get(key) for row in rows]
        columns[key] = [value if isinstance(value, int | float) else None for value in column]
        if dict in map(type, column):
            inner = _numbers([value if isinstance(value, dict) else {} for value in column])
            columns |= {f"{key}/{name}": values for name, values in inner.items()}
    return columns


def parse_row(line: bytes) -> dict[str, Any]:
    try:
        row = from_json(line)  # several times as fast as json.loads
    except ValueError:
        return {}
    return row if isinstance(row, dict) else {}
