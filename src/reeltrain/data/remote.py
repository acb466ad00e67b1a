"""Lists and reads a dataset's files, in a store or on disk. A request that keeps failing is a `StorageError`."""

import glob
import logging
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote

import xxhash

from reeltrain.core.errors import ReeltrainError, is_url
from reeltrain.core.files import atomic_file, digest_of
from reeltrain.core.storage import StorageError, locate, retried

logger = logging.getLogger(__name__)

_In = TypeVar("_In")
_Out = TypeVar("_Out")
ATTEMPTS = 8
"""With the waits between them, they outlast about a quarter of a minute."""
_AT_ONCE = 32
_MOST_NAMES = 1_000_000
_WORTH_A_LISTING = 16
_CHUNK_BYTES = 64 << 20
_PINS = ("ETag", "etag", "blob_id", "generation", "Content-MD5", "Last-Modified", "mtime", "created")
_WILDCARD = re.compile(r"[*?]|\[.+\]")
_PATTERN = re.compile(rf"{_WILDCARD.pattern}|\{{[^{{}}]*(,|\.\.)")


class Stored(NamedTuple):
    """One version of a file."""

    path: str
    size: int
    pin: str
    """Its ETag, its hash on the hub, or else its date."""


_seen: dict[str, Stored] = {}


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_AT_ONCE, thread_name_prefix="reeltrain-requests")


def concurrently(request: Callable[[_In], _Out], values: Iterable[_In]) -> list[_Out]:
    """`map` on many threads, since requests mostly wait. `request` must not call this function."""
    results, remaining = list[_Out](), iter(values)
    while some := list(islice(remaining, 16 * _AT_ONCE)):
        results += _pool().map(request, some)
    return results


def is_web(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def is_pattern(path: str) -> bool:
    """Whether the path has a brace range or a glob. A local file may also be called `[2024] holiday`."""
    return _PATTERN.search(path.partition("://")[2].partition("/")[2] or path) is not None and not os.path.lexists(path)


def base_of(path: str) -> str:
    """Returns the folder above a pattern's first range or glob, and any other path as it is."""
    if not is_pattern(path):
        return path.rstrip("/") if is_url(path) else path
    while is_pattern(path):
        path = os.path.dirname(path)
    return path


def _ask(path: str, request: Callable[[Any, str], _Out]) -> _Out:
    def attempt() -> _Out:
        try:
            return request(*locate(path))
        except FileNotFoundError as error:
            # fsspec reports a web server's every failure as a missing file, which would be skipped.
            if is_web(path) and (cause := error.__cause__) and getattr(cause, "status", None) not in (404, 410):
                raise OSError(str(cause) or type(cause).__name__) from None
            raise FileNotFoundError(path) from None

    return retried(attempt, path, attempts=ATTEMPTS)


def _described(path: str, facts: dict[str, Any]) -> Stored:
    if facts.get("size") is None:
        raise StorageError(f"{path}: the server does not tell the file's size. Serve it as a plain, static file.")
    pin = next((str(facts[key]).strip('"') for key in _PINS if facts.get(key)), "")
    return Stored(path, int(facts["size"]), pin)


def stat(path: str) -> Stored:
    """Returns the file as it is now. Raises `FileNotFoundError` if there is none, or only a folder."""
    if not is_url(path):
        if not os.path.isfile(path):
            raise FileNotFoundError(path)
        found = os.stat(path)
        return Stored(path, found.st_size, str(found.st_mtime_ns))
    facts = _ask(path, lambda files, own: files.info(own))
    if facts["type"] != "file" or facts.get("mimetype") == "text/html":
        raise FileNotFoundError(path)
    return _described(path, facts)


def as_listed(path: str) -> Stored:
    """Returns the file as it was when the data was listed, which is the version that is read."""
    return _seen.get(path) or _seen.setdefault(path, stat(path))


def look_up(paths: Iterable[str]) -> dict[str, Stored]:
    """Returns those of the files that exist. Many in one folder cost a request for each thousand."""
    by_folder, found, alone = defaultdict(list), dict[str, Stored](), list[str]()
    for path in dict.fromkeys(paths):
        _seen.pop(path, None)
        by_folder[os.path.dirname(path)].append(path)
    for folder, own in by_folder.items():
        if is_url(folder) and not is_web(folder) and len(own) > _WORTH_A_LISTING:
            listed = _in_store(folder, depth=1)
            found |= {path: listed[path] for path in own if path in listed}
        else:
            alone += own
    found |= {file.path: file for file in concurrently(_if_there, alone) if file}
    _seen.update({path: file for path, file in found.items() if is_url(path)})
    return found


def _if_there(path: str) -> Stored | None:
    try:
        return stat(path)
    except FileNotFoundError:
        return None


def _in_store(folder: str, depth: int | None) -> dict[str, Stored]:
    def find(files: Any, own: str) -> dict[str, Stored]:
        listed = files.ls(own, detail=True) if depth == 1 else files.find(own, maxdepth=depth, detail=True).values()
        below = ((each["name"][len(own.rstrip("/")) :], each) for each in listed if each["type"] == "file")
        return {folder + name: _described(folder + name, each) for name, each in below if name[:1] == "/" != name[-1]}

    try:
        return _ask(folder, find)
    except FileNotFoundError:
        return {}


def _on_web_page(folder: str, depth: int | None) -> Iterator[str]:
    """Follows the links of a server's listing, but only to what lies directly in the folder."""
    try:
        links = _ask(f"{folder}/", lambda files, own: files.ls(own, detail=False))
    except FileNotFoundError:
        return
    for name in sorted({link.partition("://")[2].partition("/")[2] for link in links}):
        name = (
            f"/{name}".removeprefix("/" + folder.partition("://")[2].partition("/")[2]).lstrip("/").removeprefix("./")
        )
        if re.fullmatch(r"[^/?#.][^/?#]*/?", name):
            path = f"{folder}/{quote(unquote(name))}"
            if not name.endswith("/"):
                yield path
            elif depth != 1:
                yield from _on_web_page(path[:-1], (depth or 32) - 1)


def files_below(folder: str, depth: int | None = None) -> list[Stored]:
    """Lists the files below a URL."""
    folder = folder.rstrip("/")
    found = look_up(_on_web_page(folder, depth)) if is_web(folder) else _in_store(folder, depth)
    _seen.update(found)
    return sorted(found.values(), key=lambda file: file.path.split("/"))


def names_in(pattern: str) -> list[str]:
    """Expands the brace ranges and lists of a pattern, but not its globs."""
    from braceexpand import braceexpand

    for first, last in re.findall(r"\{(\d+)\.\.(\d+)", pattern):
        if abs(int(last) - int(first)) > _MOST_NAMES:
            raise ReeltrainError(f"data.path: {pattern} names over {_MOST_NAMES:,} files. Correct the range.")
    try:
        return list(dict.fromkeys(islice(braceexpand(pattern, escape=False), _MOST_NAMES + 1)))
    except ValueError:
        raise ReeltrainError(f"data.path: {pattern} has an unclosed brace. Write a range as {{000..009}}.") from None


def expand(path: str) -> list[Stored]:
    """Returns the file at `path`, the files below a URL, or the matches of a pattern. Each named one must exist."""
    if not is_pattern(path):
        found = list(look_up([path.rstrip("/")]).values()) or (files_below(path) if is_url(path) else [])
    else:
        names = names_in(path)
        exact = look_up(name for name in names if not is_pattern(name))
        found = [file for name in names for file in ([exact[name]] if name in exact else _matches(name, path))]
    if not found and is_web(path) and not is_pattern(path):  # a server need not list its folders
        found = list(look_up(f"{path}/metadata.{ending}" for ending in ("csv", "jsonl", "parquet")).values())
    if not found:
        unlisted = " If the server lists no folders, name the manifest, or the shards as {000..009}.tar." * is_web(path)
        raise ReeltrainError(f"data.path: there is no file at {path}. Correct the path.{unlisted}")
    return list(dict.fromkeys(found))


def _matches(name: str, pattern: str) -> list[Stored]:
    from fsspec.utils import glob_translate

    if not is_pattern(name):
        if not name.endswith((".tar", ".parquet")) and (in_folder := _matches(f"{name}/**", pattern)):
            return in_folder
        raise ReeltrainError(f"data.path: {pattern} names {name}, but there is no such file. Correct the range.")
    base = base_of(name)
    rest = name[len(base) :].lstrip("/" + os.sep)
    if not is_url(name):
        paths = glob.glob(os.path.join(glob.escape(base), rest), recursive=True)
        return [stat(path) for path in sorted(paths, key=lambda path: path.split(os.sep)) if os.path.isfile(path)]
    fits = re.compile(glob_translate(rest)).fullmatch
    below = files_below(base, None if "**" in rest else rest.count("/") + 1)
    return [file for file in below if fits(file.path[len(base) + 1 :]) and "/." not in file.path[len(base) :]]


def read_range(file: Stored, start: int, size: int, digest: str | None = None) -> bytes:
    """Returns bytes of this version of the file. Their `digest` proves the version, and saves a request for its pin."""

    def checked(data: bytes) -> bytes:
        if len(data) != size or (digest and xxhash.xxh3_128_hexdigest(data) != digest):
            raise OSError(f"the {size:,} bytes from {start:,} are not those that were indexed")
        return data

    def from_disk() -> bytes:
        with open(file.path, "rb") as content:
            content.seek(start)
            return checked(content.read(size))

    def from_store(files: Any, own: str) -> bytes:
        data = files.cat_file(own, start=start, end=start + size) if size else b""
        if len(data) > size and len(data) >= start + size:
            _warn_of_no_ranges("/".join(file.path.split("/")[:3]))
            data = data[start : start + size]
        return checked(data)

    try:
        data = _ask(file.path, from_store) if is_url(file.path) else retried(from_disk, file.path, attempts=3)
        if digest is None and stat(file.path) != file:
            raise changed(file)
    except FileNotFoundError:
        raise StorageError(f"{file.path} is gone. Put it back.") from None
    except StorageError as error:
        if "not those that were indexed" not in str(error):
            raise
        raise changed(file) from None
    return data


def changed(file: Stored) -> StorageError:
    stale = " If it has an older index beside it, delete that." * file.path.endswith((".tar", ".parquet"))
    return StorageError(f"{file.path} has changed since it was listed or indexed. Put the earlier file back.{stale}")


@cache
def _warn_of_no_ranges(server: str) -> None:
    logger.warning("%s ignores ranges, so each read fetches a whole file. Use a server such as nginx.", server)


def read_small(path: str) -> bytes | None:
    """Returns a file that need not exist. A bucket that may not be listed refuses a missing file, with 403."""
    if not is_url(path):
        return Path(path).read_bytes() if os.path.isfile(path) else None

    def read(files: Any, own: str) -> bytes | None:
        try:
            return files.cat_file(own)
        except Exception as error:
            if isinstance(error, FileNotFoundError | PermissionError) or getattr(error, "status", None) == 403:
                return None
            raise

    return _ask(path, read)


def download(file: Stored, target: Path) -> None:
    with atomic_file(target, durable=False) as unfinished, open(unfinished, "wb") as copy:
        for start in range(0, file.size, _CHUNK_BYTES):
            copy.write(read_range(file, start, min(_CHUNK_BYTES, file.size - start)))


def local_copy(file: Stored, folder: Path) -> Path:
    """Returns this version of the file on disk, and downloads it only once."""
    if not is_url(file.path):
        return Path(file.path)
    if not (copy := folder / digest_of(*file)).exists():
        download(file, copy)
    return copy


def write_file(file: Path, path: str) -> None:
    if is_url(path):
        _ask(path, lambda files, own: files.pipe_file(own, file.read_bytes()))
    else:
        with atomic_file(Path(path)) as unfinished:
            shutil.copyfile(file, unfinished)
