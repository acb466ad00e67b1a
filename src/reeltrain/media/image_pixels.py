"""From a decoded image to the RGB pixels that a viewer shows."""

import io
import struct

import numpy as np
from PIL import ExifTags, Image, ImageCms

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
    """The current frame of a loaded image: upright, in sRGB, over white, and scaled to (height, width)."""
    shown, _ = _to_srgb(image)
    if (alpha := _alpha(image)) is not None:
        shown = Image.composite(shown, Image.new("RGB", shown.size, "white"), alpha)
    if (turn := _UPRIGHT.get(_orientation(image) or 1)) is not None:
        shown = shown.transpose(turn)
    return np.asarray(shown.resize(size[::-1], Image.Resampling.BICUBIC))


def is_sideways(image: Image.Image) -> bool:
    return _orientation(image) in _SIDEWAYS


def image_notes(image: Image.Image) -> list[str]:
    notes = []
    if (alpha := _alpha(image)) is not None and alpha.getextrema() != (255, 255):
        notes.append("Transparent parts are shown over white.")
    if not _to_srgb(image.crop((0, 0, 1, 1)))[1]:
        notes.append("The colour profile is unusable, and is ignored.")
    if _orientation(image) is None:
        notes.append("The EXIF data is damaged, so the image is not turned.")
    return notes


def _orientation(image: Image.Image) -> int | None:
    """The EXIF orientation that is still to be applied; None if the EXIF data cannot be read."""
    try:
        value = image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):
        return None
    return value if isinstance(value, int) else 1


def _alpha(image: Image.Image) -> Image.Image | None:
    return image.convert("RGBA").getchannel("A") if image.has_transparency_data else None


def _to_srgb(image: Image.Image) -> tuple[Image.Image, bool]:
    """The colours without alpha, and whether an embedded profile, if any, could be applied."""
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
