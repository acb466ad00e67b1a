"""The items of a dataset of latents, as a Parquet table. They are stored finished, so reading them needs no footage."""

import json
import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from reeltrain.data.clips import ClipSampler, Item, Picture
from reeltrain.data.config import DatasetConfig
from reeltrain.data.dataset import Dataset
from reeltrain.data.filter import MEASURED, flat_cells
from reeltrain.data.history import Places
from reeltrain.data.media.source import Source
from reeltrain.data.records import Record
from reeltrain.data.table import Part, Text

_GROUP_ROWS = 1024
_MOST_WALKED = 20_000
"""Up to so many items are fingerprinted one by one, as footage is, so that a run can resume on either."""
_CELL = "cell."
_NOWHERE = "(footage)"
"""Stands for the footage's folder, so that no file of the reader's is taken for a clip."""


@cache
def _adapter() -> TypeAdapter[Item]:
    return TypeAdapter(Item)


def _portable(item: Item, places: Places) -> Item:
    """Drops what ties an item to the machine that has the footage."""

    def moved(source: Source) -> Source:
        number, colon, below = places.of(str(source)).partition(":")
        return Source(f"{_NOWHERE}/{below if colon and number.isdecimal() else source.name}")

    def picture(file: Picture) -> Picture:
        return file._replace(source=moved(file.source), stamp=None)

    own = item.record
    return replace(
        item,
        record=Record(moved(own.source), (), own.label, own.start_frame, own.end_frame, crop=own.crop),
        repeats=1,
        stamp=None,
        references=tuple(tuple(map(picture, views)) for views in item.references),
        paired=tuple((role, picture(file)) for role, file in item.paired),
        shots=tuple(_portable(shot, places) for shot in item.shots),
    )


def _kind(dataset: Dataset, item: Item, variants: int) -> tuple[Any, ...]:
    """Returns all about an item that decides a fact about the whole dataset."""
    sampler: ClipSampler = dataset.clip_sampler
    return (
        tuple(sorted(sampler.shape(item, variant) for variant in range(variants))),
        (item.length == 1, item.info.frames == 1, bool(item.info.fps), dataset.is_heard(item), item.is_prior),
        (len(item.shots), tuple(map(len, item.references)), tuple(role for role, _ in item.paired)),
        item.record.label if dataset.conditioning.label else None,
    )


def write_table(file: Path, dataset: Dataset, variants: int) -> None:
    """Writes all items of the dataset, as they are before it is split."""
    import pyarrow
    from pyarrow import parquet

    places, kinds = Places(dataset.clip_sampler.config), dict[tuple[Any, ...], int]()

    def rows() -> Iterator[dict[str, Any]]:
        for number, part in enumerate(dataset.whole.parts):
            last = None
            for place, block in enumerate(np.searchsorted(part.source.ends, part.rows, side="right").tolist()):
                item = part.item(place)
                is_first, last = item.record != last or not item.tile, item.record
                portable = _portable(item, places)
                cells = _cells(item, portable)
                yield {
                    "part": number,
                    "block": block,
                    "kind": kinds.setdefault(_kind(dataset, item, variants), len(kinds)),
                    "tile": item.tile,
                    "is_first": is_first,
                    "is_still": item.length == 1,
                    "is_video": item.info.frames > 1,
                    "digest": item.digest,
                    "group": dataset.groups.get(item.digest),
                    "item": json.dumps(_adapter().dump_python(portable, exclude_defaults=True)),
                    "columns": json.dumps(item.record.columns, default=str) if item.record.columns else None,
                    "label": item.record.label and _in_utf8(item.record.label),
                    "path": _in_utf8(str(portable.record.source)),
                    **{_in_utf8(_CELL + name): text and _in_utf8(text) for name, text in cells.items()},
                }

    groups, remaining = [], rows()
    while some := list(islice(remaining, _GROUP_ROWS)):
        names = dict.fromkeys(name for row in some for name in row)
        groups.append(pyarrow.table({name: [row.get(name) for row in some] for name in names}))
    table = pyarrow.concat_tables(groups, promote_options="default")
    texts = [field.with_type(pyarrow.string()) if field.type == pyarrow.null() else field for field in table.schema]
    parquet.write_table(
        table.cast(pyarrow.schema(texts)), file, _GROUP_ROWS, compression="zstd", write_statistics=False
    )


def _cells(item: Item, portable: Item) -> dict[str, str | None]:
    """Returns what `data.filter` reads: the row's cells, and under them the columns that any dataset has."""
    fps, path = item.info.fps, portable.record.source.path.removeprefix(f"{_NOWHERE}/")
    measured = dict(zip(MEASURED, (*item.size[::-1], item.length, fps, fps and item.length / fps), strict=True))
    texts = {"caption": "\n".join(item.record.captions), "label": item.record.label, "path": path}
    built_in, own = flat_cells(measured | texts), flat_cells(item.record.columns)
    return built_in | {name: text or built_in.get(name) for name, text in own.items()}


def _in_utf8(text: str) -> str:
    return text.encode(errors="replace").decode()


class ItemTable:
    """Reads the table a row group at a time, and makes an item only when it is asked for."""

    def __init__(self, file: Path, *, with_columns: bool) -> None:
        from pyarrow.parquet import ParquetFile

        self._file, self._with_columns = ParquetFile(file), with_columns
        self._lock, self._group = threading.Lock(), lru_cache(maxsize=32)(self._read_group)
        self.size: int = self._file.metadata.num_rows
        self.cell_names = [name.removeprefix(_CELL) for name in self._file.schema_arrow.names if name.startswith(_CELL)]

    def column(self, name: str) -> Any:
        with self._lock:
            return self._file.read([name], use_threads=False)[0]

    def numbers(self, name: str) -> np.ndarray:
        return self.column(name).to_numpy()

    def cells(self, names: Mapping[str, str]) -> Iterator[tuple[dict[str, Any], int]]:
        """Yields the columns that `names` maps to, some rows at a time, since captions are large."""
        stored = sorted({_CELL + name for name in names.values()})
        for rows in self._file.iter_batches(columns=["part", *stored], use_threads=False):
            yield {name: rows.column(_CELL + own) for name, own in names.items()}, rows.num_rows

    def groups(self) -> dict[str, str]:
        """Maps each digest that shares a shot with another to their group."""
        if (groups := self.column("group")).null_count == self.size:
            return {}
        digests = self.column("digest").filter(groups.is_valid())
        return dict(zip(digests.to_pylist(), groups.drop_null().to_pylist(), strict=True))

    def item(self, row: int) -> Item:
        group, place = divmod(row, _GROUP_ROWS)
        fields, columns = (column[place].as_py() for column in self._group(group).columns)
        item = _adapter().validate_python(json.loads(fields))
        if columns and self._with_columns:
            return replace(item, record=replace(item.record, columns=json.loads(columns)))
        return item

    def parts(self, configs: list[DatasetConfig], identity: str) -> list[Part]:
        """Returns the items of each of the recipe's datasets, with the repeats that it asks for."""
        owners, blocks, kinds, tiles = map(self.numbers, ("part", "block", "kind", "tile"))
        firsts = np.unique(kinds, return_index=True)[1]
        is_still, is_video = self.numbers("is_still")[firsts], self.numbers("is_video")[firsts]
        parts = []
        for number, config in enumerate(configs):
            rows = np.flatnonzero(owners == number)
            ends = np.append(rows[1:][np.diff(blocks[rows]) != 0], self.size)
            source = _Rows(self, config, ends, identity if self.size > _MOST_WALKED else None)
            repeats = config.repeats * np.where(is_video, config.video_repeats, 1)
            parts.append(Part(source, rows, tiles[rows], kinds[rows], repeats, is_still))
        return parts

    def _read_group(self, group: int) -> Any:
        with self._lock:
            return self._file.read_row_group(group, ["item", "columns"], use_threads=False)


class _Rows:
    def __init__(self, table: ItemTable, config: DatasetConfig, ends: np.ndarray, identity: str | None) -> None:
        self._table, self._config, self.ends = table, config, ends
        self.identity = identity and f"{identity} {config.repeats} {config.video_repeats}"

    def item(self, row: int, tile: int) -> Item:
        item, config = self._table.item(row), self._config
        repeats = config.repeats * (config.video_repeats if item.info.frames > 1 else 1)
        return replace(item, repeats=repeats, shots=tuple(replace(shot, repeats=repeats) for shot in item.shots))

    def texts(self, column: Text, rows: np.ndarray) -> Iterator[str | None]:
        for chunk in self._table.column(column).take(rows).chunks:
            for start in range(0, len(chunk), _GROUP_ROWS):
                yield from chunk[start : start + _GROUP_ROWS].to_pylist()
