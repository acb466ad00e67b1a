"""Reads any source as a player shows it. All functions are thread-safe."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import IO

import numpy as np
from PIL import Image

from reeltrain.data.media.content import content_digest, is_compressed, is_folder, open_content, signature
from reeltrain.data.media.formats import image_format
from reeltrain.data.media.images import folder_frames, image_frames, image_times, probe_folder, probe_image
from reeltrain.data.media.source import Box, MediaError, MediaInfo, Source
from reeltrain.data.media.videos import Watcher, glance_at_video, load_timeline, probe_video, video_frames

__all__ = ["DECODER_VERSION", "content_digest", "each_frame", "frame_times", "probe", "read_frames", "signature"]

DECODER_VERSION = 2
"""Part of cache keys, but of no seed. Raise it when decoded pixels or `MediaInfo` change."""
Levels = Callable[[np.ndarray], np.ndarray]
"""Turns a mask's stored RGBA into grey."""


def probe(source: Source, watch: Watcher | None = None) -> MediaInfo:
    """Decodes all of `source` to measure it. `watch` gets each frame, but only of a video file."""
    if is_folder(source):
        return probe_folder(source)
    with _open(source) as content:
        info = probe_image(source, content) if image_format(source, content) else probe_video(source, content, watch)
    if source.member is not None and is_compressed(source):
        note = "The archive is compressed, so each read unpacks it from the start. Decompress it for speed."
        return replace(info, notes=(*info.notes, note))
    return info


def glance(source: Source) -> MediaInfo:
    """Measures enough of a file to read its first frame. Of a video, only that frame is decoded and counted."""
    with _open(source) as content:
        return probe_image(source, content) if image_format(source, content) else glance_at_video(source, content)


def frame_times(source: Source, info: MediaInfo) -> np.ndarray:
    """Returns each frame's time in seconds, from 0. A constant-rate file is not opened."""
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


def read_frames(
    source: Source,
    info: MediaInfo,
    indices: Sequence[int],
    size: tuple[int, int],
    crop: Box | None = None,
    levels: Levels | None = None,
) -> np.ndarray:
    """Upright uint8 RGB frames [len(indices), height, width, 3]: `crop` or all, scaled to `size` = (height, width)."""
    if any(earlier > later for earlier, later in pairwise([0, *indices])):
        raise ValueError(f"Frame indices must rise from 0 or more, not {list(indices)}.")
    if min(size) < 1:
        raise ValueError(f"The size must be positive, not {size}.")
    frames = np.empty((len(indices), *size, 3), np.uint8)
    for place, pixels in enumerate(each_frame(source, info, indices, size, crop, levels)):
        frames[place] = pixels
    return frames


def each_frame(
    source: Source,
    info: MediaInfo,
    indices: Sequence[int],
    size: tuple[int, int],
    crop: Box | None = None,
    levels: Levels | None = None,
) -> Iterator[np.ndarray]:
    """`read_frames`, one at a time."""
    repeats = Counter(int(index) for index in indices)
    whole, part = (size, None) if crop is None else _before_cropping(info, crop, size)
    filled = 0
    decoded = (info.height, info.width) if levels else whole
    for pixels in _distinct_frames(source, info, list(repeats), decoded, bool(levels)) if repeats else ():
        if levels:
            grey = Image.fromarray(np.ascontiguousarray(levels(pixels)))
            pixels = np.asarray(grey.resize(whole[::-1], Image.Resampling.BICUBIC).convert("RGB"))
        if part is not None:
            pixels = np.asarray(Image.fromarray(part.of(pixels)).resize(size[::-1], Image.Resampling.BICUBIC))
        count = repeats[int(indices[filled])]
        yield from [pixels] * count
        filled += count
    if filled < len(indices):
        raise _too_few_frames(source, info, indices[-1])


def stored_frames(source: Source, info: MediaInfo) -> Generator[np.ndarray, None, None]:
    """Yields every frame as uint8 RGBA [H, W, 4], with the values that the file holds."""
    yield from _distinct_frames(source, info, list(range(info.frames)), (info.height, info.width), as_stored=True)


def _before_cropping(info: MediaInfo, crop: Box, size: tuple[int, int]) -> tuple[tuple[int, int], Box]:
    """Returns the decoding size and the crop at that size. Scaling first would bleed black bars in."""
    scale = 2 * max(size[0] / crop.height, size[1] / crop.width)
    if scale > 0.75 or min(size) < 32:
        return (info.height, info.width), crop
    # A much larger frame is first scaled to twice the size, for speed, and the one pixel that this mixes is left out.
    height, width = round(info.height * scale), round(info.width * scale)
    part = crop.scaled(width / info.width, height / info.height)
    return (height, width), Box(part.left + 1, part.top + 1, part.width - 2, part.height - 2)


def _distinct_frames(
    source: Source, info: MediaInfo, numbers: list[int], size: tuple[int, int], as_stored: bool
) -> Iterator[np.ndarray]:
    if is_folder(source):
        yield from folder_frames(source, numbers, size, as_stored)
        return
    with _open(source) as content:
        if image_format(source, content):
            yield from image_frames(source, content, numbers, size, as_stored)
        else:
            yield from video_frames(source, content, info, numbers, size, as_stored)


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
