"""The rows of a prepared dataset: finding and filtering them, their footage, and what each edit makes of one."""

import csv
import io
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from flask import abort

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import digest_of
from reeltrain.core.progress import count_of
from reeltrain.data.manifests.delimited import delimited_rows
from reeltrain.data.manifests.rows import RowError, as_captions, is_spreadsheet_error
from reeltrain.data.media.source import MediaInfo, Source
from reeltrain.data.prepared import STATE, state_file
from reeltrain.prepare.analysis import Analysis
from reeltrain.prepare.manifest import MANIFEST, Row
from reeltrain.prepare.state import State
from reeltrain.ui.request import param, workspace
from reeltrain.ui.workspace import cache_by_stat, listing

FILTERS: dict[str, tuple[str, Callable[[Row], bool]]] = {
    "": ("All", lambda row: True),
    "kept": ("Kept", lambda row: not row.left_out),
    "out": ("Left out", lambda row: bool(row.left_out)),
    "bare": ("No caption", lambda row: not (row.left_out or row.caption)),
}
_CONTROLS = re.compile(r"[\0-\x08\x0b-\x1f\x7f]")
_KEY = re.compile(r"[0-9]{1,15}-\w+")
DROPPED = "dropped on the page"
CHANGES = {
    "replace": "Replace text",
    "before": "Add to the start",
    "after": "Add to the end",
    "set": "Set the whole caption",
    "drop": "Drop the clips",
    "restore": "Restore the clips",
}


def requested_dataset(*, may_be_new: bool = False) -> Path:
    dataset = workspace.path(param("path"))
    for folder in (dataset, dataset / STATE, dataset / STATE / "captions"):
        for link in listing(folder).links if folder.is_dir() else ():
            workspace.path(folder / link)
    if not (may_be_new or (dataset / STATE).is_dir()):
        abort(404, f"{param('path')} is not a dataset that prepare has written.")
    return dataset


def summary(rows: list[Row]) -> str:
    kept, out, bare = (sum(map(FILTERS[key][1], rows)) for key in ("kept", "out", "bare"))
    return count_of(kept, "clip") + f", {out:,} left out" * bool(out) + f", {bare:,} without a caption" * bool(bare)


def matching(rows: list[Row], show: str, text: str) -> list[int]:
    if show not in FILTERS:
        raise ReeltrainError(f"show cannot be {show!r:.40}. Choose from the list.")
    text, is_shown = text.casefold(), FILTERS[show][1]
    return [
        place
        for place, row in enumerate(rows)
        if is_shown(row) and (not text or text in f"{title_of(row)}\n{row.caption}\n{row.left_out}".casefold())
    ]


def title_of(row: Row) -> str:
    return row.path.rpartition("/")[2]


def is_unreadable(row: Row) -> bool:
    return row.left_out.startswith("unreadable:")


def key_of(row: Row) -> str:
    """Names a row through all edits. The footage is part of it, since a fresh start deals the numbers again."""
    return f"{row.number}-{digest_of(row.footage or row.path)[:8]}"


def places_of(rows: list[Row], keys: list[str]) -> list[int]:
    """Returns the places of those rows that the manifest still has."""
    wanted = set(keys)
    numbers = {int(key.partition("-")[0]) for key in wanted if _KEY.fullmatch(key)}
    return [place for place, row in enumerate(rows) if row.number in numbers and key_of(row) in wanted]


def next_in_file(rows: list[Row], row: Row) -> Row | None:
    later = (other for other in rows if other.path == row.path and other.start_frame > row.start_frame)
    return min(later, key=lambda other: other.start_frame, default=None)


def _captions(row: Row, text: str) -> list[str]:
    try:
        return list(as_captions(text))
    except RowError as error:
        raise ReeltrainError(f"{row.path}: {error}.") from None


def storable(caption: str) -> str:
    """Returns the caption without control characters, and on one line if a manifest could not hold its line breaks."""
    caption = _CONTROLS.sub(" ", caption).strip()
    if "\n" not in caption:
        return caption
    csv.writer(written := io.StringIO(newline=None)).writerows([("path", "caption", "by"), ("a.mp4", caption, "user")])
    written.seek(0)
    read_back = [list(cells) for _, _, cells, _ in delimited_rows(written, MANIFEST, {}, [])]
    return caption if read_back == [["a.mp4", caption, "user"]] else " ".join(caption.split())


def edited(row: Row, **cells: object) -> Row:
    """Returns a copy with the cells as the user's edits, or the row itself if it has them already."""
    own = row.cells()
    if cells := {name: value for name, value in cells.items() if own[name] != value}:
        (row := row.copy()).edit(cells)
    return row


def with_caption(row: Row, caption: str) -> Row:
    _captions(row, caption := storable(caption))
    if is_spreadsheet_error(caption):
        raise ReeltrainError(f"{caption} would be read as a spreadsheet's error. Write another caption.")
    return edited(row, caption=caption)


def changed(row: Row, how: str, old: str = "", new: str = "") -> Row:
    """Returns the row after one of `CHANGES`."""
    if how in ("drop", "restore"):
        return row if is_unreadable(row) else edited(row, left_out=(row.left_out or DROPPED) * (how == "drop"))
    captions = _captions(row, row.caption) or [""]
    edits = {
        "replace": lambda caption: caption.replace(old, new) if old else caption,
        "before": lambda caption: _joined(new, caption),
        "after": lambda caption: _joined(caption, new),
    }
    texts = [new] if how == "set" else list(map(edits[how], captions))
    if texts == captions:
        return row
    return with_caption(row, texts[0] if len(texts) == 1 else json.dumps(texts, ensure_ascii=False))


def _joined(first: str, second: str) -> str:
    first, second = first.strip(), second.strip()
    if not (first and second):
        return (first or second).strip(", ")
    return first + second if second[0] in ",.;:" else f"{first} {second}"


class Footage(NamedTuple):
    source: Source
    analysis: Analysis | None
    """None for a file that `prepare` could not read, or has not seen."""

    @property
    def info(self) -> MediaInfo | None:
        return self.analysis.info if self.analysis else None


@cache_by_stat(8)
def _state(file: Path) -> State:
    return State(file.parents[1])


def locate(dataset: Path, row: Row) -> Footage:
    state = _state(file) if (file := workspace.path(state_file(dataset))).exists() else State(dataset)
    source = state.source_of(row.path)
    workspace.tree(source.path, reading=True)
    return Footage(source, state.analysis_of(row))


def timecode(seconds: float) -> str:
    """Returns [hours:]minutes:seconds, to the millisecond."""
    minutes, rest = divmod(int(seconds * 1000 + 0.5), 60_000)
    return (f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else str(minutes)) + f":{rest / 1000:06.3f}"
