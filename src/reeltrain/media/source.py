"""Where a piece of media lies, and what it holds."""

from dataclasses import dataclass

from reeltrain.errors import ReeltrainError

VIDEO_SUFFIXES = frozenset(
    {".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ogv", ".ts", ".webm"}
    | {".3g2", ".asf", ".divx", ".dv", ".f4v", ".m2v", ".mxf", ".qt", ".vob", ".wmv", ".y4m"}
)
IMAGE_SUFFIXES = frozenset(
    {".apng", ".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
    | {".heic", ".heif"}  # not readable, but listed so that they are reported with a remedy
)
MEDIA_SUFFIXES = VIDEO_SUFFIXES | IMAGE_SUFFIXES


@dataclass(frozen=True, slots=True)
class Source:
    """A file, a folder of frames, or a member of a tar archive. A string, since a million `Path`s are slow."""

    path: str
    member: str | None = None

    def __str__(self) -> str:
        return self.path if self.member is None else f"{self.path}/{self.member}"


@dataclass(frozen=True, slots=True)
class MediaInfo:
    """What a player shows: the size after rotation and pixel aspect, and the frames that really decode."""

    width: int
    height: int
    frames: int
    fps: float | None
    """Frames divided by their duration. None for a still, and for a folder of frames."""
    constant_rate: bool = True
    notes: tuple[str, ...] = ()
    """What the user should know, such as a header that was wrong or HDR that is tone-mapped."""


class MediaError(ReeltrainError):
    """Media that cannot be used. `reason` gives the cause and the remedy, without the path."""

    def __init__(self, source: Source, reason: str) -> None:
        super().__init__(f"{source}: {reason}")
        self.source = source
        self.reason = reason
