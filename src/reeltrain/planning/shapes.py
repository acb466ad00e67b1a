"""The largest clip that a recipe allows, where it names no data."""

from reeltrain.data.buckets import frame_size
from reeltrain.data.clips import Cutter
from reeltrain.data.config import DataConfig
from reeltrain.interfaces.geometry import Geometry, Shape

_SQUARE = (4096, 4096)
_WIDESCREEN = (2160, 3840)


def largest_allowed(data: DataConfig, geometry: Geometry) -> Shape:
    sizes = [
        frame_size(geometry, own, None, resolution, data.max_pixels)
        for own in (_WIDESCREEN, _SQUARE)
        for resolution in data.resolutions or [data.resolution]
    ]
    cutter = Cutter(data, geometry)
    return max((Shape(cutter.most_frames(size), *size) for size in sizes), key=lambda shape: shape.volume)
