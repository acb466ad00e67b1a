"""A folder of images, read as a clip."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np

from reeltrain.media.content import open_content
from reeltrain.media.folders import frame_files
from reeltrain.media.images import image_frames, probe_image
from reeltrain.media.source import MediaError, MediaInfo, Source


def probe_folder(folder: Source) -> MediaInfo:
    frames = []
    for file in frame_files(folder.path):
        with _open_frame(folder, file) as content:
            frames.append(probe_image(Source(file), content))
    if not frames:
        raise MediaError(folder, "The folder holds no images. Put the clip's frames directly in it.")
    notes = list(dict.fromkeys(note for frame in frames for note in frame.notes))
    if len({(frame.width, frame.height) for frame in frames}) > 1:
        notes.append("The frames differ in size; all are scaled to the shape of the first.")
    return MediaInfo(frames[0].width, frames[0].height, len(frames), None, notes=tuple(notes))


def folder_frames(folder: Source, numbers: list[int], size: tuple[int, int]) -> Iterator[np.ndarray]:
    """The frames with these rising numbers, as far as they exist."""
    files = frame_files(folder.path)
    for file in (files[number] for number in numbers if number < len(files)):
        with _open_frame(folder, file) as content:
            yield from image_frames(Source(file), content, [0], size)


@contextmanager
def _open_frame(folder: Source, file: str) -> Iterator[IO[bytes]]:
    try:
        with open_content(Source(file)) as content:
            yield content
    except MediaError as error:
        raise MediaError(folder, f"Frame {os.path.basename(file)}: {error.reason}") from error
