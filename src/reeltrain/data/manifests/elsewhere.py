"""Lists loose clips that a URL or a pattern names, with the readers of local folders and manifests."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from reeltrain.core.errors import ReeltrainError, is_url
from reeltrain.data import remote
from reeltrain.data.manifests.detect import read_path
from reeltrain.data.manifests.manifest import MANIFEST_SUFFIXES
from reeltrain.data.manifests.rows import Options, suffix_of
from reeltrain.data.manifests.sidecars import CAPTION_SUFFIXES
from reeltrain.data.media.content import is_litter
from reeltrain.data.media.source import MEDIA_SUFFIXES, Source
from reeltrain.data.records import Listing, Skip
from reeltrain.data.remote import Stored

_TEXT_SUFFIXES = {*MANIFEST_SUFFIXES, *CAPTION_SUFFIXES}
_OUTSIDE = "A manifest behind a URL may name only files in the same store. Write the path relative to the manifest."
_FRAMES = "A folder of frames is read only from a disk. Encode it as a video, or set data.layout=files for stills."
_SHARD = "A shard among loose clips is read only from a disk. Name it in data.more, or list its clips in the manifest."


def read_anywhere(path: str, files: Sequence[Stored], options: Options, copies: Path) -> Listing:
    """`files` are those that a URL or a pattern names. `copies` is the folder for downloaded manifests and captions."""
    if not remote.is_pattern(path):
        return _read(path, files, options, copies)
    listing = Listing("files")
    if any(suffix_of(file.path) in MEDIA_SUFFIXES for file in files):
        base, matches = remote.base_of(path), {file.path for file in files}
        whole = _read(base, remote.files_below(base) if is_url(base) else [], options, copies)
        matches |= {os.path.dirname(match) for match in matches}  # folders of frames
        records = [record for record in whole.records if record.source.path in matches]
        return Listing(whole.layout, records, [skip for skip in whole.skipped if skip.path in matches], whole.notes)
    for file in files:
        listing.extend(part := _read(file.path, [file], options, copies))
        listing.layout = part.layout
    return listing


def _read(path: str, files: Sequence[Stored], options: Options, copies: Path) -> Listing:
    if not (is_url(path) or is_url(options.root or "")):
        return read_path(path, options)
    copies.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=copies) as folder:
        outline = _Outline(os.path.abspath(folder))
        if is_url(path):
            if files[0].path == path and suffix_of(path) in MEDIA_SUFFIXES:  # a single clip, and its caption
                names = (os.path.splitext(path)[0] + suffix for suffix in (*CAPTION_SUFFIXES, ".json"))
                files = [*files, *remote.look_up(names).values()]
            remote.concurrently(lambda file: outline.add(file, copies), files)
        if is_url(root := options.root or ""):
            os.makedirs(root := outline.local(root), exist_ok=True)
        try:
            listing = read_path(outline.local(path), replace(options, root=root or None))
        except ReeltrainError as error:
            raise ReeltrainError(outline.in_text(str(error))) from None
        return outline.placed(listing, files, is_trusted=not is_url(path) or not is_url(options.root or path))


class _Outline:
    """A local stand-in for folders in stores: their manifests and captions, and an empty file for each other one."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._origins: dict[str, str] = {}
        """Each store's local folder, by the start of its URLs."""

    def local(self, path: str) -> str:
        if not is_url(path):
            return path
        scheme, _, host, *names = path.rstrip("/").split("/")
        origin = f"{scheme}//{host}/"
        folder = self._origins.setdefault(origin, os.path.join(self._folder, quote(origin, safe=""), ""))
        return os.path.normpath(folder + "/".join(map(unquote, names) if remote.is_web(path) else names))

    def add(self, file: Stored, copies: Path) -> None:
        local, suffix = self.local(file.path), suffix_of(file.path)
        if suffix == ".tar" or self.url(local) is None or is_litter(os.path.basename(local)):
            return
        os.makedirs(os.path.dirname(local), exist_ok=True)
        if suffix in _TEXT_SUFFIXES:
            shutil.copyfile(remote.local_copy(file, copies), local)
        else:
            Path(local).touch()

    def url(self, local: str) -> str | None:
        for origin, folder in self._origins.items():
            if local.startswith(folder):
                rest = local[len(folder) :].replace(os.sep, "/")
                return origin + (quote(rest) if remote.is_web(origin) else rest)
        return None

    def in_text(self, text: str) -> str:
        for origin, folder in self._origins.items():
            text = text.replace(folder, origin).replace(folder[:-1], origin[:-1])
        return text

    def _in_cells(self, value: Any, outside: list[str]) -> Any:
        if isinstance(value, dict):
            return {key: self._in_cells(inner, outside) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._in_cells(inner, outside) for inner in value]
        if isinstance(value, str) and os.path.isabs(value):
            outside += [value] * (self.url(value) is None)
            return self.url(value) or value
        return value

    def placed(self, listing: Listing, files: Sequence[Stored], *, is_trusted: bool) -> Listing:
        """Returns the listing with URLs for paths. Only a manifest that `is_trusted` may name this machine's files."""
        skipped = [Skip(self.url(skip.path) or skip.path, self.in_text(skip.reason)) for skip in listing.skipped]
        placed = Listing(listing.layout, [], skipped, list(map(self.in_text, listing.notes)))
        for record in listing.records:
            outside: list[str] = []
            path, extras = self._in_cells([record.source.path, record.extras], outside)
            if outside and not is_trusted:
                skipped.append(Skip(outside[0], _OUTSIDE))
            elif is_url(path) and os.path.isdir(record.source.path):
                skipped.append(Skip(path, _FRAMES))
            else:
                placed.records.append(replace(record, source=Source(path, record.source.member), extras=extras))
        used = {record.source.path for record in placed.records}
        skipped += [
            Skip(file.path, _SHARD) for file in files if suffix_of(file.path) == ".tar" and file.path not in used
        ]
        remote.look_up(sorted(path for path in used.difference(file.path for file in files) if is_url(path)))
        return placed
