"""Which column of a manifest plays which role."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from reeltrain.errors import ReeltrainError, suggest

# In order of preference: DiffSynth's `image` is the media only in a row that has no `video`.
_NAMES = {
    "path": "path file_path filepath disk_path video_path video_mount_path media_path file_name filename "
    "video_file_name video video_file file media image_path image_file_name image_file image",
    "caption": "caption captions cap text texts prompt prompts single_caption",
    "label": "label class class_name class_label",
    "start_frame": "start_frame frame_start",
    "end_frame": "end_frame frame_end",
    "width": "width resolution_width",
    "height": "height resolution_height",
    "resolution": "resolution",
    "fps": "fps frame_rate framerate",
    "frames": "num_frames frames frame_count n_frames",
    "duration": "duration video_duration",
    "references": "references ref_images reference_images reference_image vace_reference_image ref_image reference",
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
    """For each role that a row can fill, the positions of its candidate columns, best first."""

    names: tuple[str, ...]
    positions: Mapping[str, tuple[int, ...]]
    worst_first: tuple[tuple[str, int], ...]
    """The same as pairs, in the order in which each may overwrite the one before."""

    def named(self, role: str) -> list[str]:
        return [self.names[position] for position in self.positions.get(role, ())]


def plain_name(name: str) -> str:
    """One spelling for `File Name`, `file-name`, `fileName` and `file_name`."""
    return _WORD_BREAK.sub("_", name.strip("\ufeff\u200b'# ")).strip("_").lower()


def match_columns(names: Sequence[str], chosen: Mapping[str, str]) -> Columns:
    plain = [plain_name(name) for name in names]
    taken = {plain_name(name) for name in chosen.values()}
    positions = {}
    for role, known in _KNOWN.items():
        if role in chosen:
            exact = [index for index, name in enumerate(names) if name == chosen[role]]
            found = exact or [index for index, name in enumerate(plain) if name == plain_name(chosen[role])]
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
    """How much a row looks like a header."""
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
