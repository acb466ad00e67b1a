"""Choosing a frame size that the model takes."""

import math
from functools import cache, lru_cache

from reeltrain.core.geometry import Geometry

Size = tuple[int, int]

_WIDEST = 8.0
# A model with very fine legal sizes would otherwise get a bucket for almost every clip.
_STEPS_PER_SIDE = 40


@cache
def ladder(area: int, multiples: Size) -> list[Size]:
    """The legal sizes that fill `area` as far as they can, from wide to tall. It is the same turned on its side."""
    coarseness = max(math.isqrt(area) // (_STEPS_PER_SIDE * max(multiples)), 1)
    rows, columns = (multiple * coarseness for multiple in multiples)
    tallest = {area // height // columns * columns: height for height in range(rows, area // columns + 1, rows)}
    sizes = {(height, width) for width, height in tallest.items() if 1 / _WIDEST <= height / width <= _WIDEST}
    # A square that is a little smaller suits square clips better than cropping them to the next aspect does.
    side = math.isqrt(area) // math.lcm(*multiples) * math.lcm(*multiples)
    return sorted(sizes | ({(side, side)} if side else set()), key=lambda size: size[0] / size[1]) or [multiples]


@lru_cache(maxsize=1 << 16)
def bucket_for(aspect: float, area: int, multiples: Size) -> Size:
    """The size of about `area` that crops least from a frame whose height / width is `aspect`."""
    return min(ladder(area, multiples), key=lambda size: abs(math.log(size[0] / size[1] / aspect)))


def frame_size(
    geometry: Geometry, own: Size, aspect: float | None, resolution: int | Size | None, max_pixels: int | None
) -> Size:
    """The bucket of a clip whose size is `own`. An `aspect` replaces the clip's."""
    if geometry.fixed_size:
        return geometry.fixed_size
    if isinstance(resolution, tuple):
        own, resolution = resolution, None
    area = own[0] * own[1] if resolution is None else resolution**2
    if resolution is None and aspect is None and area <= (max_pixels or area):
        return geometry.legal_size(*own)
    return bucket_for(aspect or own[0] / own[1], min(area, max_pixels or area), geometry.side_multiples)
