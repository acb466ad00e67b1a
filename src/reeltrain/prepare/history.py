"""The manifest's revisions.

Each `row_id` names the revision that it was written in. So a spreadsheet that is saved late is compared with what it
opened, and not with what has been written since.
"""

import json
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.core.files import digest_of, require_version
from reeltrain.core.progress import count_of
from reeltrain.data.manifests.rows import Locator, RowError
from reeltrain.data.media.source import Box
from reeltrain.data.prepared import STATE, reading_state, with_other_trigger
from reeltrain.prepare.captioning import Captions
from reeltrain.prepare.edits import overlap, with_edits
from reeltrain.prepare.manifest import (
    MANIFEST,
    MODEL_LABELLED,
    Formatter,
    Row,
    each_caption,
    read_rows,
    stamp_of,
    write_rows,
)

logger = logging.getLogger(__name__)

VERSION = 1


@dataclass
class Revision:
    rows: list[Row] = field(default_factory=list)
    """All rows, including the hidden ones."""
    trigger: str = ""
    """The trigger word that their captions hold."""

    @property
    def shown(self) -> list[Row]:
        return [row for row in self.rows if not row.hidden]

    def set_trigger(self, word: str) -> None:
        """Replaces the trigger word in every caption, whoever wrote it."""
        for row in self.rows if word != self.trigger else ():
            row.caption = each_caption(row.caption, partial(with_other_trigger, old=self.trigger, new=word))
            row.caption_by *= bool(row.caption)
        self.trigger = word


def manifest_lock(dataset: Path) -> FileLock:
    return FileLock(dataset / STATE / "manifest.lock")


@contextmanager
def revising(dataset: Path, *, may_start: bool = False) -> Iterator[Revision]:
    """Yields the newest rows with the user's edits, for `prepare` to change. Other editors wait for its lock.

    With `may_start`, a dataset whose manifest was deleted starts afresh.
    """
    (dataset / STATE).mkdir(parents=True, exist_ok=True)
    with manifest_lock(dataset):
        history = History(dataset, may_start=may_start)
        revision = history.with_saved()
        yield revision
        while not history.write(revision):
            revision = history.with_saved(revision)


class History:
    """A journal with a line for each revision, which holds the rows that differ from the line before."""

    def __init__(self, dataset: Path, *, may_start: bool = False) -> None:
        self._dataset, self._file = dataset, dataset / STATE / "history.jsonl"
        self._place = cache(partial(_place, Locator(str(dataset))))
        if may_start and not (dataset / MANIFEST).exists():
            self._file.unlink(missing_ok=True)
        self._own_stamp = stamp_of(self._file)
        text = self._file.read_bytes() if self._file.exists() else b""
        self._size = text.rfind(b"\n") + 1  # a line that was cut short is written over
        with self._reading():
            self.lines: list[dict[str, Any]] = [json.loads(line) for line in text[: self._size].splitlines()]
            for line in self.lines:
                require_version(self._file, line["version"], VERSION)
            self._names = {line["revision"]: at for at, line in enumerate(self.lines)}
            self._last_number = max((row[0] for line in self.lines for row in line["rows"]), default=0)
        self._written = len(self.lines)
        self.saved: list[Row] = []
        """The manifest's rows, as `with_saved` read them."""
        self._stamp: object = None
        self.is_settled = False
        """Whether they were those of the last line."""

    @property
    def is_current(self) -> bool:
        """Whether nothing else has written the manifest or the journal since this read them."""
        return (self._manifest_stamp(), stamp_of(self._file)) == (self._stamp, self._own_stamp)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError) as error:
            raise ReeltrainError(
                f"{self._file} is damaged: {first_line(error)}. Restore it, or delete it: every row of {MANIFEST} "
                "then counts as your own."
            ) from error

    def _stored(self, at: int) -> dict[int, list[Any]]:
        rows: dict[int, list[Any]] = {}
        for line in self.lines[: at + 1]:
            rows |= {row[0]: row for row in line["rows"]}
            for number in line["removed"]:
                del rows[number]
        return rows

    def _revision(self, at: int) -> Revision:
        with self._reading():
            return Revision(list(map(_decoded, self._stored(at).values())), self.lines[at]["trigger"])

    def _manifest_stamp(self) -> object:
        return stamp_of(self._dataset / MANIFEST)

    def with_saved(self, newest: Revision | None = None) -> Revision:
        """Reads the manifest, and returns the newest revision with the edits in it."""
        self._stamp = self._manifest_stamp()
        if self.lines and not self._stamp:
            raise ReeltrainError(f"{self._dataset / MANIFEST} is gone. Restore it, or run `prepare` to start afresh.")
        self.saved = read_rows(self._dataset)
        if not self.lines:
            if not self._stamp:
                return Revision()
            first = _of_version_1(self._dataset, self.saved)
            self._last_number = len(first.rows)
            unnumbered = [row.copy(number=0) for row in self.saved]
            first.rows = with_edits(first.rows, first.rows, unnumbered, self._place)
            self.add(first, has_no_ids=True)
            return first
        last = len(self.lines) - 1
        at = self._opened()
        opened = self._revision(at)
        self.is_settled = at == last and not newest and self._is_saved_as(opened)
        if self.is_settled:
            places = {row.number: place for place, row in enumerate(self.saved)}
            opened.rows.sort(key=lambda row: (places.get(row.number, len(places)), row.number))
            return opened
        newest = newest or (opened if at == last else self._revision(last))
        saved = Revision([row.copy(number=row.number * (row.revision in self._names)) for row in self.saved])
        saved.trigger = opened.trigger
        for each in (opened, saved):
            each.set_trigger(newest.trigger)
        merged = Revision(with_edits(newest.rows, opened.rows, saved.rows, self._place), newest.trigger)
        self._number(merged)
        if at != last and (later := _count_unlike(merged.shown, saved.rows)):
            logger.warning(
                "%s was saved from an older copy, as by a spreadsheet that was left open. Its edits are kept, and so "
                "are %s that changed meanwhile. Open it again before you go on.",
                self._dataset / MANIFEST,
                count_of(later, "row"),
            )
        return merged

    def _is_saved_as(self, revision: Revision) -> bool:
        """Whether the manifest holds the revision's rows unchanged, in any order, so that there is nothing to merge."""
        rows = {row.number: row for row in revision.shown}
        return len(rows) == len(self.saved) and all(
            row.revision in self._names and rows.pop(row.number, None) == row for row in self.saved
        )

    def _opened(self) -> int:
        """Returns the place in the journal of the revision that the manifest was saved from."""
        last = len(self.lines) - 1
        if known := Counter(row.revision for row in self.saved if row.revision in self._names):
            return self._names[known.most_common(1)[0][0]]
        if not self.lines[0].get("has_no_ids"):
            return last

        def distance(at: int) -> int:
            shown = self._revision(at).shown
            return _count_unlike(shown, self.saved) + _count_unlike(self.saved, shown)

        return min((0, last), key=distance)  # it was opened before it had ids, or they were removed

    def _number(self, revision: Revision) -> None:
        for row in revision.rows:
            row.number = row.number or self.new_number()

    def new_number(self) -> int:
        self._last_number += 1
        return self._last_number

    def add(self, revision: Revision, **facts: object) -> None:
        """Gives the revision a line, if it is new."""
        self._number(revision)
        old, new = self._stored(len(self.lines) - 1), {row.number: _encoded(row) for row in revision.rows}
        changed = [row for number, row in new.items() if old.get(number) != row]
        removed = sorted(old.keys() - new.keys())
        if changed or removed or not self.lines or self.lines[-1]["trigger"] != revision.trigger:
            name = digest_of(sorted(new.items()), revision.trigger)
            self._add_line(name, revision.trigger, facts | {"rows": changed, "removed": removed})

    def _add_line(self, digest: str, trigger: str, rest: dict[str, Any]) -> None:
        self._names[digest[:10]] = len(self.lines)
        self.lines.append({"version": VERSION, "revision": digest[:10], "trigger": trigger, **rest})

    def _flush(self) -> str:
        """Stores the new lines, and returns the name of the last."""
        if new := self.lines[self._written :]:
            with open(self._file, "ab") as file:
                file.truncate(self._size)
                written = file.write("".join(f"{json.dumps(line)}\n" for line in new).encode())
                file.flush()
                os.fsync(file.fileno())
            self._size, self._written, self._own_stamp = self._size + written, len(self.lines), stamp_of(self._file)
        return self.lines[-1]["revision"]

    def _write_manifest(self, shown: list[Row], name: str, formatter: Formatter | None = None) -> bool:
        stamp = write_rows(self._dataset, shown, name, lambda: self._manifest_stamp() == self._stamp, formatter)
        self._stamp = stamp or self._stamp
        return bool(stamp)

    def write(self, revision: Revision) -> bool:
        """Stores the revision, and then the manifest. Returns false if the manifest was saved again meanwhile."""
        self.add(revision)
        name, shown = self._flush(), revision.shown
        if (
            self._stamp
            and shown == self.saved
            and [(name, row.number) for row in shown] == [(row.revision, row.number) for row in self.saved]
        ):
            return True
        return self._write_manifest(shown, name)

    def write_change(
        self, changed: list[Row], removed: list[int], shown: list[Row], formatter: Formatter, **facts: object
    ) -> bool:
        """`write` for a caller that knows what differs from the last line. If it fails, nothing is stored."""
        previous, size = self._flush(), self._size
        line = facts | {"rows": list(map(_encoded, changed)), "removed": removed}
        self._add_line(digest_of(previous, line), self.lines[-1]["trigger"], line)
        try:
            return self._write_manifest(shown, self._flush(), formatter)
        except OSError:
            self._own_stamp = None
            if self._manifest_stamp() == self._stamp:
                os.truncate(self._file, size)
            raise

    def change_at(self, at: int) -> Iterator[tuple[int, Row | None, Row | None]]:
        """Yields each row that a line changed: its number, and it before and after, with today's trigger word."""
        line, old = self.lines[at], self._stored(at - 1)
        for number, new in ({row[0]: row for row in line["rows"]} | dict.fromkeys(line["removed"])).items():
            before, after = (_decoded(stored) if stored else None for stored in (old.get(number), new))
            Revision([row for row in (before, after) if row], line["trigger"]).set_trigger(self.lines[-1]["trigger"])
            yield number, before, after


def _place(locator: Locator, path: str) -> str:
    try:
        return str(locator.source(path))
    except RowError:
        return path


def _count_unlike(rows: list[Row], others: list[Row]) -> int:
    known = {(row.path, row.frames, row.left_out, row.caption) for row in others}
    return sum((row.path, row.frames, row.left_out, row.caption) not in known for row in rows)


def _encoded(row: Row) -> list[Any]:
    cells = [row.path, *row.frames, row.left_out, row.caption, row.caption_by, row.crop and list(row.crop)]
    marks = [row.footage, row.origin and list(row.origin), row.verdict, sorted(row.edited), row.hidden]
    return [row.number, *cells, dict(row.others), *marks]


def _decoded(stored: list[Any]) -> Row:
    number, *cells, crop, others, footage, origin, verdict, edited, hidden = stored
    marks = number, footage, origin and tuple(origin), verdict, frozenset(edited), hidden
    return Row(*cells, crop and Box(*crop), dict(others), *marks)  # type: ignore[call-arg]


def _of_version_1(dataset: Path, saved: list[Row]) -> Revision:
    """Returns the rows that version 1 of `state.json` last proposed, with the captions that models gave them since."""
    rows, authors = list[Row](), Captions(dataset).authors
    by_model: dict[str, list[Row]] = defaultdict(list)
    for row in saved:
        by_model[row.path] += [row] * (row.caption in authors)
    with reading_state(dataset) as stored:
        for path, (digest, proposed) in stored.get("proposals", {}).items():
            footage = digest or stored.get("digests", {}).get(path, [""])[-1]
            for cells in proposed:
                row = _decoded([len(rows) + 1, *cells, footage, cells[1:3], cells[3], (), ""])
                own = max(by_model[path], key=lambda each: overlap(each.frames, row.frames), default=None)
                if own and overlap(own.frames, row.frames) and row.caption_by != "file":
                    row.caption, row.caption_by = own.caption, f"{MODEL_LABELLED} ({authors[own.caption]})"
                rows.append(row)
        return Revision(rows, stored.get("settings", {}).get("trigger", ""))
