"""Reads and edits a prepared dataset's manifest, which `reeltrain.data` trains on."""

import csv
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import atomic_file
from reeltrain.data.manifests.columns import CROP_ROLES, plain_name, read_crop, why_left_out
from reeltrain.data.manifests.manifest import open_rows
from reeltrain.data.manifests.rows import Options, RowError, as_frame, as_text
from reeltrain.data.media.source import Box, MediaInfo

MANIFEST = "metadata.csv"
STATE = ".prepare"
"""The folder beside the manifest, with analyses, captions and earlier proposals."""
SCORES = ("start_second", "seconds", "motion", "brightness", "blur")
MODEL_LABELLED = "model-labelled"
_COLUMNS = ("path", "start_frame", "end_frame", "left_out", "caption", "caption_by", *CROP_ROLES, *SCORES)


@dataclass
class Row:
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

    def end(self, info: MediaInfo) -> int:
        return min(self.end_frame or info.frames, info.frames)


def read_rows(dataset: Path) -> list[Row]:
    """Reads the manifest. A faulty row is an error, since writing back would lose it."""
    file, found = dataset / MANIFEST, []
    if not file.exists():
        return []
    _, rows = open_rows(str(file), Options(None, "auto", {}, None), [])
    with closing(rows):
        for line, names, values, fault in rows:
            names = tuple(plain_name(name) if plain_name(name) in _COLUMNS else name for name in names)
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
    return Row(
        cells["path"], start or 0, end, left_out, cells["caption"], cells["caption_by"], read_crop(cells), others
    )


def _cells(row: Row) -> dict[str, object]:
    own = {name: getattr(row, name) for name in _COLUMNS[:6]}
    return own | dict(zip(CROP_ROLES, row.crop or (), strict=False)) | row.others


@contextmanager
def editing(dataset: Path) -> Iterator[list[Row]]:
    """Yields the rows to change in place, under a lock that other editors wait for."""
    (dataset / STATE).mkdir(parents=True, exist_ok=True)
    with FileLock(dataset / STATE / "manifest.lock"):
        rows = read_rows(dataset)
        before = list(map(_cells, rows))
        yield rows
        if (after := list(map(_cells, rows))) == before:
            return
        columns = dict.fromkeys([*_COLUMNS, *(name for row in rows for name in row.others)])
        # Without the byte-order mark, Excel garbles all but English.
        with atomic_file(dataset / MANIFEST) as partial, open(partial, "w", encoding="utf-8-sig", newline="") as file:
            writer = csv.DictWriter(file, list(columns))
            writer.writeheader()
            writer.writerows(after)
