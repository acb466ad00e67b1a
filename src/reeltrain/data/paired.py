"""Finding the files that are paired with a clip, a mask or a control video, and checking that they match it."""

import os
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from reeltrain.core.errors import ReeltrainError
from reeltrain.data.clips import Picture
from reeltrain.data.config import DatasetConfig
from reeltrain.data.manifests.rows import Locator
from reeltrain.data.media.source import MediaInfo, Source
from reeltrain.data.records import Record, Unusable
from reeltrain.data.scan import Finding

ROLES = ("mask", "control")
_ASPECT_TOLERANCE = 0.05  # tools round a mask's sides to what their network or codec takes
_MISSING_SECONDS = 0.1
_NO_MEDIA = (".txt", ".json", ".jsonl", ".csv", ".caption")


class PairedFiles:
    """A record's own column comes first, and then its namesake in the dataset's folder for the role."""

    def __init__(self, dataset: DatasetConfig, roles: Collection[str]) -> None:
        self._roles = [role for role in ROLES if role in roles]
        path = dataset.require_path()
        self._root = dataset.root or (path if path.is_dir() else path.parent)
        self._locator = Locator(os.fspath(self._root))  # which knows the members of tar archives
        self._folders = {role: _by_name(role, folder) for role, folder in folders(dataset).items() if role in roles}

    def of(self, record: Record) -> dict[str, Source]:
        if not (record.extras or self._folders):
            return {}
        found = {role: (record.extras or {}).get(role) or self._in_folder(role, record) for role in self._roles}
        return {role: self._locator.source(path) for role, path in found.items() if path}

    def _in_folder(self, role: str, record: Record) -> str | None:
        """At the same place below the folder as the clip is below the data, or else directly in it."""
        clip = Path(record.source.member or record.source.path)
        clip = clip.relative_to(self._root) if clip.is_relative_to(self._root) else clip
        for name in (clip, clip.with_suffix(""), Path(clip.name), Path(clip.stem)):
            if files := self._folders.get(role, {}).get(name):
                own = [file for file in files if file.endswith(clip.suffix)] if files[1:] else files
                if len(own) != 1:
                    raise Unusable(f"it has several {role}s: {', '.join(files)}. Keep one.")
                return own[0]
        return None


def folders(dataset: DatasetConfig) -> dict[str, Path]:
    return {role: folder for role in ROLES if (folder := getattr(dataset, f"{role}_folder"))}


def _by_name(role: str, folder: Path) -> dict[Path, list[str]]:
    if not folder.is_dir():
        raise ReeltrainError(f"data.{role}_folder: {folder} is not a folder. Name one that is.")
    files = defaultdict(list)
    for parent, _, names in os.walk(folder):
        for name in sorted(names):
            stem, suffix = os.path.splitext(name)
            if not name.startswith(".") and suffix.lower() not in _NO_MEDIA:
                place = Path(parent).relative_to(folder) / stem.removesuffix("-masklabel")
                files[place].append(os.path.join(parent, name))
    return files


def matched(
    files: Mapping[str, Source], findings: Mapping[Source, Finding], clip: MediaInfo, end: int
) -> tuple[tuple[str, Picture], ...]:
    """Each must have the clip's aspect, and be a still or last until the clip's frame `end`."""
    paired = []
    for role, source in files.items():
        if isinstance(finding := findings[source], str):
            raise Unusable(f"its {role} {source} cannot be used: {finding}")
        info = finding.info
        if abs(info.height / info.width * clip.width / clip.height - 1) > _ASPECT_TOLERANCE:
            raise Unusable(
                f"its {role} {source} is {info.height} x {info.width} (height x width), and the clip "
                f"{clip.height} x {clip.width}. Give one of the same aspect."
            )
        if info.frames not in (1, clip.frames) and _ends_early(info, clip, end):
            raise Unusable(
                f"its {role} {source} has {info.frames} frames, and ends before the clip's {end}. Give one that is "
                "as long, or an image."
            )
        paired.append((role, Picture(source, *finding)))
    return tuple(paired)


def _ends_early(info: MediaInfo, clip: MediaInfo, end: int) -> bool:
    if info.fps and clip.fps:
        return info.frames / info.fps + _MISSING_SECONDS < end / clip.fps
    return info.frames < end
