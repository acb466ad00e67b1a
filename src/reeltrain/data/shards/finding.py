"""Decides whether a dataset is in shards: tar archives, or Parquet files with the media in a column."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from reeltrain.core.errors import is_url
from reeltrain.data import remote
from reeltrain.data.config import DatasetConfig
from reeltrain.data.manifests.columns import match_columns
from reeltrain.data.manifests.detect import absolute
from reeltrain.data.manifests.loose_files import walk
from reeltrain.data.manifests.manifest import MANIFEST_SUFFIXES
from reeltrain.data.manifests.rows import Options, suffix_of
from reeltrain.data.manifests.sidecars import is_docs_file, leftover_reason, stem_of
from reeltrain.data.media.content import is_litter
from reeltrain.data.media.ranges import open_stored
from reeltrain.data.media.source import MEDIA_SUFFIXES
from reeltrain.data.records import Listing, Skip
from reeltrain.data.remote import Stored

_PEEKED_BYTES, _PEEKED_FILES = 1 << 16, 8
_OTHER_SPLIT = re.compile(r"(?<![a-z])(test|val|validation)(?![a-z])", re.IGNORECASE)


class Shards(NamedTuple):
    files: list[Stored]
    listing: Listing
    """The layout, and what is said of the other files. It has no records."""


def location(path: Path | str) -> str:
    return path if isinstance(path, str) else absolute(path)


def options_of(part: DatasetConfig, reader_version: int, *, other_columns: bool = False) -> Options:
    columns, root = {str(role): name for role, name in part.columns.items()}, location(part.root) if part.root else None
    return Options(root, part.layout, columns, part.encoding, other_columns, reader_version)


def look_at(part: DatasetConfig, options: Options) -> tuple[list[Stored], Shards | None]:
    """Returns the files that the dataset's path names, and its shards if it has that layout."""
    path, listing = location(part.require_path()), Listing("")
    try:
        files = _list_files(path, listing) or []
    except OSError:
        return [], None  # the reader of folders says what is wrong
    return files, _find_shards(path, files, options, listing)


def _list_files(path: str, listing: Listing) -> list[Stored] | None:
    """Returns the files that `data.path` names; None for a local folder with clips in it, which is read otherwise."""
    if is_url(path) or remote.is_pattern(path):
        base = remote.base_of(path)
        return [
            file for file in remote.expand(path) if not any(map(is_litter, re.split(r"[/\\]", file.path[len(base) :])))
        ]
    if not os.path.isdir(path):
        return [remote.stat(path)] if os.path.isfile(path) else None
    for _, folders, names in os.walk(path):
        folders[:] = [name for name in folders if not is_litter(name)]
        if any(suffix_of(name) in MEDIA_SUFFIXES and not is_litter(name) for name in names):
            return None
    return [remote.stat(os.path.join(each.path, name)) for each in walk(path, listing) for name in each.files]


def _find_shards(path: str, files: list[Stored], options: Options, listing: Listing) -> Shards | None:
    """Returns None if there are loose clips, or a manifest that lists the members."""
    if options.layout == "frames" or any(suffix_of(file.path) in MEDIA_SUFFIXES for file in files):
        return None
    if shards := [file for file in files if suffix_of(file.path) == ".tar"]:
        if options.layout == "auto" and _has_manifest(files, shards):
            return None
        listing.layout = "tar"
    else:
        shards = [file for file in files if suffix_of(file.path) == ".parquet"]
        if not (shards and _holds_media(shards[0], options)):
            return None
        listing.layout = "parquet"
    base, own = remote.base_of(path), set(shards)
    others = [file.path for file in files if file not in own and not is_docs_file(os.path.basename(file.path))]
    listing.skipped += [Skip(other, leftover_reason(os.path.basename(other))) for other in others]
    splits = [file.path for file in shards if _OTHER_SPLIT.search(file.path[len(base) :])]
    if 0 < len(splits) < len(shards):
        listing.notes.append(
            f"All shards of {path} are trained on, also {splits[0]}. To leave a split out, name the others with a "
            "pattern, such as data/train-*."
        )
    if options.root:
        listing.notes.append(f"data.root has no effect, since {path} is not read through a manifest.")
    return Shards(shards, listing)


def _has_manifest(files: list[Stored], shards: list[Stored]) -> bool:
    """Tables of statistics often lie beside shards. A manifest of their members has paths like `0.tar/a.mp4`."""
    owners = {name for shard in shards for name in (shard.path, stem_of(shard.path))}
    tables = [file for file in files if suffix_of(file.path) in {*MANIFEST_SUFFIXES, ".txt"}]
    tables = sorted((file for file in tables if stem_of(file.path) not in owners), key=lambda file: -file.size)
    starts = (remote.read_range(file, 0, min(file.size, _PEEKED_BYTES)) for file in tables[:_PEEKED_FILES])
    return any(re.search(rb"\.tar[/\\]", start.replace(b"\0", b""), re.IGNORECASE) for start in starts)


def _holds_media(file: Stored, options: Options) -> bool:
    import pyarrow.parquet

    try:
        return media_column(pyarrow.parquet.ParquetFile(open_stored(file, block=_PEEKED_BYTES)), options) is not None
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError):
        return False  # the manifest's reader says what is wrong with it


def media_column(table: Any, options: Options) -> str | None:
    """Returns the column of a Parquet file that holds the media: plain bytes, or Hugging Face's `Video` or `Image`."""
    facts, found = table.metadata, []
    for place in range(facts.num_columns if facts.num_row_groups else 0):
        leaf, counts = table.schema.column(place), facts.row_group(0).column(place).statistics
        is_bytes = leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE"
        is_empty = counts is not None and counts.has_null_count and counts.null_count == facts.row_group(0).num_rows
        if is_bytes and not is_empty and (name := leaf.path.removesuffix(".bytes")) in table.schema_arrow.names:
            found.append(name)
    if named := match_columns(found, options.columns).named("path"):
        return named[0]
    if "path" in options.columns:
        return None
    by_ending = [name for name in found if f".{name.lower()}" in MEDIA_SUFFIXES or re.match("video|image", name, re.I)]
    return next(iter(by_ending), None)
