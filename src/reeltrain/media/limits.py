"""The largest frames that are decoded. The limits lie above real use, and keep a small file from filling memory."""

from reeltrain.media.source import MediaError, Source

MAX_VIDEO_SIDE = 16_384
MAX_IMAGE_SIDE = 32_768
MAX_PIXELS = 150_000_000


def check_size(source: Source, width: int, height: int, max_side: int) -> None:
    if max(width, height) > max_side or width * height > MAX_PIXELS:
        raise too_large(source, max_side, f"{width}x{height}, ")


def too_large(source: Source, max_side: int, size: str = "") -> MediaError:
    limit = f"{max_side:,} pixels a side and {MAX_PIXELS // 10**6} megapixels"
    return MediaError(source, f"The frame is {size}over the limit of {limit}. Scale it down.")
