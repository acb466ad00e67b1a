"""Media sources, their properties, and size limits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reeltrain.core.errors import ReeltrainError

VIDEO_SUFFIXES = frozenset(
    {".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ogv", ".ts", ".webm"}
    | {".3g2", ".asf", ".divx", ".dv", ".f4v", ".m2v", ".mxf", ".qt", ".vob", ".wmv", ".y4m"}
    | {".264", ".265", ".266", ".avc", ".h261", ".h263", ".h264", ".h265", ".h266", ".hevc", ".vvc", ".x264", ".x265"}
    | {".apv", ".av1", ".dnxhd", ".dnxhr", ".drc", ".ivf", ".m1v", ".mjpeg", ".mjpg", ".mpv", ".obu", ".vc1", ".vc2"}
    | {".m2p", ".m2t", ".mod", ".mpe", ".mpeg2", ".mpeg4", ".mpg4", ".tod", ".tp", ".trp", ".vro", ".wtv", ".dvr-ms"}
    | {".3gp2", ".3gpp", ".amv", ".dif", ".gxf", ".ismv", ".mj2", ".mk3d", ".mqv", ".nut", ".ogg", ".ogm", ".xvid"}
    | {".bik", ".cine", ".dav", ".flc", ".fli", ".nsv", ".nuv", ".rm", ".rmvb", ".roq", ".smk", ".swf", ".wm"}
)
RARE_IMAGE_FORMATS = {
    f".{ending}": name
    for name, endings in {
        "TGA": "tga icb vda vst",
        "PCX": "pcx",
        "DCX": "dcx",
        "DIB": "dib",
        "ICO": "ico",
        "ICNS": "icns",
        "SGI": "sgi rgb rgba bw",
        "SUN": "ras sun",
        "BLP": "blp",
        "MSP": "msp",
        "PCD": "pcd",
        "PIXAR": "pxr",
        "IM": "im",
        "XBM": "xbm",
        "XPM": "xpm",
        "DPX": "dpx",
        "EXR": "exr",
        "Radiance": "hdr",
        "JPEG-LS": "jls",
        "XWD": "xwd",
    }.items()
    for ending in endings.split()
}
"""Formats recognised by suffix, since their first bytes could also begin a video."""
IMAGE_SUFFIXES = frozenset(
    {".apng", ".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
    | {".avifs", ".hif", ".j2c", ".j2k", ".jif", ".jp2", ".jpc", ".jpe", ".jpf", ".jpx", ".jxl", ".mpo", ".pjpeg"}
    | {".dds", ".pbm", ".pfm", ".pgm", ".pnm", ".ppm", ".psd", ".qoi", *RARE_IMAGE_FORMATS}
)
ANIMATION_SUFFIXES = frozenset({".apng", ".avifs", ".gif"})
MEDIA_SUFFIXES = VIDEO_SUFFIXES | IMAGE_SUFFIXES
MASK_MARK = "-masklabel"
DEFAULT_FPS = 16.0
"""The rate assumed for a folder of frames."""


def is_mask_name(name: str) -> bool:
    stem, dot, ending = name.lower().rpartition(".")
    return stem.endswith(MASK_MARK) and dot + ending in MEDIA_SUFFIXES


class Span(NamedTuple):
    """Where a clip's bytes lie in its shard, and their hash."""

    offset: int
    size: int
    digest: str
    cell: tuple[str, int] | None = None
    """The column and row group of a compressed Parquet file. `offset` is then the row in that group."""

    @property
    def signature(self) -> tuple[int, int]:
        return self.size, int(self.digest[:15], 16)


@dataclass(frozen=True, slots=True)
class Source:
    """A file, a URL, a folder of frames, or a shard's member. Paths are strings, since a million `Path`s are slow."""

    path: str
    member: str | None = None
    span: Span | None = None
    """Set for a member of an indexed shard."""

    def __str__(self) -> str:
        return self.path if self.member is None else f"{self.path}/{self.member}"

    @property
    def name(self) -> str:
        return Path(str(self)).name


@dataclass(frozen=True, slots=True)
class MediaInfo:
    """The size after rotation and pixel aspect, and the number of frames that decode."""

    width: int
    height: int
    frames: int
    fps: float | None
    """The mean frame rate. None for a still or a folder of frames."""
    constant_rate: bool = True
    notes: tuple[str, ...] = ()
    """Notes for the user, such as a wrong header or tone-mapped HDR."""


class Crop(NamedTuple):
    """The pixels at each edge that a container hides."""

    left: int = 0
    right: int = 0
    top: int = 0
    bottom: int = 0

    def box(self, width: int, height: int) -> tuple[int, int, int, int] | None:
        """Returns what remains as (left, top, right, bottom); None if all or nothing does."""
        is_usable = any(self) and self.left + self.right < width and self.top + self.bottom < height
        return (self.left, self.top, width - self.right, height - self.bottom) if is_usable else None


class Box(NamedTuple):
    """A part of the frame as a player shows it, in pixels."""

    left: int
    top: int
    width: int
    height: int

    def scaled(self, across: float, down: float) -> "Box":
        """Returns the whole pixels that the box covers in a scaled frame."""
        left, top = math.ceil(self.left * across - 1e-6), math.ceil(self.top * down - 1e-6)
        right, bottom = int((self.left + self.width) * across + 1e-6), int((self.top + self.height) * down + 1e-6)
        return Box(
            min(left, max(right - 1, 0)), min(top, max(bottom - 1, 0)), max(right - left, 1), max(bottom - top, 1)
        )

    def fits(self, info: MediaInfo) -> bool:
        return self.left + self.width <= info.width and self.top + self.height <= info.height

    def of(self, pixels: np.ndarray) -> np.ndarray:
        return pixels[self.top : self.top + self.height, self.left : self.left + self.width]


class MediaError(ReeltrainError):
    """Media that cannot be used. `reason` gives the cause and the remedy, without the path."""

    def __init__(self, source: Source, reason: str) -> None:
        super().__init__(f"{source}: {reason}")
        self.source = source
        self.reason = reason


MAX_VIDEO_SIDE = 16_384
MAX_IMAGE_SIDE = 32_768
MAX_PIXELS = 150_000_000


def check_size(source: Source, width: int, height: int, max_side: int) -> None:
    if max(width, height) > max_side or width * height > MAX_PIXELS:
        raise too_large(source, max_side, f"{height} x {width} (height x width), ")


def too_large(source: Source, max_side: int, size: str = "") -> MediaError:
    limit = f"{max_side:,} pixels a side and {MAX_PIXELS // 10**6} megapixels"
    return MediaError(source, f"The frame is {size}over the limit of {limit}. Scale it down.")


def time_tolerance(tick: float, fps: float) -> float:
    """Returns a timestamp's rounding error: a tick, plus a millisecond in case it came through Matroska."""
    return min(tick + 0.001, 0.3 / fps)


def constant_rate(times: np.ndarray, tick: float, declared: Sequence[float] = ()) -> float | None:
    """Returns the simplest frame rate that fits `times`, rounded to `tick`; None if the rate varies."""
    numbers = np.arange(len(times))

    def spread(fps: float) -> float:
        return float(np.ptp(times - numbers / fps))

    measured = float(numbers[-1] / (times[-1] - times[0]))
    # A short clip fits several rates, such as 24 and 23.976, so the order of the candidates decides.
    candidates = [standard for fps in declared for standard in _standard_rates(fps) if abs(standard - fps) < 1e-4]
    if np.ptp(np.diff(times)) < tick / 2:
        candidates += [*(fps for fps in _standard_rates(measured) if abs(fps - measured) < 1e-4), round(measured, 9)]
    candidates += [*sorted(_standard_rates(measured), key=spread), *declared, round(measured, 2), measured]
    return next((fps for fps in candidates if fps > 0 and spread(fps) <= time_tolerance(tick, fps)), None)


def _standard_rates(near: float) -> list[float]:
    """The nearest whole rate, and the nearest of NTSC's."""
    whole, ntsc = max(1, round(near)), max(1, round(near * 1.001))
    return [float(whole), *([ntsc * 1000 / 1001] if ntsc % 3 == 0 else [])]
