"""One change after another to a dataset's rows, each of which can be undone.

A change is a line of the manifest's history, so its undo needs nothing but the files. The rows stay in memory until
something else writes those, and only the rows that change are compared and formatted.
"""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from reeltrain.prepare.history import History, manifest_lock, revising
from reeltrain.prepare.manifest import DELETED, SCORES, Formatter, Row


class Change(NamedTuple):
    title: str
    rows: Mapping[int, Row | None]
    """The new rows by number. None removes one."""
    follows: Mapping[int, int] = {}
    """For each row that enters the manifest, the number of the row before it."""
    reverts: int | None = None
    """The line of the history that it takes back. A redo takes back an undo."""


class Editor:
    """The rows, with any edits that other programs have saved. Neither the list nor a row is changed in place."""

    def __init__(self, dataset: Path) -> None:
        self._dataset, self._history, self._formatter = dataset, History(dataset), Formatter()
        revision = self._history.with_saved()
        self._unstored = None if self._history.is_settled else revision
        self._by_number = {row.number: row for row in revision.rows}
        self.rows = revision.shown
        self.is_ahead = bool(self._unstored) and list(map(_trained, self.rows)) != list(
            map(_trained, self._history.saved)
        )
        """Whether the manifest lacks some of this, as after an older copy was saved over it."""
        self._formatter.text(self.rows, "")  # so that the first change is as quick as the others
        self._done: list[int] = []
        self._undone: list[int] = []
        for at in range(len(self._history.lines)):
            self._note(at)

    @property
    def is_current(self) -> bool:
        return self._history.is_current

    def new_number(self) -> int:
        return self._history.new_number()

    def _note(self, at: int) -> None:
        if "change" not in (line := self._history.lines[at]):
            return
        if line.get("reverts") is None:
            self._done, self._undone = [*self._done, at], []
        elif self._done[-1:] == [line["reverts"]]:
            self._done, self._undone = self._done[:-1], [*self._undone, at]
        else:
            self._done, self._undone = [*self._done, at], self._undone[:-1]

    def last_title(self, *, undone: bool = False) -> str | None:
        """Returns the title of the change that an undo would take back, or that a redo would make again."""
        stack = self._undone if undone else self._done
        return self._history.lines[stack[-1]]["change"] if stack else None

    def reversal(self, *, undone: bool = False) -> tuple[Change, int]:
        """Returns the change that undoes or redoes the last, and how many rows it spares for having changed since."""
        line = self._history.lines[at := (self._undone if undone else self._done)[-1]]
        steps = list(self._history.change_at(at))
        rows = {
            number: _reverted(before, after, self._by_number.get(number))
            for number, before, after in steps
            if _is_as_left(before, after, self._by_number.get(number))
        }
        if any(_is_shown(before) != _is_shown(after) for _, before, after in steps):
            if len(rows) < len(steps):
                rows = {}  # half of a split or a join would lose frames, or repeat them
            paths = {row.footage: row.path for number, row in rows.items() if row and number in self._by_number}
            for row in (row for number, row in rows.items() if row and row.footage and number not in self._by_number):
                row.path = paths.get(row.footage, row.path)  # its file may have been renamed while it was away
        return Change(line["change"], rows, dict(line.get("follows", ())), at), len(steps) - len(rows)

    def apply(self, change: Change) -> None:
        """Writes the change to the history and the manifest. It needs `changing`."""
        if self._unstored:  # other programs' edits get a line of their own, which an undo leaves alone
            self._history.add(self._unstored)
        new = {number: row for number, row in change.rows.items() if row and (row.origin or row.hidden != DELETED)}
        rows, left = list[Row](), list[tuple[int, int]]()
        for row in self.rows:
            if row.number not in change.rows:
                rows.append(row)
            elif _is_shown(new.get(row.number)):
                rows.append(new[row.number])
            else:
                left.append((row.number, rows[-1].number if rows else 0))
        for row in (row for row in new.values() if not (row.hidden or _is_shown(self._by_number.get(row.number)))):
            places = {0: 0} | {other.number: place for place, other in enumerate(rows, start=1)}
            rows.insert(places.get(change.follows.get(row.number, -1), len(rows)), row)
        removed = sorted(change.rows.keys() - new.keys())
        facts: dict[str, Any] = {"change": change.title, "reverts": change.reverts, "follows": left}
        self.is_ahead = not self._history.write_change(list(new.values()), removed, rows, self._formatter, **facts)
        self._by_number = {number: row for number, row in (self._by_number | new).items() if number not in removed}
        self.rows, self._unstored = rows, None
        self._note(len(self._history.lines) - 1)


def _trained(row: Row) -> tuple[object, ...]:
    return row.frames, row.left_out, row.caption, row.crop


def _is_shown(row: Row | None) -> bool:
    return row is not None and not row.hidden


def _differences(before: Row, after: Row) -> dict[str, Any]:
    """Returns the cells of `before` that `after` lacks."""
    old, new = before.cells(), after.cells()
    return {name: old.get(name) for name in old | new if old.get(name) != new.get(name)}


def _is_as_left(before: Row | None, after: Row | None, now: Row | None) -> bool:
    """Whether the cells that a change set are as it left them."""
    if not (after and now):
        return after is now
    names = _differences(before, after) if before else now.edited | {"frames"}
    return now.hidden == after.hidden and not _differences(now, after).keys() & names


def _reverted(before: Row | None, after: Row | None, now: Row | None) -> Row | None:
    if not (before and after and now):
        return before
    cells, row = _differences(before, after), now.copy(hidden=before.hidden)
    row.edit(cells)
    row.edited = now.edited.difference(cells) | before.edited.intersection(cells)
    row.caption_by = before.caption_by if "caption" in cells else now.caption_by
    if "frames" in cells:
        row.others = {name: text for name, text in before.others.items() if name in SCORES} | {
            name: text for name, text in row.others.items() if name not in SCORES
        }
    return row


class _Slot:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.editor: Editor | None = None


_slot = lru_cache(4)(lambda dataset: _Slot())


def open_editor(dataset: Path) -> Editor:
    """Returns the dataset's editor, for reading. It writes no file."""
    with (slot := _slot(dataset)).lock:
        if not (slot.editor and slot.editor.is_current):
            slot.editor = Editor(dataset)
        return slot.editor


@contextmanager
def changing(dataset: Path) -> Iterator[Editor]:
    """Yields the dataset's editor, while `prepare` and other editors wait."""
    with _slot(dataset).lock:
        with manifest_lock(dataset):
            yield (editor := open_editor(dataset))
        if editor.is_ahead:
            with revising(dataset):  # which merges the history with the manifest
                pass
