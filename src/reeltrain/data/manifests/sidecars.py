"""Files that lie beside a clip: its caption, its columns in JSON, and OneTrainer's `NAME-masklabel.png`."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.textfile import decode_text, unreadable
from reeltrain.data.manifests.columns import match_columns
from reeltrain.data.manifests.json_rows import decode_value, syntax_fault
from reeltrain.data.manifests.manifest import MANIFEST_SUFFIXES, record_of_row
from reeltrain.data.manifests.rows import (
    MAX_CAPTION_FILE_BYTES,
    Locator,
    Options,
    RowError,
    as_captions,
    checked_caption,
    suffix_of,
)
from reeltrain.data.media.source import IMAGE_SUFFIXES, MASK_MARK, MEDIA_SUFFIXES, is_mask_name
from reeltrain.data.records import Listing, Record, Skip, Unusable

CAPTION_SUFFIXES = (".txt", ".caption")
_SIDECAR_SUFFIXES = (*CAPTION_SUFFIXES, ".json")
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_USUAL_BYTES = 1 << 14


def stem_of(name: str) -> str:
    return name[: name.rfind(".")]


def pair_sidecars(stems: dict[str, tuple[str, ...]], names: Iterable[str]) -> dict[str, str]:
    """Maps each clip to its caption file among `names`. `stems` has the possible stems, best first."""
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


def pair_tables(stems: dict[str, tuple[str, ...]], names: Iterable[str], options: Options) -> dict[str, str]:
    """Maps each clip to the JSON file of its columns."""
    tables = [name for name in names if name[-5:].lower() == ".json"] if options.reader_version > 1 else []
    return pair_sidecars(stems, tables) if tables else {}


def read_sidecar(path: str, options: Options) -> tuple[str, ...]:
    return parse_sidecar(sidecar_bytes(path), path, options)


def sidecar_bytes(path: str) -> bytes:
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
    return data


def _text_of(data: bytes, name: str, options: Options) -> str:
    if len(data) > MAX_CAPTION_FILE_BYTES:
        raise ReeltrainError(
            f"{name} is larger than the limit of {MAX_CAPTION_FILE_BYTES:,} bytes for a caption file. Shorten it."
        )
    return decode_text(data, name, options.encoding)


def parse_sidecar(data: bytes, name: str, options: Options) -> tuple[str, ...]:
    try:
        if suffix_of(name) == ".json":
            return row_captions(_json_row(data, name, options), options)
        caption = " ".join(_text_of(data, name, options).split())
        return (checked_caption(caption),) if caption else ()
    except RowError as error:
        raise ReeltrainError(f"{name}: {error}.") from error


def with_columns(record: Record, data: bytes, name: str, locator: Locator, options: Options) -> Record:
    """Adds the keys of the clip's JSON file, as a manifest's columns. A caption file and a `.cls` come first."""
    row = _json_row(data, name, options)
    try:
        is_chosen = "caption" in options.columns or not record.captions
        captions = (is_chosen and row_captions(row, options)) or record.captions
        own = record_of_row(record.source, captions, row, locator, options)
    except RowError as error:
        raise Unusable(f"{name}: {error}.") from error
    return replace(own, label=record.label) if record.label else own


def _json_row(data: bytes, name: str, options: Options) -> dict[str, Any]:
    try:
        value, _ = decode_value(_text_of(data, name, options).strip(), 0, name, 1)
    except ValueError as error:
        raise ReeltrainError(f"{name}: {syntax_fault(error)}.") from error
    return value if isinstance(value, dict) else {}


def row_captions(value: dict[str, Any], options: Options) -> tuple[str, ...]:
    keys = match_columns(list(value), options.columns).named("caption")
    found = {as_captions(value[key]) for key in keys} - {()}
    if len(found) > 1:
        raise RowError(f"{' and '.join(map(repr, keys))} could each be the caption. Set data.columns.caption to one")
    return found.pop() if found else ()


def _fold(stem: str) -> str:
    # macOS stores an accent as a character of its own.
    return unicodedata.normalize("NFC", stem).casefold()


_DOCS_FILE = re.compile(
    r"(readme|licen[cs]e)(\.(md|txt|rst))?|(dataset_infos?|reeltrain-samples)\.json|shots(-\d+)?\.html"
    r"|.+\.(tar|parquet)\.index",
    re.IGNORECASE,
)
_ARCHIVE_SUFFIXES = frozenset({".7z", ".bz2", ".gz", ".rar", ".tar", ".tgz", ".xz", ".zip", ".zst"})


def is_docs_file(name: str) -> bool:
    return _DOCS_FILE.fullmatch(name) is not None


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


_NO_CLIP = (
    f"A name that ends in {MASK_MARK} marks a mask, but no video or still beside it has the rest of its name. "
    f"Name it after its clip, as in clip{MASK_MARK}.png, or remove it."
)


def attach_masks(listing: Listing, walked: Mapping[str, list[str]]) -> None:
    """Moves masks out of the listing, into their clips' `mask`. `walked` has the folders already listed."""
    paths = [str(record.source) for record in listing.records]
    reported = {path for path in _if_any_mask(paths + [skip.path for skip in listing.skipped]) if is_mask_name(path)}
    masks: dict[str, list[str]] = defaultdict(list)
    for mask in sorted({*reported, *_masks_in({path.rpartition(os.sep)[0] for path in paths}, walked)}):
        masks[_owner(mask).lower()].append(mask)
    if not masks:
        return
    listing.skipped = [skip for skip in listing.skipped if skip.path not in reported]
    kept = [(path, record) for path, record in zip(paths, listing.records, strict=True) if path not in reported]
    clips = [path for path, _ in kept] + [skip.path for skip in listing.skipped if _is_media(skip.path)]
    owners = {name for path in clips for name in _names(path)}
    listing.records = []
    for path, record in kept:
        # Letter case counts only where it tells two clips apart.
        found = [
            mask
            for name in _names(path)
            for mask in masks.get(name.lower(), ())
            if _owner(mask) == name or _owner(mask) not in owners
        ]
        if found and "mask" not in (record.extras or ()):
            # Of an image and a video, the one that is of the clip's own kind.
            mask = min(found, key=lambda mask: _is_image(mask) != _is_image(path)) if found[1:] else found[0]
            record = replace(record, extras={**(record.extras or {}), "mask": mask})
        listing.records.append(record)
    folded = set(map(str.lower, owners))
    listing.skipped += [Skip(mask, _NO_CLIP) for mask in sorted(reported) if _owner(mask).lower() not in folded]


def _masks_in(folders: set[str], walked: Mapping[str, list[str]]) -> Iterator[str]:
    for folder in folders:
        names = walked.get(folder)
        if names is None:
            with suppress(OSError, ValueError):  # the scan reports the clips that are said to lie there
                names = os.listdir(folder + os.sep)
        yield from (folder + os.sep + name for name in _if_any_mask(names or []) if is_mask_name(name))


def _if_any_mask(names: list[str]) -> list[str]:
    """Returns `names` if one may be a mask. One search is quicker than a test of each."""
    return names if f"{MASK_MARK}." in "/".join(names).lower() else []


def _owner(mask: str) -> str:
    return stem_of(mask)[: -len(MASK_MARK)]


def _names(path: str) -> tuple[str, ...]:
    return (path, stem_of(path)) if _is_media(path) else (path,)


def _is_media(path: str) -> bool:
    return suffix_of(path) in MEDIA_SUFFIXES


def _is_image(path: str) -> bool:
    return suffix_of(path) in IMAGE_SUFFIXES
