"""Folders without a manifest: clips with caption files, class folders, frame folders and tar archives."""

import os
from dataclasses import replace

from reeltrain.data.manifests.frame_folders import find_frame_folders
from reeltrain.data.manifests.labels import folder_label, look_like_classes, ucf_label
from reeltrain.data.manifests.leftovers import is_paperwork, leftover_reason
from reeltrain.data.manifests.options import Options
from reeltrain.data.manifests.paths import suffix_of
from reeltrain.data.manifests.sidecars import pair_sidecars, read_sidecar, stem_of
from reeltrain.data.manifests.tars import add_tar
from reeltrain.data.manifests.walk import Folder
from reeltrain.data.records import Listing, Record, Skip
from reeltrain.errors import ReeltrainError
from reeltrain.media.folders import frame_files
from reeltrain.media.source import MEDIA_SUFFIXES, Source


def read_loose_files(top: str, folders: list[Folder], options: Options) -> Listing:
    listing = Listing("files")
    frame_folders = find_frame_folders(top, folders, options.layout)
    folder_captions = set(frame_folders.values())
    for folder in folders:
        prefix = os.path.join(folder.path, "")
        if folder.path in frame_folders:
            add_clip(listing, folder.path, frame_folders[folder.path], options)
            used = {os.path.basename(frame) for frame in frame_files(folder.path)}
        else:
            pairs = clip_sidecars(folder)
            for clip, sidecar in pairs.items():
                add_clip(listing, prefix + clip, sidecar and prefix + sidecar, options)
            used = {*pairs, *filter(None, pairs.values())}
        for name in folder.files:
            if name not in used and prefix + name not in folder_captions and not is_paperwork(name):
                _add_other(listing, prefix + name, options)
    if frame_folders:
        listing.layout = "frames"
    if frame_folders and options.layout != "frames":
        listing.notes.append(
            f"Folders of numbered images ({len(frame_folders)}, such as {next(iter(frame_folders))}) were each read "
            "as the frames of one clip. If they are separate stills, set data.layout=files."
        )
    _label(listing, top, options, has_frames=bool(frame_folders))
    return listing


def clip_sidecars(folder: Folder) -> dict[str, str | None]:
    """Each media file of a folder, with its caption file if it has one."""
    stems: dict[str, tuple[str, ...]] = {
        name: (name, stem_of(name)) for name in folder.files if suffix_of(name) in MEDIA_SUFFIXES
    }
    pairs = pair_sidecars(stems, folder.files)
    return {name: pairs.get(name) for name in stems}


def add_clip(listing: Listing, path: str, sidecar: str | None, options: Options) -> None:
    try:
        listing.records.append(Record(Source(path), read_sidecar(sidecar, options) if sidecar else ()))
    except ReeltrainError as error:
        listing.skipped.append(Skip(path, f"Its caption cannot be read. {error}"))


def _add_other(listing: Listing, path: str, options: Options) -> None:
    if suffix_of(path) != ".tar":
        listing.skipped.append(Skip(path, leftover_reason(os.path.basename(path))))
        return
    try:
        add_tar(listing, path, options)
    except ReeltrainError as error:
        listing.skipped.append(Skip(path, str(error).removeprefix(f"{path}: ")))


def _label(listing: Listing, top: str, options: Options, *, has_frames: bool) -> None:
    forced = options.layout == "classes"
    if not forced and (options.layout == "files" or any(record.captions or record.label for record in listing.records)):
        return
    if has_frames and not forced:
        # Latte's frame folders are grouped by their source video, which is no class.
        labels = [ucf_label(str(record.source)) for record in listing.records]
    else:
        labels = [folder_label(record, top) for record in listing.records]
        if not forced and not look_like_classes(set(labels)):
            return
        listing.layout = "classes"
    listing.records = [replace(record, label=label) for record, label in zip(listing.records, labels, strict=True)]
