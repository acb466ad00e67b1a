"""A mirror: a copy of a run folder in a store, under the same names, and fetching from it.

A checkpoint counts once its index is there, which is sent after all that a resume from it needs.
"""

import json
import logging
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import INDEX, MIRROR_MARK, PAIR_MARK, RUN_MARK, is_partial, require_version, sync
from reeltrain.core.progress import progress
from reeltrain.core.threads import side_by_side
from reeltrain.runs.folder import EXPERTS, RunFolder
from reeltrain.runs.store import Store

if TYPE_CHECKING:
    from reeltrain.runs.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

VERSION = 1
CHECKPOINT = re.compile(r"(?P<folder>(?P<network>(?:high/|low/)?)checkpoints/step-(?P<step>\d{8,}))/(?P<file>[^/]+)")
FINAL = re.compile(r"(high/|low/)?final/")
_PLAIN_NAME = re.compile(r"([^./\\:][^/\\:]*/)*[^./\\:][^/\\:]*")  # it is not hidden, and leads nowhere else

Stamp = list[int]
"""A file's size and its time of change, in whole milliseconds."""


def stamp_of(file: Path) -> Stamp:
    stat = file.stat()
    return [stat.st_size, stat.st_mtime_ns // 10**6]


@dataclass
class Mark:
    """`reeltrain-mirror.json`. The run folder has one too, with only `run`."""

    run: str
    """A random id of the run."""
    name: str = ""
    """The name of the run's folder."""
    writer: str = ""
    """A random id of the last process to take the mirror over. An earlier one stops writing."""
    files: dict[str, Stamp] = field(default_factory=dict)
    """Each file's stamp when it was sent."""

    @classmethod
    def parse(cls, content: bytes, where: str) -> "Mark":
        try:
            stored = json.loads(content)
            require_version(where, stored["version"], VERSION)
            return cls(str(stored["run"]), stored["name"], stored["writer"], dict(stored["files"]))
        except (ValueError, KeyError, TypeError):
            raise ReeltrainError(f"{where} is damaged. Restore it from a copy, or name another mirror.") from None

    @classmethod
    def of_store(cls, store: Store) -> "Mark | None":
        content = store.read(MIRROR_MARK)
        return None if content is None else cls.parse(content, f"{store.url}/{MIRROR_MARK}")

    @classmethod
    def of_folder(cls, folder: Path) -> "Mark | None":
        file = folder / MIRROR_MARK
        return cls.parse(file.read_bytes(), str(file)) if file.is_file() else None

    def to_json(self) -> dict[str, Any]:
        return {"format": "reeltrain-mirror", "version": VERSION, **asdict(self)}


def checkpoint_name(network: str, step: int) -> str:
    """`network` is a prefix: "", "high/" or "low/"."""
    return f"{network}checkpoints/step-{step:08d}"


def networks_of(folder: RunFolder) -> dict[str, RunFolder]:
    """Returns a run's networks, by their prefix in the mirror."""
    return {f"{name}/" * bool(name): run for name, run in folder.networks.items()}


def small_files(root: RunFolder) -> dict[str, Path]:
    """Returns all that a run writes and a mirror holds, apart from checkpoints."""
    places = {root.path / PAIR_MARK}
    for run in (root, *root.networks.values()):
        places |= run.parts - {run.checkpoints, run.earlier_final, run.logs, *(run.path / name for name in EXPERTS)}
        places |= {run.path / RUN_MARK, *run.logs.glob("rank-*.log"), *run.path.glob("*-until-*.jsonl")}
    files = [file for place in places for file in (place.rglob("*") if place.is_dir() else [place]) if file.is_file()]
    names = {file.relative_to(root.path).as_posix(): file for file in sorted(files)}
    return {name: file for name, file in names.items() if _PLAIN_NAME.fullmatch(name)}


@dataclass
class Mirror:
    """What a store held when it was listed. A plain copy of a run folder has no `mark`."""

    store: Store
    mark: Mark | None
    sizes: dict[str, int | None]
    damaged: set[str] = field(default_factory=set)
    """The checkpoints that failed their checksums when they were fetched."""

    @classmethod
    def read(cls, store: Store, mark: Mark | None) -> "Mirror":
        sizes = {name: size for name, size in store.sizes().items() if _PLAIN_NAME.fullmatch(name)}
        if mark and MIRROR_MARK not in sizes:  # some file systems report a failed listing as an empty one
            raise ReeltrainError(f"{store.url} cannot be listed. Check the connection and the right to list it.")
        return cls(store, mark, sizes)

    @property
    def networks(self) -> list[str]:
        return [f"{name}/" for name in EXPERTS] if PAIR_MARK in self.sizes else [""]

    def steps(self, network: str) -> list[int]:
        """Returns the complete checkpoints' steps, oldest first."""
        found = (name for name in map(CHECKPOINT.fullmatch, self.sizes) if name and name["folder"] not in self.damaged)
        return sorted(int(name["step"]) for name in found if (name["network"], name["file"]) == (network, INDEX))

    def indexes(self, network: str) -> Iterator["Checkpoint"]:
        """Yields the checkpoints without their files, newest first."""
        from reeltrain.runs.checkpoint import Checkpoint, DamagedCheckpoint

        for step in reversed(self.steps(network)):
            name = checkpoint_name(network, step)
            with suppress(DamagedCheckpoint):  # `fetch_checkpoint` reports it
                yield Checkpoint.parse(Path(name), self.store.read(f"{name}/{INDEX}") or b"")

    def fetch(self, names: Collection[str], root: Path) -> None:
        """Downloads those of the files that differ. Each gets the time that the original had, as its stamp."""
        stamps = self.mark.files if self.mark else {}

        def is_current(name: str) -> bool:
            return (root / name).is_file() and stamp_of(root / name) == stamps.get(name)

        def get(name: str) -> None:
            self.store.get(name, root / name)
            if name in stamps:
                os.utime(root / name, ns=(stamps[name][1] * 10**6,) * 2)
            advance()

        # A file can be newer than the stamps, which are sent last.
        wanted = [n for n in names if n in self.sizes and not (is_current(n) and stamps[n][0] == self.sizes[n])]
        with progress("Fetching files", len(wanted)) as advance:
            side_by_side(get, wanted)

    def fetch_checkpoint(self, network: str, step: int, root: Path, *groups: str) -> bool:
        """Downloads these groups, or all, and checks them. Returns false, with a warning, if they are damaged."""
        from reeltrain.runs.checkpoint import Checkpoint, DamagedCheckpoint

        name = checkpoint_name(network, step)
        path, content = root / name, self.store.read(f"{name}/{INDEX}") or b""
        partial = path.with_name(f".{path.name}.fetching")  # it outlives a kill, so that whole files come only once

        def get(file: str) -> None:
            self.store.get(f"{name}/{file}", partial / Path(file).name)
            advance()

        for other in set(path.parent.glob(".*.fetching")) - {partial}:
            shutil.rmtree(other)
        try:
            checkpoint = Checkpoint.parse(partial, content)
            files = [file for file in checkpoint.files(*groups) if not checkpoint.is_sound(file)]
            with progress(f"Fetching step {step}", len(files)) as advance:
                side_by_side(get, files)
            checkpoint.verify(*groups)
        except (DamagedCheckpoint, FileNotFoundError) as error:
            if isinstance(error, FileNotFoundError) and not str(error.filename).startswith(self.store.url):
                raise
            logger.warning("%s/%s is damaged or incomplete, and is passed over.", self.store.url, name)
            self.damaged.add(name)
            shutil.rmtree(partial, ignore_errors=True)
            return False
        (partial / INDEX).write_bytes(content)
        for entry in [*partial.iterdir(), partial]:
            entry.unlink() if is_partial(entry.name) else sync(entry)
        if path.exists():
            RunFolder(root / network).set_aside(step)
        partial.rename(path)
        return True
