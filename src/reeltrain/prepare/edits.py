"""The three-way merge of a saved manifest: what the user changed since it was opened is applied to the newest rows."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from reeltrain.data.manifests.rows import is_spreadsheet_error
from reeltrain.prepare.manifest import DELETED, MANIFEST, Frames, Row

logger = logging.getLogger(__name__)

Place = Callable[[str], str]
"""Maps all spellings of a path to one."""


def overlap(first: Frames, second: Frames) -> float:
    """Counts the frames that two ranges share."""
    return max(min(first[1] or math.inf, second[1] or math.inf) - max(first[0], second[0]), 0)


def with_edits(newest: list[Row], opened: list[Row], saved: list[Row], place: Place) -> list[Row]:
    """Returns `newest` with the changes from `opened` to `saved`, in the order of `saved`. No argument is changed."""
    rows = _Rows([row.copy() for row in newest])
    shown = [row for row in opened if not row.hidden]
    originals, by_number = _originals(shown, saved, place), {row.number: row for row in shown}
    by_path = {row.path: row for row in shown}
    order: list[Row | None] = []
    for row, before in zip(saved, originals, strict=True):
        if is_spreadsheet_error(row.caption):
            logger.warning("%s: %s is a spreadsheet's error, not a caption for %s.", MANIFEST, row.caption, row.path)
            row = row.copy(caption=before.caption if before else "")
        if before is None:
            order.append(rows.add(row, by_path.get(row.path), by_number.get(row.number), by_number, not newest))
            continue
        old, new = ({}, {}) if row == before else (before.cells(), row.cells())
        changes = {name: new.get(name) for name in old | new if old.get(name) != new.get(name)}
        own = rows.change(before, changes)
        if own and row.path != before.path:
            if place(row.path) != place(before.path):
                own.edit({"path": row.path})
            elif own.path == before.path:
                own.path = row.path
        order.append(own)
    for number in by_number.keys() - {before.number for before in originals if before}:
        rows.change(by_number[number], {}, delete=True)
    places = {id(row): at for at, row in enumerate(order)}
    kept = [row for own in rows.by_footage.values() for row in own if row.origin or row.hidden != DELETED]
    return sorted(kept, key=lambda row: (places.get(id(row), len(order)), row.number or math.inf))


def _originals(shown: list[Row], saved: list[Row], place: Place) -> list[Row | None]:
    """Returns the row that each saved one was: by its number, else by its file and frames. An added row has None."""
    free, found = {row.number: row for row in shown}, list[Row | None]([None] * len(saved))
    for is_exact in (True, False):  # a row that was copied has the number of its original
        for at, row in enumerate(saved):
            before = None if found[at] else free.get(row.number)
            if before and (not is_exact or (before.path, before.frames) == (row.path, row.frames)):
                found[at] = free.pop(row.number)
    by_file = defaultdict(list)
    for before in free.values():
        by_file[place(before.path)].append(before)
    for is_exact in (True, False) if free else ():
        for at, row in enumerate(saved):
            own = [] if found[at] else by_file[place(row.path)]
            shares = [(each.frames == row.frames) if is_exact else overlap(each.frames, row.frames) for each in own]
            if any(shares):
                found[at] = own.pop(shares.index(max(shares)))
    return found


class _Rows:
    """The newest rows, which take the changes."""

    def __init__(self, rows: list[Row]) -> None:
        self._by_number = {row.number: row for row in rows}
        self.by_footage: dict[str, list[Row]] = defaultdict(list)
        for row in rows:
            self.by_footage[row.footage].append(row)

    def _of_file(self, like: Row) -> list[Row]:
        """Returns the rows of the same file, which may have been renamed, or have identical copies."""
        same = self.by_footage[like.footage]
        path = same[0].path if like.footage and same and all(row.path != like.path for row in same) else like.path
        return [row for row in same if row.path == path]

    def change(self, before: Row, cells: dict[str, Any], *, delete: bool = False) -> Row | None:
        if own := self._by_number.get(before.number):
            own.edit(cells)
            own.hidden = DELETED if delete else own.hidden
        elif cells or delete:  # its frames have been cut into other rows since
            old = self._of_file(before)
            new = spread(old, before, cells, delete=delete)
            replaced = set(map(id, old))
            others = [row for row in self.by_footage[before.footage] if id(row) not in replaced]
            self.by_footage[before.footage] = others + new
        return own

    def add(self, row: Row, sibling: Row | None, source: Row | None, opened: dict[int, Row], is_first: bool) -> Row:
        """Adds a row of the user's. `sibling` has its path, and `source` was copied to make it."""
        new = row.copy(number=0, revision="", footage=sibling.footage if sibling else "")
        own, cells = self._of_file(new) if sibling or not is_first else [], row.cells()
        if own:
            new.path, new.hidden = own[0].path, next((each.hidden for each in own if each.hidden != DELETED), "")
        if source and source.caption == row.caption and "caption" not in source.edited:
            new.caption_by = source.caption_by
        elif row.caption:
            new.edit({"caption": row.caption})
            new.caption_by = (
                is_first and row.caption_by
            ) or new.caption_by  # with no history, the label is all we know
        new.edit({name: value for name, value in cells.items() if name != "caption"})
        for known in own:  # the same file was saved before, or a deleted row is back
            if known.frames == new.frames and (known.hidden or known.number not in opened) and known.number:
                known.edit({name: value for name, value in cells.items() if value != known.cells().get(name)})
                known.hidden = new.hidden
                return known
        self.by_footage[new.footage].append(new)
        return new


def spread(own: list[Row], like: Row, cells: dict[str, Any], *, delete: bool = False, weak: bool = False) -> list[Row]:
    """Returns a file's rows with `cells` set on the frames of `like`, a row that is not among them.

    A row that reaches past those frames is split. `weak` spares the cells that are edited already.
    """
    frames, result, is_placed = like.origin or like.frames, [], False
    for row in own:
        if (row.origin or row.frames) == frames and bool(row.origin) == bool(like.origin):
            is_placed = True
        elif like.origin and row.origin and "frames" not in row.edited and overlap(row.origin, frames):
            row, *outside = _split(row, frames)
            result += outside
            if "frames" in cells or "frames" in like.edited:  # the user's range takes the place of these rows
                result += [row] * (not row.edits().items() <= like.edits().items())
                continue
            is_placed = True
        else:
            result.append(row)
            continue
        row.edit({name: value for name, value in cells.items() if not (weak and name in row.edited)})
        row.hidden = DELETED if delete else row.hidden
        result.append(row)
    if not is_placed:
        hidden = DELETED if delete else next((row.hidden for row in own if row.hidden != DELETED), "")
        result.append(like.copy(path=own[0].path if own else like.path, hidden=hidden, number=0))
        result[-1].edit(cells)
    return result


def _split(row: Row, frames: Frames) -> list[Row]:
    """Returns the part of the row inside `frames`, and then those outside."""
    start, end = max(row.start_frame, frames[0]), min(filter(None, (row.end_frame, frames[1])), default=None)
    if (start, end) == row.frames:
        return [row]
    parts: list[Frames] = [(start, end)]
    parts += [(row.start_frame, start)] * (row.start_frame < start)
    parts += [(end or 0, row.end_frame)] * (end != row.end_frame)
    return [row.copy(start_frame=part[0], end_frame=part[1], origin=part, number=0) for part in parts]
