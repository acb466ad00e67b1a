"""Refuses output folders in which `prepare` would hide footage, runs or other datasets.

Scans for clips and the web page do not look inside a dataset, and deleting one on the page deletes its whole folder.
"""

import logging
import os
from pathlib import Path

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import PREVIEW_MARK, RUN_MARKS
from reeltrain.data.manifests.rows import names_media
from reeltrain.data.prepared import STATE
from reeltrain.prepare.exporting import CLIP_LIST, read_clip_list

logger = logging.getLogger(__name__)

_KINDS = {STATE: "the dataset", **dict.fromkeys(RUN_MARKS, "the run"), "model_index.json": "the model"}


def require_own_folders(raw: Path, dataset: Path, clips: Path | None) -> None:
    if not raw.exists():
        raise ReeltrainError(f"{raw} does not exist. Name a folder of videos and photos.")
    for flag, folder in (("--out", dataset), ("--clips", clips)):
        if folder and (folder.is_file() or _is_inside(raw, folder)):
            raise ReeltrainError(f"{flag}: {folder} is a file, or holds the footage. Name a new folder.")
    if clips and _is_inside(dataset, clips):
        raise ReeltrainError(f"--clips: {clips} holds the dataset. Name a new folder.")
    if not (dataset / STATE).is_dir():
        for parent in dataset.resolve().parents:
            if kind := _kind(parent, STATE, *RUN_MARKS):
                raise ReeltrainError(f"--out: {dataset} lies inside {kind} {parent}. Name a folder beside it.")
        _require_nothing_in(dataset, "--out")
    elif _is_inside(dataset, raw) and (found := _found_in(dataset, skip=STATE)):
        logger.warning("%s holds %s. Nothing in a dataset's folder is read as footage: move it out.", dataset, found)
    if clips:
        read_clip_list(clips)
        if not any((clips / mark).exists() for mark in (CLIP_LIST, PREVIEW_MARK)):
            # Elsewhere the folder is not marked, and so hides nothing.
            _require_nothing_in(clips, "--clips", deeply=_is_inside(clips, raw) or _is_inside(clips, dataset))


def _is_inside(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())


def _kind(folder: Path, *marks: str) -> str | None:
    return next((_KINDS[mark] for mark in marks if os.path.exists(folder / mark)), None)


def _require_nothing_in(folder: Path, flag: str, *, deeply: bool = True) -> None:
    if kind := _kind(folder, *_KINDS):
        raise ReeltrainError(f"{flag}: {folder} is {kind} of another command. Name a new folder.")
    if deeply and (found := _found_in(folder)):
        raise ReeltrainError(f"{flag}: {folder} holds {found}. Name a new folder.")


def _found_in(folder: Path, skip: str = "") -> str | None:
    """Names the first dataset, run, model or footage below `folder`. Exported clips and previews are no footage."""
    for parent, below, names in os.walk(folder):
        if parent != str(folder) and (kind := _kind(Path(parent), *_KINDS)):
            return f"{kind} {parent}"
        is_made = parent != str(folder) and not {CLIP_LIST, PREVIEW_MARK}.isdisjoint(names)
        if not is_made and (media := min(filter(names_media, names), default=None)):
            return f"footage, such as {Path(parent, media)}"
        below[:] = sorted(set(below) - {skip})
    return None
