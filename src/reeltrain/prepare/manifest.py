"""Reads and writes a prepared dataset's manifest, which `reeltrain.data` trains on."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import atomic_file
from reeltrain.data.manifests.columns import CROP_ROLES, plain_name, read_crop, why_left_out
from reeltrain.data.manifests.delimited import as_plain_text
from reeltrain.data.manifests.manifest import open_rows
from reeltrain.data.manifests.rows import Options, RowError, as_frame, as_list, as_text
from reeltrain.data.media.source import Box, MediaError, MediaInfo, Source
from reeltrain.data.prepared import STATE

__all__ = ["MANIFEST", "STATE", "Row", "read_rows", "write_rows"]

MANIFEST = "metadata.csv"
SCORES = ("start_second", "seconds", "motion", "brightness", "blur")
MODEL_LABELLED = "model-labelled"
ROW_ID = "row_id"
DELETED, MISSING = "deleted", "missing"
_COLUMNS = ("path", "start_frame", "end_frame", "left_out", "caption", "caption_by", *CROP_ROLES, *SCORES, ROW_ID)
_ROW_ID = re.compile(r"r([0-9a-f]+)-([0-9]{1,15})")
_OTHER = "column "

Frames = tuple[int, int | None]


@dataclass
class Row:
    """A row of the manifest. The fields after `others` are kept in its history, and are not compared."""

    path: str
    """The path as written: relative to the manifest, or absolute."""
    start_frame: int = 0
    end_frame: int | None = None
    left_out: str = ""
    """Why the row is not trained; empty if it is."""
    caption: str = ""
    caption_by: str = ""
    crop: Box | None = None
    others: dict[str, str] = field(default_factory=dict)
    """The scores, and any further columns."""
    number: int = field(default=0, compare=False)
    """Identifies the row in every revision. A new row has 0."""
    footage: str = field(default="", compare=False)
    """The content hash of its file, if that is known."""
    origin: Frames | None = field(default=None, compare=False)
    """The frames that `prepare` proposed. A row that the user added has none."""
    verdict: str = field(default="", compare=False)
    """The `left_out` that `prepare` proposed."""
    edited: frozenset[str] = field(default=frozenset(), compare=False)
    """The `cells` that the user has set."""
    hidden: str = field(default="", compare=False)
    """Why the manifest lacks the row: the user DELETED it, or its footage is MISSING."""
    revision: str = field(default="", compare=False)
    """The revision that the manifest's `row_id` names."""

    @property
    def frames(self) -> Frames:
        return self.start_frame, self.end_frame

    @property
    def is_dropped(self) -> bool:
        """Whether the user, and not `prepare`, took it out of training."""
        return self.hidden == DELETED or ("left_out" in self.edited and bool(self.left_out))

    def end(self, info: MediaInfo) -> int:
        return min(self.end_frame or info.frames, info.frames)

    def require_inside(self, source: Source, info: MediaInfo) -> None:
        if self.start_frame >= self.end(info):
            raise MediaError(source, f"It has no frame {self.start_frame} to start at. Correct the manifest's range.")
        if self.crop and not self.crop.fits(info):
            raise MediaError(
                source, f"The crop reaches outside its frame of {info.width} x {info.height}. Correct the manifest."
            )

    def copy(self, **changes: Any) -> "Row":
        changes.setdefault("others", dict(self.others))
        return replace(self, **changes)

    def cells(self) -> dict[str, Any]:
        """Returns what a user may edit. The range is one cell, and so is the crop."""
        own = {"frames": self.frames, "left_out": self.left_out, "caption": self.caption, "crop": self.crop}
        return own | {_OTHER + name: text for name, text in self.others.items() if name not in SCORES}

    def edits(self) -> dict[str, Any]:
        cells = self.cells()
        return {name: cells.get(name) for name in self.edited if name != "path"}

    def edit(self, cells: dict[str, Any]) -> None:
        """Sets cells on the user's behalf."""
        for name, value in cells.items():
            if name == "frames":
                self.start_frame, self.end_frame = value
            elif name == "caption":
                self.caption, self.caption_by = value, "user" * bool(value)
            elif not name.startswith(_OTHER):
                setattr(self, name, value)
            elif value:
                self.others[name.removeprefix(_OTHER)] = value
            else:
                self.others.pop(name.removeprefix(_OTHER), None)
        self.edited |= set(cells)


def each_caption(cell: str, change: Callable[[str], str]) -> str:
    """Changes a caption cell, which may hold a JSON list of several."""
    old = as_list(cell)
    new = [change(caption) for caption in old]
    return cell if new == old else new[0] if old == [cell] else json.dumps(new, ensure_ascii=False)


def read_rows(dataset: Path) -> list[Row]:
    """Reads the manifest. A faulty row is an error, since writing back would lose it."""
    file, found = dataset / MANIFEST, []
    if not file.exists():
        return []
    _, rows = open_rows(str(file), Options(None, "auto", {}, None), [])
    headers: dict[tuple[str, ...], list[str]] = {}
    with closing(rows):
        for line, header, values, fault in rows:
            if header not in headers:
                headers[header] = [plain_name(name) if plain_name(name) in _COLUMNS else name for name in header]
            names = headers[header]
            try:
                if missing := [name for name in _COLUMNS[:6] if name not in names]:
                    raise RowError(
                        f"there is no {missing[0]} column, as `prepare` writes. Restore it, or name a new --out"
                    )
                if fault:
                    raise RowError(fault)
                found.append(_row({name: as_text(value, name) for name, value in zip(names, values, strict=False)}))
            except RowError as error:
                raise ReeltrainError(f"{file}, line {line}: {error}.") from error
    return found


def _row(cells: dict[str, str]) -> Row:
    if not cells["path"]:
        raise RowError("the row names no file. Fill in its path, or remove the row")
    start, end = (as_frame(cells[name], name) for name in ("start_frame", "end_frame"))
    others = {name: text for name, text in cells.items() if text and (name in SCORES or name not in _COLUMNS)}
    left_out = why_left_out(cells["left_out"])
    row = Row(cells["path"], start or 0, end, left_out, cells["caption"], cells["caption_by"], read_crop(cells), others)
    if match := _ROW_ID.fullmatch(cells.get(ROW_ID, "").lower()):
        row.revision, row.number = match[1], int(match[2])
    return row


class Formatter:
    """Turns rows into CSV. It remembers each row's text, so a row that it has seen must not be changed in place."""

    def __init__(self) -> None:
        self._extra: list[str] = []
        self._known: dict[int, tuple[Row, bytes, bytes]] = {}
        self._buffer = io.StringIO()
        self._writer = csv.writer(self._buffer)

    def _line(self, cells: Iterable[object]) -> bytes:
        self._buffer.seek(0)
        self._buffer.truncate()
        self._writer.writerow(map(as_plain_text, cells))
        return self._buffer.getvalue().encode()

    def _around_revision(self, row: Row) -> tuple[Row, bytes, bytes]:
        cells = {name: getattr(row, name) for name in _COLUMNS[:6]} | row.others
        cells |= dict(zip(CROP_ROLES, row.crop or (), strict=False))
        before = self._line([*map(cells.get, _COLUMNS[:-1]), "r"]).removesuffix(b"\r\n")
        return row, before, b"-" + self._line([row.number, *map(cells.get, self._extra)])

    def text(self, rows: list[Row], revision: str) -> bytes:
        names = dict.fromkeys(chain.from_iterable(row.others for row in rows))
        if (extra := [name for name in names if name not in _COLUMNS]) != self._extra:
            self._extra, self._known = extra, {}
        # Without the byte-order mark, Excel garbles all but English.
        parts, name = [codecs.BOM_UTF8, self._line([*_COLUMNS, *extra])], revision.encode()
        for row in rows:
            if not (known := self._known.get(row.number)) or known[0] is not row:
                known = self._known[row.number] = self._around_revision(row)
            parts += known[1], name, known[2]
        return b"".join(parts)


def stamp_of(file: Path) -> object:
    """Returns a value that changes when the file is written, but not when it is renamed. False if it is missing."""
    return file.exists() and ((facts := file.stat()).st_mtime_ns, facts.st_size, facts.st_ino)


def write_rows(
    dataset: Path,
    rows: list[Row],
    revision: str,
    is_wanted: Callable[[], bool] = lambda: True,
    formatter: Formatter | None = None,
) -> object:
    """Replaces the manifest, unless `is_wanted` says no at the last moment. Returns its `stamp_of` if it did."""
    try:
        with atomic_file(dataset / MANIFEST) as partial:
            partial.write_bytes((formatter or Formatter()).text(rows, revision))
            stamp = stamp_of(partial)
            if not is_wanted():
                raise _Unwanted
    except _Unwanted:
        return False
    return stamp


class _Unwanted(Exception):
    pass
