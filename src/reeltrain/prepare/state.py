"""A prepared dataset's stored settings, and the content hashes of its footage."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, get_type_hints

from filelock import FileLock, Timeout

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import recover, write_text
from reeltrain.data.manifests.rows import Locator, RowError
from reeltrain.data.media.source import Source
from reeltrain.data.prepared import STATE, VERSION, read_prepared, reading_state, state_file
from reeltrain.prepare.analysis import Analyses, Analysis
from reeltrain.prepare.manifest import MANIFEST, Row


@dataclass(frozen=True)
class Settings:
    """The settings that a dataset stores, so that adding footage needs no flags."""

    seconds: float = 81 / 16
    """The longest clip. The default is Wan's."""
    frames: int | None = None
    """Overrides `seconds`, for a model that counts source frames."""
    min_seconds: float = 1.0
    max_blur: float = 5.0
    min_fps: float = 8.0
    """Half of Wan's rate, below which most of a training clip's frames would be repeats."""
    trigger: str = ""
    instruction: str = "general"
    captioner: str = "auto"
    captioner_model: str = ""
    captioner_frames: int | None = None
    layout: str = "auto"


def _settings(stored: dict[str, Any], dataset: Path) -> Settings:
    values, kinds = stored.get("settings", {}), get_type_hints(Settings)
    for name, value in values.items():
        if name not in kinds:
            raise ValueError(f"the setting {name!r} is not one of {', '.join(each.name for each in fields(Settings))}")
        if not isinstance(value, int | float if kinds[name] is float else kinds[name]):
            raise TypeError(f"the setting {name} cannot be {value!r}")
    if stored["version"] == 1 and not any((dataset / STATE).glob("captions/[!.]*")):
        # Version 1 stored no captioner. It was turned off if rows needed captions and got none.
        rows = (row for _, own in stored.get("proposals", {}).values() for row in own)
        values = values | {"captioner": "none"} if any(not row[3] and row[5] != "file" for row in rows) else values
    return Settings(**values)


class State:
    def __init__(self, dataset: Path) -> None:
        self.dataset = dataset
        self.analyses, self._locator = Analyses(dataset / STATE), Locator(str(dataset))
        with reading_state(dataset) as stored:
            self.settings = _settings(stored, dataset)
            self.digests = {path: [*facts[:-1], str(facts[-1])] for path, facts in stored.get("digests", {}).items()}
            """Maps each path to its size, times and content hash."""
        self.copies = set(read_prepared(dataset).copies)
        """The pairs of content hashes that share a shot."""

    def save(self) -> None:
        stored = {"version": VERSION, "settings": asdict(self.settings), "digests": self.digests}
        write_text(state_file(self.dataset), json.dumps(stored | {"copies": sorted(self.copies)}))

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

    def key_of(self, row: Row) -> str:
        """Returns the row's key in `digests`, however the user spells the path."""
        return row.path if row.path in self.digests else self.path_of(self.source_of(row.path)) or row.path

    def analysis_of(self, row: Row) -> Analysis | None:
        """Returns the analysis of the row's footage, of this release or an earlier one."""
        digest = row.footage or self.digests.get(self.key_of(row), [""])[-1]
        return self.analyses.get(digest, or_older=True) if digest.isalnum() else None
