"""Packing and prefetching of this rank's micro-batches. Packing changes a step's speed, never its result."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from reeltrain.core.batch import Batch, collate
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.example import Example
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.core.objective import Draw, Objective, collate_draws
from reeltrain.core.rng import Slot
from reeltrain.core.threads import prefetch
from reeltrain.data.clips import Item
from reeltrain.data.dataset import Dataset
from reeltrain.data.media.ranges import read_ahead
from reeltrain.data.order import ItemOrder, Visit
from reeltrain.data.samples import EncodingSource, SampleBuilder
from reeltrain.parallel.world import World

_MOST_STAND_INS = 32


@dataclass(frozen=True)
class Packer:
    """Distributes a step's samples over ranks and micro-batches."""

    geometry: Geometry
    token_budget: int
    attention_break_even: int = 10_000
    """The token count at which attention costs as much as the linear layers."""

    def cost(self, shape: Shape) -> float:
        tokens = self.geometry.tokens(shape)
        return tokens * (1 + tokens / self.attention_break_even)

    def plan(self, shapes: Sequence[Shape], ranks: int) -> list[list[list[int]]]:
        """Returns the micro-batches of each rank, as indices into `shapes`."""
        return [self.pack(shapes, share) for share in self.deal(shapes, ranks)]

    def deal(self, shapes: Sequence[Shape], ranks: int) -> list[list[int]]:
        """Assigns samples to ranks, costliest first, each to the rank with the least work so far."""
        shares: list[list[int]] = [[] for _ in range(ranks)]
        work = [0.0] * ranks
        for index in sorted(range(len(shapes)), key=lambda index: -self.cost(shapes[index])):
            rank = work.index(min(work))
            shares[rank].append(index)
            work[rank] += self.cost(shapes[index])
        return shares

    def pack(self, shapes: Sequence[Shape], indices: Sequence[int]) -> list[list[int]]:
        """Groups samples of one shape up to the token budget, largest first. A sample over the budget goes alone."""
        groups: list[list[int]] = []
        ordered = sorted(indices, key=lambda index: (-self.geometry.tokens(shapes[index]), shapes[index], index))
        for shape, members in groupby(ordered, key=shapes.__getitem__):
            alike = list(members)
            size = 1 if self.geometry.alone else max(self.token_budget // self.geometry.tokens(shape), 1)
            groups += [alike[start : start + size] for start in range(0, len(alike), size)]
        return groups


class MicroBatch(NamedTuple):
    batch: Batch
    draw: Draw
    is_filler: bool = False
    """A zero-weight pass, run so that this rank joins the other ranks' collectives."""

    def map(self, convert: Callable[[Tensor], Tensor]) -> "MicroBatch":
        return MicroBatch(self.batch.map(convert), self.draw.map(convert), self.is_filler)

    def placed(self, world: World) -> "MicroBatch":
        moved = self.map(lambda tensor: tensor.to(world.device, non_blocking=True))
        split = partial(replace, sequence_group=world.sequence_group)
        return moved._replace(batch=split(moved.batch, rejected=moved.batch.rejected and split(moved.batch.rejected)))


class GlobalBatch(NamedTuple):
    step: int
    micro_batches: list[MicroBatch]
    items: list[Item]
    """The items of all ranks, by slot."""
    tokens: list[int]
    examples: Sequence[Example] = ()


@dataclass(frozen=True)
class Loader:
    dataset: Dataset
    order: ItemOrder
    variants: int | None
    """Cached variants of each clip. None draws a new one at every visit."""
    builder: SampleBuilder
    source: EncodingSource
    objective: Objective
    packer: Packer
    world: World
    lockstep: bool
    """Whether every pass is a collective, as when sharded. Otherwise only a rank's last pass is."""
    workers: int
    rehearsed: Sequence[Example] = ()
    """An example of each kind that the run has yet to meet, for trial passes."""

    def example(self, visit: Visit) -> Example:
        return self.resolve(visit)[1]

    def resolve(self, visit: Visit) -> tuple[Item, Example]:
        """Returns what a visit trains on. If that does not decode, a seeded stand-in takes its slot alone."""
        variant = visit.number if self.variants is None else visit.number % self.variants
        index, turn = visit.item, (visit.slot.step - 1) * visit.slot.count + visit.slot.index
        for attempt in range(_MOST_STAND_INS):
            item = self.dataset.items[index]
            if self.decodes(example := self.dataset.example(item, variant, turn)):
                return item, example
            draws = visit.slot.generator(f"stand-in {attempt}")
            index, turn = int(draws.integers(len(self.dataset.items))), int(draws.integers(1 << 32))
        raise ReeltrainError(
            f"{_MOST_STAND_INS} clips in a row do not decode, such as {item.record.source}. Repair the data, or let "
            "`reeltrain cache` find all such files, which later runs then skip."
        )

    def decodes(self, example: Example) -> bool:
        failed = self.source.cache.undecodable
        return not (failed and any(encoding.key in failed for encoding in self.builder.encodings(example)))

    def batches(self, steps: Iterable[int]) -> Generator[GlobalBatch, None, None]:
        with closing(prefetch(self._begin_batch, steps, self.workers)) as begun:
            yield from (finish() for finish in begun)

    def plan(self, shapes: Sequence[Shape]) -> list[list[list[int]]]:
        return self.packer.plan(shapes, self.world.data_ranks)

    def begin(self, examples: Sequence[Example], slots: Sequence[Slot]) -> Callable[[], list[MicroBatch]]:
        """Starts building this rank's micro-batches, in any thread. The returned function finishes them."""
        plan = self.plan([example.shape for example in examples])
        assigned = plan[self.world.data_rank]
        passes = max(map(len, plan)) if self.lockstep else max(len(assigned), 1)
        smallest = min(range(len(examples)), key=lambda index: examples[index].shape.volume)
        groups = assigned + [[smallest]] * (passes - len(assigned))
        fetch = self.source.decode_ahead(
            encoding for group in groups for index in group for encoding in self.builder.encodings(examples[index])
        )

        def micro_batch(group: list[int], is_filler: bool) -> MicroBatch:
            batches = [self.builder.build(examples[index], fetch, slots[index]) for index in group]
            draws = [self.objective.draw_for(one, slots[index]) for one, index in zip(batches, group, strict=True)]
            micro = MicroBatch(_with_longer_texts(collate(batches)), collate_draws(draws), is_filler)
            # Only pinned memory reaches a GPU without making the host wait.
            return micro.map(_pinned(self.source.device)) if self.source.device.type == "cuda" else micro

        def finish() -> list[MicroBatch]:
            return [micro_batch(group, number >= len(assigned)) for number, group in enumerate(groups)]

        if self.source.live:
            return finish
        ready = finish()
        return lambda: ready

    def _begin_batch(self, step: int) -> Callable[[], GlobalBatch]:
        visits = self.order.visits(step)
        items, examples = zip(*map(self.resolve, visits), strict=True)
        if self.source.live:
            own = self.packer.deal([example.shape for example in examples], self.world.data_ranks)[self.world.data_rank]
            parts = [part for index in own for part in items[index].shots or (items[index],)]
            read_ahead(
                [*(part.record.source for part in parts), *(file.source for part in parts for _, file in part.paired)]
            )
        finish = self.begin(examples, [visit.slot for visit in visits])
        tokens = [self.packer.geometry.tokens(example.shape) for example in examples]
        return lambda: GlobalBatch(step, finish(), list(items), tokens, examples)


def _with_longer_texts(batch: Batch) -> Batch:
    inputs, targets = map(_with_two_tokens, (batch.inputs, batch.targets))
    return replace(
        batch, inputs=inputs, targets=targets, rejected=batch.rejected and _with_longer_texts(batch.rejected)
    )


def _with_two_tokens(named: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Pads one-token texts, such as empty captions, since torch compiles a separate graph for a size of 1."""
    padded = dict(named)
    for name, text in named.items():
        mask = named.get(f"{name}_mask")
        if name.endswith(("text", "tokens")) and mask is not None and mask.shape[-1] == 1:
            padded[name] = torch.cat([text, torch.zeros_like(text)], dim=mask.ndim - 1)
            padded[f"{name}_mask"] = torch.cat([mask, torch.zeros_like(mask)], dim=-1)
    return padded


def _pinned(device: torch.device) -> Callable[[Tensor], Tensor]:
    torch.cuda.set_device(device)  # a new thread starts on the first GPU, and would open a context there
    return Tensor.pin_memory
