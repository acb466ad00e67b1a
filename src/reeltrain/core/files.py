"""Atomic file writes, JSON files with format versions, and content hashes."""

import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import xxhash

from reeltrain.core.errors import ReeltrainError, first_line

# Marker files of reeltrain's folders, which a scan for clips skips.
RUN_MARK = "reeltrain-run.json"
PAIR_MARK = "reeltrain-experts.json"
RUN_MARKS = (RUN_MARK, PAIR_MARK)
MIRROR_MARK = "reeltrain-mirror.json"
CACHE_MARK = "CACHEDIR.TAG"
PREVIEW_MARK = ".reeltrain-preview"
LATENTS_MARK = "reeltrain-latents.json"
MARKS = (*RUN_MARKS, CACHE_MARK, PREVIEW_MARK, LATENTS_MARK)
SAMPLES_MARK = "reeltrain-samples.json"
"""The plan of a folder of samples."""

INDEX = "index.json"
"""A checkpoint's index, which is written last."""

_PARTIAL = re.compile(r"\.partial-[0-9a-f]{12}(\.\w+)?")
_REPLACED = ".replaced"


def partial_name(path: Path) -> Path:
    """Returns a hidden, unique sibling of `path`, with the same suffix for writers that go by it."""
    return path.with_name(f".partial-{secrets.token_hex(6)}{path.suffix}")


def is_partial(name: str) -> bool:
    return _PARTIAL.fullmatch(name) is not None


@contextmanager
def atomic_file(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a path to write, which becomes `path` on success. `durable` makes that survive a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_name(path)
    try:
        yield partial
        if durable:
            sync(partial)
        os.replace(partial, path)
        if durable:
            sync(path.parent)
    except OSError as error:
        raise _renamed(error, path, partial) from None
    finally:
        with suppress(OSError):  # as when the folder cannot be written at all
            partial.unlink()


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill, which becomes `path` on success."""
    partial = partial_name(path)
    try:
        partial.mkdir(parents=True)
        yield partial
        for entry in [*partial.rglob("*"), partial]:
            sync(entry)
        # No system swaps two folders portably, so the old one steps aside; `recover` undoes a crash in between.
        aside = path.with_name(f".{path.name}{_REPLACED}")
        if aside.exists():
            remove_folder(aside)
        if path.exists():
            os.rename(path, aside)
        os.rename(partial, path)
        sync(path.parent)
        if aside.exists():
            remove_folder(aside)
    except OSError as error:
        raise _renamed(error, path, partial) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _renamed(error: OSError, path: Path, partial: Path) -> OSError:
    """Returns the error with `path` in place of the temporary name."""
    if error.filename and partial.name not in str(error.filename):
        return error
    reason = error.strerror or re.sub(rf"^.*{re.escape(partial.name)}.*?: ", "", first_line(error))
    return OSError(error.errno, reason, str(path))


def remove_folder(path: Path) -> None:
    """Delete a folder without ever leaving half of it under its own name."""
    doomed = partial_name(path)
    os.rename(path, doomed)
    shutil.rmtree(doomed)


def recover(folder: Path) -> None:
    """Clear up after a writer that was killed in `folder`. The caller must be its only writer."""
    for entry in list(folder.glob(".*")):
        if is_partial(entry.name):
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        elif entry.name.endswith(_REPLACED) and entry.is_dir():
            original = entry.with_name(entry.name[1:].removesuffix(_REPLACED))
            remove_folder(entry) if original.exists() else os.rename(entry, original)


def sync(path: Path) -> None:
    # Windows cannot open a folder, and syncs only files that are open for writing.
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ReeltrainError(f"Cannot read {path}: {first_line(error)}. Restore the file from a copy.") from error
    if not isinstance(value, dict):
        raise ReeltrainError(f"{path} does not hold a JSON object. Restore the file from a copy.")
    return value


def require_version(path: Path | str, found: object, newest: int) -> None:
    """Refuse a stored file whose format this release does not know."""
    if not isinstance(found, int) or found > newest:
        raise ReeltrainError(
            f"{path} has format version {found}, and this reeltrain reads up to {newest}. Upgrade reeltrain."
        )


def stream_digest(stream: IO[bytes]) -> str:
    """XXH3-128 of the bytes. It detects change and damage, not forgery."""
    digest = xxhash.xxh3_128()
    while chunk := stream.read(1 << 20):
        digest.update(chunk)
    return digest.hexdigest()


def file_digest(path: str | Path) -> str:
    with open(path, "rb") as file:
        return stream_digest(file)


def digest_of(*parts: object) -> str:
    """XXH3-128 of values that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())
