"""A folder of preference pairs: copies of the videos, and the manifest that `method.kind=dpo` trains on."""

import csv
import io
import os
import re
import shutil
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import atomic_file, digest_of, read_json, require_version, write_json
from reeltrain.data.manifests.delimited import PAIR_COLUMNS, as_plain_text
from reeltrain.ui.manifests import storable
from reeltrain.ui.samples import Samples
from reeltrain.ui.workspace import PAIRS_MARK, Workspace, cache_by_stat

VERSION = 1
_ALIKE = ("prompt", "label", "frames", "height", "width", "fps", "conditions", "settings")
_changing = threading.Lock()


class Pair(NamedTuple):
    """Two samples that differ only in their seed."""

    key: str
    prompt: str
    files: tuple[Path, Path]

    @property
    def made(self) -> int:
        return max(file.stat().st_mtime_ns for file in self.files)


def pairs_in(samples: Samples) -> Iterator[Pair]:
    """Yields the pairs whose videos exist. No video is in two pairs."""
    alike = defaultdict[str, list[dict[str, Any]]](list)
    for row in samples.videos:
        # A first frame is in the videos themselves. The manifest has no column for any other input.
        if row.get("prompt") and "seed" in row and set(row.get("conditions") or ()) <= {"image"}:
            alike[repr([row.get(key) for key in _ALIKE])].append(row)
    present = samples.present()
    for rows in (sorted(rows, key=lambda row: row["seed"]) for rows in alike.values()):
        for one, other in zip(rows[::2], rows[1::2], strict=False):
            if {one["file_name"], other["file_name"]} <= present:
                files = samples.folder / one["file_name"], samples.folder / other["file_name"]
                yield Pair(digest_of(samples.model, one.get("id"), other.get("id"))[:16], one["prompt"], files)


@cache_by_stat(100)
def _read_rows(manifest: Path) -> list[dict[str, str]]:
    """Returns the cells as they are written, with any column that the user has added."""
    try:
        reader = csv.DictReader(io.StringIO(manifest.read_bytes().decode("utf-8-sig"), newline=""), restval="")
        rows = list(reader)
        if set(PAIR_COLUMNS) <= set(reader.fieldnames or ()) and not any(None in row for row in rows):
            return rows
    except (UnicodeError, csv.Error):
        pass
    raise ReeltrainError(f"{manifest} needs the columns {', '.join(PAIR_COLUMNS)}. Save it as CSV in UTF-8.")


@dataclass(frozen=True)
class PairSet:
    folder: Path

    @classmethod
    def of(cls, workspace: Workspace, source: str) -> "PairSet":
        """Returns the set for the samples of a run or a model. Two sources never share one."""
        plain = re.fullmatch(r"runs/(\w[\w .-]{0,63})", source)
        name = plain[1] if plain else re.sub(r"\W+", "-", source)[-40:].strip("-") + f"-{digest_of(source)[:6]}"
        return cls(workspace.path(f"pairs/{name}"))

    @property
    def manifest(self) -> Path:
        return self.folder / "pairs.csv"

    @property
    def rows(self) -> list[dict[str, str]]:
        return _read_rows(self.manifest) if self.manifest.exists() else []

    @property
    def source(self) -> str:
        return str(self._record().get("source", ""))

    @property
    def seen(self) -> list[str]:
        """The keys of the pairs that were picked or skipped, in that order."""
        return list(self._record().get("seen", ()))

    def _record(self) -> dict[str, Any]:
        if not (file := self.folder / PAIRS_MARK).exists():
            return {}
        require_version(file, (record := read_json(file)).get("version"), VERSION)
        return record

    def decide(self, source: str, pair: Pair, better: int | None) -> None:
        """Adds the pair with the video of this index as the better, or with None skips it. The first answer counts."""
        with _changing:
            if pair.key in (seen := self.seen):
                return
            rows = [row for row in self.rows if pair.key not in row["path"]]  # a kill may have left its row
            if better is not None:
                names = [f"videos/{pair.key}-{side}{file.suffix}" for side, file in zip("ab", pair.files, strict=True)]
                for name, file in zip(names, pair.files, strict=True):
                    with atomic_file(self.folder / name) as partial:
                        shutil.copyfile(file, partial)
                caption = str(as_plain_text(storable(pair.prompt)))
                rows.append({"path": names[better], "rejected": names[1 - better], "caption": caption})
            self._write(source, rows, [*seen, pair.key])

    def undo(self, key: str) -> None:
        """Takes back the last answer, if it is still the one for this key."""
        with _changing:
            if (seen := self.seen)[-1:] != [key]:
                return
            self._write(self.source, [row for row in self.rows if key not in row["path"]], seen[:-1])
            for name in os.listdir(videos) if (videos := self.folder / "videos").is_dir() else ():
                if name.startswith(f"{key}-"):
                    (videos / name).unlink()

    def _write(self, source: str, rows: list[dict[str, str]], seen: list[str]) -> None:
        # Without the byte-order mark, Excel garbles all but English.
        with atomic_file(self.manifest) as partial, open(partial, "w", encoding="utf-8-sig", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]) if rows else PAIR_COLUMNS)
            writer.writeheader()
            writer.writerows(rows)
        record = {"format": "reeltrain-pairs", "version": VERSION, "source": source, "seen": seen}
        write_json(self.folder / PAIRS_MARK, record)
