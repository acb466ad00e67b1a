"""Dealing an update's samples to ranks and micro-batches. It changes how fast an update is, and never what it is."""

from collections.abc import Sequence
from dataclasses import dataclass

from reeltrain.interfaces.geometry import Geometry, Shape

_LEAST_REAL_SHARE = 0.75  # of a padded micro-batch's tokens; below it, two passes are cheaper than one


@dataclass(frozen=True)
class Packer:
    geometry: Geometry
    token_budget: int
    attention_break_even: int = 10_000
    """The length at which attention costs as much as the linear layers."""

    def cost(self, shape: Shape) -> float:
        tokens = self.geometry.tokens(shape)
        return tokens * (1 + tokens / self.attention_break_even)

    def plan(self, shapes: Sequence[Shape], ranks: int) -> list[list[list[int]]]:
        """For each rank, its micro-batches, as indices into `shapes`."""
        return [self.pack(shapes, share) for share in self.deal(shapes, ranks)]

    def deal(self, shapes: Sequence[Shape], ranks: int) -> list[list[int]]:
        """The dearest sample first, each to the rank with the least work so far."""
        shares: list[list[int]] = [[] for _ in range(ranks)]
        work = [0.0] * ranks
        for index in sorted(range(len(shapes)), key=lambda index: -self.cost(shapes[index])):
            rank = work.index(min(work))
            shares[rank].append(index)
            work[rank] += self.cost(shapes[index])
        return shares

    def pack(self, shapes: Sequence[Shape], indices: Sequence[int]) -> list[list[int]]:
        """The largest sample first, each into the first micro-batch with room. One over the budget goes alone."""
        groups: list[list[int]] = []
        bounds: list[Shape] = []
        filled: list[int] = []
        for index in sorted(indices, key=lambda index: (-self.geometry.tokens(shapes[index]), shapes[index], index)):
            shape, tokens = shapes[index], self.geometry.tokens(shapes[index])
            for number, group in enumerate(groups):
                if shape != bounds[number] and not self.geometry.masks_padding:
                    continue
                bound = Shape(*map(max, bounds[number], shape))
                padded = self.geometry.tokens(bound) * (len(group) + 1)
                if padded <= self.token_budget and filled[number] + tokens >= _LEAST_REAL_SHARE * padded:
                    group.append(index)
                    bounds[number] = bound
                    filled[number] += tokens
                    break
            else:
                groups.append([index])
                bounds.append(shape)
                filled.append(tokens)
        return groups
