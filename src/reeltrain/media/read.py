"""Reading any source as a player shows it. Every function here may be called from several threads at once."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import IO

import numpy as np

from reeltrain.media.content import content_digest, is_compressed, is_folder, open_content, signature
from reeltrain.media.formats import image_format
from reeltrain.media.images import folder_frames, image_frames, image_times, probe_folder, probe_image
from reeltrain.media.source import MediaError, MediaInfo, Source
from reeltrain.media.videos import load_timeline, probe_video, video_frames

__all__ = ["DECODER_VERSION", "content_digest", "frame_times", "probe", "read_frames", "signature"]

DECODER_VERSION = 2
"""Part of cache keys, and of no seed. Raise it with any change to the pixels or the facts that a source gives."""


def probe(source: Source) -> MediaInfo:
    """Decode all of `source` to learn what it holds. Its content decides the format, not its name."""
    if is_folder(source):
        return probe_folder(source)
    with _open(source) as content:
        info = probe_image(source, content) if image_format(source, content) else probe_video(source, content)
    if source.member is not None and is_compressed(source):
        note = "The archive is compressed, so each read unpacks it from the start. Decompress it for speed."
        return replace(info, notes=(*info.notes, note))
    return info


def frame_times(source: Source, info: MediaInfo) -> np.ndarray:
    """The second at which each frame appears, from 0. At a constant rate, the file is not touched."""
    if info.fps is None:
        raise ValueError(f"{source} has no frame rate, and so no frame times.")
    if info.constant_rate:
        return np.arange(info.frames, dtype=np.float64) / info.fps
    with _open(source) as content:
        times = image_times(source, content) if image_format(source, content) else None
    if times is None:
        times = load_timeline(source, info.frames).times
    if len(times) < info.frames:
        raise _too_few_frames(source, info, info.frames - 1)
    return times[: info.frames].copy()


def read_frames(source: Source, info: MediaInfo, indices: Sequence[int], size: tuple[int, int]) -> np.ndarray:
    """Upright uint8 RGB frames [len(indices), height, width, 3], scaled to `size` = (height, width)."""
    if any(earlier > later for earlier, later in pairwise([0, *indices])):
        raise ValueError(f"Frame indices must rise from 0 or more, not {list(indices)}.")
    if min(size) < 1:
        raise ValueError(f"The size must be positive, not {size}.")
    repeats = Counter(int(index) for index in indices)
    frames = np.empty((len(indices), *size, 3), np.uint8)
    filled = 0
    for pixels in _distinct_frames(source, info, list(repeats), size) if repeats else ():
        count = repeats[int(indices[filled])]
        frames[filled : filled + count] = pixels
        filled += count
    if filled < len(indices):
        raise _too_few_frames(source, info, indices[-1])
    return frames


def _distinct_frames(
    source: Source, info: MediaInfo, numbers: list[int], size: tuple[int, int]
) -> Iterator[np.ndarray]:
    if is_folder(source):
        yield from folder_frames(source, numbers, size)
        return
    with _open(source) as content:
        if image_format(source, content):
            yield from image_frames(source, content, numbers, size)
        else:
            yield from video_frames(source, content, info, numbers, size)


@contextmanager
def _open(source: Source) -> Iterator[IO[bytes]]:
    with open_content(source) as content:
        head = content.read(32)
        if not head:
            raise MediaError(source, "The file is empty. Copy or download it again.")
        if head.startswith(b"version https://git-lfs"):
            raise MediaError(source, "The file is only a Git LFS pointer. Fetch its content with `git lfs pull`.")
        yield content


def _too_few_frames(source: Source, info: MediaInfo, index: int) -> MediaError:
    return MediaError(
        source,
        f"The clip is listed with {info.frames} frames, but frame {index} (counted from 0) is not there. "
        "Correct the manifest, or let the file be scanned.",
    )
