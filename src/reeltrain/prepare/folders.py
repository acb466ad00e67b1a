"""How the three folders of `prepare` may lie to each other, and to the user's other work."""

import logging
from pathlib import Path

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import PREVIEW_MARK
from reeltrain.data.prepared import STATE
from reeltrain.prepare.exporting import CLIP_LIST, read_clip_list
from reeltrain.recipe.overwriting import footage_in, held_in, kind_of, require_own_folder

logger = logging.getLogger(__name__)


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
            if (kind := kind_of(parent)) in ("dataset", "run"):
                raise ReeltrainError(f"--out: {dataset} lies inside the {kind} {parent}. Name a folder beside it.")
        _require_nothing_in("--out", dataset)
    elif _is_inside(dataset, raw) and (found := held_in(dataset) or footage_in(dataset, CLIP_LIST)):
        logger.warning("%s holds %s. Nothing in a dataset's folder is read as footage: move it out.", dataset, found)
    if clips:
        read_clip_list(clips)
        is_new = not any((clips / mark).exists() for mark in (CLIP_LIST, PREVIEW_MARK))
        # Elsewhere the folder is not marked, and so hides nothing.
        if is_new and (kind_of(clips) or _is_inside(clips, raw) or _is_inside(clips, dataset)):
            _require_nothing_in("--clips", clips)


def _require_nothing_in(flag: str, folder: Path) -> None:
    require_own_folder(flag, folder)
    if found := footage_in(folder, CLIP_LIST):
        raise ReeltrainError(f"{flag}: {folder} holds {found}. Name a new folder.")


def _is_inside(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())
