"""The bytes of a source, and whether they have changed."""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from reeltrain.files import digest_of, stream_digest
from reeltrain.media.access import Slice, fingerprint, open_regular, status
from reeltrain.media.archives import open_member
from reeltrain.media.folders import frame_files
from reeltrain.media.source import Source


def is_folder(source: Source) -> bool:
    return source.member is None and os.path.isdir(source.path)


@contextmanager
def open_content(source: Source) -> Iterator[IO[bytes]]:
    """A file or a tar member, as seekable bytes without a name."""
    if source.member is not None:
        with open_member(source) as member:
            yield io.BufferedReader(member)
    else:
        with open_regular(source) as file:
            yield io.BufferedReader(Slice(file, 0, os.fstat(file.fileno()).st_size))


def signature(source: Source) -> tuple[int, ...]:
    """Numbers that change whenever the content may have changed, found without opening any media."""
    found = status(source)
    if not stat.S_ISDIR(found.st_mode):
        return fingerprint(found)
    frames = [(os.path.basename(file), fingerprint(status(Source(file)))) for file in frame_files(source.path)]
    return len(frames), int(digest_of(frames)[:15], 16)  # 60 bits fit a signed 64-bit column


def content_digest(source: Source) -> str:
    """XXH3-128 of the content, whatever its name and wherever it lies. For a file, this is `files.file_digest`."""
    if is_folder(source):
        return digest_of(*(content_digest(Source(file)) for file in frame_files(source.path)))
    with open_content(source) as content:
        return stream_digest(content)
