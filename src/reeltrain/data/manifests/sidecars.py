"""Caption files that lie beside their clips, and why any other file there was not used."""

import os
import re
import unicodedata
from collections.abc import Iterable

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.textfile import decode_text, unreadable
from reeltrain.data.manifests.columns import match_columns
from reeltrain.data.manifests.json_rows import decode_value, syntax_fault
from reeltrain.data.manifests.manifest import MANIFEST_SUFFIXES
from reeltrain.data.manifests.rows import (
    MAX_CAPTION_FILE_BYTES,
    Options,
    RowError,
    as_captions,
    checked_caption,
    suffix_of,
)

CAPTION_SUFFIXES = (".txt", ".caption")
_SIDECAR_SUFFIXES = (*CAPTION_SUFFIXES, ".json")
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_USUAL_BYTES = 1 << 14


def stem_of(name: str) -> str:
    return name[: name.rfind(".")]


def pair_sidecars(stems: dict[str, tuple[str, ...]], names: Iterable[str]) -> dict[str, str]:
    """For each clip, the one of `names` that captions it. `stems` gives what that may be called, best first."""
    exact: dict[str, str] = {}
    for name in names:
        suffix = suffix_of(name)
        if suffix in _SIDECAR_SUFFIXES:
            rival = exact.setdefault(stem := name[: -len(suffix)], name)
            if rival is not name and _SIDECAR_SUFFIXES.index(suffix) < _SIDECAR_SUFFIXES.index(suffix_of(rival)):
                exact[stem] = name
    pairs = {}
    for clip, choices in stems.items():
        for stem in choices:
            if stem in exact:
                pairs[clip] = exact[stem]
                break
    if len(pairs) < len(stems):
        # Only files that no clip has claimed, so that A.mp4 never borrows the caption of a.mp4.
        claimed = set(pairs.values())
        loose = {_fold(stem): name for stem, name in exact.items() if name not in claimed}
        for clip in stems.keys() - pairs.keys() if loose else ():
            if found := next((loose[key] for key in map(_fold, stems[clip]) if key in loose), None):
                pairs[clip] = found
    return pairs


def read_sidecar(path: str, options: Options) -> tuple[str, ...]:
    """The captions in a file. Raises ReeltrainError."""
    try:
        # A file object would cost more than the reading itself.
        descriptor = os.open(path, _READ_FLAGS)
        try:
            data = os.read(descriptor, _USUAL_BYTES)
            while len(data) <= MAX_CAPTION_FILE_BYTES and (more := os.read(descriptor, _USUAL_BYTES)):
                data += more
        finally:
            os.close(descriptor)
    except OSError as error:
        raise unreadable(path, error) from error
    return parse_sidecar(data, path, options)


def parse_sidecar(data: bytes, name: str, options: Options) -> tuple[str, ...]:
    if len(data) > MAX_CAPTION_FILE_BYTES:
        raise ReeltrainError(
            f"{name} is larger than the limit of {MAX_CAPTION_FILE_BYTES:,} bytes for a caption file. Shorten it."
        )
    text = decode_text(data, name, options.encoding)
    try:
        if suffix_of(name) == ".json":
            return _json_captions(text, name, options)
        caption = " ".join(text.split())
        return (checked_caption(caption),) if caption else ()
    except RowError as error:
        raise ReeltrainError(f"{name}: {error}.") from error


def _json_captions(text: str, name: str, options: Options) -> tuple[str, ...]:
    try:
        value, _ = decode_value(text.strip(), 0, name, 1)
    except ValueError as error:
        raise RowError(syntax_fault(error)) from error
    if not isinstance(value, dict):
        return ()
    keys = match_columns(list(value), options.columns).named("caption")
    found = {as_captions(value[key]) for key in keys} - {()}
    if len(found) > 1:
        raise RowError(f"{' and '.join(map(repr, keys))} could each be the caption. Set data.columns.caption to one")
    return found.pop() if found else ()


def _fold(stem: str) -> str:
    # macOS stores an accent as a character of its own.
    return unicodedata.normalize("NFC", stem).casefold()


_PAPERWORK = re.compile(
    r"(readme|licen[cs]e)(\.(md|txt|rst))?|(dataset_infos?|reeltrain-samples)\.json|shots(-\d+)?\.html", re.IGNORECASE
)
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
    if suffix in MANIFEST_SUFFIXES or suffix == ".toml":
        return "This file was not read. If it is a manifest, set data.path to it."
    if suffix in _ARCHIVE_SUFFIXES:
        return "Only plain .tar archives in a folder are read. Unpack this one."
    return f"{suffix or 'A name without an ending'} is not a known video or image type. Convert it to MP4 or PNG."
