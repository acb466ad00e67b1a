"""Why a file that lies among the clips was not used."""

import re

from reeltrain.data.manifests.formats import MANIFEST_SUFFIXES
from reeltrain.data.manifests.paths import suffix_of
from reeltrain.data.manifests.sidecars import CAPTION_SUFFIXES

_PAPERWORK = re.compile(r"(readme|licen[cs]e)(\.(md|txt|rst))?|dataset_infos?\.json", re.IGNORECASE)
_ARCHIVE_SUFFIXES = frozenset({".7z", ".bz2", ".gz", ".rar", ".tar", ".tgz", ".xz", ".zip", ".zst"})


def is_paperwork(name: str) -> bool:
    return _PAPERWORK.fullmatch(name) is not None


def leftover_reason(name: str) -> str:
    suffix = suffix_of(name)
    if suffix in CAPTION_SUFFIXES:
        return (
            "No clip takes its caption from this file: none has its name, or another caption file comes first. "
            "Name it after its clip, or remove it."
        )
    if suffix in MANIFEST_SUFFIXES:
        return "This file was not read. If it is a manifest, set data.path to it."
    if suffix in _ARCHIVE_SUFFIXES:
        return "Only plain .tar archives in a folder are read. Unpack this one."
    return f"{suffix or 'A name without an ending'} is not a known video or image type. Convert it to MP4 or PNG."
