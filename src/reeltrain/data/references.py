"""Finding a record's reference pictures: in its manifest row, in its folder, or among its own faces."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from reeltrain.conditioning.config import ReferencesConfig
from reeltrain.data.clips import Picture
from reeltrain.data.media.source import IMAGE_SUFFIXES, Source
from reeltrain.data.records import Record, Unusable
from reeltrain.data.scan import Finding
from reeltrain.data.scanned import Media

References = tuple[tuple[Picture, ...], ...]

_ANGLES = ("yaw", "pitch", "roll")


def reference_files(record: Record, config: ReferencesConfig) -> list[list[Source]]:
    """Nested as [identity][view]."""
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
    """An extreme pose first, and then each time the one that differs most from those already taken."""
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
    """The first face of each listed frame, with its pose."""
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
