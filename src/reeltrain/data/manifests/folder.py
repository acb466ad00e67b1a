"""A folder as a dataset: what its manifests list, and an account of every other file in it."""

import os
from dataclasses import replace

from reeltrain.data.manifests.discovery import Discovery, discover_manifests
from reeltrain.data.manifests.extras import paths_in
from reeltrain.data.manifests.leftovers import is_paperwork, leftover_reason
from reeltrain.data.manifests.loose_files import clip_sidecars, read_loose_files
from reeltrain.data.manifests.options import Options
from reeltrain.data.manifests.paths import suffix_of
from reeltrain.data.manifests.sidecars import read_sidecar
from reeltrain.data.manifests.walk import Folder, walk
from reeltrain.data.records import Listing, Skip
from reeltrain.errors import ReeltrainError
from reeltrain.media.source import IMAGE_SUFFIXES, MEDIA_SUFFIXES


def read_folder(top: str, options: Options) -> Listing:
    listing = Listing("files")
    folders = walk(top, listing)
    found = discover_manifests(folders, options) if options.layout == "auto" else Discovery()
    for file, part in found.listings.items():
        listing.notes.append(f"The clips are those listed in {file}. Set data.layout=files to ignore it.")
        _extend(listing, part)
    homes = tuple(os.path.join(os.path.dirname(file), "") for file in found.listings)
    listed = {record.source.path for record in listing.records} | {skip.path for skip in listing.skipped}
    listed |= {path for record in listing.records if record.extras for path in paths_in(record.extras)}
    governed: list[Folder] = []
    loose: list[Folder] = []
    for folder in folders:
        prefix = os.path.join(folder.path, "")
        # A manifest may also reach into a folder beside its own.
        reached = homes and (folder.path in listed or any(prefix + name in listed for name in folder.files))
        (governed if prefix.startswith(homes) or reached else loose).append(folder)
    if governed:
        _account_for_unlisted(listing, governed, listed | found.parts, options)
    _extend(listing, read_loose_files(top, loose, options))
    if found.listings:
        listing.layout = next(iter(found.listings.values())).layout
    else:
        unused = [key for key, value in (("root", options.root), ("columns", options.columns)) if value]
        listing.notes += [f"data.{key} has no effect, since {top} is not read through a manifest." for key in unused]
    listing.skipped = [
        Skip(skip.path, f"Not read as a manifest. {found.rejected[skip.path]}") if skip.path in found.rejected else skip
        for skip in listing.skipped
    ]
    return listing


def _extend(listing: Listing, part: Listing) -> None:
    listing.layout = part.layout
    listing.records += part.records
    listing.skipped += part.skipped
    listing.notes += part.notes


def _account_for_unlisted(listing: Listing, folders: list[Folder], listed: set[str], options: Options) -> None:
    """Report what the manifests leave out. A listed clip that has no caption may still have a caption file."""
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
            if prefix + name in listed or name in used or is_frame or is_paperwork(name):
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
