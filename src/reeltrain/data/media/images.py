"""Stills, animations and folders of frames, as a viewer shows them."""

import io
import os
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from reeltrain.core.errors import first_line
from reeltrain.data.media.colour import HDR_TRANSFERS, colour_notes, needs_mapping, still_to_srgb
from reeltrain.data.media.content import frame_files, open_content
from reeltrain.data.media.formats import image_format, open_image
from reeltrain.data.media.source import (
    MAX_IMAGE_SIDE,
    MediaError,
    MediaInfo,
    Source,
    check_size,
    constant_rate,
    too_large,
)

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)


def render_image(image: Image.Image, size: tuple[int, int]) -> np.ndarray:
    """Returns the current frame cropped, upright, in sRGB, over white, and scaled to (height, width)."""
    orientation = _orientation(image) or 1
    if tags := _colour_tags(image):
        # Scaled first, as video is: the mapping takes many floats for each pixel.
        signal = _scaled_signal(image, size if orientation in _SIDEWAYS else size[::-1])
        shown = Image.fromarray(still_to_srgb(signal, *tags))
    else:
        shown = _cropped(_to_srgb(image)[0], image)
    if (alpha := _alpha(image)) is not None:
        alpha = _cropped(alpha, image).resize(shown.size, Image.Resampling.BICUBIC)
        shown = Image.composite(shown, Image.new("RGB", shown.size, "white"), alpha)
    if (turn := _UPRIGHT.get(orientation)) is not None:
        shown = shown.transpose(turn)
    return np.asarray(shown.resize(size[::-1], Image.Resampling.BICUBIC))


def stored_rgba(image: Image.Image, size: tuple[int, int]) -> np.ndarray:
    """Returns the current frame's own values as uint8 [H, W, 4], cropped and upright. Label numbers stay apart."""
    if image.mode.startswith("I") and (numbers := np.asarray(image)).max() <= 255:
        values = Image.fromarray(numbers.clip(0).astype(np.uint8))
    elif image.mode == "P" and not image.has_transparency_data and _marks_by_index(image):
        values = Image.fromarray((np.asarray(image) > 0) * np.uint8(255))
    else:
        values = image if image.has_transparency_data else _eight_bits(image)
    rgba = _cropped(values.convert("RGBA"), image)
    if (turn := _UPRIGHT.get(_orientation(image) or 1)) is not None:
        rgba = rgba.transpose(turn)
    return np.asarray(rgba.resize(size[::-1], Image.Resampling.NEAREST))


def _marks_by_index(image: Image.Image) -> bool:
    """Whether a palette's colours cannot tell the background, which is then entry 0: all are black, or none is."""
    colours = np.asarray(image.convert("RGB"))
    brightest = colours.max(2)
    return not brightest.any() or bool(brightest.min() > 32 and np.ptp(colours, axis=2).max() > 32)


def _cropped(pixels: Image.Image, original: Image.Image) -> Image.Image:
    return pixels.crop(box) if (box := original.info.get("crop")) else pixels


def _scaled_signal(image: Image.Image, size: tuple[int, int]) -> np.ndarray:
    """Returns the stored RGB in [0, 1]. Stills are read at full depth, since 8-bit HDR has banding."""
    is_deep = "deep" in image.info and not (image.format in _ANIMATED and getattr(image, "is_animated", False))
    signal = image.info["deep"]() if is_deep else None
    if signal is None:
        signal = np.asarray(_eight_bits(image).convert("RGB")) / np.float32(255)
    channels = (_cropped(Image.fromarray(signal[..., channel].copy()), image) for channel in range(3))
    return np.dstack([np.asarray(channel.resize(size, Image.Resampling.BICUBIC)) for channel in channels]).clip(0, 1)


def is_sideways(image: Image.Image) -> bool:
    return _orientation(image) in _SIDEWAYS


def image_notes(image: Image.Image) -> list[str]:
    notes = [note] if (note := image.info.get("note")) else []
    if (alpha := _alpha(image)) is not None and alpha.getextrema() != (255, 255):
        notes.append("Transparent parts are shown over white.")
    if tags := _colour_tags(image):
        notes += colour_notes(*tags)
    elif not _to_srgb(image.crop((0, 0, 1, 1)))[1]:
        notes.append("The colour profile is unusable, and is ignored.")
    if _orientation(image) is None:
        notes.append("The EXIF data is damaged, so the image is not turned.")
    return notes


def _orientation(image: Image.Image) -> int | None:
    """Returns the EXIF orientation, or None if the EXIF data is damaged."""
    try:
        value = image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):
        return None
    return value if isinstance(value, int) else 1


def _alpha(image: Image.Image) -> Image.Image | None:
    return image.convert("RGBA").getchannel("A") if image.has_transparency_data else None


def _colour_tags(image: Image.Image) -> tuple[int, int] | None:
    """Returns the transfer and the primaries, if they are wide or HDR and no ICC profile covers them."""
    profile = image.info.get("icc_profile") or b""
    # ICC 4.4 repeats the tags inside an HDR profile, whose own curves would show the picture dark or clipped.
    inside = profile.partition(b"cicp\0\0\0\0")[2][:2] if isinstance(profile, bytes) else b""
    primaries, transfer = inside if len(inside) == 2 else image.info.get("cicp", (0, 0))
    is_tagged = transfer in HDR_TRANSFERS if profile else needs_mapping(transfer, primaries)
    return (transfer, primaries) if is_tagged else None


def _to_srgb(image: Image.Image) -> tuple[Image.Image, bool]:
    """Returns RGB, and False if an embedded profile was unusable."""
    colours = _eight_bits(image)
    if not (profile := image.info.get("icc_profile")):
        return colours.convert("RGB"), True
    try:
        embedded = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if embedded.profile.xcolor_space.strip() == "RGB":
            colours = colours.convert("RGB")
        transform = ImageCms.buildTransform(embedded, ImageCms.createProfile("sRGB"), colours.mode, "RGB")
    except (ImageCms.PyCMSError, OSError, TypeError):
        return colours.convert("RGB"), False
    return transform.apply(colours), True


def _eight_bits(image: Image.Image) -> Image.Image:
    """The image in mode L, RGB or CMYK."""
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these instead of scaling them
        white = 1 if image.mode == "F" else 65535
        levels = np.nan_to_num(np.asarray(image, np.float32) / white).clip(0, 1)
        return Image.fromarray(np.rint(255 * levels).astype(np.uint8))
    if image.mode in ("L", "RGB", "CMYK"):
        return image
    if image.mode in ("1", "LA"):
        return image.convert("L")
    return (image.convert("RGBA") if image.has_transparency_data else image).convert("RGB")


_ANIMATED = ("GIF", "WEBP", "PNG", "AVIF")  # the further pictures of a JPEG or TIFF are previews, depth maps or pages
_UNSET_MILLISECONDS, _DEFAULT_MILLISECONDS = 10, 100  # browsers show a frame without a real duration for this long

# Pillow warns from 89 megapixels, which cameras exceed. `check_size` sets the limit instead.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def probe_image(source: Source, content: IO[bytes]) -> MediaInfo:
    with _open(source, content) as image:
        width, height = image.size
        # A JPEG decodes at an eighth of its size, which still reads every byte.
        drafted = image.format in ("JPEG", "MPO") and image.draft(None, (1, 1)) is not None
        milliseconds: list[float] = []
        notes: list[str] = []
        for _ in _frames(source, image):
            notes = notes or image_notes(image)  # first, since Pillow reports damaged EXIF only once
            if not milliseconds:
                # Pillow turns a TIFF as it loads, so the size is only now certain.
                width, height = (width, height) if drafted else image.size
                if box := image.info.get("crop"):
                    width, height = box[2] - box[0], box[3] - box[1]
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


def image_frames(
    source: Source, content: IO[bytes], numbers: list[int], size: tuple[int, int], as_stored: bool = False
) -> Iterator[np.ndarray]:
    wanted = set(numbers)
    with _open(source, content) as image:
        for number in _frames(source, image):
            if number in wanted:
                yield (stored_rgba if as_stored else render_image)(image, size)
            if number == numbers[-1]:
                return


@contextmanager
def _open(source: Source, content: IO[bytes]) -> Iterator[Image.Image]:
    name = image_format(source, content)
    if name is None:
        raise MediaError(source, "This is not an image of a known format. Convert it to JPEG or PNG.")
    try:
        with open_image(source, content, name) as image:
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
        if stored > 1:  # a still opens at its main picture, which in HEIF and PSD need not be the first
            image.seek(position)
        check_size(source, *image.size, MAX_IMAGE_SIDE)  # a GIF's frame can enlarge the canvas
        image.load()
        yield number


def _milliseconds(image: Image.Image) -> float:
    stored = float(image.info.get("duration") or 0)
    return stored if stored > _UNSET_MILLISECONDS else _DEFAULT_MILLISECONDS


def _edges(milliseconds: list[float]) -> np.ndarray:
    """Returns each frame's start time, and the last one's end."""
    return np.cumsum([0, *milliseconds], dtype=np.float64) / 1000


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


def folder_frames(
    folder: Source, numbers: list[int], size: tuple[int, int], as_stored: bool = False
) -> Iterator[np.ndarray]:
    files = frame_files(folder.path)
    for file in (files[number] for number in numbers if number < len(files)):
        with _open_frame(folder, file) as content:
            yield from image_frames(Source(file), content, [0], size, as_stored)


@contextmanager
def _open_frame(folder: Source, file: str) -> Iterator[IO[bytes]]:
    try:
        with open_content(Source(file)) as content:
            yield content
    except MediaError as error:
        raise MediaError(folder, f"Frame {os.path.basename(file)}: {error.reason}") from error
