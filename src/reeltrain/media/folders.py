"""Folders of frames, and the files that operating systems leave among them."""

import os
import re

from reeltrain.errors import first_line
from reeltrain.media.source import IMAGE_SUFFIXES, MediaError, Source

_LITTER = frozenset(
    {"thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "system volume information"}  # Windows
    | {"__macosx", "icon\r"}  # macOS
    | {"@eadir", "#recycle", "@recycle", "lost+found", "__pycache__"}  # network drives, Linux, Python
)
_DIGITS = re.compile(r"([0-9]+)")


def is_litter(name: str) -> bool:
    """Whether a file or folder of this name (not a path) is hidden, or was made by the system or an office program."""
    return name.startswith((".", "~$")) or name.lower() in _LITTER


def frame_files(folder: str) -> list[str]:
    """Full paths of the images directly in `folder`, in playing order."""
    try:
        with os.scandir(folder) as entries:
            names = [entry.name for entry in entries if _is_frame(entry)]
    except (OSError, ValueError) as error:
        reason = f"The folder cannot be listed ({first_line(error)}). Check its path and permissions."
        raise MediaError(Source(folder), reason) from error
    return [os.path.join(folder, name) for name in _in_playing_order(names)]


def _is_frame(entry: os.DirEntry[str]) -> bool:
    # A broken link stays in, so that it is reported instead of leaving a silent jump in the clip.
    suffix = os.path.splitext(entry.name)[1].lower()
    return suffix in IMAGE_SUFFIXES and not is_litter(entry.name) and not entry.is_dir()


def _in_playing_order(names: list[str]) -> list[str]:
    """By Latte's frame number where that tells all frames apart; otherwise as a file manager sorts."""
    tails = [name.partition(".")[0].rpartition("_")[2] for name in names]
    numbered = {int(tail): name for tail, name in zip(tails, names, strict=True) if _DIGITS.fullmatch(tail)}
    if len(numbered) == len(names):
        return [numbered[number] for number in sorted(numbered)]
    return sorted(names, key=_natural_key)


def _natural_key(name: str) -> tuple[list[str | int], str]:
    parts = _DIGITS.split(os.path.splitext(name)[0].casefold())
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], name
