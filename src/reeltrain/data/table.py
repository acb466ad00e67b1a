"""A dataset's items as columns of numbers. Each becomes an `Item` only when it is visited."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain
from typing import Any, Literal, Protocol, overload

import numpy as np

from reeltrain.core import rng
from reeltrain.data.clips import Item

Text = Literal["digest", "label", "path"]
_SAMPLED = 2048
_CHUNK = 1 << 20


class Rows(Protocol):
    """Where a dataset's rows are kept: in a list, or in the indexes of its shards."""

    ends: np.ndarray
    """The row after each shard's last. Loose files count as one shard."""
    identity: str | None
    """Hash of all rows, if they are too many to be walked."""

    def item(self, row: int, tile: int) -> Item: ...

    def texts(self, column: Text, rows: np.ndarray) -> Iterator[str | None]: ...


@dataclass
class _Listed:
    items: list[Item]
    ends: np.ndarray
    identity: str | None = None

    def item(self, row: int, tile: int) -> Item:
        return self.items[row]

    def texts(self, column: Text, rows: np.ndarray) -> Iterator[str | None]:
        for item in map(self.items.__getitem__, rows.tolist()):
            yield (
                item.digest
                if column == "digest"
                else item.record.label
                if column == "label"
                else str(item.record.source)
            )


@dataclass(frozen=True, eq=False)
class Part:
    """The items of one dataset of a recipe. Items of one kind agree in bucket, repeats, sound and conditions."""

    source: Rows
    rows: np.ndarray
    """Each item's row, rising."""
    tiles: np.ndarray
    kinds: np.ndarray
    repeats: np.ndarray
    """By kind, as is `is_still`."""
    is_still: np.ndarray

    @classmethod
    def of(cls, items: list[Item], shards: Sequence[int] | None = None) -> "Part":
        """Holds items that exist already, each as a kind of its own. `shards` has the number of each one's shard."""
        ends = np.append(np.flatnonzero(np.diff(shards or [0])) + 1, len(items))
        repeats, is_still = [item.repeats for item in items], [item.length == 1 for item in items]
        rows = np.arange(len(items))
        return cls(_Listed(items, ends), rows, 0 * rows, rows, np.array(repeats, np.int64), np.array(is_still, bool))

    def __len__(self) -> int:
        return len(self.rows)

    def item(self, place: int) -> Item:
        return self.source.item(int(self.rows[place]), int(self.tiles[place]))

    def where(self, keeps: np.ndarray) -> "Part":
        return replace(self, rows=self.rows[keeps], tiles=self.tiles[keeps], kinds=self.kinds[keeps])

    @cached_property
    def blocks(self) -> np.ndarray:
        """The number of items in each shard that has any."""
        counts = np.diff(np.searchsorted(self.rows, self.source.ends.astype(self.rows.dtype)), prepend=0)
        return counts[counts > 0]

    @cached_property
    def census(self) -> tuple[np.ndarray, np.ndarray]:
        """The number of items of each kind, and the place of its first."""
        counts, firsts = np.zeros(len(self.repeats), np.int64), np.full(len(self.repeats), len(self))
        for start in range(0, len(self), _CHUNK):
            kinds, first, count = np.unique(self.kinds[start : start + _CHUNK], return_index=True, return_counts=True)
            counts[kinds] += count
            firsts[kinds] = np.minimum(firsts[kinds], start + first)
        return counts, firsts

    @property
    def epoch_size(self) -> int:
        return int(self.census[0] @ self.repeats)

    @cached_property
    def sample(self) -> tuple[list[Item], list[int], np.ndarray]:
        """The first items and the first of each kind; how many items each stands for; and their places."""
        counts, firsts = self.census
        places = np.union1d(firsts[counts > 0], np.arange(min(len(self), _SAMPLED)))
        kinds = self.kinds[places]
        share, rest = np.divmod(counts[kinds], np.bincount(kinds, minlength=len(counts))[kinds])
        return [*map(self.item, places.tolist())], (share + rest * (places == firsts[kinds])).tolist(), places


class Items(Sequence[Item]):
    """The items of all datasets of a recipe. Iterating makes every one, so ask `sample` about the whole."""

    def __init__(self, parts: Iterable[Part] = ()) -> None:
        self.parts = list(parts)
        self._starts = [0, *accumulate(map(len, self.parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, place: int) -> Item: ...
    @overload
    def __getitem__(self, place: slice) -> list[Item]: ...
    def __getitem__(self, place: Any) -> Any:
        place = range(len(self))[place]
        if isinstance(place, range):
            return [self[each] for each in place]
        number = bisect_right(self._starts, place) - 1
        return self.parts[number].item(place - self._starts[number])

    def __iter__(self) -> Iterator[Item]:
        return (part.item(place) for part in self.parts for place in range(len(part)))

    @cached_property
    def sample(self) -> list[Item]:
        """Items that stand for all, in order: every one, unless the data is indexed and large."""
        return [item for part in self.parts for item in part.sample[0]]

    @property
    def weights(self) -> list[int]:
        """How many items each of the `sample` stands for."""
        return [weight for part in self.parts for weight in part.sample[1]]

    @property
    def epoch_size(self) -> int:
        return sum(part.epoch_size for part in self.parts)

    def by_kind(self, column: Callable[[Part], np.ndarray]) -> np.ndarray:
        """Returns each item's value in a column that has one for each kind."""
        return np.concatenate([column(part)[part.kinds] for part in self.parts] or [np.zeros(0, np.int64)])

    def texts(self, column: Text) -> Iterator[Any]:
        return chain.from_iterable(part.source.texts(column, part.rows) for part in self.parts)

    def holding(self, digests: Collection[str]) -> np.ndarray:
        """Marks the items whose content has one of these digests."""
        if not digests:
            return np.zeros(len(self), bool)
        return np.fromiter((digest in digests for digest in self.texts("digest")), bool, len(self))

    def where(self, keeps: np.ndarray) -> "Items":
        if keeps.all():
            return self
        return Items(part.where(keeps[at : at + len(part)]) for part, at in zip(self.parts, self._starts, strict=False))

    def without(self, ids: Collection[int]) -> "Items":
        """Leaves out those items of the `sample` that have these `id`s."""
        keeps = np.ones(len(self), bool)
        for part, start in zip(self.parts, self._starts, strict=False):
            keeps[start + part.sample[2]] = [id(item) not in ids for item in part.sample[0]]
        return self.where(keeps)

    def drawn(self, most: int = 10 * _SAMPLED) -> list[Item]:
        """Returns all items, or a random share of them if the data is indexed and has over `most`."""
        if len(self) <= most or not any(part.source.identity for part in self.parts):
            return list(self)
        return [self[place] for place in sorted(rng.generator("drawn").choice(len(self), most, replace=False).tolist())]


@dataclass(frozen=True)
class Pool(Sequence[Item]):
    """The stills for joint training, shuffled, and each listed once per repeat."""

    stills: Items
    seed: int = 0

    @cached_property
    def _order(self) -> np.ndarray:
        places = np.repeat(np.arange(len(self.stills)), self.stills.by_kind(lambda part: part.repeats))
        return places[rng.generator(self.seed, "pool").permutation(len(places))]

    def __len__(self) -> int:
        return self.stills.epoch_size

    def __getitem__(self, place: Any) -> Any:
        place = range(len(self))[place]
        return self.stills[int(self._order[place])]
