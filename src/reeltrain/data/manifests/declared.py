"""The size, length and rate that a manifest claims for a clip."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from reeltrain.data.manifests.cells import as_positive
from reeltrain.data.manifests.paths import suffix_of
from reeltrain.media.source import IMAGE_SUFFIXES, MediaInfo, Source

_STILL_SUFFIXES = IMAGE_SUFFIXES - {".apng", ".gif", ".webp"}
# Clips of one dataset share few shapes, so rows can share the objects.
_shared_info = lru_cache(maxsize=4096)(MediaInfo)


def declared_info(cells: Mapping[str, Any], source: Source) -> MediaInfo | None:
    """None unless the row's filled `cells`, by role, say everything that a scan would find."""
    size = cells["resolution"] if isinstance(cells.get("resolution"), dict) else cells
    width, height = _count(size.get("width")), _count(size.get("height"))
    if width is None or height is None:
        return None
    if suffix_of(source.member or source.path) in _STILL_SUFFIXES:
        return _shared_info(width, height, 1, None)
    fps = as_positive(cells.get("fps"))
    if fps is None:
        return None
    frames = _count(cells.get("frames"))
    if frames is None and (seconds := as_positive(cells.get("duration"))):
        # The margin keeps 4.1 s at 30 fps from rounding down to 122.
        frames = int(fps * seconds + 1e-3)
    return _shared_info(width, height, frames, float(fps)) if frames else None


def _count(value: Any) -> int | None:
    # "1,280" and "1.000" may be thousands, so the file itself is asked instead.
    if isinstance(value, str) and value[-4:-3] in (",", "."):
        return None
    number = as_positive(value)
    return int(number) if number is not None and number % 1 == 0 else None
