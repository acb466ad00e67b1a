"""Sharing slow preparation between ranks, through files."""

from collections.abc import Callable
from typing import NamedTuple

import xxhash


class Team(NamedTuple):
    rank: int = 0
    size: int = 1
    wait: Callable[[], object] = lambda: None
    """Returns once every rank has called it, however long that takes."""

    def owns(self, key: str) -> bool:
        """Every key has one owner, even when ranks disagree about what is left to do."""
        return self.size == 1 or xxhash.xxh3_64_intdigest(key.encode(errors="replace")) % self.size == self.rank


ALONE = Team()
