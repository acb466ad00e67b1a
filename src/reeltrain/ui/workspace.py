"""The web page's folder: what it holds, and the rule that no path may lead out of it."""

import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, wraps
from pathlib import Path
from typing import NamedTuple, TypeVar

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import CACHE_MARK, PREVIEW_MARK, RUN_MARK, RUN_MARKS, SAMPLES_MARK
from reeltrain.data.media.source import MEDIA_SUFFIXES
from reeltrain.data.prepared import STATE
from reeltrain.prepare.manifest import MANIFEST
from reeltrain.runs.folder import RunFolder

OWN = ".reeltrain-ui"
RESULTS = "results"
PAIRS_MARK = "reeltrain-pairs.json"
_DEEPEST = 4
_MOST_SUBFOLDERS = 500
_NAME = re.compile(r"\w([\w .-]{0,62}[\w-])?")
_SETTLED_SECONDS = 2  # the coarsest mtime resolution, within which a second change would not show

T = TypeVar("T")


class Outside(ReeltrainError):
    pass


@dataclass
class Contents:
    runs: list[Path] = field(default_factory=list)
    datasets: list[Path] = field(default_factory=list)
    """Folders that `prepare` has written."""
    footage: list[Path] = field(default_factory=list)
    recipes: list[Path] = field(default_factory=list)
    models: list[Path] = field(default_factory=list)
    samples: list[Path] = field(default_factory=list)
    """Folders that `sample` has written outside results/."""
    pairs: list[Path] = field(default_factory=list)


@dataclass(frozen=True)
class Workspace:
    root: Path
    readable: tuple[Path, ...] = ()
    """Extra read-only folders."""

    def path(self, name: str | Path, *, reading: bool = False) -> Path:
        """Resolves a name against the root, following links. Raises `Outside` if it leaves the workspace."""
        if "\0" in str(name):
            raise ReeltrainError(f"{str(name)!r:.80} is not a path.")
        real = Path(os.path.realpath(self.root / os.path.expanduser(name)))
        if not any(map(real.is_relative_to, (self.root, *self.readable * reading))):
            shown = os.path.relpath(name, self.root) if Path(name).is_relative_to(self.root) else name
            remedy = ", or start `reeltrain ui` with --read and its folder" * reading
            raise Outside(f"{shown} leads out of {self.root}. Copy it there{remedy}.")
        return real

    def tree(self, name: str | Path, *, reading: bool = False) -> Path:
        """Like `path`, but also checks every link below the folder."""
        waiting, seen = [top := self.path(name, reading=reading)], set[Path]()
        while waiting:
            if (folder := waiting.pop()) not in seen and folder.is_dir():
                seen.add(folder)
                found = listing(folder)
                waiting += [folder / each for each in found.folders]
                waiting += [self.path(folder / each, reading=reading) for each in found.links]
        return top

    def name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix() if path.is_relative_to(self.root) else str(path)

    def arg(self, path: Path) -> str:
        """Returns a path as a command's argument that cannot pass for a flag, an override or a home folder."""
        name = self.name(path)
        return f"./{name}" if re.match(r"[-~]|[\w.-]+=", name) else name

    def internal(self, *parts: str) -> Path:
        return self.path(Path(OWN, *parts))

    def contents(self) -> Contents:
        found = Contents()
        self._scan(self.root, found, 0)
        return found

    def _scan(self, folder: Path, found: Contents, depth: int) -> None:
        try:
            inside = listing(folder)
        except (PermissionError, FileNotFoundError):  # such as lost+found, or what is being deleted
            return
        below = inside.folders
        # A dataset may have a folder for each clip.
        is_data = len(below) > _MOST_SUBFOLDERS and not (folder / below[0] / RUN_MARK).exists()
        if inside.marks.intersection(RUN_MARKS):
            found.runs.append(folder)
            own = {part.name for part in RunFolder(folder).parts}
            below = [name for name in below if name not in own]
        elif STATE in inside.marks:
            found.datasets.append(folder)
        elif "model_index.json" in inside.marks:
            found.models.append(folder)
            return
        elif PAIRS_MARK in inside.marks:
            found.pairs.append(folder)
            return
        elif inside.marks & {CACHE_MARK, PREVIEW_MARK, "pyvenv.cfg"} or folder == self.root / RESULTS:
            return
        else:
            found.samples += [folder] * (SAMPLES_MARK in inside.marks)
            found.recipes += [folder / name for name in inside.recipes]
            if depth and (inside.media or is_data or MANIFEST in inside.marks):
                found.footage.append(folder)
        for name in below if depth < _DEEPEST and not is_data else ():
            if not name.startswith("."):
                self._scan(folder / name, found, depth + 1)


def new_name(text: str, what: str) -> str:
    if not _NAME.fullmatch(text := text.strip()):
        raise ReeltrainError(f"Give the {what} a name of up to 64 letters, digits, spaces, dots and dashes.")
    return text


def cache_by_stat(size: int) -> Callable[[Callable[[Path], T]], Callable[[Path], T]]:
    """Caches a function of a file or folder until the path's `stat` changes."""

    def decorate(make: Callable[[Path], T]) -> Callable[[Path], T]:
        @lru_cache(size)
        def remembered(path: Path, stamp: object) -> T:
            return make(path)

        @wraps(make)
        def current(path: Path) -> T:
            stat = path.stat()
            if path.is_dir() and abs(time.time() - stat.st_mtime) < _SETTLED_SECONDS:
                return make(path)
            return remembered(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))

        return current

    return decorate


class Listing(NamedTuple):
    folders: list[str]
    links: list[str]
    recipes: list[str]
    marks: frozenset[str]
    media: int


_MARKS = {
    *RUN_MARKS,
    CACHE_MARK,
    PREVIEW_MARK,
    SAMPLES_MARK,
    PAIRS_MARK,
    STATE,
    MANIFEST,
    "model_index.json",
    "pyvenv.cfg",
}


@cache_by_stat(20_000)
def listing(folder: Path) -> Listing:
    folders, links, recipes, marks, media = [], [], [], set(), 0
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        suffix = os.path.splitext(entry.name)[1].lower()
        marks |= {entry.name} & _MARKS
        # Windows' junctions are links too, though only their targets tell.
        if entry.is_symlink() or (os.name == "nt" and entry.is_dir() and os.path.realpath(entry) != entry.path):
            links.append(entry.name)
        elif entry.is_dir():
            folders.append(entry.name)
        elif suffix in (".yaml", ".yml") and not entry.name.startswith("."):
            recipes.append(entry.name)
        else:
            media += suffix in MEDIA_SUFFIXES
    return Listing(folders, links, recipes, frozenset(marks), media)
