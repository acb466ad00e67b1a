"""The folders that `reeltrain sample` has written, and the run or model that each is of."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import SAMPLES_MARK, read_json
from reeltrain.ui.request import workspace
from reeltrain.ui.workspace import RESULTS, cache_by_stat, listing

_NUMBER = r"(-?\d+(?:\.\d+)?(?:e[+-]\d+)?)"
_CELL = re.compile(rf"(?:step-(\d+))?_?(?:strength-{_NUMBER})?")
_PART_OF_A_RUN = re.compile(r"/(final|best|checkpoints/step-\d+)$")


class Samples(NamedTuple):
    """One folder of videos. In a grid, each cell has one."""

    folder: Path
    source: str
    """The run, by its name in the page's folder, or else the model as it was typed."""
    model: str
    """A hash of the weights."""
    step: int | None
    strength: float | None
    videos: list[dict[str, Any]]
    """The rows of its plan. Their files may still be missing."""

    def present(self) -> set[str]:
        return {entry.name for entry in os.scandir(self.folder) if entry.is_file(follow_symlinks=False)}


@cache_by_stat(5000)
def _read(plan: Path) -> Samples | None:
    """Returns None for a damaged plan, of which `sample` says more."""
    try:
        stored = read_json(plan)
        model, cell = stored["model"], _CELL.fullmatch(plan.parent.name)
        source = workspace.name(Path(os.path.normpath(workspace.root / model["source"])))
        step = int(cell[1]) if cell and cell[1] else model.get("step")
        strength = float(cell[2]) if cell and cell[2] else None
        videos = [row for row in stored["videos"] if os.path.basename(row["file_name"]) == row["file_name"]]
        return Samples(plan.parent, _PART_OF_A_RUN.sub("", source), model.get("id", ""), step, strength, videos)
    except (ReeltrainError, LookupError, TypeError):
        return None


def samples_in(folder: Path) -> list[Samples]:
    """Returns the folder's own samples, or its grid's cells in order."""
    try:
        folders = [folder, *(folder / name for name in listing(folder).folders if _CELL.fullmatch(name))]
        found = (_read(each / SAMPLES_MARK) for each in folders if SAMPLES_MARK in listing(each).marks)
        return sorted(filter(None, found), key=lambda cell: (cell.step or 0, cell.strength or 0))
    except FileNotFoundError:  # it is being deleted
        return []


def result_folders() -> list[Path]:
    """Returns the folders under results/, newest first."""
    home = workspace.path(RESULTS)
    return [home / name for name in reversed(listing(home).folders) if name[0] != "."] if home.is_dir() else []


def all_samples() -> list[Samples]:
    """Returns the page's samples, oldest first, and then those from a shell."""
    folders = [*reversed(result_folders()), *workspace.contents().samples]
    return [each for folder in folders for each in samples_in(folder)]
