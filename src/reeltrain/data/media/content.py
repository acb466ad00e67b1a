"""Opens, hashes and stats a source: a file, a URL, a shard's member or a folder of frames."""

import io
import lzma
import os
import re
import stat
import tarfile
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, cast

from reeltrain.core.errors import first_line, is_url
from reeltrain.core.files import digest_of, stream_digest
from reeltrain.data.media.ranges import Slice, is_ranged, listed, open_ranged
from reeltrain.data.media.source import IMAGE_SUFFIXES, MediaError, Source, is_mask_name


def unreachable(source: Source, error: OSError | ValueError) -> MediaError:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return MediaError(source, "The file does not exist. Correct the path, or restore the file.")
    cause = getattr(error, "strerror", None) or first_line(error)
    return MediaError(source, f"The file cannot be read ({cause}). Check its path and permissions.")


def status(source: Source) -> os.stat_result:
    try:
        return os.stat(source.path)
    except (OSError, ValueError) as error:
        raise unreachable(source, error) from error


def fingerprint(found: os.stat_result) -> tuple[int, int, int]:
    return found.st_size, found.st_mtime_ns, found.st_ctime_ns


@contextmanager
def open_regular(source: Source) -> Iterator[IO[bytes]]:
    """Opens a file, but not a pipe or a device, which could block for ever."""
    if is_ranged(source):
        yield open_ranged(source)
        return
    if not stat.S_ISREG(status(source).st_mode):
        raise MediaError(source, "This is not a regular file. Give the path of a file.")
    try:
        with open(source.path, "rb") as file:
            yield file
    except OSError as error:
        raise unreachable(source, error) from error


MAX_TEXT_BYTES = 16 << 20
MAX_COMPRESSED_MEMBER_BYTES = 1 << 30

_DAMAGE = (tarfile.TarError, EOFError, OSError, ValueError, zlib.error, lzma.LZMAError)


@dataclass(slots=True)
class _Index:
    version: tuple[int, ...]
    spans: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The offset and size of each member's bytes."""
    compressed: bool = False
    damage: str | None = None
    lacks_end: bool = False


_indexes: dict[str, _Index] = {}
_locks: dict[str, threading.Lock] = {}


def list_members(archive: str) -> list[str]:
    """Lists the regular files, in order and without a leading `./`."""
    return list(_index(Source(archive)).spans)


def lacks_end(archive: str) -> bool:
    """Whether the archive stops between two members, which is where a writer that was killed leaves it."""
    return _index(Source(archive)).lacks_end


def is_compressed(source: Source) -> bool:
    return source.span is None and _index(source).compressed


def member_extent(source: Source) -> tuple[int, int] | None:
    """Returns the offset and size of a member's bytes, unless the archive is compressed."""
    index = _index(source)
    return None if index.compressed else index.spans[_plain_name(source.member or "")]


def forget_archive(archive: str) -> None:
    _indexes.pop(archive, None)
    _locks.pop(archive, None)


def read_member(source: Source, limit: int = MAX_TEXT_BYTES) -> bytes:
    with open_member(source, limit) as member:
        return member.readall()


@contextmanager
def open_member(source: Source, limit: int | None = None) -> Iterator[Slice]:
    index = _index(source)
    span = index.spans.get(_plain_name(source.member or ""))
    if span is None:
        raise MediaError(source, "The archive does not hold a file of this name. Correct the name.")
    start, size = span
    if limit is not None and size > limit:
        raise MediaError(source, f"The file has {size:,} bytes, over the limit of {limit:,}. Shorten or remove it.")
    with open_regular(source) as file:
        if index.compressed:
            yield Slice.of(io.BytesIO(_decompress(source, file, start, size)), 0, size)
        else:
            yield Slice.of(file, start, size)


def _decompress(source: Source, file: IO[bytes], start: int, size: int) -> bytes:
    # Decoders seek back and forth, and each step back would decompress the archive from its start again.
    if size > MAX_COMPRESSED_MEMBER_BYTES:
        raise MediaError(
            source,
            f"The file has {size:,} bytes, over the limit of {MAX_COMPRESSED_MEMBER_BYTES:,} in a compressed archive. "
            "Decompress the archive to a plain .tar.",
        )
    try:
        with tarfile.open(fileobj=file) as tar:
            stream = cast(IO[bytes], tar.fileobj)
            stream.seek(start)
            return stream.read(size)
    except _DAMAGE as error:
        raise MediaError(source, _damaged(error)) from error


def _index(source: Source) -> _Index:
    version = signature(source) if is_url(source.path) else fingerprint(status(source))
    with _locks.setdefault(source.path, threading.Lock()):
        index = _indexes.get(source.path)
        if index is None or index.version != version:
            index = _indexes[source.path] = _read_index(source, version)
    if index.damage is not None:
        raise MediaError(source, index.damage)
    return index


def _read_index(source: Source, version: tuple[int, ...]) -> _Index:
    with open_regular(source) as file:
        try:
            with tarfile.open(fileobj=file, encoding="utf-8") as tar:
                spans = {_plain_name(m.name): (m.offset_data, m.size) for m in tar if m.isreg() and not m.issparse()}
                # tarfile takes a damaged header for the end, which would drop the remaining members in silence.
                stream = cast(IO[bytes], tar.fileobj)
                stream.seek(tar.offset)
                if any(end := stream.read(tarfile.BLOCKSIZE)):
                    raise tarfile.ReadError(f"bad header at byte {tar.offset:,}")
                return _Index(version, spans, compressed=stream is not file, lacks_end=not end)
        except _DAMAGE as error:
            return _Index(version, damage=_damaged(error))


def _damaged(error: Exception) -> str:
    cause = first_line(error).rstrip(":")
    return f"The archive is cut short, damaged or not a tar file ({cause}). Copy or download it again."


def _plain_name(name: str) -> str:
    while name.startswith("./"):
        name = name[2:]
    return name


_LITTER = frozenset(
    {"thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "system volume information"}  # Windows
    | {"__macosx", "icon\r"}  # macOS
    | {"@eadir", "#recycle", "@recycle", "lost+found", "__pycache__"}  # network drives, Linux, Python
)
_DIGITS = re.compile(r"([0-9]+)")


def is_litter(name: str) -> bool:
    """Whether the name is that of a hidden or system file."""
    return name.startswith((".", "~$")) or name.lower() in _LITTER


def frame_files(folder: str) -> list[str]:
    """Full paths of the images directly in `folder`, in playing order."""
    try:
        with os.scandir(folder) as entries:
            names = [entry.name for entry in entries if _is_frame(entry)]
    except (OSError, ValueError) as error:
        reason = f"The folder cannot be listed ({first_line(error)}). Check its path and permissions."
        raise MediaError(Source(folder), reason) from error
    # Masks among frames are not frames, but a folder of nothing else is a mask that moves.
    names = [name for name in names if not is_mask_name(name)] or names
    return [os.path.join(folder, name) for name in _in_playing_order(names)]


def _is_frame(entry: os.DirEntry[str]) -> bool:
    # A broken link stays in, so that it is reported instead of leaving a silent jump in the clip.
    suffix = os.path.splitext(entry.name)[1].lower()
    return suffix in IMAGE_SUFFIXES and not is_litter(entry.name) and not entry.is_dir()


def _in_playing_order(names: list[str]) -> list[str]:
    """Sorts by Latte's frame number if that is unique, and else in natural order."""
    tails = [name.partition(".")[0].rpartition("_")[2] for name in names]
    numbered = {int(tail): name for tail, name in zip(tails, names, strict=True) if _DIGITS.fullmatch(tail)}
    if len(numbered) == len(names):
        return [numbered[number] for number in sorted(numbered)]
    return sorted(names, key=_natural_key)


def _natural_key(name: str) -> tuple[list[str | int], str]:
    parts = _DIGITS.split(os.path.splitext(name)[0].casefold())
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], name


def is_folder(source: Source) -> bool:
    return source.member is None and os.path.isdir(source.path)


@contextmanager
def open_content(source: Source) -> Iterator[IO[bytes]]:
    """Opens a file or a tar member, as seekable bytes without a name."""
    if source.member is not None and source.span is None:
        with open_member(source) as member:
            yield io.BufferedReader(member)
    else:
        with open_regular(source) as file:
            yield io.BufferedReader(Slice.of(file, 0, file.seek(0, os.SEEK_END)))


def signature(source: Source) -> tuple[int, ...]:
    """Returns sizes and times that change with the content, without opening any media."""
    if source.span:
        return source.span.signature
    if is_url(source.path):
        return (file := listed(source)).size, int(digest_of(file.pin)[:15], 16)
    found = status(source)
    if not stat.S_ISDIR(found.st_mode):
        return fingerprint(found)
    frames = [(os.path.basename(file), fingerprint(status(Source(file)))) for file in frame_files(source.path)]
    return len(frames), int(digest_of(frames)[:15], 16)  # 60 bits fit a signed 64-bit column


def content_digest(source: Source) -> str:
    """XXH3-128 of the content alone. For a file it equals `file_digest`."""
    if is_folder(source):
        return digest_of(*(content_digest(Source(file)) for file in frame_files(source.path)))
    with open_content(source) as content:
        return stream_digest(content)
