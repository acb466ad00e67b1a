"""The size, length and rate that a manifest claims for a clip."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from reeltrain.data.manifests.cells import as_positive
from reeltrain.data.manifests.paths import suffix_of
from reeltrain.media.source import IMAGE_SUFFIXES, MediaInfo, Source

_STILL_SUFFIXES = IMAGE_SUFFIXES - {".apng", ".gif", ".webp"}
_CONTAINERS = frozenset({list, dict})


def declared_info(cells: Mapping[str, Any], source: Source) -> MediaInfo | None:
    """None unless the row's filled `cells`, by role, say everything that a scan would find."""
    size = cells["resolution"] if isinstance(cells.get("resolution"), dict) else cells
    claims = (size.get("width"), size.get("height"), cells.get("fps"), cells.get("frames"), cells.get("duration"))
    if not _CONTAINERS.isdisjoint(map(type, claims)):
        return None
    return _parse(suffix_of(source.member or source.path) in _STILL_SUFFIXES, *claims)


# The clips of a dataset share few shapes, so most rows need neither parsing nor an object of their own.
@lru_cache(maxsize=1 << 14, typed=True)
def _parse(is_still: bool, width: Any, height: Any, fps: Any, frames: Any, duration: Any) -> MediaInfo | None:
    width, height, fps, frames = _count(width), _count(height), as_positive(fps), _count(frames)
    if width is None or height is None:
        return None
    if is_still:
        return MediaInfo(width, height, 1, None)
    if fps and frames is None and (seconds := as_positive(duration)):
        # The margin keeps 4.1 s at 30 fps from rounding down to 122.
        frames = int(fps * seconds + 1e-3)
    return MediaInfo(width, height, frames, float(fps)) if fps and frames else None


def _count(value: Any) -> int | None:
    # "1,280" and "1.000" may be thousands, so the file itself is asked instead.
    if isinstance(value, str) and value[-4:-3] in (",", "."):
        return None
    number = as_positive(value)
    return int(number) if number is not None and number % 1 == 0 else None
