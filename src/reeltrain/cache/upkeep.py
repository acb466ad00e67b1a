"""Measuring, verifying and pruning a cache."""

import json
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from reeltrain.cache.entries import read_entry
from reeltrain.cache.folder import CacheFolder
from reeltrain.files import digest_of, is_partial, read_json, write_text
from reeltrain.progress import progress

_ABANDONED_AFTER_SECONDS = 3600


class Usage(NamedTuple):
    entries: int
    size: int


def claim(folder: CacheFolder, owner: Path, purpose: str, keys: Iterable[str]) -> None:
    """Keep these entries from being pruned for as long as `owner` exists. It replaces that owner's earlier claim."""
    content = {"owner": str(owner), "keys": sorted(keys)}
    write_text(folder.claims / f"{digest_of(str(owner), purpose)}.json", json.dumps(content))


def usage(folder: CacheFolder) -> dict[str, Usage]:
    return {role: _usage_of([folder.entry(role, key) for key in folder.stored(role)]) for role in folder.roles()}


def verify(folder: CacheFolder) -> list[Path]:
    """Delete the entries that fail their checksum, so that they are made again, and return them."""
    paths = [folder.entry(role, key) for role in folder.roles() for key in folder.stored(role)]
    damaged = []
    with progress("Verifying", len(paths)) as advance:
        for path in paths:
            if read_entry(path) is None:
                path.unlink(missing_ok=True)
                damaged.append(path)
            advance()
    return damaged


def prune(folder: CacheFolder) -> Usage:
    """Delete the entries that nothing claims, and what killed writers left."""
    claimed: set[str] = set()
    for path in folder.claims.glob("[!.]*.json"):
        content = read_json(path)
        if Path(content["owner"]).exists():
            claimed.update(content["keys"])
        else:
            path.unlink()
    unused = [folder.entry(role, key) for role in folder.roles() for key in folder.stored(role) if key not in claimed]
    long_ago = time.time() - _ABANDONED_AFTER_SECONDS
    unused += [path for path in folder.base.rglob(".*") if is_partial(path.name) and path.stat().st_mtime < long_ago]
    freed = _usage_of(unused)
    for path in unused:
        path.unlink(missing_ok=True)
    return freed


def _usage_of(paths: list[Path]) -> Usage:
    return Usage(len(paths), sum(path.stat().st_size for path in paths))
