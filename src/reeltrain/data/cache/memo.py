"""Remembering what was learned from a file for as long as the file does not change."""

import json
import secrets
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import atomic_file, file_digest

_MERGE_FROM = 8


class Memo:
    """Journals of checksummed lines. Each process appends to its own, so no lock is needed, even on a network drive.

    A line that is torn, damaged or lost to a race only means that its file is read again.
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
        """What was put under `name` with this signature, or None."""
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
        """The hash of a file's content, read only when the file has changed."""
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
    """Oldest journal first, so that newer facts win."""
    dated = []
    for journal in journals:
        try:
            dated.append((journal.stat().st_mtime_ns, journal.read_bytes()))
        except FileNotFoundError:
            continue  # another process has just merged it
    for _, content in sorted(dated, key=lambda pair: pair[0]):
        yield from content.split(b"\n")
