"""Making every compiled graph before step 1, by running one micro-batch of each kind that the run can meet.

Sizes are variables of a graph, so micro-batches differ in kind only where torch or a network branches: on a size of 1,
on an input that may be absent, and on tokens that must be padded to be split. The compiler also branches on a few
thresholds, such as that of 32-bit indices, so each kind is run at its smallest and its largest.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from reeltrain.core.example import Example
from reeltrain.core.geometry import Shape
from reeltrain.core.progress import progress
from reeltrain.core.rng import Slot
from reeltrain.data.clips import Item
from reeltrain.data.loader import Loader, MicroBatch
from reeltrain.methods.method import Method
from reeltrain.parallel.world import World
from reeltrain.training.data import TrainingData

logger = logging.getLogger(__name__)


class Rehearsal(NamedTuple):
    example: Example
    copies: int


def compile_ahead(step: Method, data: TrainingData, loader: Loader) -> None:
    """Every rank makes the same passes, as sharded ones must. It leaves no trace in the run."""
    world, rehearsals = loader.world, _rehearsals(data, loader)
    own = replace(loader, world=World(world.device), builder=replace(loader.builder, drops=False))
    logger.info("Compiling the blocks. It takes minutes the first time, and train.compile=false skips it.")
    with progress("Compiling", len(rehearsals)) as advance:
        for rehearsal in rehearsals:
            for micro in _micro_batches(rehearsal, data, own):
                batch, draw, _ = micro.placed(world)
                step.trial(batch, draw)
                step.zero_grad()
            advance()


def _rehearsals(data: TrainingData, loader: Loader) -> list[Rehearsal]:
    geometry, examples = data.geometry, _one_of_each_shape(data, loader)
    kinds: dict[tuple[bool, ...], list[Rehearsal]] = defaultdict(list)
    for example in examples:
        plan = loader.plan([example.shape] * loader.order.batch_size)
        counts = {len(group) for groups in plan for group in groups}
        # Among other shapes, or as a rank's filler, any clip may be alone, and any that shares may be one of two.
        if len(examples) > 1 or len({len(groups) for groups in plan}) > 1:
            counts |= {1, min(max(counts), 2)}
        for count in counts:
            ones = (size == 1 for size in (count, *geometry.token_grid(example.shape)))
            is_uneven = geometry.tokens(example.shape) % loader.world.sequence > 0
            kinds[*ones, bool(example.shots), is_uneven].append(Rehearsal(example, count))

    def size(rehearsal: Rehearsal) -> tuple[int, Shape]:
        return rehearsal.copies * geometry.tokens(rehearsal.example.shape), rehearsal.example.shape

    # The compiler tunes a graph for the sizes that it first sees, so the largest go first.
    ordered = (sorted(kind, key=size, reverse=True) for _, kind in sorted(kinds.items()))
    return [rehearsal for kind in ordered for rehearsal in kind[:1] + kind[1:][-1:]]


def _one_of_each_shape(data: TrainingData, loader: Loader) -> list[Example]:
    """One with shots and one without, where a shape has both."""
    dataset = loader.dataset
    shapes = next(len(stage.buckets) for stage in data.stages if stage.dataset is dataset)
    found: dict[tuple[Shape, bool], tuple[Item, int]] = {}
    for item in dataset.items:
        for variant in range(loader.variants or dataset.clip_sampler.useful_variants):
            found.setdefault((dataset.clip_sampler.shape(item, variant), bool(item.shots)), (item, variant))
        if len(found) == shapes and not data.recipe.conditioning.shots:
            break
    return [dataset.example(*cut) for cut in found.values()]


def _micro_batches(rehearsal: Rehearsal, data: TrainingData, loader: Loader) -> Iterator[MicroBatch]:
    (example, copies), conditioning = rehearsal, data.recipe.conditioning
    may_give_nothing = conditioning.first_frame and conditioning.first_frame.dropout and not conditioning.references
    for micro in loader.begin([example] * copies, [Slot(0, 0, index, copies) for index in range(copies)])():
        yield micro
        if may_give_nothing and micro.batch.given is not None:
            yield micro._replace(batch=replace(micro.batch, given=None))
