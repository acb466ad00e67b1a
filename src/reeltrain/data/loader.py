"""Each update's micro-batches for this rank, made ahead of time."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from reeltrain.data.clips import Item
from reeltrain.data.dataset import Dataset
from reeltrain.data.packing import Packer
from reeltrain.data.samples import SampleBuilder
from reeltrain.data.stream import Pick, Stream
from reeltrain.data.supply import Supply
from reeltrain.interfaces.batch import Batch, collate
from reeltrain.interfaces.example import Example
from reeltrain.interfaces.objective import Draw, Objective, collate_draws
from reeltrain.parallel.world import World
from reeltrain.rng import Slot
from reeltrain.threads import prefetch


class MicroBatch(NamedTuple):
    batch: Batch
    draw: Draw
    is_filler: bool = False
    """A pass that counts for nothing, run so that this rank joins the other ranks' collectives."""

    def map(self, convert: Callable[[Tensor], Tensor]) -> "MicroBatch":
        return MicroBatch(self.batch.map(convert), self.draw.map(convert), self.is_filler)

    def placed(self, world: World) -> "MicroBatch":
        moved = self.map(lambda tensor: tensor.to(world.device, non_blocking=True))
        return moved._replace(batch=replace(moved.batch, sequence_group=world.sequence_group))


class Update(NamedTuple):
    step: int
    micro_batches: list[MicroBatch]
    items: list[Item]
    """Of all ranks, by slot."""
    tokens: list[int]


class Share(NamedTuple):
    """This rank's place among the ranks that get different samples."""

    rank: int = 0
    ranks: int = 1
    lockstep: bool = False
    """Whether every pass is a collective, as when sharded. Otherwise only a rank's last pass is."""


@dataclass(frozen=True)
class Loader:
    dataset: Dataset
    stream: Stream
    variants: int | None
    """None draws anew at every visit."""
    builder: SampleBuilder
    supply: Supply
    objective: Objective
    packer: Packer
    share: Share
    workers: int

    def example(self, pick: Pick) -> Example:
        variant = pick.visit if self.variants is None else pick.visit % self.variants
        turn = (pick.slot.step - 1) * pick.slot.count + pick.slot.index
        return self.dataset.example(self.dataset.items[pick.item], variant, turn)

    def updates(self, steps: Iterable[int]) -> Generator[Update, None, None]:
        with closing(prefetch(self._begin_update, steps, self.workers)) as begun:
            yield from (finish() for finish in begun)

    def begin(self, examples: Sequence[Example], slots: Sequence[Slot]) -> Callable[[], list[MicroBatch]]:
        """Do the part of the work that any thread can. The returned function does the rest."""
        plan = self.packer.plan([example.shape for example in examples], self.share.ranks)
        own = plan[self.share.rank]
        passes = max(map(len, plan)) if self.share.lockstep else max(len(own), 1)
        smallest = min(range(len(examples)), key=lambda index: examples[index].shape.volume)
        groups = own + [[smallest]] * (passes - len(own))
        fetch = self.supply.decode_ahead(
            encoding for group in groups for index in group for encoding in self.builder.encodings(examples[index])
        )

        def micro_batch(group: list[int], is_filler: bool) -> MicroBatch:
            batches = [self.builder.build(examples[index], fetch, slots[index]) for index in group]
            draws = [
                self.objective.draw(one.latents.shape, slots[index]) for one, index in zip(batches, group, strict=True)
            ]
            micro = MicroBatch(collate(batches), collate_draws(draws), is_filler)
            # Only pinned memory reaches a GPU without making the host wait.
            return micro.map(_pinned(self.supply.device)) if self.supply.device.type == "cuda" else micro

        def finish() -> list[MicroBatch]:
            return [micro_batch(group, number >= len(own)) for number, group in enumerate(groups)]

        if self.supply.live:
            return finish
        ready = finish()
        return lambda: ready

    def _begin_update(self, step: int) -> Callable[[], Update]:
        picks = self.stream.picks(step)
        examples = [self.example(pick) for pick in picks]
        finish = self.begin(examples, [pick.slot for pick in picks])
        tokens = [self.packer.geometry.tokens(example.shape) for example in examples]
        return lambda: Update(step, finish(), [self.dataset.items[pick.item] for pick in picks], tokens)


def _pinned(device: torch.device) -> Callable[[Tensor], Tensor]:
    torch.cuda.set_device(device)  # a new thread starts on the first GPU, and would open a context there
    return Tensor.pin_memory
