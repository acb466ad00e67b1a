"""Finding the manifests that a folder was meant to be read through."""

import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice

from reeltrain.data.manifests.annotation_list import annotation_entries, is_annotation_list, read_annotation_list
from reeltrain.data.manifests.columns import locates_media, match_columns, missing_column
from reeltrain.data.manifests.formats import MANIFEST_SUFFIXES, open_rows
from reeltrain.data.manifests.leftovers import is_paperwork
from reeltrain.data.manifests.loose_files import clip_sidecars
from reeltrain.data.manifests.manifest import read_manifest
from reeltrain.data.manifests.options import Options
from reeltrain.data.manifests.paths import suffix_of
from reeltrain.data.manifests.sidecars import stem_of
from reeltrain.data.manifests.walk import Folder
from reeltrain.data.records import Listing
from reeltrain.errors import ReeltrainError

_ENDINGS = tuple(MANIFEST_SUFFIXES)
_METADATA_NAMES = frozenset(f"metadata{suffix}" for suffix in MANIFEST_SUFFIXES)


@dataclass(slots=True)
class Discovery:
    listings: dict[str, Listing] = field(default_factory=dict)
    """What each manifest lists, by the manifest's path."""
    parts: set[str] = field(default_factory=set)
    """The files that were read to make those listings."""
    rejected: dict[str, str] = field(default_factory=dict)
    """Why each file that might have been a manifest is not one."""


def discover_manifests(folders: list[Folder], options: Options) -> Discovery:
    """Hugging Face's metadata files at any depth, or else the one evident manifest in the first folder."""
    found = Discovery()
    for folder in folders:
        if files := [os.path.join(folder.path, name) for name in folder.files if name.lower() in _METADATA_NAMES]:
            try:
                _adopt(found, files, options)
            except ReeltrainError as error:
                # Beside caption files, a metadata file that lists no clips is some other program's.
                if not any(clip_sidecars(folder).values()) or any(_is_evident(file, options, found) for file in files):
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
    if evident := [file for file in _candidates(top) if _is_evident(file, options, found)]:
        _adopt(found, evident, options)
    return found


def _adopt(found: Discovery, files: list[str], options: Options) -> None:
    """Several manifests in a folder are fine if they are one table saved in several formats."""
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
    tables = [name for name in folder.files if name.lower().endswith(_ENDINGS) and not is_paperwork(name)]
    # A table named after a clip or a shard describes only that one.
    others = set(folder.files).difference(tables) if tables else ()
    owners = {owner for name in others if suffix_of(name) != ".txt" for owner in (name, stem_of(name))}
    return (os.path.join(folder.path, name) for name in tables if stem_of(name) not in owners)


def _is_evident(file: str, options: Options, found: Discovery) -> bool:
    """Whether a table's first rows name media and describe it. A table of scores, say, does not."""
    try:
        _, rows = open_rows(file, options, [])
        with closing(rows):
            names = list(dict.fromkeys(name for _, row_names, _, _ in islice(rows, 20) for name in row_names))
    except ReeltrainError as error:
        found.rejected[file] = str(error)
        return False
    columns = match_columns(names, options.columns)
    if not locates_media(columns):
        found.rejected[file] = str(missing_column(file, 1, "path", names, options.columns))
    elif columns.positions.keys().isdisjoint(("caption", "label", "shots")):
        found.rejected[file] = "It has no caption column. Set data.columns.caption, or set data.path to this file."
    return file not in found.rejected
