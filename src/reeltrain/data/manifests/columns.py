"""Matches a manifest's columns to roles, and parses the structured ones."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from reeltrain.core.errors import ReeltrainError, suggest
from reeltrain.data.manifests.rows import Locator, RowError, as_frame, as_positive, as_structure, as_text, suffix_of
from reeltrain.data.media.source import ANIMATION_SUFFIXES, IMAGE_SUFFIXES, Box, MediaInfo, Source

BARE_KEY = "image_key"
"""The column for the keys of kohya's metadata, when they have no suffix."""
WITH_TAGS = "(caption and tags)"
"""The column that joins kohya's caption and tags. It is the caption unless `data.columns` names another."""
CROP_ROLES = ("crop_left", "crop_top", "crop_width", "crop_height")
# In order of preference: DiffSynth's `image` is the media only in a row that has no `video`.
_NAMES = {
    "path": "path file_path filepath disk_path video_path video_mount_path media_path file_name filename "
    "video_file_name video video_file file media image_path image_file_name image_file image "
    f"image_path_0 {BARE_KEY} chosen chosen_path chosen_video",
    "caption": "caption captions cap text texts prompt prompts single_caption",
    "label": "label class class_name class_label",
    "start_frame": "start_frame frame_start",
    "end_frame": "end_frame frame_end",
    **{role: role for role in (*CROP_ROLES, "left_out")},
    "width": "width resolution_width",
    "height": "height resolution_height",
    "resolution": "resolution",
    "fps": "fps frame_rate framerate",
    "frames": "num_frames frames frame_count n_frames",
    "duration": "duration video_duration",
    "references": "references ref_images reference_images reference_image vace_reference_image ref_image reference",
    "mask": "mask mask_path mask_file loss_mask vace_video_mask",
    "control": "control control_path control_video control_file_path control_path_0 vace_video",
    "rejected": "rejected rejected_path rejected_video",
    "facedetect_v1": "facedetect_v1",
    "facedetect_v1_frame_index": "facedetect_v1_frame_index",
    "shots": "shots",
}
_KNOWN = {role: names.split() for role, names in _NAMES.items()}
_ALL_KNOWN = frozenset(name for names in _KNOWN.values() for name in names)
_CAPTION_LIKE = re.compile(r"(?!neg|pre_shot|has_|num_)(\w+_)?(captions?|prompt|description)")
_WORD_BREAK = re.compile(r"[\s._-]+|(?<=[a-z])(?=[A-Z][a-z])")


@dataclass(frozen=True, slots=True)
class Columns:
    """The positions of the candidate columns for each role, best first."""

    names: tuple[str, ...]
    positions: Mapping[str, tuple[int, ...]]
    worst_first: tuple[tuple[str, int], ...]
    """(role, position) pairs, ordered so that better columns overwrite worse ones."""

    def named(self, role: str) -> list[str]:
        return [self.names[position] for position in self.positions.get(role, ())]


def plain_name(name: str) -> str:
    """Normalises `File Name`, `file-name` and `fileName` to `file_name`."""
    return _WORD_BREAK.sub("_", name.strip("\ufeff\u200b'# ")).strip("_").lower()


def match_columns(names: Sequence[str], chosen: Mapping[str, str]) -> Columns:
    plain = [plain_name(name) for name in names]
    taken = {plain_name(name) for name in chosen.values()}
    positions = {}
    for role, known in _KNOWN.items():
        if role in chosen:
            exact = [index for index, name in enumerate(names) if name == chosen[role]]
            found = exact or [index for index, name in enumerate(plain) if name == plain_name(chosen[role])]
        elif role == "caption" and WITH_TAGS in names:
            found = [names.index(WITH_TAGS)]
        else:
            present = [name for name in known if name in plain and name not in taken]
            found = [index for wanted in present for index, name in enumerate(plain) if name == wanted]
            if role == "caption" and not found:
                found = [i for i, name in enumerate(plain) if _CAPTION_LIKE.fullmatch(name) and name not in taken]
        if found:
            positions[role] = tuple(found)
    worst_first = tuple((role, index) for role, indices in positions.items() for index in reversed(indices))
    return Columns(tuple(names), positions, worst_first)


def count_known(names: Sequence[str], chosen: Mapping[str, str]) -> int:
    """Counts recognised column names, to tell a header from a row."""
    wanted = {plain_name(name) for name in chosen.values()}
    return sum(name in _ALL_KNOWN or name in wanted for name in map(plain_name, names))


def locates_media(columns: Columns) -> bool:
    return "path" in columns.positions or "shots" in columns.positions


def missing_column(file: str, line: int, role: str, names: Sequence[str], chosen: Mapping[str, str]) -> ReeltrainError:
    found = ", ".join(repr(name[:40]) for name in names[:20])
    if role in chosen:
        return ReeltrainError(
            f"{file}, line {line}: data.columns.{role} is {chosen[role]!r}, but the columns are {found}. "
            f"Set it to one of them.{suggest(chosen[role], names[:200])}"
        )
    return ReeltrainError(
        f"{file}, line {line}: no column names the media files; the columns are {found}. "
        "Call that column 'path' in a header row, or set data.columns.path to its name."
    )


_STILL_SUFFIXES = IMAGE_SUFFIXES - ANIMATION_SUFFIXES - {".webp"}
_CONTAINERS = frozenset({list, dict})


def declared_info(cells: Mapping[str, Any], source: Source) -> MediaInfo | None:
    """Returns the row's size, length and frame rate, or None unless it gives them all."""
    size = cells["resolution"] if isinstance(cells.get("resolution"), dict) else cells
    claims = (size.get("width"), size.get("height"), cells.get("fps"), cells.get("frames"), cells.get("duration"))
    if not _CONTAINERS.isdisjoint(map(type, claims)):
        return None
    return _parse(suffix_of(source.member or source.path) in _STILL_SUFFIXES, *claims)


# The clips of a dataset share few shapes, so most rows need neither parsing nor an object of their own.
@lru_cache(maxsize=1 << 14, typed=True)
def _parse(is_still: bool, width: Any, height: Any, fps: Any, frames: Any, duration: Any) -> MediaInfo | None:
    width, height, fps, frames = _count(width), _count(height), as_positive(fps), _count(frames)
    if width is None or height is None:
        return None
    if is_still:
        return MediaInfo(width, height, 1, None)
    if fps and frames is None and (seconds := as_positive(duration)):
        # The margin keeps 4.1 s at 30 fps from rounding down to 122.
        frames = int(fps * seconds + 1e-3)
    return MediaInfo(width, height, frames, float(fps)) if fps and frames else None


def _count(value: Any) -> int | None:
    # "1,280" and "1.000" are ambiguous, so the file is scanned instead.
    if isinstance(value, str) and value[-4:-3] in (",", "."):
        return None
    number = as_positive(value)
    return int(number) if number is not None and number % 1 == 0 else None


def read_crop(cells: Mapping[str, Any]) -> Box | None:
    try:
        numbers = [as_frame(cells.get(role), role) for role in CROP_ROLES]
    except RowError as error:
        raise RowError(f"the crop is not in whole pixels. Write {', '.join(CROP_ROLES)} as plain digits") from error
    if numbers == [None] * 4:
        return None
    left, top, width, height = numbers
    if not (width and height):
        raise RowError("the crop has no size. Give crop_width and crop_height, or empty all four crop cells")
    return Box(left or 0, top or 0, width, height)


def why_left_out(value: Any) -> str:
    """Returns the reason in a `left_out` cell, or "" for a kept row."""
    text = as_text(value, "left_out")
    return "" if text.lower() in ("no", "false", "0", "0.0", "-", "nan") else text


PAIRED_ROLES = ("mask", "control", "rejected")
EXTRA_ROLES = (*PAIRED_ROLES, "references", "facedetect_v1", "facedetect_v1_frame_index", "shots")


def read_extras(cells: Mapping[str, Any], locator: Locator) -> dict[str, Any] | None:
    """Parses the columns that conditionings read."""
    extras: dict[str, Any] = {}
    for role in EXTRA_ROLES:
        if role not in cells:
            continue
        value: Any
        if role in PAIRED_ROLES:
            # Other datasets keep polygons or flags under these names.
            value = locator.path(cells[role]) if type(cells[role]) is str else None
        elif role == "references":
            value = _references(cells[role], locator)
        elif role == "shots":
            value = _shots(as_structure(cells[role], role), locator)
        elif role == "facedetect_v1_frame_index":
            value = _frame_numbers(as_structure(cells[role], role), role)
        else:
            value = as_structure(cells[role], role)
        if value:
            extras[role] = value
    return extras or None


def paths_in(extras: Mapping[str, Any]) -> list[str]:
    views = [view for identity in extras.get("references", ()) for view in identity]
    paired = [extras[role] for role in PAIRED_ROLES if role in extras]
    return views + paired + [shot["path"] for shot in extras.get("shots", ()) if shot.get("path")]


def _references(value: Any, locator: Locator) -> list[list[str]]:
    """Returns paths as [identity][view]. A flat list is several views of one identity."""
    if isinstance(value, str):
        text = value.strip()
        value = as_structure(text, "references") if text.startswith("[") and text.endswith("]") else [text]
    if isinstance(value, list):
        nested = any(isinstance(item, list) for item in value)
        identities = [item if isinstance(item, list) else [item] for item in value] if nested else [value]
        if all(isinstance(view, str) and view.strip() for views in identities for view in views):
            return [[locator.path(view) for view in views] for views in identities if views]
    raise RowError("the references are not paths. Give a path, a list of paths, or such a list for each identity")


def _frame_numbers(value: Any, role: str) -> list[int | None]:
    if not isinstance(value, list) or None in (numbers := [as_frame(item, role) for item in value]):
        raise RowError(f"{role} is not a list of frame numbers. Write it as [0, 30]")
    return numbers


def _shots(value: Any, locator: Locator) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(shot, dict) for shot in value):
        raise RowError('shots is not a list of objects. Write it as [{"path": ..., "caption": ...}, ...]')
    for shot in value:
        if shot.get("path") is not None:
            if not isinstance(shot["path"], str) or not shot["path"].strip():
                raise RowError("a shot's path is not a file name. Write it as a string")
            shot["path"] = locator.path(shot["path"])
    return value
