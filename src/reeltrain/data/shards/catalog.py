"""The rows of all shards of a dataset. They stay in the indexes on disk, and only recent shards' are in memory."""

import os
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import numpy as np

from reeltrain.data.config import DatasetConfig
from reeltrain.data.filter import BUILT_IN, MEASURED, Filter
from reeltrain.data.manifests.loose_files import lost_shards_notes
from reeltrain.data.records import Listing
from reeltrain.data.selection import built_in_name, keep_filtered
from reeltrain.data.shards.index import CELL, COLUMNS, CROP, Index, Row
from reeltrain.data.table import Text

_BATCH_ROWS = 200_000
_FOR_MEASURES = ("width", "height", "frames", "fps", "start", "end", *CROP)


class Catalog:
    def __init__(self, indexes: Sequence[Index], listing: Listing, *, window: int, with_cells: bool) -> None:
        """`window` is the number of shards that are read at a time. `with_cells` gives records their other columns."""
        self.indexes, self.listing = [index for index in indexes if index.rows], listing
        listing.skipped += [skip for index in indexes for skip in index.skipped]
        listing.notes += [note for index in indexes for note in index.notes]
        lost = [skip for index in indexes for skip in index.skipped if skip.path == index.shard.path]
        listing.notes += lost_shards_notes(lost, len(indexes), (".tar", ".parquet"))
        self.ends = np.cumsum([0, *(index.rows for index in self.indexes)])[1:]
        self.kept = np.ones(sum(index.rows for index in self.indexes), bool)
        """The rows that `data.filter` and `data.limit` leave."""
        self._columns = [name for name in COLUMNS if with_cells or name != "cells"]
        self._table = lru_cache(window + window // 2 + 1)(lambda number: self.indexes[number].read(self._columns))

    def __len__(self) -> int:
        return int(self.kept.sum())

    def keep(self, marks: np.ndarray) -> None:
        self.kept[self.kept] = marks

    def row(self, row: int) -> Row:
        number = int(self.ends.searchsorted(row, "right"))
        index = self.indexes[number]
        return index.row(self._table(number).slice(row - self.ends[number] + index.rows, 1).to_pylist()[0])

    def rows(self) -> Iterator[Row]:
        """Makes all kept rows."""
        for index, kept in zip(self.indexes, np.split(self.kept, self.ends[:-1]), strict=False):
            yield from map(index.row, index.read(self._columns).filter(kept).to_pylist())

    def texts(self, column: Text, rows: np.ndarray) -> Iterator[str | None]:
        bounds = pairwise([0, *rows.searchsorted(self.ends.astype(rows.dtype))])
        for index, end, (first, last) in zip(self.indexes, self.ends, bounds, strict=True):
            if first < last:
                cells = _column(index, None, column).take(rows[first:last] - (end - index.rows))
                yield from cells.to_numpy().tolist()

    def batches(self, columns: Sequence[str]) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
        """Yields the numbers of kept rows and their cells, a bounded number at a time."""
        import pyarrow

        tables, first = [], 0
        for index, end in zip(self.indexes, self.ends.tolist(), strict=True):
            tables.append(index.read(columns))
            if end - first >= _BATCH_ROWS or end == len(self.kept):
                table, kept = pyarrow.concat_tables(tables), np.flatnonzero(self.kept[first:end])
                if len(kept):
                    yield first + kept, {name: table[name].to_numpy()[kept] for name in columns}
                tables, first = [], end

    def filter(self, part: DatasetConfig) -> None:
        condition = Filter(part.filter or "")
        known = dict.fromkeys(name for index in self.indexes for name in index.cells)
        aliases = {name: built_in_name(name, part) for name in condition.names if name not in known}
        condition.require([*known, *(name for name, own in aliases.items() if own in BUILT_IN)], part.path)
        marks = [condition.keeps(partial(_column, index, aliases), index.rows) for index in self.indexes]
        self.listing.notes.append(keep_filtered(self, np.concatenate(marks), part, condition))

    @property
    def may_be_classes(self) -> bool:
        """Whether clips may take their labels from their folders, since none has a caption."""
        folders = {os.path.dirname(index.shard.path) for index in self.indexes}
        is_nested = len(folders) > 1 or any(index.is_nested for index in self.indexes)
        return is_nested and not any(index.has_captions for index in self.indexes)


def _column(index: Index, aliases: dict[str, str] | None, name: str) -> Any:
    """Returns a column as text. With `aliases`, it is a filter's, for which the rows' own cells come first."""
    import pyarrow
    from pyarrow import compute

    own = index.read([CELL + name])[0] if aliases is not None and name in index.cells else None
    if own is not None and not own.null_count:
        return own
    name = (aliases or {}).get(name, name)
    if name in MEASURED:
        found = pyarrow.array(_measure(index, name), from_pandas=True).cast("string")
    elif name == "caption":
        found = compute.binary_join(index.read(["captions"])[0], "\n")
        found = compute.if_else(compute.equal(found, ""), None, found)
    elif name == "path":
        found = compute.binary_join_element_wise(index.shard.path, index.read(["member"])[0], "/")
    elif name == "label" or aliases is None:
        found = index.read([name])[0]
    else:
        found = pyarrow.nulls(index.rows, "string")
    return found if own is None else compute.coalesce(own, found)


def _measure(index: Index, name: str) -> np.ndarray:
    table = index.read(_FOR_MEASURES)
    cells = {name: table[name].to_numpy() for name in _FOR_MEASURES}
    if name in ("width", "height"):
        return np.where(cells[f"crop_{name}"], cells[f"crop_{name}"], cells[name])
    fps, frames = np.where(cells["fps"], cells["fps"], np.nan), lengths(cells)
    return {"frames": frames, "fps": fps, "duration": frames / fps}[name]


def lengths(cells: dict[str, np.ndarray]) -> np.ndarray:
    return np.where(cells["end"], np.minimum(cells["end"], cells["frames"]), cells["frames"]) - cells["start"]
