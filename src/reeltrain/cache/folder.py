"""The layout of a cache folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from reeltrain.errors import ReeltrainError
from reeltrain.files import is_partial, write_text
from reeltrain.marks import CACHE_MARK

VERSION = 1
_SUFFIX = ".safetensors"
# The standard mark (bford.info/cachedir) that makes backup tools, and our own scan, pass over a folder.
_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n# A reeltrain cache. All of it can be made again.\n"


class CacheFolder:
    """Every name in it is a hash, so no caption or file name ever becomes a path."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.base = root / f"reeltrain-v{VERSION}"
        try:
            if not (self.base / CACHE_MARK).exists():
                write_text(self.base / CACHE_MARK, _TAG)
        except OSError as error:
            raise ReeltrainError(
                f"cache.dir: cannot write to {root} ({error.strerror}). Name another folder."
            ) from error
        self.memos = self.base / "memos"
        self.claims = self.base / "claims"
        self.entries = self.base / "entries"

    def entry(self, role: str, key: str) -> Path:
        return self.entries / role / key[:2] / f"{key}{_SUFFIX}"

    def roles(self) -> list[str]:
        return sorted(folder.name for folder in self.entries.glob("*") if folder.is_dir())

    def stored(self, role: str) -> Iterator[str]:
        """The keys of a role's entries. Listing folders is far quicker than asking for each entry."""
        for folder in (self.entries / role).glob("??"):
            for name in os.listdir(folder):
                if name.endswith(_SUFFIX) and not is_partial(name):
                    yield name.removesuffix(_SUFFIX)
