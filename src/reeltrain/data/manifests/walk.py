"""A folder tree's files, in an order that depends on no file system."""

import os
from collections import deque
from dataclasses import dataclass

from reeltrain.data.records import Listing, Skip
from reeltrain.marks import MARKS
from reeltrain.media.folders import is_litter


@dataclass(slots=True)
class Folder:
    path: str
    files: list[str]
    """Sorted names, without system litter."""


def walk(top: str, listing: Listing) -> list[Folder]:
    """`top` and the folders below it, parents first. What cannot be entered is reported in `listing`."""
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
