"""Folders without a manifest: clips with caption files, class folders, frame folders and tar archives."""

import os
import posixpath
import re
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, replace
from itertools import pairwise

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import MARKS
from reeltrain.data.manifests.manifest import folder_label, look_like_classes, ucf_label
from reeltrain.data.manifests.rows import Locator, Options, suffix_of
from reeltrain.data.manifests.sidecars import (
    CAPTION_SUFFIXES,
    is_docs_file,
    leftover_reason,
    pair_sidecars,
    pair_tables,
    parse_sidecar,
    read_sidecar,
    sidecar_bytes,
    stem_of,
    with_columns,
)
from reeltrain.data.media.content import frame_files, is_litter, lacks_end, list_members, read_member
from reeltrain.data.media.source import ANIMATION_SUFFIXES, IMAGE_SUFFIXES, MEDIA_SUFFIXES, Source
from reeltrain.data.records import Listing, Record, Skip, Unusable


@dataclass(slots=True)
class Folder:
    path: str
    files: list[str]
    """Sorted names, without hidden and system files."""


def walk(top: str, listing: Listing) -> list[Folder]:
    """Lists `top` and the folders below it, parents first. Unreadable ones are skipped in `listing`."""
    folders = []
    visited: dict[str, str] = {}
    pending = deque([top])
    while pending:
        path = pending.popleft()
        real = os.path.realpath(path)
        if visited.setdefault(real, path) != path:
            reason = f"This link leads to {visited[real]}, which is read once already. Remove the link."
            listing.skipped.append(Skip(path, reason))
            continue
        try:
            with os.scandir(path) as scan:
                entries = {entry.name: entry for entry in scan}
        except OSError as error:
            listing.skipped.append(Skip(path, f"The folder cannot be read: {error.strerror}. Check its permissions."))
            continue
        if path != top and any(mark in entries for mark in MARKS):
            continue
        folder = Folder(path, [])
        for name in sorted(entries):
            if is_litter(name) or name in MARKS:
                continue
            entry = entries[name]
            # A DirEntry answers without a system call, but raises on a link that leads to itself.
            is_link = entry.is_symlink()
            if os.path.isfile(entry) if is_link else entry.is_file():
                folder.files.append(name)
            elif not os.path.isdir(entry):
                reason = "This is a broken link, or not a regular file. Restore what it points to, or remove it."
                listing.skipped.append(Skip(entry.path, reason))
            elif is_link:
                pending.append(entry.path)  # last, so that a folder is found under its real name first
            else:
                pending.appendleft(entry.path)
        folders.append(folder)
    return sorted(folders, key=lambda folder: folder.path.split(os.sep))


_FRAME_SUFFIXES = IMAGE_SUFFIXES - ANIMATION_SUFFIXES
_NOT_FRAME_SUFFIXES = MEDIA_SUFFIXES - _FRAME_SUFFIXES
_NUMBERED = re.compile(r"(.*?)(\d+)(\.\w+)")
_PHOTO_PREFIX = re.compile(r"(_?dsc[fn]?|img|pxl|gopr|dji|p|image|photo|pic|picture|still|screenshot)[ _-]?", re.I)
_CAPTION_STEMS = ("caption", "prompt", "text")


def find_frame_folders(top: str, folders: list[Folder], layout: str) -> dict[str, str | None]:
    """Maps each folder of one clip's frames to its caption file."""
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
    """Whether a folder's images are the frames of one clip."""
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
    """Returns the file that captions the whole folder."""
    stems = (os.path.basename(folder.path), *_CAPTION_STEMS)
    media_stems = {stem_of(name) for name in folder.files if suffix_of(name) in MEDIA_SUFFIXES}
    return pair_sidecars({"": tuple(stem for stem in stems if stem not in media_stems)}, _caption_files(folder)).get("")


def _only_caption(folder: Folder) -> str | None:
    """Returns a frame folder's lone caption file, whatever its name."""
    names = _caption_files(folder)
    return names[0] if len(names) == 1 else None


def _caption_files(folder: Folder) -> list[str]:
    return [name for name in folder.files if suffix_of(name) in CAPTION_SUFFIXES and not is_docs_file(name)]


def add_tar(listing: Listing, archive: str, options: Options) -> None:
    names = sorted({name for name in list_members(archive) if not _is_littered(name)})
    clips = [name for name in names if suffix_of(name) in MEDIA_SUFFIXES]
    sharing = Counter(map(_sample_key, clips))
    # take.1.mp4 and take.2.mp4 share a key, so take.txt is the caption of neither.
    keys = {clip: key for clip in clips if sharing[key := _sample_key(clip)] == 1}
    stems: dict[str, tuple[str, ...]] = {clip: (clip, stem_of(clip), keys.get(clip, clip)) for clip in clips}
    pairs, tables = pair_sidecars(stems, names), pair_tables(stems, names, options)
    unused = set(names).difference(clips, pairs.values(), tables.values())
    if lacks_end(archive):
        listing.notes.append(
            f"{archive} may be cut short: it stops after {len(clips):,} clips, without a tar file's end mark. "
            "Copy or download it again."
        )

    def read(name: str) -> tuple[str, ...]:
        member = Source(archive, name)
        return parse_sidecar(read_member(member), str(member), options)

    for clip in clips:
        source, label_file = Source(archive, clip), f"{keys.get(clip, stem_of(clip))}.cls"
        try:
            captions = read(pairs[clip]) if clip in pairs else ()
            label = "".join(read(label_file)) if label_file in unused else ""
        except ReeltrainError as error:
            listing.skipped.append(Skip(str(source), f"Its caption cannot be read. {error}"))
        else:
            table = Source(archive, tables[clip]) if clip in tables else None
            _add_record(listing, Record(source, captions, label or None), table, options)
        unused.discard(label_file)
    for name in sorted(unused):
        if not is_docs_file(posixpath.basename(name)):
            listing.skipped.append(Skip(str(Source(archive, name)), leftover_reason(name)))


def _add_record(listing: Listing, record: Record, table: Source | None, options: Options) -> None:
    try:
        if table:
            data = read_member(table) if table.member else sidecar_bytes(table.path)
            record = with_columns(record, data, str(table), Locator(os.path.dirname(str(table))), options)
    except Unusable as reason:
        listing.skipped.append(Skip(str(record.source), str(reason)))
        return
    except ReeltrainError as error:
        listing.skipped.append(Skip(str(table), f"Its clip trains without these columns. {error}"))
    listing.records.append(record)


def _is_littered(member: str) -> bool:
    return any(is_litter(part) for part in member.split("/") if part != ".")


def _sample_key(member: str) -> str:
    """WebDataset groups members by their name up to its first dot."""
    folder, name = posixpath.split(member)
    return posixpath.join(folder, name.partition(".")[0])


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
            pairs, tables = clip_sidecars(folder), clip_tables(folder, options)
            for clip, sidecar in pairs.items():
                table = prefix + tables[clip] if clip in tables else None
                add_clip(listing, prefix + clip, sidecar and prefix + sidecar, options, table)
            used = {*pairs, *filter(None, pairs.values()), *tables.values()}
        for name in folder.files:
            if name not in used and prefix + name not in folder_captions and not is_docs_file(name):
                _add_other(listing, prefix + name, options)
    shards = sum(suffix_of(name) == ".tar" for folder in folders for name in folder.files)
    listing.notes += lost_shards_notes(listing.skipped, shards, (".tar",))
    if frame_folders:
        listing.layout = "frames"
    if frame_folders and options.layout != "frames":
        listing.notes.append(
            f"Folders of numbered images ({len(frame_folders)}, such as {next(iter(frame_folders))}) were each read "
            "as the frames of one clip. If they are separate stills, set data.layout=files."
        )
    label_by_folder(listing, top, options, has_frames=bool(frame_folders))
    return listing


def lost_shards_notes(skipped: list[Skip], shards: int, endings: tuple[str, ...]) -> list[str]:
    lost = [skip.path for skip in skipped if suffix_of(skip.path) in endings]
    return [
        f"{len(lost):,} of {shards:,} {suffix_of(first)[1:]} shards are cut short or unreadable, and all their clips "
        f"are left out: {', '.join(lost[:5])}{', ...' * (len(lost) > 5)}. Copy or download them again."
        for first in lost[:1]
    ]


def clip_sidecars(folder: Folder) -> dict[str, str | None]:
    """Maps each media file of a folder to its caption file, or None."""
    pairs = pair_sidecars(stems := _stems(folder), folder.files)
    return {name: pairs.get(name) for name in stems}


def clip_tables(folder: Folder, options: Options) -> dict[str, str]:
    return pair_tables(_stems(folder), folder.files, options)


def _stems(folder: Folder) -> dict[str, tuple[str, ...]]:
    return {name: (name, stem_of(name)) for name in folder.files if suffix_of(name) in MEDIA_SUFFIXES}


def add_clip(listing: Listing, path: str, sidecar: str | None, options: Options, table: str | None = None) -> None:
    try:
        record = Record(Source(path), read_sidecar(sidecar, options) if sidecar else ())
    except ReeltrainError as error:
        listing.skipped.append(Skip(path, f"Its caption cannot be read. {error}"))
    else:
        _add_record(listing, record, Source(table) if table else None, options)


def _add_other(listing: Listing, path: str, options: Options) -> None:
    if suffix_of(path) != ".tar":
        listing.skipped.append(Skip(path, leftover_reason(os.path.basename(path))))
        return
    try:
        add_tar(listing, path, options)
    except ReeltrainError as error:
        listing.skipped.append(Skip(path, str(error).removeprefix(f"{path}: ")))


def label_by_folder(listing: Listing, top: str, options: Options, *, has_frames: bool) -> None:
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
