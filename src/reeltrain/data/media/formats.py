"""Opens each image format with the right library, and reads what Pillow would miss or refuse.

An opened image's `info` may also have `crop` (a box, before rotation), `cicp` (ITU-T H.273 primaries and transfer),
`deep` (a function that returns full-depth RGB in [0, 1], or None) and `note`.
"""

import io
import os
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import IO

import numpy as np
from PIL import Image, PngImagePlugin

from reeltrain.data.media.colour import Renderer, deep_signal, encode_srgb, named_primaries
from reeltrain.data.media.decoder import no_frames, open_decoder
from reeltrain.data.media.source import MAX_IMAGE_SIDE, RARE_IMAGE_FORMATS, Crop, MediaError, Source, check_size

_MAGIC = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "GIF": rb"GIF8[79]a",
    "WEBP": rb"RIFF....WEBP",
    "BMP": rb"BM",
    "TIFF": rb"II[*+]\x00|MM\x00[*+]",
    "AVIF": rb"....ftyp(avi[fs]|m[is]f1.*avi[fs])",
    "HEIF": rb"....ftyp(he[iv][cxms]|m[is]f1)",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ........ftypjp",
    "PSD": rb"8BPS",
    "QOI": rb"qoif",
    "DDS": rb"DDS ",
    "PPM": rb"P[1-6f]\s",
}
_BY_FFMPEG = ("DPX", "EXR", "Radiance", "JPEG-LS", "XWD")
_JPEG_STREAMS = (".mjpeg", ".mjpg")


def image_format(source: Source, content: IO[bytes]) -> str | None:
    """Returns the image format by the first bytes, or else by the suffix. None means a video."""
    content.seek(0)
    head = content.read(48)
    name = next((name for name, magic in _MAGIC.items() if re.match(magic, head, re.DOTALL)), None)
    suffix = os.path.splitext(source.member or source.path)[1].lower()
    if name is None or (name == "JPEG" and suffix in (".jls", *_JPEG_STREAMS)):
        return RARE_IMAGE_FORMATS.get(suffix)
    return name


def open_image(source: Source, content: IO[bytes], name: str) -> Image.Image:
    content.seek(0)
    if name in _BY_FFMPEG:
        return _open_with_ffmpeg(source, content)
    opener = _OPENERS.get(name)
    return opener(source, content) if opener else Image.open(content, formats=[name])


def _open_with_ffmpeg(source: Source, content: IO[bytes]) -> Image.Image:
    with open_decoder(source, content) as decoder:
        _, frame = next(decoder.frames(), (None, None))
        if frame is None:
            raise no_frames(source)
        if re.search(r"f(16|32)", frame.format.name):  # floats hold linear light
            return Image.fromarray(encode_srgb(deep_signal(frame)))
        return Image.fromarray(Renderer(frame, Crop()).render(frame, (frame.height, frame.width)))


def _deep_by_ffmpeg(source: Source, content: IO[bytes], size: tuple[int, int]) -> np.ndarray | None:
    with suppress(MediaError), open_decoder(source, content) as decoder:
        _, frame = next(decoder.frames(), (None, None))
        if frame is not None and (frame.width, frame.height) == size:  # and so not one tile of many
            return deep_signal(frame)
    return None


def _deep_heif(content: IO[bytes]) -> np.ndarray | None:
    from pillow_heif import open_heif

    content.seek(0)
    heif = open_heif(content, convert_hdr_to_8bit=False)  # it must outlive `pixels`, whose memory it owns
    pixels = np.asarray(heif)
    return pixels[..., :3] / np.float32(65535) if pixels.dtype == np.uint16 and pixels.ndim == 3 else None


def _open_heif(source: Source, content: IO[bytes]) -> Image.Image:
    from pillow_heif import HeifImageFile

    image = HeifImageFile(content)  # libheif crops and turns it
    image.info["deep"] = partial(_deep_heif, content)
    if tags := image.info.get("nclx_profile"):
        image.info["cicp"] = tags["color_primaries"], tags["transfer_characteristics"]
    return image


def _open_avif(source: Source, content: IO[bytes]) -> Image.Image:
    """Opens with Pillow, and reads the crop and the colour tags with FFmpeg."""
    image = Image.open(content, formats=["AVIF"])
    check_size(source, *image.size, MAX_IMAGE_SIDE)
    image.info["deep"] = partial(_deep_by_ffmpeg, source, content, image.size)
    try:
        with open_decoder(source, content) as decoder:
            codec = decoder.stream.codec_context
            image.info["cicp"] = codec.color_primaries, codec.color_trc
            crop = decoder.crop() if (codec.width, codec.height) == image.size else _crop_of_tiles(content, *image.size)
            image.info["crop"] = crop.box(*image.size)
    except MediaError:
        image.info["note"] = "The crop and the colour tags cannot be read, and are ignored."
    return image


def _crop_of_tiles(content: IO[bytes], width: int, height: int) -> Crop:
    """Parses the `clap` box (size and centre offset, as fractions), which FFmpeg ignores in a tiled image."""
    content.seek(0)
    box = content.read(1 << 20).partition(b"mdat")[0].partition(b"\0\0\0\x28clap")[2][:32]
    if len(box) < 32 or not all((numbers := struct.unpack(">IIIIiIiI", box))[1::2]):
        return Crop()
    shown_width, shown_height, across, down = np.divide(numbers[::2], numbers[1::2]).tolist()
    x, y = (width - shown_width) / 2, (height - shown_height) / 2
    return Crop(*(max(round(edge), 0) for edge in (x + across, x - across, y + down, y - down)))


def _open_jxl(source: Source, content: IO[bytes]) -> Image.Image:
    try:
        from pillow_jxl.JpegXLImagePlugin import JXLImageFile
    except ImportError as error:
        raise MediaError(source, "JPEG XL needs a package: pip install pillow-jxl-plugin") from error

    # The plug-in decodes as it opens, and passes an animation's last frame off as a still.
    width, height, is_animated = _jxl_header(content)
    check_size(source, width, height, MAX_IMAGE_SIDE)
    if is_animated:
        raise MediaError(source, "Animated JPEG XL cannot be read. Convert it to MP4.")
    content.seek(0)
    image = JXLImageFile(content)
    if not image.jpeg:
        image.info.pop("exif", None)  # libjxl has turned it already
    return image


_JXL_ASPECTS = ((1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1))


def _jxl_header(content: IO[bytes]) -> tuple[int, int, bool]:
    """Parses (width, height, is animated) by ISO/IEC 18181-1. The header may lie inside a box."""
    while (head := content.read(8))[:2] != b"\xff\x0a":
        length, kind = struct.unpack(">I4s", head)
        length = int.from_bytes(content.read(8)) - 8 if length == 1 else length
        content.seek({b"jxlc": 0, b"jxlp": 4}.get(kind, max(length - 8, 0)), os.SEEK_CUR)
    bits = int.from_bytes(head[2:] + content.read(8), "little")

    def take(count: int) -> int:
        nonlocal bits
        bits, value = divmod(bits, 1 << count)
        return value

    def side() -> int:
        return 8 * (take(5) + 1) if is_small else take((9, 13, 18, 30)[take(2)]) + 1

    is_small = take(1)
    height, aspect = side(), take(3)
    width = height * _JXL_ASPECTS[aspect - 1][0] // _JXL_ASPECTS[aspect - 1][1] if aspect else side()
    # Flags: not all defaults, more fields; an orientation; no other size, no preview, an animation.
    return width, height, take(2) == 0b10 and take(6) >> 3 == 0b100


_END_OF_JPEG = b"\xff\xd9"
# Other bits than the zeros that libjpeg makes up at an early end, also after any restart mark.
_FILLER = b"".join(b"\xa5\x5a" * 32 + bytes([0xFF, 0xD0 + number]) for number in range(8))
_SCAN_HEADER = re.compile(rb"\xff\xda\0(?:\x08\x01..|\x0a\x02....|\x0c\x03.{6}|\x0e\x04.{8})...", re.DOTALL)


def _open_jpeg(source: Source, content: IO[bytes]) -> Image.Image:
    content.seek(-2, os.SEEK_END)
    is_ended = content.read() == _END_OF_JPEG
    image = Image.open(content, formats=["JPEG"])
    if is_ended:
        return image
    start = content.tell()
    content.seek(0)
    data = content.read().removesuffix(b"\xff")
    if data.find(_END_OF_JPEG, start) >= 0 or not _has_every_scan(image, data[max(start - 18, 0) :]):
        return image
    # With an end mark, libjpeg would fill any missing part with grey. Nothing is missing if filler changes no pixel.
    check_size(source, *image.size, MAX_IMAGE_SIDE)
    ended, filled = (Image.open(io.BytesIO(data + end + _END_OF_JPEG), formats=["JPEG"]) for end in (b"", _FILLER))
    if ended.tobytes() != filled.tobytes():
        return image
    ended.info["note"] = "The JPEG lacks its end mark, but all of its picture is there."
    return ended


def _has_every_scan(image: Image.Image, scans: bytes) -> bool:
    """A progressive JPEG is whole once the last bit of all 64 coefficients of each channel has been sent."""
    if not image.info.get("progressive"):
        return True
    last_bits = [header for header in _SCAN_HEADER.findall(scans) if header[-1] & 15 == 0]
    return sum(header[4] * (header[-2] - header[-3] + 1) for header in last_bits) >= 64 * len(image.getbands())


_PNG_SIGNATURE_BYTES = 8
_PNG_ANIMATION = (b"acTL", b"fcTL", b"fdAT")
_PNG_TEXTS = (b"tEXt", b"zTXt", b"iTXt")
_PNG_ORIENTATION = (b"XML:com.adobe.xmp\0", b"Raw profile type exif\0", b"exif\0")
_MAX_PROFILE_BYTES = 1 << 26


def _open_png(source: Source, content: IO[bytes]) -> Image.Image:
    """Opens a PNG without its needless ancillary chunks, since Pillow refuses large or damaged ones."""
    data = memoryview(content.read())
    kept = [data[:_PNG_SIGNATURE_BYTES]]
    side: dict[bytes, bytes] = {}
    in_header, note = True, None
    for kind, chunk in _png_chunks(data):
        in_header = in_header and kind != b"IDAT"
        if not kind[:1].islower() or kind in _PNG_ANIMATION:
            kept.append(chunk)
        elif in_header and zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
            note = f"The PNG's {kind.decode('latin-1')!r} chunk has a wrong checksum, and is ignored."
        elif kind in (b"tRNS", b"eXIf") or (kind in _PNG_TEXTS and _may_orient(kind, chunk[8:-4])):
            kept.append(chunk)
        elif in_header and kind in (b"iCCP", b"cICP", b"cHRM", b"sRGB"):
            side[kind] = bytes(chunk[8:-4])
    image = Image.open(io.BytesIO(b"".join(kept)), formats=["PNG"])
    image.info["note"] = note
    image.info["deep"] = partial(_deep_by_ffmpeg, source, content, image.size)
    # In the standard's order of precedence.
    if len(side.get(b"cICP", b"")) == 4:
        image.info["cicp"] = tuple(side[b"cICP"][:2])
    if b"iCCP" in side:
        packed = side[b"iCCP"].partition(b"\0")[2][1:]
        image.info["icc_profile"] = _inflated(packed, _MAX_PROFILE_BYTES) or b"unusable"
    elif side.keys() == {b"cHRM"} and len(side[b"cHRM"]) == 32:
        image.info["cicp"] = named_primaries(np.frombuffer(side[b"cHRM"], ">u4").reshape(4, 2) / 100_000), 0
    return image


def _png_chunks(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Yields each chunk's type and bytes. A truncated chunk has no type."""
    position, kind = _PNG_SIGNATURE_BYTES, b""
    while position < len(data) and kind != b"IEND":
        end = position + 12 + int.from_bytes(data[position : position + 4])
        kind = bytes(data[position + 4 : position + 8]) if end <= len(data) else b""
        yield kind, data[position:end]
        position = end


def _may_orient(kind: bytes, text: memoryview) -> bool:
    """Whether a text chunk may hold the orientation, and is small enough for Pillow."""
    if not bytes(text[:32]).startswith(_PNG_ORIENTATION) or len(text) > PngImagePlugin.MAX_TEXT_MEMORY // 2:
        return False
    rest = bytes(text).partition(b"\0")[2]
    if kind == b"tEXt" or (kind == b"iTXt" and rest[:1] == b"\0"):
        return True
    packed = rest[1:] if kind == b"zTXt" else rest[2:].split(b"\0", 2)[-1]
    return _inflated(packed, PngImagePlugin.MAX_TEXT_CHUNK) is not None


def _inflated(packed: bytes, limit: int) -> bytes | None:
    stream = zlib.decompressobj()
    try:
        unpacked = stream.decompress(packed, limit)
    except zlib.error:
        return None
    return None if stream.unconsumed_tail else unpacked


_OPENERS = {"AVIF": _open_avif, "HEIF": _open_heif, "JPEG": _open_jpeg, "JPEG XL": _open_jxl, "PNG": _open_png}
