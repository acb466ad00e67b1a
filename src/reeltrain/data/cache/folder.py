"""The cache on disk: checksummed tensor entries, journals of file facts, and pruning."""

import json
import os
import secrets
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import xxhash
from safetensors import SafetensorError

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import CACHE_MARK, atomic_file, digest_of, file_digest, is_partial, read_json, write_text
from reeltrain.core.progress import progress

if TYPE_CHECKING:  # `prepare` uses the layout, and does not wait for torch
    from reeltrain.core.encoder import Tensors

_CHECKSUM = "checksum"


def write_entry(path: Path, tensors: "Tensors") -> None:
    import safetensors.torch
    import torch

    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    checksum = torch.tensor(list(_checksum(path, tensors)), dtype=torch.uint8)
    # Not synced to disk: an entry that a power cut tears fails its checksum, and is made again.
    with atomic_file(path, durable=False) as partial:
        partial.write_bytes(safetensors.torch.save({**tensors, _CHECKSUM: checksum}))


def read_entry(path: Path) -> "Tensors | None":
    """Returns an entry's tensors, or None if it is missing or damaged."""
    import safetensors.torch

    try:
        tensors = safetensors.torch.load(path.read_bytes())
    except (FileNotFoundError, SafetensorError, KeyError):
        return None
    stored = tensors.pop(_CHECKSUM, None)
    return tensors if stored is not None and stored.tolist() == list(_checksum(path, tensors)) else None


def _checksum(path: Path, tensors: "Tensors") -> bytes:
    import torch

    digest = xxhash.xxh3_128(path.stem.encode())  # with the key in it, an entry under another's name fails too
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.digest()


VERSION = 1
_SUFFIX = ".safetensors"
# The standard mark (bford.info/cachedir) that makes backup tools, and our own scan, pass over a folder.
_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n# A reeltrain cache. All of it can be made again.\n"


class CacheFolder:
    """The cache's layout. Names are hashes, so no caption or file name becomes a path."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.base = root / f"reeltrain-v{VERSION}"
        try:
            if not (self.base / CACHE_MARK).exists():
                write_text(self.base / CACHE_MARK, _TAG)
        except OSError as error:
            raise self.unwritable(error) from error
        self.memos = self.base / "memos"
        self.claims = self.base / "claims"
        self.entries = self.base / "entries"

    def unwritable(self, error: OSError) -> ReeltrainError:
        return ReeltrainError(
            f"cache.dir: cannot write to {self.root} ({error.strerror}). Make room there, as `reeltrain cache --prune` "
            "may, or set cache.dir to another folder. What is cached already is kept."
        )

    def entry(self, role: str, key: str) -> Path:
        return self.entries / role / key[:2] / f"{key}{_SUFFIX}"

    def roles(self) -> list[str]:
        return sorted(folder.name for folder in self.entries.glob("*") if folder.is_dir())

    def has(self, role: str) -> bool:
        return any(self.stored(role))

    def stored(self, role: str) -> Iterator[str]:
        """Yields the keys of a role's entries. Listing folders is far quicker than testing each entry."""
        for folder in (self.entries / role).glob("??"):
            for name in os.listdir(folder):
                if name.endswith(_SUFFIX) and not is_partial(name):
                    yield name.removesuffix(_SUFFIX)


_ABANDONED_AFTER_SECONDS = 3600


class Usage(NamedTuple):
    entries: int
    size: int


def claim(folder: CacheFolder, owner: Path, purpose: str, keys: Iterable[str]) -> None:
    """Protects entries from pruning while `owner` exists, in place of its earlier claim."""
    content = {"owner": str(owner), "keys": sorted(keys)}
    write_text(folder.claims / f"{digest_of(str(owner), purpose)}.json", json.dumps(content))


def usage_by_role(folder: CacheFolder) -> dict[str, Usage]:
    return {role: _usage_of([folder.entry(role, key) for key in folder.stored(role)]) for role in folder.roles()}


def delete_damaged(folder: CacheFolder) -> list[Path]:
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


def delete_unclaimed(folder: CacheFolder) -> Usage:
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


_MERGE_FROM = 8


class Memo:
    """Remembers facts about files until the files change.

    Each process appends checksummed lines to a separate journal, so no lock is needed, even on a network drive.
    A damaged or lost line only means that its file is read again.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._journal = folder / f"{secrets.token_hex(8)}.log"
        self._facts: dict[str, bytes] = {}
        self.reload()

    def reload(self) -> None:
        journals = list(self._folder.glob("[!.]*.log"))
        for line in _lines(journals):
            checksum, _, body = line.rstrip(b"\n").partition(b" ")
            if checksum == b"%08x" % zlib.crc32(body):
                name, _, fact = body.partition(b"\t")
                self._facts[json.loads(name) if b"\\" in name else name[1:-1].decode()] = fact
        if len(journals) >= _MERGE_FROM:
            with atomic_file(self._folder / f"{secrets.token_hex(8)}.log", durable=False) as merged:
                merged.write_bytes(b"".join(_line(name, fact) for name, fact in self._facts.items()))
            for journal in journals:
                journal.unlink(missing_ok=True)

    def get(self, name: str, signature: Sequence[int]) -> Any:
        """Returns the value stored under this name and signature, or None."""
        if name not in self._facts:
            return None
        known_signature, value = json.loads(self._facts[name].decode())
        return value if known_signature == list(signature) else None

    def put(self, name: str, signature: Sequence[int], value: Any) -> None:
        self._facts[name] = json.dumps([signature, value]).encode()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with open(self._journal, "ab") as journal:
                journal.write(_line(name, self._facts[name]))
        except OSError as error:
            raise ReeltrainError(
                f"cache.dir: cannot write to {self._folder} ({error.strerror}). Make room, or name another folder."
            ) from error

    def __contains__(self, name: str) -> bool:
        return name in self._facts

    def digest(self, file: Path) -> str:
        """Returns a file's content hash, reading it only if it has changed."""
        status = file.stat()
        name, signature = str(file.resolve()), (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if (digest := self.get(name, signature)) is None:
            digest = file_digest(file)
            self.put(name, signature, digest)
        return digest


def _line(name: str, fact: bytes) -> bytes:
    body = json.dumps(name).encode() + b"\t" + fact
    return b"%08x %s\n" % (zlib.crc32(body), body)


def _lines(journals: Iterable[Path]) -> Iterator[bytes]:
    """Yields the lines oldest first, so that newer facts win."""
    dated = []
    for journal in journals:
        try:
            dated.append((journal.stat().st_mtime_ns, journal.read_bytes()))
        except FileNotFoundError:
            continue  # another process has just merged it
    for _, content in sorted(dated, key=lambda pair: pair[0]):
        yield from content.split(b"\n")
