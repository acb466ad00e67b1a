"""The way in: any dataset path to a listing, with no flag to name its layout."""

import os
from collections.abc import Mapping
from pathlib import Path

from reeltrain.data.collector import collector_paused
from reeltrain.data.manifests.annotation_list import is_annotation_list, read_annotation_list
from reeltrain.data.manifests.folder import read_folder
from reeltrain.data.manifests.loose_files import add_clip, clip_sidecars
from reeltrain.data.manifests.manifest import read_manifest
from reeltrain.data.manifests.options import Options
from reeltrain.data.manifests.paths import suffix_of
from reeltrain.data.manifests.tars import add_tar
from reeltrain.data.manifests.walk import Folder
from reeltrain.data.records import Listing
from reeltrain.errors import ReeltrainError, suggest
from reeltrain.media.source import MEDIA_SUFFIXES
from reeltrain.textfile import unreadable


def read_dataset(
    path: Path,
    *,
    root: Path | None = None,
    layout: str = "auto",
    columns: Mapping[str, str] = {},
    encoding: str | None = None,
) -> Listing:
    """List the clips at `path` without opening any. The arguments are the recipe's `data` keys of the same names.

    The listing has at least one record; a dataset with none raises ReeltrainError.
    """
    location = _absolute(path)
    options = Options(None if root is None else _absolute(root), layout, columns, encoding)
    if options.root is not None and not os.path.isdir(options.root):
        raise ReeltrainError(f"data.root is {options.root}, which is not a folder. Set it to the folder of the clips.")
    try:
        with collector_paused():
            listing = _read(location, options)
    except OSError as error:
        raise unreadable(error.filename or location, error) from error
    if not listing.records:
        causes = "".join(f"\n  {skip.path}: {skip.reason}" for skip in listing.skipped[:5])
        more = f"\n  ...and {len(listing.skipped) - 5:,} more." if len(listing.skipped) > 5 else ""
        raise ReeltrainError(
            f"{location} has no usable videos or images. "
            f"Set data.path to a folder of clips, or to a manifest that lists them.{causes}{more}"
        )
    return listing


def _absolute(path: Path) -> str:
    # Links stay as they are: in a Hugging Face snapshot they lead to blobs with no name and no neighbours.
    return os.path.abspath(os.path.expanduser(path))


def _read(path: str, options: Options) -> Listing:
    if os.path.isdir(path):
        return read_folder(path, options)
    parent, name = os.path.split(path)
    if not os.path.isfile(path):
        hint = suggest(name, os.listdir(parent)[:1000]) if os.path.isdir(parent) else ""
        raise ReeltrainError(f"data.path is {path}, but there is no such file or folder. Correct the path.{hint}")
    if options.layout not in ("auto", "files"):
        raise ReeltrainError(f"data.layout={options.layout} is for folders, and {path} is a file. Remove data.layout.")
    if suffix_of(name) in MEDIA_SUFFIXES:
        listing = Listing("file")
        sidecar = clip_sidecars(Folder(parent, sorted({name, *os.listdir(parent)})))[name]
        add_clip(listing, path, sidecar and os.path.join(parent, sidecar), options)
        return listing
    if suffix_of(name) == ".tar":
        listing = Listing("tar")
        add_tar(listing, path, options)
        return listing
    return read_annotation_list(path, options) if is_annotation_list(path, options) else read_manifest(path, options)
