"""The items of each update, as a function of the seed and the step, so that resuming needs only the step."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from reeltrain.core import rng
from reeltrain.core.rng import Slot


class Visit(NamedTuple):
    slot: Slot
    item: int
    number: int
    """How often the run has visited this item before."""


class ItemOrder:
    """Shuffled epochs, end to end. An update takes the next `batch_size` items, even across the end of an epoch."""

    def __init__(self, repeats: Sequence[int], batch_size: int, seed: int, after: int = 0) -> None:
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
            epoch, position = divmod((step - self._after - 1) * self.batch_size + index, self.epoch_size)
            entry = self._order(epoch)[position]
            item = int(np.searchsorted(self._ends, entry, side="right"))
            visit = (epoch + 1) * self._repeats[item] - (self._ends[item] - entry)
            visits.append(Visit(Slot(self._seed, step, index, self.batch_size), item, int(visit)))
        return visits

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
