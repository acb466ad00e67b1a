"""Which clips of a dataset are scored, and how they are cut."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import NamedTuple

import numpy as np

from reeltrain.conditioning.config import ConditioningConfig
from reeltrain.core import rng
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.geometry import Geometry
from reeltrain.data.cache.folder import CacheFolder
from reeltrain.data.clips import Clip, ClipSampler, Item
from reeltrain.data.config import DataConfig
from reeltrain.data.dataset import load_dataset
from reeltrain.data.examples import clip_pixels
from reeltrain.data.records import Skip
from reeltrain.sampling.folder import PLAN

PAPERS_COUNT = 2048


@dataclass(frozen=True)
class Protocol:
    """How clips are read for a score. By default both sides give the first 16 frames of every clip."""

    frames: int = 16
    size: int | None = None
    """The side of the centre crop. None is the real clips' side, or the detector's if that is smaller."""
    count: int | None = None
    """The most clips of each side."""
    fps: float | None = None
    real_stride: int = 1
    real_offset: str = "first"
    real_choice: str = "random"
    """Which real clips are taken, if there are more than `count`."""
    seed: int = 0


PRESETS = {
    "latte": Protocol(size=256, count=PAPERS_COUNT, real_stride=3, real_offset="random"),
    "stylegan-v": Protocol(size=256, count=PAPERS_COUNT, real_offset="random", real_choice="first"),
}


class Cut(NamedTuple):
    item: Item
    clip: Clip

    @property
    def key(self) -> str:
        return clip_pixels(self.item, self.clip).key

    @property
    def name(self) -> str:
        return str(self.item.record.source)

    @property
    def first_frame(self) -> int:
        window = self.clip.window
        return window.first + int(window.offset * window.step)

    @property
    def fps(self) -> float | None:
        return self.item.info.fps and self.item.info.fps / self.clip.window.step

    def read(self) -> np.ndarray:
        return self.clip.read(self.item)


@dataclass
class Footage:
    """The videos at one path that are long enough to be scored."""

    config: DataConfig
    items: list[Item]
    skipped: list[Skip]

    @classmethod
    def read(cls, config: DataConfig, cache: CacheFolder) -> "Footage":
        dataset = load_dataset(config, Geometry(), ConditioningConfig(), cache)
        footage, longest = cls(config, [], [skip for skip in dataset.skipped if not skip.path.endswith(PLAN)]), 0
        for item in dataset.items.drawn():
            if (length := dataset.clip_sampler.available(item)) >= config.frames:
                footage.items.append(item)
            else:
                reason = f"it gives {length} of the {config.frames} frames that are scored."
                footage.skipped.append(Skip(str(item.record.source), reason))
                longest = max(longest, length)
        if len(footage.items) < 2:
            reasons = "".join(f"\n  {skip.path}: {skip.reason}" for skip in footage.skipped[:5])
            remedy = f"To score shorter clips, give --frames {longest}." if longest > 1 else "Name more videos."
            raise ReeltrainError(
                f"A score needs 2 videos or more of {config.frames} frames, and {config.path} has "
                f"{len(footage.items)}. {remedy}{reasons}"
            )
        return footage

    @property
    def usual_side(self) -> int:
        return median_low(min(item.size) for item in self.items)

    def cuts(
        self, size: int, seed: int, *, count: int | None = None, offset: str = "first", choice: str = "random"
    ) -> list[Cut]:
        places: Sequence[int] = range(len(self.items))
        if count and choice == "random":
            places = sorted(rng.generator(seed, "scored clips").permutation(len(places))[:count].tolist())
        sampler, cuts = ClipSampler(self.config, Geometry()), []
        for item in (self.items[place] for place in places[:count]):
            clip = sampler.clip(item, 0, (size, size))
            if offset == "random":  # any frame, whereas training's windows start on multiples of the stride
                spare = max(item.length - 1 - int((clip.shape.frames - 1) * clip.window.step), 0)
                skipped = int(rng.uniform(seed, item.digest, item.record.start_frame, "scored offset") * (spare + 1))
                clip = clip._replace(window=clip.window._replace(first=clip.window.first + skipped))
            cuts.append(Cut(item, clip))
        return cuts


def usual_fps(cuts: Sequence[Cut]) -> float | None:
    """Returns the commonest frame rate, which is None for folders of frames."""
    [(fps, _)] = Counter(cut.fps and round(cut.fps, 3) for cut in cuts).most_common(1)
    return fps


def trained_cuts(
    sampler: ClipSampler, items: Sequence[Item], variants: int, frames: int, size: tuple[int, int]
) -> Iterator[Cut]:
    """Yields the first `frames` of each distinct training window, one variant of all items at a time."""
    seen = set()
    for variant in range(variants):
        for item in (part for whole in items for part in whole.shots or (whole,)):
            clip = sampler.clip(item, variant, size)
            shape, window = clip.shape._replace(frames=frames), clip.window._replace(frames=frames)
            cut = Cut(item, clip._replace(shape=shape, window=window))
            if clip.shape.frames >= frames and (key := cut.key) not in seen:
                seen.add(key)
                yield cut
