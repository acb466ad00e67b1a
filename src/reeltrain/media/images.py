"""Stills, and animated GIF, WebP, PNG and AVIF."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
from PIL import Image, UnidentifiedImageError

from reeltrain.errors import first_line
from reeltrain.media.image_pixels import image_notes, is_sideways, render_image
from reeltrain.media.limits import MAX_IMAGE_SIDE, check_size, too_large
from reeltrain.media.rates import constant_rate
from reeltrain.media.source import MediaError, MediaInfo, Source

_MAGIC = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "GIF": rb"GIF8[79]a",
    "WEBP": rb"RIFF....WEBP",
    "BMP": rb"BM",
    "TIFF": rb"II[*+]\x00|MM\x00[*+]",
    "AVIF": rb"....ftyp(avi[fs]|m[is]f1.*avi[fs])",
    "HEIF": rb"....ftyp(he[iv][cxms]|m[is]f1)",
}
_ANIMATED = ("GIF", "WEBP", "PNG", "AVIF")  # the further pictures of a JPEG or TIFF are previews, depth maps or pages
_UNSET_MILLISECONDS, _DEFAULT_MILLISECONDS = 10, 100  # browsers show a frame without a real duration for this long

# Pillow warns from 89 megapixels, which cameras exceed. `check_size` sets the limit instead.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def image_format(content: IO[bytes]) -> str | None:
    """The image format that the first bytes announce, if any."""
    content.seek(0)
    head = content.read(48)
    return next((name for name, magic in _MAGIC.items() if re.match(magic, head, re.DOTALL)), None)


def probe_image(source: Source, content: IO[bytes]) -> MediaInfo:
    with _open(source, content) as image:
        width, height = image.size
        # A JPEG decodes at an eighth of its size, which still reads every byte.
        drafted = image.draft(None, (1, 1)) is not None
        milliseconds: list[float] = []
        notes: list[str] = []
        for _ in _frames(source, image):
            notes = notes or image_notes(image)  # first, since Pillow reports damaged EXIF only once
            if not milliseconds:
                # Pillow turns a TIFF as it loads, so the size is only now certain.
                width, height = (width, height) if drafted else image.size
                width, height = (height, width) if is_sideways(image) else (width, height)
            milliseconds.append(_milliseconds(image))
        tick = 0.01 if image.format == "GIF" else 0.001
    if len(milliseconds) == 1:
        return MediaInfo(width, height, 1, None, notes=tuple(notes))
    edges = _edges(milliseconds)
    fps = constant_rate(edges, tick)
    count = len(milliseconds)
    return MediaInfo(width, height, count, fps or count / float(edges[-1]), fps is not None, tuple(notes))


def image_times(source: Source, content: IO[bytes]) -> np.ndarray:
    with _open(source, content) as image:
        return _edges([_milliseconds(image) for _ in _frames(source, image)])[:-1]


def image_frames(source: Source, content: IO[bytes], numbers: list[int], size: tuple[int, int]) -> Iterator[np.ndarray]:
    """The frames with these rising numbers, as far as they exist."""
    wanted = set(numbers)
    with _open(source, content) as image:
        for number in _frames(source, image):
            if number in wanted:
                yield render_image(image, size)
            if number == numbers[-1]:
                return


@contextmanager
def _open(source: Source, content: IO[bytes]) -> Iterator[Image.Image]:
    name = image_format(content)
    if name is None or name == "HEIF":
        what = "HEIC and HEIF images cannot be read" if name else "This is not an image of a known format"
        raise MediaError(source, f"{what}. Convert it to JPEG or PNG.")
    content.seek(0)
    try:
        with Image.open(content, formats=[name]) as image:
            check_size(source, *image.size, MAX_IMAGE_SIDE)
            yield image
    except MediaError:
        raise
    except Image.DecompressionBombError as error:
        raise too_large(source, MAX_IMAGE_SIDE) from error
    except Exception as error:  # Pillow's decoders meet damage with almost any type of exception
        cause = "bad header" if isinstance(error, UnidentifiedImageError) else first_line(error)
        reason = f"The {name} image is cut short or damaged ({cause}). Copy it again, or save it anew."
        raise MediaError(source, reason) from error


def _frames(source: Source, image: Image.Image) -> Iterator[int]:
    """Load each frame into `image` in turn, and yield its number."""
    stored = getattr(image, "n_frames", 1) if image.format in _ANIMATED else 1
    # An APNG may begin with a picture meant only for viewers that cannot animate.
    first = 1 if stored > 1 and image.info.get("default_image") else 0
    for number, position in enumerate(range(first, stored)):
        image.seek(position)
        check_size(source, *image.size, MAX_IMAGE_SIDE)  # a GIF's frame can enlarge the canvas
        image.load()
        yield number


def _milliseconds(image: Image.Image) -> float:
    stored = float(image.info.get("duration") or 0)
    return stored if stored > _UNSET_MILLISECONDS else _DEFAULT_MILLISECONDS


def _edges(milliseconds: list[float]) -> np.ndarray:
    """The second at which each frame appears, and at which the last one ends."""
    return np.cumsum([0, *milliseconds], dtype=np.float64) / 1000
