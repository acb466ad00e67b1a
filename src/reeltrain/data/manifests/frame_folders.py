"""Telling the frames of one clip from a folder of unrelated stills, by their names alone."""

import os
import re
from collections import Counter, defaultdict
from itertools import pairwise

from reeltrain.data.manifests.leftovers import is_paperwork
from reeltrain.data.manifests.paths import suffix_of
from reeltrain.data.manifests.sidecars import CAPTION_SUFFIXES, pair_sidecars, stem_of
from reeltrain.data.manifests.walk import Folder
from reeltrain.media.source import IMAGE_SUFFIXES, MEDIA_SUFFIXES

_FRAME_SUFFIXES = IMAGE_SUFFIXES - {".apng", ".gif"}
_NOT_FRAME_SUFFIXES = MEDIA_SUFFIXES - _FRAME_SUFFIXES
_NUMBERED = re.compile(r"(.*?)(\d+)(\.\w+)")
_PHOTO_PREFIX = re.compile(r"(_?dsc[fn]?|img|pxl|gopr|dji|p|image|photo|pic|picture|still|screenshot)[ _-]?", re.I)
_CAPTION_STEMS = ("caption", "prompt", "text")


def find_frame_folders(top: str, folders: list[Folder], layout: str) -> dict[str, str | None]:
    """Each folder that holds one clip's frames, with the path of its caption file."""
    if layout == "files":
        return {}
    beside = _captions_beside(top, folders)
    found = {}
    for folder in filter(_holds_only_images, folders):
        # When classes are asked for, a folder with no class folder above it is itself the class.
        if layout == "classes" and len(os.path.dirname(folder.path)) <= len(top):
            continue
        outside, inside = beside.get(folder.path), _caption_inside(folder)
        if layout == "frames" or _is_sequence(folder, has_caption=bool(outside or inside)):
            inside = inside or _only_caption(folder)
            found[folder.path] = outside or (inside and os.path.join(folder.path, inside))
    return found


def _captions_beside(top: str, folders: list[Folder]) -> dict[str, str]:
    children: dict[str, dict[str, tuple[str, ...]]] = defaultdict(dict)
    for folder in folders:
        parent, name = os.path.split(folder.path)
        children[parent][folder.path] = (name,)
    own = next(filter(os.path.isfile, (top + suffix for suffix in CAPTION_SUFFIXES)), None)
    beside = {top: own} if own else {}
    for folder in folders:
        if folder.path in children:
            pairs = pair_sidecars(children[folder.path], _caption_files(folder))
            beside.update({child: os.path.join(folder.path, name) for child, name in pairs.items()})
    return beside


def _holds_only_images(folder: Folder) -> bool:
    if not _NOT_FRAME_SUFFIXES.isdisjoint(map(suffix_of, folder.files)):
        return False
    return not _FRAME_SUFFIXES.isdisjoint(map(suffix_of, folder.files))


def _is_sequence(folder: Folder, *, has_caption: bool) -> bool:
    """Whether a folder's images are the frames of a clip. `has_caption` says that one captions it as a whole."""
    images = [name for name in folder.files if suffix_of(name) in MEDIA_SUFFIXES]
    matches = [match for name in images if (match := _NUMBERED.fullmatch(name))]
    if len(matches) < max(len(images), 2) or len({(match[1], match[3].lower()) for match in matches}) > 1:
        return False
    if pair_sidecars({name: (name, stem_of(name)) for name in images}, _caption_files(folder)):
        return False
    prefix, digits = matches[0][1], min(len(match[2]) for match in matches)
    if has_caption or "frame" in prefix.lower():
        return True
    numbers = sorted(int(match[2]) for match in matches)
    steps = Counter(later - earlier for earlier, later in pairwise(numbers))
    if max(steps.values()) < 0.9 * (len(numbers) - 1):
        return False
    if _PHOTO_PREFIX.fullmatch(prefix):
        # Cameras count in four digits; frame extractors write img_00001.jpg.
        return digits >= 5 and prefix.islower() and numbers[0] <= 1
    # People number photos 1, 2, 3 or 001; programs leave room for thousands of frames.
    return digits >= 4 or (len(numbers) >= 8 and not prefix and numbers[0] == 0)


def _caption_inside(folder: Folder) -> str | None:
    """The caption file in a folder that is named for the folder as a whole."""
    stems = (os.path.basename(folder.path), *_CAPTION_STEMS)
    media_stems = {stem_of(name) for name in folder.files if suffix_of(name) in MEDIA_SUFFIXES}
    return pair_sidecars({"": tuple(stem for stem in stems if stem not in media_stems)}, _caption_files(folder)).get("")


def _only_caption(folder: Folder) -> str | None:
    """In a folder known to hold frames, a lone caption file may have any name."""
    names = _caption_files(folder)
    return names[0] if len(names) == 1 else None


def _caption_files(folder: Folder) -> list[str]:
    return [name for name in folder.files if suffix_of(name) in CAPTION_SUFFIXES and not is_paperwork(name)]
