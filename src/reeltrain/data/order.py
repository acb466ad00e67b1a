"""The items of each update, as a function of the seed and the step, so that resuming needs only the step."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from reeltrain.core import rng
from reeltrain.core.rng import Slot
from reeltrain.data.table import Items, Part


class Visit(NamedTuple):
    slot: Slot
    item: int
    number: int
    """How often the run has visited this item before."""


class ItemOrder:
    """Shuffled epochs, end to end. An update takes the next `batch_size` items, even across the end of an epoch."""

    def __init__(self, repeats: Sequence[int] | np.ndarray, batch_size: int, seed: int, after: int = 0) -> None:
        """`after` is the step after which this stage begins."""
        self._after = after
        self._repeats = np.asarray(repeats)
        self._ends = np.cumsum(self._repeats)
        self.epoch_size = int(self._repeats.sum())
        self.batch_size = batch_size
        self._seed = seed
        self._order = lru_cache(maxsize=2)(self._shuffle)

    def visits(self, step: int) -> list[Visit]:
        visits = []
        for index in range(self.batch_size):
            item, number = self._visit((step - self._after - 1) * self.batch_size + index)
            visits.append(Visit(Slot(self._seed, step, index, self.batch_size), item, number))
        return visits

    def _visit(self, sample: int) -> tuple[int, int]:
        epoch, position = divmod(sample, self.epoch_size)
        entry = self._order(epoch)[position]
        item = int(np.searchsorted(self._ends, entry, side="right"))
        return item, int((epoch + 1) * self._repeats[item] - (self._ends[item] - entry))

    def epochs_after(self, step: int) -> float:
        return (step - self._after) * self.batch_size / self.epoch_size

    def last_step(self, steps: int | None, epochs: int | None) -> int:
        """Returns the last step of a run that ends after `steps` or `epochs`, whichever comes first."""
        return min(filter(None, (steps, epochs and -(-epochs * self.epoch_size // self.batch_size))))

    def ends_epochs(self, step: int, every: int) -> bool:
        """Whether this update completes a multiple of `every` epochs."""
        span, step = every * self.epoch_size, step - self._after
        return step * self.batch_size // span > (step - 1) * self.batch_size // span

    def _shuffle(self, epoch: int) -> np.ndarray:
        return rng.generator(self._seed, epoch, "order").permutation(self.epoch_size)


class ShardOrder(ItemOrder):
    """An order with locality. Each dataset has its own, and they take turns by their shares of an epoch."""

    def __init__(self, items: Items, window: int, batch_size: int, seed: int, after: int = 0) -> None:
        super().__init__([items.epoch_size], batch_size, seed, after)
        parts = [part for part in items.parts if len(part)]
        self._streams = [_Stream(part, window, (seed, number)) for number, part in enumerate(parts)]
        self._parts = [(part.epoch_size, len(part)) for part in parts]

    def _visit(self, sample: int) -> tuple[int, int]:
        rest, first = self.epoch_size, 0
        for stream, (share, length) in zip(self._streams, self._parts, strict=True):
            if (sample + 1) * share // rest > (own := sample * share // rest):
                item, number = stream.visit(own)
                return first + item, number
            sample, rest, first = sample - own, rest - share, first + length
        raise AssertionError("the last dataset takes every sample that is left")


class _Stream:
    """Laps through a dataset. Each shuffles its shards, deals them into windows, and shuffles the clips of each."""

    def __init__(self, part: Part, window: int, key: tuple[int, int]) -> None:
        self._kinds, self._key = part.kinds, key
        # A repeated dataset takes more laps, so that a clip's repeats do not all fall in one window.
        self._repeats = part.repeats // np.gcd.reduce(part.repeats[part.census[0] > 0])
        self._starts = np.cumsum([0, *part.blocks])
        self._sizes = np.array([self._repeats[kinds].sum() for kinds in np.split(part.kinds, self._starts[1:-1])])
        self._length, self._windows = int(self._sizes.sum()), -(-len(self._sizes) // window)
        self._lap, self._window = lru_cache(2)(self._deal), lru_cache(2)(self._shuffle)

    def visit(self, sample: int) -> tuple[int, int]:
        lap, position = divmod(sample, self._length)
        starts = self._lap(lap)[1]
        window = int(starts.searchsorted(position, "right")) - 1
        item, repeat = self._window(lap, window)[position - starts[window]].tolist()
        return item, lap * int(self._repeats[self._kinds[item]]) + repeat

    def _deal(self, lap: int) -> tuple[list[np.ndarray], np.ndarray]:
        """Returns each window's shards, and the position of its first sample."""
        shards = rng.generator(*self._key, lap, "shards").permutation(len(self._sizes))
        windows = np.array_split(shards, self._windows)
        return windows, np.cumsum([0, *(self._sizes[own].sum() for own in windows)])

    def _shuffle(self, lap: int, window: int) -> np.ndarray:
        """Returns the window's samples [N, 2], each as an item and which of its repeats it is."""
        items = np.concatenate([np.arange(*self._starts[shard : shard + 2]) for shard in self._lap(lap)[0][window]])
        repeats = self._repeats[self._kinds[items]]
        numbers = np.arange(repeats.sum()) - (repeats.cumsum() - repeats).repeat(repeats)
        order = rng.generator(*self._key, lap, window, "window").permutation(len(numbers))
        return np.stack([items.repeat(repeats), numbers], axis=1)[order]
