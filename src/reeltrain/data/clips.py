"""Cuts a clip from an item: its window in time, its bucket, its crop and its flip."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from reeltrain.core import rng
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.data.config import DataConfig
from reeltrain.data.media import read
from reeltrain.data.media.masks import LEVELS
from reeltrain.data.media.source import DEFAULT_FPS, MediaInfo, Source
from reeltrain.data.records import Record
from reeltrain.data.scan import reading

Size = tuple[int, int]

_WIDEST = 8.0
# A model with very fine legal sizes would otherwise get a bucket for almost every clip.
_STEPS_PER_SIDE = 40


_SNAP = 0.005  # 23.976 fps is taken for 24, rather than repeating one frame in a thousand
_ROUNDING = 1e-6
_TIMESTAMP_ROUNDING = 1e-3  # Matroska keeps whole milliseconds
_WHITE = (255, 255, 255)
_LONG_SHARE, _LONG_SECONDS = 0.25, 1.0  # a video is long if its first window leaves more than both unused


@cache
def bucket_sizes(area: int, multiples: Size) -> list[Size]:
    """Returns the largest legal sizes within `area`, from wide to tall."""
    coarseness = max(math.isqrt(area) // (_STEPS_PER_SIDE * max(multiples)), 1)
    rows, columns = (multiple * coarseness for multiple in multiples)
    tallest = {area // height // columns * columns: height for height in range(rows, area // columns + 1, rows)}
    sizes = {(height, width) for width, height in tallest.items() if 1 / _WIDEST <= height / width <= _WIDEST}
    # A square that is a little smaller suits square clips better than cropping them to the next aspect does.
    side = math.isqrt(area) // math.lcm(*multiples) * math.lcm(*multiples)
    return sorted(sizes | ({(side, side)} if side else set()), key=lambda size: size[0] / size[1]) or [multiples]


@lru_cache(maxsize=1 << 16)
def bucket_for(aspect: float, area: int, multiples: Size) -> Size:
    """Returns the size of about `area` that crops least from a frame whose height / width is `aspect`."""
    return min(bucket_sizes(area, multiples), key=lambda size: abs(math.log(size[0] / size[1] / aspect)))


def frame_size(
    geometry: Geometry, size: Size, aspect: float | None, resolution: int | Size | None, max_pixels: int | None
) -> Size:
    """Returns the bucket for a clip of `size`. `aspect`, if given, replaces the clip's."""
    if geometry.fixed_size:
        return geometry.fixed_size
    if isinstance(resolution, tuple):
        size, resolution = resolution, None
    area = size[0] * size[1] if resolution is None else resolution**2
    if resolution is None and aspect is None and area <= (max_pixels or area):
        return geometry.legal_size(*size)
    return bucket_for(aspect or size[0] / size[1], min(area, max_pixels or area), geometry.side_multiples)


class Window(NamedTuple):
    """`frames` frames, `step` source frames apart, from `offset` steps after `first`, and before `end`."""

    first: int
    end: int
    step: float
    offset: int
    frames: int
    by_time: bool
    """Whether to step by timestamps, which matters only for a variable frame rate."""

    def indices(self, source: Source, info: MediaInfo) -> list[int]:
        distances = (self.offset + np.arange(self.frames)) * self.step
        if self.by_time and info.fps is not None and not info.constant_rate:
            times = read.frame_times(source, info)
            moments = times[self.first] + distances / info.fps + _TIMESTAMP_ROUNDING
            showing = np.searchsorted(times, moments, side="right") - 1
        else:
            showing = self.first + np.floor(distances + _ROUNDING).astype(int)
        return np.minimum(showing, self.end - 1).tolist()


def source_step(config: DataConfig, info: MediaInfo, length: int, wanted: int) -> float:
    """Returns source frames per clip frame, for a clip of `wanted` frames from a range of `length`."""
    step = float(config.stride or 1)
    if config.fps is not None and info.fps is not None:
        step = info.fps / config.fps
        if abs(step - round(step)) <= _SNAP * step:
            step = float(round(step))
    return step if config.speed == 1 else step * min(max(length / (step * wanted), 1.0), config.speed)


def resampled_length(length: int, step: float) -> int:
    return max(math.ceil(length / step - _ROUNDING), 1)


class Picture(NamedTuple):
    source: Source
    info: MediaInfo
    digest: str
    stamp: int | None = None
    frame: int = 0
    box: tuple[int, int, int, int] | None = None
    """Left, top, right and bottom, inside the frame."""
    kind: str = ""
    """How a mask marks its subject, if not as white on black."""

    @property
    def key(self) -> str:
        return f"{self.digest} {self.frame} {self.box}"

    def letterboxed(self, size: Size) -> np.ndarray:
        """Returns the picture fitted into a white frame, as uint8 [1, H, W, 3]."""
        with reading(Record(self.source), self.info, self.digest, self.stamp):
            frame = read.read_frames(self.source, self.info, [self.frame], (self.info.height, self.info.width))[0]
        picture = Image.fromarray(frame).crop(self.box)
        scale = min(size[0] / picture.height, size[1] / picture.width)
        fitted = picture.resize([max(round(side * scale), 1) for side in picture.size], Image.Resampling.LANCZOS)
        left, top = (size[1] - fitted.width) // 2, (size[0] - fitted.height) // 2
        border = left, top, size[1] - fitted.width - left, size[0] - fitted.height - top
        return np.array(ImageOps.expand(fitted, border, _WHITE))[None]


_WIDEST_RANDOM_ASPECT = 2.4
# A low-discrepancy sequence: each variant adds an irrational step to each draw, so that a few variants cover its range
# evenly. Two variants hold both flips.
_PRIMES = {"window": 2, "resolution": 3, "top": 5, "left": 7, "has aspect": 11, "aspect": 13}
_PRIMES |= {"has length": 19, "length": 23, "still": 29}
_STEPS = {"flip": 0.5} | {purpose: math.sqrt(prime) % 1 for purpose, prime in _PRIMES.items()}


@dataclass(frozen=True, slots=True)
class Item:
    """A video, a window of one, or a still, which an epoch trains on `repeats` times."""

    record: Record
    info: MediaInfo
    digest: str
    captions: tuple[str, ...]
    repeats: int = 1
    tile: int = 0
    references: tuple[tuple[Picture, ...], ...] = ()
    shots: tuple["Item", ...] = ()
    """The shots of a multi-shot item, whose other fields are the first shot's."""
    paired: tuple[tuple[str, Picture], ...] = ()
    """The mask and the control video, by role."""
    trigger: str = ""
    is_prior: bool = False
    stamp: int | None = None
    frames: int | None = None
    resolution: int | Size | None = None
    """`frames` and `resolution` are the overrides of an entry in `data.more`."""
    has_sound: bool = False
    """Set only for a model with sound."""
    tracks: tuple[tuple[int, str], ...] = ()
    """The streams that hold the sound, each with its channel, unless the default track holds all of it."""

    @property
    def end(self) -> int:
        end, frames = self.record.end_frame, self.info.frames
        return end if end and end < frames else frames

    @property
    def length(self) -> int:
        return self.end - self.record.start_frame

    @property
    def size(self) -> Size:
        """The height and width after cropping."""
        whole = self.record.crop or self.info
        return whole.height, whole.width


class Clip(NamedTuple):
    shape: Shape
    window: Window
    scaled: Size
    """The size before cropping, which covers the bucket."""
    corner: tuple[int, int]
    flipped: bool

    def read(self, item: Item, paired: Picture | None = None) -> np.ndarray:
        """Returns uint8 [T, H, W, 3] from the item, or the same frames and region from a `paired` file."""
        source, info, crop, (top, left) = item.record.source, item.info, item.record.crop, self.corner
        with reading(item.record, info, item.digest, item.stamp):
            indices = self.window.indices(source, info)
            if paired is None:
                frames = read.read_frames(source, info, indices, self.scaled, crop)
        if paired is not None:
            with reading(Record(paired.source), paired.info, paired.digest, paired.stamp):
                moments = same_moments(indices, item, paired)
                crop = crop and crop.scaled(paired.info.width / info.width, paired.info.height / info.height)
                frames = read.read_frames(
                    paired.source, paired.info, moments, self.scaled, crop, LEVELS.get(paired.kind)
                )
        frames = frames[:, top : top + self.shape.height, left : left + self.shape.width]
        return np.ascontiguousarray(frames[:, :, ::-1] if self.flipped else frames)


def same_moments(indices: list[int], item: Item, paired: Picture) -> list[int]:
    """Maps frame numbers to the paired file. Equal lengths map one to one, since mask tools often change fps."""
    own, other = item.info, paired.info
    if other.frames not in (1, own.frames) and own.fps and other.fps:
        moments = read.frame_times(item.record.source, own)[indices] + _TIMESTAMP_ROUNDING
        indices = (np.searchsorted(read.frame_times(paired.source, other), moments, side="right") - 1).tolist()
    return [min(index, other.frames - 1) for index in indices]


def share_out(total: int, wanted: Sequence[int]) -> list[int]:
    """Splits `total` equally, but gives none more than it wants, which leaves more for the others."""
    shares = [0] * len(wanted)
    for done, index in enumerate(sorted(range(len(wanted)), key=lambda index: (wanted[index], -index))):
        shares[index] = min(wanted[index], total // (len(wanted) - done))
        total -= shares[index]
    return shares


class ClipSampler:
    """A pure function from an item and a variant number to a clip."""

    def __init__(self, config: DataConfig, geometry: Geometry) -> None:
        self.config = config
        self.geometry = geometry
        self.frames = geometry.legal_frames(config.frames)

    @property
    def useful_variants(self) -> int:
        config = self.config
        varies = "random" in (config.window, config.crop) or config.random_aspect or config.random_length
        sizes = [sides for sides in (config.resolutions, config.image_resolution) if isinstance(sides, dict)]
        return 4 if varies or any(len(sides) > 1 for sides in sizes) else 2 if config.flip else 1

    def wanted(self, item: Item) -> int:
        """Returns the frame count of the item's longest clips."""
        return self.geometry.legal_frames(item.frames) if item.frames else self.frames

    def step(self, item: Item) -> float:
        return source_step(self.config, item.info, item.length, self.wanted(item))

    def available(self, item: Item) -> int:
        """Returns the item's length at the model's frame rate."""
        return 1 if item.length == 1 else resampled_length(item.length, self.step(item))

    def tiles(self, item: Item) -> int:
        """Returns how many items the video gives, each with a window of its own."""
        if self.config.window not in ("auto", "tiled") or item.shots:
            return 1
        available, frames = self.available(item), self.wanted(item)
        if self.config.window == "auto":
            if self.config.max_clip_pixels:
                frames = self.most_frames(self._size(replace(item, tile=0), 0), frames)
            rate = (item.info.fps or DEFAULT_FPS) / self.step(item)
            if available - frames < max(_LONG_SHARE * available, _LONG_SECONDS * rate):
                return 1
            frames = frames if frames > 1 else math.ceil(rate)  # neighbouring stills would be the same picture
        return -(-available // frames)

    def frames_used(self, item: Item) -> tuple[int, int]:
        """Returns the range of frames that the item's windows can show."""
        if self.config.window == "random":
            return item.record.start_frame, item.end
        indices = self.clip(item, 0).window.indices(item.record.source, item.info)
        return indices[0], indices[-1] + 1

    def most_frames(self, size: Size, wanted: int) -> int:
        limit = self.config.max_clip_pixels
        return self.geometry.legal_frames(min(max(limit // (size[0] * size[1]), 1), wanted)) if limit else wanted

    def shape(self, item: Item, variant: int) -> Shape:
        if not item.shots:
            size = self._size(item, variant)
            return Shape(self._window(item, variant, self.most_frames(size, self.wanted(item))).frames, *size)
        shapes = [clip.shape for clip in self.shots(item, variant)]
        latent_frames = sum(self.geometry.latent_shape(shape).frames for shape in shapes)
        return shapes[0]._replace(frames=self.geometry.pixel_frames(latent_frames))

    def shots(self, item: Item, variant: int) -> list[Clip]:
        """Returns a clip per shot, each with whole latent frames and the first shot's size."""
        wanted = [self.geometry.latent_shape(self.shape(shot, variant)).frames for shot in item.shots]
        size = self._size(item, variant)
        total = max(
            self.geometry.latent_shape(Shape(self.most_frames(size, self.wanted(item)), *size)).frames, len(wanted)
        )
        lengths = map(self.geometry.pixel_frames, share_out(total, wanted))
        return [self.clip(shot, variant, size, frames) for shot, frames in zip(item.shots, lengths, strict=True)]

    def clip(self, item: Item, variant: int, size: Size | None = None, frames: int | None = None) -> Clip:
        config, source = self.config, item.size
        height, width = size = size or self._size(item, variant)
        window = self._window(item, variant, frames or self.most_frames(size, self.wanted(item)))
        scale = max(height / source[0], width / source[1])
        scaled = max(round(source[0] * scale), height), max(round(source[1] * scale), width)
        top, left = (self.draw(item, variant, axis) if config.crop == "random" else 0.5 for axis in ("top", "left"))
        corner = int(top * (scaled[0] - height + 1)), int(left * (scaled[1] - width + 1))
        flipped = config.flip and self.draw(item, variant, "flip") < 0.5
        return Clip(Shape(window.frames, height, width), window, scaled, corner, flipped)

    def draw(self, item: Item, variant: int, purpose: str) -> float:
        start = rng.uniform(self.config.seed, item.digest, item.record.start_frame, item.tile, purpose)
        return (start + variant * _STEPS[purpose]) % 1

    def _window(self, item: Item, variant: int, frames: int) -> Window:
        config, length = self.config, item.length
        step = self.step(item)
        available = 1 if length == 1 else resampled_length(length, step)
        stretched = config.short_clips == "stretch" and item.length > 1 and available < frames
        count = frames if stretched else self.geometry.legal_frames(min(available, frames))
        if config.random_length and count > 1 and self.draw(item, variant, "has length") < config.random_length:
            shorter = sorted({self.geometry.legal_frames(length) for length in range(2, count)} - {1, count})
            count = shorter[int(self.draw(item, variant, "length") * len(shorter))] if shorter else count
        spare, offset = max(available - count, 0), 0
        if count > 1 and (stretched or config.window == "spread"):
            step = item.length / count if count > item.length else (item.length - 1) / (count - 1)
        elif config.window == "random":
            offset = int(self.draw(item, variant, "window") * (spare + 1))
        elif config.window == "tiled":
            offset = min(item.tile * self.wanted(item), spare)  # the last tile overlaps, to use the video's end
        elif item.tile:
            offset = item.tile * spare // max(self.tiles(item) - 1, 1)  # all overlap alike, so no two nearly repeat
        return Window(item.record.start_frame, item.end, step, offset, count, config.fps is not None)

    def _size(self, item: Item, variant: int) -> Size:
        config = self.config
        shared = (item.length == 1 and config.image_resolution) or config.resolutions or config.resolution
        resolution, max_pixels = (item.resolution, None) if item.resolution else (shared, config.max_pixels)
        aspect = None
        if isinstance(resolution, dict):
            sides = sorted(resolution)
            bounds = list(accumulate(resolution[side] for side in sides))
            resolution = sides[bisect_right(bounds, self.draw(item, variant, "resolution") * bounds[-1])]
        if config.random_aspect and self.draw(item, variant, "has aspect") < config.random_aspect:
            aspect = _WIDEST_RANDOM_ASPECT ** round(2 * self.draw(item, variant, "aspect") - 1, 1)
        return frame_size(self.geometry, item.size, aspect, resolution, max_pixels)
