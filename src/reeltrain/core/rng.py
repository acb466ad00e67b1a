"""Randomness as a function of a key, never of rank, worker or call order."""

from dataclasses import dataclass

import numpy as np
import xxhash


def _hash(key: tuple[int | str, ...]) -> int:
    return xxhash.xxh3_128_intdigest(ascii(key).encode())


def generator(*key: int | str) -> np.random.Generator:
    """Returns a NumPy generator. torch's keeps only 32 bits of a seed on the CPU, so long runs would repeat noise."""
    return np.random.Generator(np.random.PCG64(_hash(key)))


def uniform(*key: int | str) -> float:
    """One number in [0, 1), at a fraction of the cost of making a generator."""
    return (_hash(key) >> 75) / (1 << 53)


@dataclass(frozen=True, slots=True)
class Slot:
    """A sample's place in a run: the `index`-th of the `count` samples of update `step`."""

    seed: int
    step: int
    index: int
    count: int

    def generator(self, purpose: str) -> np.random.Generator:
        return generator(self.seed, self.step, self.index, purpose)

    def uniform(self, purpose: str) -> float:
        return uniform(self.seed, self.step, self.index, purpose)
