"""Finds and checks the files that go with a clip: its mask, control video, rejected twin and reference pictures."""

import os
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from reeltrain.conditioning.config import ReferencesConfig
from reeltrain.core.errors import ReeltrainError
from reeltrain.data.clips import Picture
from reeltrain.data.config import DatasetConfig
from reeltrain.data.manifests.rows import Locator
from reeltrain.data.media.source import IMAGE_SUFFIXES, MediaInfo, Source
from reeltrain.data.records import Record, Unusable
from reeltrain.data.scan import Finding, Media

REJECTED = "rejected"
ROLES = ("mask", "control", REJECTED)
_ASPECT_TOLERANCE = 0.05  # tools round a mask's sides to what their network or codec takes
_MISSING_SECONDS = 0.1
_NO_MEDIA = (".txt", ".json", ".jsonl", ".csv", ".caption")


References = tuple[tuple[Picture, ...], ...]
_ANGLES = ("yaw", "pitch", "roll")


class PairedFiles:
    """Finds a clip's mask and control video in its manifest row, or else by name in the role's folder."""

    def __init__(self, dataset: DatasetConfig, roles: Collection[str], clips: Iterable[str] | None = None) -> None:
        """`clips` has the paths of all clips, used or not, if a file is to go only with the one that it is nearest."""
        self._roles = [role for role in ROLES if role in roles]
        path, self._root = Path(dataset.require_path()), dataset.root or dataset.folder
        self._locator = Locator(os.fspath(self._root))  # which knows the members of tar archives
        self._folders = {role: _by_name(role, folder) for role, folder in folders(dataset).items() if role in roles}
        self._by_path = clips is not None
        self._takers: dict[tuple[str, Path], set[Path]] = defaultdict(set)
        """For each role and name, the folders of the clips that match it best."""
        apart = tuple(
            os.path.join(folder, "") for folder in folders(dataset).values() if not path.is_relative_to(folder)
        )
        for clip in set(clips or ()) if self._folders else ():
            if not (clip.startswith(apart) or clip.lower().endswith(_NO_MEDIA)):
                for role, files in self._folders.items():
                    for name in _endings(Path(clip), files)[:1]:
                        self._takers[role, name].add(Path(clip).parent)

    def of(self, record: Record) -> dict[str, Source]:
        if not (record.extras or self._folders):
            return {}
        found = {role: (record.extras or {}).get(role) or self._in_folder(role, record) for role in self._roles}
        files = {role: self._locator.source(path) for role, path in found.items() if path}
        if REJECTED in files and str(files[REJECTED]) == str(record.source):
            raise Unusable("it is its own rejected clip. Name the worse clip of the pair, or remove the row.")
        return files

    def _in_folder(self, role: str, record: Record) -> str | None:
        for name in self._names(record, role):
            if files := self._folders.get(role, {}).get(name):
                clip = Path(str(record.source))
                own = [file for file in files if file.endswith(clip.suffix)] if files[1:] else files
                if len(own) != 1:
                    raise Unusable(f"it has several {role}s: {', '.join(files)}. Keep one.")
                return own[0]
        return None

    def _names(self, record: Record, role: str) -> list[Path]:
        """Returns where in the role's folder the clip's file may lie, without its suffix, best first."""
        if not self._by_path:
            clip = Path(record.source.member or record.source.path)
            clip = clip.relative_to(self._root) if clip.is_relative_to(self._root) else clip
            return [clip, clip.with_suffix(""), Path(clip.name), Path(clip.stem)]
        clip, files = Path(str(record.source)), self._folders.get(role, {})
        if not (names := _endings(clip, files)):
            return []
        # Of the clips that would take this file, it belongs to the one in the highest folder.
        rivals = self._takers[role, names[0]]
        if any(len(folder.parts) < len(clip.parent.parts) for folder in rivals):
            return []
        if others := sorted(each for each in rivals - {clip.parent} if len(each.parts) == len(clip.parent.parts)):
            raise Unusable(
                f"the {role} {files[names[0]][0]} may be its own or that of the clip of the same name in {others[0]}. "
                f"Put each {role} in a subfolder named like its clip's, or share it with data.pair_by_path=false."
            )
        return names[:1]


def _endings(clip: Path, known: Container[Path]) -> list[Path]:
    """Returns the endings of the clip's path that are known, with or without its suffix, longest first."""
    endings = (Path(*clip.parts[at:]) for at in range(1, len(clip.parts)))
    return [name for ending in endings for name in (ending, ending.with_suffix("")) if name in known]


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
    """Checks that each file has the clip's aspect, and is a still or lasts until frame `end`."""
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


def reference_files(record: Record, config: ReferencesConfig) -> list[list[Source]]:
    """Returns the record's reference files as [identity][view]."""
    if listed := (record.extras or {}).get("references"):
        return [[Source(path) for path in views] for views in listed]
    if config.folder is None:
        return []
    name = Path(str(record.source))
    for folder in (config.folder / name.name, config.folder / name.stem):
        if folder.is_dir():
            groups = [folder, *sorted(child for child in folder.glob("[!.]*") if child.is_dir())]
            return [views for views in map(pictures_in, groups) if views]
    return []


def pictures_in(folder: Path) -> list[Source]:
    files = sorted(file for file in folder.glob("[!.]*") if file.suffix.lower() in IMAGE_SUFFIXES)
    return [Source(os.fspath(file)) for file in files]


def references_of(
    record: Record, files: list[list[Source]], findings: Mapping[Source, Finding], config: ReferencesConfig
) -> References:
    if len(files) > config.identities:
        raise Unusable(f"it has {len(files)} identities. Raise conditioning.references.identities to that.")
    if files:
        return tuple(tuple(_picture(source, findings[source]) for source in views) for views in files)
    whole = findings[record.source]
    if record.extras and "facedetect_v1" in record.extras and isinstance(whole, Media):
        if faces := _faces_of_differing_pose(Picture(record.source, *whole), record.extras, config):
            return (faces,)
        problem = "no two of its faces are sure, large and different enough. Lower conditioning.references.face_*"
    else:
        problem = (
            "it has no reference. Fill its references column, or give it a folder in conditioning.references.folder"
        )
    if config.required:
        raise Unusable(f"{problem}, or set conditioning.references.required=false.")
    return ()


def _picture(source: Source, finding: Finding) -> Picture:
    if isinstance(finding, str):
        raise Unusable(f"its reference {source} cannot be used: {finding}")
    return Picture(source, *finding)


def _faces_of_differing_pose(
    video: Picture, extras: Mapping[str, Any], config: ReferencesConfig
) -> tuple[Picture, ...]:
    """Picks faces by farthest-point sampling of their poses."""
    faces = _usable_faces(video, extras, config)
    if not faces:
        return ()
    poses = np.array(list(faces.values()))
    spread = np.ptp(poses, axis=0)
    if config.views > 1 and spread.max() <= config.face_angle:
        return ()
    taken = [int(poses[:, spread.argmax()].argmin())]
    while len(taken) < min(config.views, len(faces)):
        nearest = np.abs(poses[:, None] - poses[taken]).max(axis=2).min(axis=1)
        nearest[taken] = -1
        taken.append(int(nearest.argmax()))
    return tuple(list(faces)[index] for index in taken)


def _usable_faces(video: Picture, extras: Mapping[str, Any], config: ReferencesConfig) -> dict[Picture, list[float]]:
    """Maps each listed frame's first face to its pose."""
    faces, info = {}, video.info
    try:
        for frame, found in zip(extras.get("facedetect_v1_frame_index", ()), extras["facedetect_v1"], strict=True):
            if not found or frame >= info.frames or found[0]["detect"]["prob"] < config.face_confidence:
                continue
            left, top, width, height = (round(found[0]["detect"][key]) for key in ("left", "top", "width", "height"))
            box = max(left, 0), max(top, 0), min(left + width, info.width), min(top + height, info.height)
            if min(box[2] - box[0], box[3] - box[1]) > config.face_side:
                faces[video._replace(frame=frame, box=box)] = [float(found[0]["angle"][name]) for name in _ANGLES]
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise Unusable(
            f"its facedetect_v1 cannot be read ({error!r}). Give a list of faces for each entry of "
            "facedetect_v1_frame_index, each with detect (left, top, width, height, prob) and angle (yaw, pitch, roll)."
        ) from error
    return faces
