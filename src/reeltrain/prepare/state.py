"""What `prepare` stores between runs, and how it merges new proposals with the user's edits."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, astuple, dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import read_json, recover, require_version, write_text
from reeltrain.data.manifests.rows import Locator, RowError
from reeltrain.data.media.source import Box, Source
from reeltrain.prepare.analysis import Analyses
from reeltrain.prepare.captioning import Captions
from reeltrain.prepare.manifest import MANIFEST, SCORES, STATE, Row, editing

VERSION = 1


@dataclass(frozen=True)
class Settings:
    """The settings that a dataset stores, so that adding footage needs no flags."""

    seconds: float = 81 / 16
    """The longest clip. The default is Wan's."""
    frames: int | None = None
    """Overrides `seconds`, for a model that counts source frames."""
    min_seconds: float = 1.0
    max_blur: float = 5.0
    trigger: str = ""
    instruction: str = "general"


@dataclass
class Proposal:
    """The rows proposed for one file. An unreadable file has an empty digest."""

    digest: str
    rows: list[Row] = field(default_factory=list)


class State:
    def __init__(self, dataset: Path) -> None:
        self.dataset = dataset
        self.analyses, self.captions = Analyses(dataset / STATE), Captions(dataset)
        self._file, self._locator = dataset / STATE / "state.json", Locator(str(dataset))
        stored: dict[str, Any] = read_json(self._file) if self._file.exists() else {"version": VERSION}
        require_version(self._file, stored.get("version"), VERSION)
        self.settings = Settings(**stored.get("settings", {}))
        self.digests: dict[str, list[object]] = stored.get("digests", {})
        """Maps each path to its size, times and content hash."""
        self.proposals = {
            path: Proposal(digest, [Row(*row[:6], row[6] and Box(*row[6]), row[7]) for row in rows])  # type: ignore[call-arg]
            for path, (digest, rows) in stored.get("proposals", {}).items()
            if (dataset / MANIFEST).exists()  # deleting it starts afresh
        }

    def save(self) -> None:
        proposals = {path: [each.digest, list(map(astuple, each.rows))] for path, each in self.proposals.items()}
        stored = {"version": VERSION, "settings": asdict(self.settings), "digests": self.digests}
        write_text(self._file, json.dumps(stored | {"proposals": proposals}))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the dataset's lock, which the system releases if the process dies."""
        (self.dataset / STATE).mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.dataset / STATE / "prepare.lock").acquire(timeout=0)
        except Timeout:
            raise ReeltrainError(f"Another process is preparing {self.dataset}. Wait for it, or stop it.") from None
        with held:
            for folder in (self.dataset, self.dataset / STATE, self.dataset / STATE / "captions"):
                recover(folder)
            yield

    def source_of(self, path: str) -> Source:
        try:
            return self._locator.source(path)
        except RowError as error:
            raise ReeltrainError(f"{self.dataset / MANIFEST}: {error}.") from error

    def path_of(self, source: Source | str) -> str | None:
        """Returns the path as the manifest writes it, or None if no manifest can hold it."""
        whole = str(source)
        # From the dataset's folder, so that the two can move together. Past a link, `..` would lead elsewhere.
        is_near = Path(whole).anchor == self.dataset.anchor and not self.dataset.is_symlink()
        path = Path(os.path.relpath(whole, self.dataset) if is_near else whole).as_posix()
        try:
            return path if path.encode() and str(self._locator.source(path)) == whole else None
        except (UnicodeEncodeError, RowError):
            return None

    def exists(self, path: str) -> bool:
        return os.path.exists(self.source_of(path).path)

    def key_of(self, row: Row) -> str:
        """Returns the row's key in `proposals`, however the user spells the path."""
        return row.path if row.path in self.proposals else self.path_of(self.source_of(row.path)) or row.path

    def propose(self, new: Mapping[str, Proposal], raw: Path) -> list[str]:
        """Merges proposals into the manifest. Returns the changed files that have edited rows."""
        stale = []
        with editing(self.dataset) as rows:
            current: dict[str, list[Row]] = defaultdict(list)
            for row in rows:
                current[self.key_of(row)].append(row)
            places = {(self.key_of(row), row.start_frame, row.end_frame): place for place, row in enumerate(rows)}
            gone = [path for path in self.proposals if path not in new and not self.exists(path)]
            self._follow_moves(gone, new, current)
            # Files of another folder may be on a drive that is not mounted now.
            removed = {path: Proposal("") for path in gone if Path(self.source_of(path).path).is_relative_to(raw)}
            for path, proposal in (removed | dict(new)).items():
                old = self.proposals.get(path, Proposal(proposal.digest))
                if path in new and not proposal.digest and old.digest:
                    continue  # it was readable, and may be again
                is_same = old.digest == proposal.digest
                earlier = old.rows if old.digest else [row for row in old.rows if row in current[path]]
                current[path], remembered = merge(
                    current[path], earlier, proposal.rows, self.captions.authors, same_content=is_same
                )
                self.proposals[path] = Proposal(proposal.digest, remembered)
                stale += [path] * (not is_same and any(row not in proposal.rows for row in current[path]))
                if path in removed and not current[path]:
                    del self.proposals[path]
            rows[:] = [row for own in current.values() for row in sorted(own, key=lambda row: row.start_frame)]
            keys = [(self.key_of(row), row.start_frame, row.end_frame) for row in rows]
            if places.keys() >= set(keys):  # the order is part of a run's data, and the user may have sorted them
                rows.sort(key=lambda row: places[self.key_of(row), row.start_frame, row.end_frame])
            self.credit(rows)
        self.save()
        return stale

    def _follow_moves(self, gone: list[str], new: Mapping[str, Proposal], current: dict[str, list[Row]]) -> None:
        """Keeps the rows of files that were renamed or moved."""
        arrived = {each.digest: path for path, each in new.items() if each.digest and path not in self.proposals}
        for old in gone:
            if (path := arrived.pop(self.proposals[old].digest, None)) and not current.get(path):
                self.proposals[path], current[path] = self.proposals.pop(old), current.pop(old, [])
                for row in self.proposals[path].rows + current[path]:
                    row.path = path

    def credit(self, rows: list[Row]) -> None:
        proposed = {(path, row.start_frame): row for path, each in self.proposals.items() for row in each.rows}
        for row in rows:
            own = proposed.get((self.key_of(row), row.start_frame))
            self.captions.credit(row, own.caption if own else None)


def merge(
    current: list[Row], earlier: list[Row], proposed: list[Row], generated: Container[str], *, same_content: bool
) -> tuple[list[Row], list[Row]]:
    """Returns one file's rows for the manifest, and those to store as proposed. `generated` has models' captions.

    A row that the user edited, added or deleted stays so, and nothing new is proposed over its frames.
    """
    old, new = ({_frames(row): row for row in rows} for rows in (earlier, proposed))
    # A row that already matches its new proposal was written just before a crash.
    old = {key: new[key] for row in current if (key := _frames(row)) in new} | old
    for row in current:
        if (key := _frames(row)) in new and _is_untouched(row, new[key], generated):
            old[key] = new[key]
    by_user = [row for row in current if not _is_untouched(row, old.get(_frames(row)), generated)]
    untouched = {_frames(row): row for row in current if _is_untouched(row, old.get(_frames(row)), generated)}
    edited = set(map(_frames, by_user))
    settled = [row for key, row in old.items() if key in edited or key not in untouched]
    claimed = by_user + settled
    accepted = [
        row for row in proposed if _frames(row) in untouched or not any(_overlap(row, each) for each in claimed)
    ]
    # Where a new row would cover the user's, the old ones beside theirs stay, so that no footage is lost.
    refused = [row for row in proposed if row not in accepted]
    beside = [
        old[key]
        for key in untouched
        if same_content and key not in new and any(_overlap(old[key], row) for row in refused)
    ]
    accepted = [row for row in accepted if not any(_overlap(row, each) for each in beside)] + beside
    rows = list(by_user)
    for row in accepted:
        before = untouched.get(_frames(row))
        if before and same_content and before.caption in generated and row.caption_by != "file":
            row = replace(row, caption=before.caption, caption_by=before.caption_by)
        rows.append(replace(row))
    return rows, settled + accepted


def _frames(row: Row) -> tuple[int, int | None]:
    return row.start_frame, row.end_frame


def _is_untouched(row: Row, proposal: Row | None, generated: Container[str]) -> bool:
    if proposal is None or (row.left_out, row.crop) != (proposal.left_out, proposal.crop):
        return False
    others = [{name: text for name, text in each.others.items() if name not in SCORES} for each in (row, proposal)]
    is_generated = row.caption == proposal.caption or (row.caption in generated and proposal.caption_by != "file")
    return is_generated and others[0] == others[1]


def _overlap(first: Row, second: Row) -> bool:
    return min(row.end_frame or math.inf for row in (first, second)) > max(first.start_frame, second.start_frame)
