"""Detects a dataset's layout, and lists its clips."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from reeltrain.core.errors import ReeltrainError, suggest
from reeltrain.core.textfile import unreadable
from reeltrain.data.manifests.columns import BARE_KEY, locates_media, match_columns, missing_column, paths_in
from reeltrain.data.manifests.loose_files import (
    Folder,
    add_clip,
    add_tar,
    clip_sidecars,
    clip_tables,
    read_loose_files,
    walk,
)
from reeltrain.data.manifests.manifest import MANIFEST_SUFFIXES, open_rows, read_manifest
from reeltrain.data.manifests.other_trainers import (
    LIST_NAMES,
    annotation_entries,
    find_line_lists,
    is_annotation_list,
    read_annotation_list,
    read_dataset_toml,
    read_line_lists,
)
from reeltrain.data.manifests.rows import PREPARED_STATE, Options, suffix_of
from reeltrain.data.manifests.sidecars import attach_masks, is_docs_file, leftover_reason, read_sidecar, stem_of
from reeltrain.data.media.source import IMAGE_SUFFIXES, MEDIA_SUFFIXES, is_mask_name
from reeltrain.data.records import Listing, Skip, collector_paused
from reeltrain.data.skips import skips_in_brief

_ENDINGS = tuple(MANIFEST_SUFFIXES)
_CAPTIONED_ALREADY = "Every clip has a caption file. To use this list instead, set data.path to it."
_METADATA_NAMES = frozenset(f"metadata{suffix}" for suffix in MANIFEST_SUFFIXES)


@dataclass(slots=True)
class Discovery:
    listings: dict[str, Listing] = field(default_factory=dict)
    """Listings by the manifest's path."""
    parts: set[str] = field(default_factory=set)
    """The files that were read to make those listings."""
    rejected: dict[str, str] = field(default_factory=dict)
    """Why each candidate is not a manifest."""


def discover_manifests(folders: list[Folder], options: Options) -> Discovery:
    """Finds Hugging Face's metadata files at any depth, or else the manifest in the top folder."""
    found = Discovery()
    for folder in folders:
        if files := [os.path.join(folder.path, name) for name in folder.files if name.lower() in _METADATA_NAMES]:
            try:
                _adopt(found, files, options)
            except ReeltrainError as error:
                # Beside caption files, a metadata file that lists no clips is some other program's.
                if not any(clip_sidecars(folder).values()) or any(
                    _is_manifest(file, options, found, folders) for file in files
                ):
                    raise
                found.rejected.update(dict.fromkeys(files, str(error)))
    if found.listings or not folders:
        return found
    top = folders[0]
    for file in (os.path.join(top.path, name) for name in top.files if name.lower() == "data.txt"):
        if "data.txt" not in clip_sidecars(top).values() and is_annotation_list(file, options):
            found.listings[file] = read_annotation_list(file, options)
            found.parts.update([file, *(annotations for _, annotations in annotation_entries(file, options))])
            return found
    if manifests := [file for file in _candidates(top) if _is_manifest(file, options, found, folders)]:
        _adopt(found, manifests, options)
    elif lists := find_line_lists(top.path, top.files, options):
        if _uncaptioned(folders) == set():
            found.rejected.update(dict.fromkeys(lists, _CAPTIONED_ALREADY))
        else:
            found.listings[lists[0]] = read_line_lists(*lists, options)
            found.parts.update(lists)
    return found


def _uncaptioned(folders: list[Folder]) -> set[str] | None:
    """Returns the stems of clips without a caption file; None if there are no clips."""
    pairs = [pair for folder in folders for pair in clip_sidecars(folder).items() if not is_mask_name(pair[0])]
    return {stem_of(clip) for clip, sidecar in pairs if not sidecar} if pairs else None


def _adopt(found: Discovery, files: list[str], options: Options) -> None:
    """Adds a folder's manifest. Several are accepted if they list the same records."""
    listing = read_manifest(files[0], options)
    if any(read_manifest(file, options).records != listing.records for file in files[1:]):
        names = ", ".join(os.path.basename(file) for file in files[:10])
        raise ReeltrainError(
            f"{os.path.dirname(files[0])} holds several manifests that differ: {names}. "
            "Set data.path to one of them, or data.layout=files to use none."
        )
    found.listings[files[0]] = listing
    found.parts.update(files)


def _candidates(folder: Folder) -> Iterator[str]:
    tables = [name for name in folder.files if name.lower().endswith(_ENDINGS) and not is_docs_file(name)]
    # A table named after a clip or a shard describes only that one.
    others = set(folder.files).difference(tables) if tables else ()
    owners = {owner for name in others if suffix_of(name) != ".txt" for owner in (name, stem_of(name))}
    return (os.path.join(folder.path, name) for name in tables if stem_of(name) not in owners)


def _is_manifest(file: str, options: Options, found: Discovery, folders: list[Folder]) -> bool:
    """Whether a table's first rows name media and describe it, unlike a table of scores."""
    try:
        _, rows = open_rows(file, options, [])
        with closing(rows):
            first = [dict(zip(names, values, strict=False)) for _, names, values, _ in islice(rows, 20)]
    except ReeltrainError as error:
        found.rejected[file] = str(error)
        return False
    names = list(dict.fromkeys(name for row in first for name in row))
    columns = match_columns(names, options.columns)
    if not locates_media(columns):
        found.rejected[file] = str(missing_column(file, 1, "path", names, options.columns))
    elif columns.positions.keys().isdisjoint(("caption", "label", "shots")):
        found.rejected[file] = "It has no caption column. Set data.columns.caption, or set data.path to this file."
    elif columns.named("path") == [BARE_KEY]:
        # kohya's scripts make several such files from the caption files, and leave them beside those.
        stems = {re.split(r"[/\\]", str(row.get(BARE_KEY)))[-1] for row in first}
        if stems.isdisjoint(_uncaptioned(folders) or ()):
            found.rejected[file] = "The clips that it names have caption files, or are not here. Set data.path to it."
    return file not in found.rejected


def read_folder(top: str, options: Options) -> Listing:
    listing = Listing("files")
    folders = walk(top, listing)
    found = discover_manifests(folders, options) if options.layout == "auto" else Discovery()
    for file, part in found.listings.items():
        if not os.path.exists(os.path.join(os.path.dirname(file), PREPARED_STATE)):  # there, only the manifest counts
            listing.notes.append(f"The clips are those listed in {file}. Set data.layout=files to ignore it.")
        listing.extend(part)
    roots = tuple(os.path.join(os.path.dirname(file), "") for file in found.listings)
    listed = {record.source.path for record in listing.records} | {skip.path for skip in listing.skipped}
    listed |= {path for record in listing.records if record.extras for path in paths_in(record.extras)}
    governed: list[Folder] = []
    loose: list[Folder] = []
    for folder in folders:
        prefix = os.path.join(folder.path, "")
        # A manifest may also reach into a folder beside its own.
        reached = roots and (folder.path in listed or any(prefix + name in listed for name in folder.files))
        (governed if prefix.startswith(roots) or reached else loose).append(folder)
    if governed:
        _account_for_unlisted(listing, governed, listed | found.parts, options)
    listing.extend(unlisted := read_loose_files(top, loose, options))
    if found.listings:
        listing.layout = next(iter(found.listings.values())).layout
    else:
        listing.layout = unlisted.layout
        unused = [key for key, value in (("root", options.root), ("columns", options.columns)) if value]
        if unused and any(suffix_of(name) in (".json", ".tar") for folder in folders for name in folder.files):
            unused = [key for key in unused if key != "columns"]  # it also names the keys of a clip's own JSON
        listing.notes += [f"data.{key} has no effect, since {top} is not read through a manifest." for key in unused]
    listing.skipped = [
        Skip(skip.path, f"Not read as a manifest. {found.rejected[skip.path]}") if skip.path in found.rejected else skip
        for skip in listing.skipped
    ]
    attach_masks(listing, {folder.path: folder.files for folder in folders})
    return listing


def _account_for_unlisted(listing: Listing, folders: list[Folder], listed: set[str], options: Options) -> None:
    """Reports the files that no manifest lists, and reads caption files for uncaptioned rows."""
    uncaptioned = {record.source.path for record in listing.records if not record.captions}
    sidecars = {}
    for folder in folders:
        prefix = os.path.join(folder.path, "")
        pairs = clip_sidecars(folder)
        owned = {prefix + clip: name for clip, name in pairs.items() if name and prefix + clip in uncaptioned}
        sidecars.update({path: prefix + name for path, name in owned.items()})
        used, paired = set(owned.values()), set(pairs.values())
        for name in folder.files:
            suffix = suffix_of(name)
            is_frame = folder.path in listed and suffix in IMAGE_SUFFIXES
            if prefix + name in listed or name in used or is_frame or is_docs_file(name):
                continue
            if suffix in MEDIA_SUFFIXES or suffix == ".tar":
                reason = "The folder's manifest does not list this file. Add a row for it, or set data.layout=files."
            elif name in paired:
                reason = "The folder's manifest comes before caption files. Set data.layout=files to use them instead."
            else:
                reason = leftover_reason(name)
            listing.skipped.append(Skip(prefix + name, reason))
    records, listing.records = listing.records, []
    for record in records:
        sidecar = None if record.captions else sidecars.get(record.source.path)
        try:
            listing.records.append(replace(record, captions=read_sidecar(sidecar, options)) if sidecar else record)
        except ReeltrainError as error:
            listing.skipped.append(Skip(record.source.path, f"Its caption cannot be read. {error}"))


def read_dataset(
    path: Path,
    *,
    root: Path | None = None,
    layout: str = "auto",
    columns: Mapping[str, str] = {},
    encoding: str | None = None,
    other_columns: bool = False,
    reader_version: int = 2,
) -> Listing:
    """Lists the clips at `path` without opening any, or raises if there are none. Arguments are `data` keys."""
    options = Options(absolute(root) if root else None, layout, columns, encoding, other_columns, reader_version)
    return read_path(absolute(path), options)


def read_path(location: str, options: Options) -> Listing:
    if options.root is not None and not os.path.isdir(options.root):
        raise ReeltrainError(f"data.root is {options.root}, which is not a folder. Set it to the folder of the clips.")
    try:
        with collector_paused():
            if os.path.isdir(location):
                listing = read_folder(location, options)
            else:
                attach_masks(listing := _read_file(location, options), {})
    except OSError as error:
        raise unreadable(error.filename or location, error) from error
    require_records(location, listing, len(listing))
    return listing


def require_records(location: str, listing: Listing, count: int) -> None:
    if not count:
        raise ReeltrainError(
            f"{location} has no usable videos or images. "
            f"Set data.path to a folder of clips, or to a manifest that lists them.{skips_in_brief(listing.skipped)}"
        )


def absolute(path: Path) -> str:
    # Links stay as they are: in a Hugging Face snapshot they lead to blobs with no name and no neighbours.
    return os.path.abspath(os.path.expanduser(path))


def _read_file(path: str, options: Options) -> Listing:
    parent, name = os.path.split(path)
    if not os.path.isfile(path):
        hint = suggest(name, os.listdir(parent)[:1000]) if os.path.isdir(parent) else ""
        raise ReeltrainError(f"data.path is {path}, but there is no such file or folder. Correct the path.{hint}")
    if options.layout not in ("auto", "files"):
        raise ReeltrainError(f"data.layout={options.layout} is for folders, and {path} is a file. Remove data.layout.")
    if suffix_of(name) in MEDIA_SUFFIXES:
        listing = Listing("file")
        folder = Folder(parent, sorted({name, *os.listdir(parent)}))
        sidecar, table = clip_sidecars(folder)[name], clip_tables(folder, options).get(name)
        add_clip(
            listing, path, sidecar and os.path.join(parent, sidecar), options, table and os.path.join(parent, table)
        )
        return listing
    if suffix_of(name) == ".tar":
        listing = Listing("tar")
        add_tar(listing, path, options)
        return listing
    if suffix_of(name) == ".toml":
        return read_dataset_toml(path, options)
    if name.lower() in LIST_NAMES and (lists := find_line_lists(parent, os.listdir(parent), options, name)):
        return read_line_lists(*lists, options)
    return read_annotation_list(path, options) if is_annotation_list(path, options) else read_manifest(path, options)
