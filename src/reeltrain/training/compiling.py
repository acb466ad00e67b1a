"""Compiling every graph before step 1, by running one micro-batch of each kind that the run can meet.

Sizes are variables of a graph, so micro-batches differ in kind only where torch or a network branches: on a size of 1,
on an input that may be absent, and on tokens that must be padded to be split. The compiler also branches on a few
thresholds, such as that of 32-bit indices, so each kind is run at its smallest and its largest.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from reeltrain.core.batch import Batch
from reeltrain.core.example import Example
from reeltrain.core.geometry import Shape
from reeltrain.core.progress import progress
from reeltrain.core.rng import Slot
from reeltrain.data.loader import Loader, MicroBatch
from reeltrain.methods.method import Method
from reeltrain.model.sampled.sampler import can_gain
from reeltrain.parallel.world import World
from reeltrain.training.data import TrainingData

logger = logging.getLogger(__name__)


class WarmUp(NamedTuple):
    example: Example
    copies: int
    other: Example | None = None
    """Takes the last copy's place. It has another number of references, so that the micro-batch may be padded."""


def compile_ahead(step: Method, data: TrainingData, loader: Loader, padded: Callable[[Batch], Batch]) -> None:
    """Runs the warm-up passes, the same on every rank as FSDP requires, and logs how many blocks were compiled.

    `padded` does to a batch what the steps will.
    """
    world, warm_ups = loader.world, _warm_ups(data, loader)
    local = replace(loader, world=World(world.device), builder=replace(loader.builder, drops=False))
    blocks: Sequence[Any] = step.denoiser.blocks
    if (compiler := blocks[0].compiler) is None:
        return
    compiler.is_warmed_up = False
    logger.info("Compiling the blocks. It takes minutes the first time, and train.compile=false skips it.")
    with progress("Compiling", len(warm_ups)) as advance:
        for warm_up in warm_ups:
            for micro in _micro_batches(warm_up, data, local):
                batch, draw, _ = micro.placed(world)
                step.trial(padded(batch), draw)
                step.zero_grad()
            advance()
    compiler.is_warmed_up = True
    whole = sum(block.is_compiled for block in blocks)
    rest = " The rest run eagerly." if whole < len(blocks) else ""
    logger.info("Blocks compiled whole: %d of %d.%s", whole, len(blocks), rest)


def _warm_ups(data: TrainingData, loader: Loader) -> list[WarmUp]:
    geometry, examples = data.geometry, loader.rehearsed
    is_sampled = data.recipe.train.attention_gradient == "sampled"
    kinds: dict[tuple[bool, ...], list[WarmUp]] = defaultdict(list)
    for example in examples:
        plan = loader.plan([example.shape] * loader.order.batch_size)
        counts = {len(group) for groups in plan for group in groups}
        # Among other shapes, or as a rank's filler, any clip may be alone, and any that shares may be one of two.
        if len(examples) > 1 or len({len(groups) for groups in plan}) > 1:
            counts |= {1, min(max(counts), 2)}
        fewer = [other for other in examples if other.shape == example.shape and _views(other) < _views(example)]
        for count in counts:
            ones = (size == 1 for size in (count, *geometry.token_grid(example.shape)))
            is_uneven = geometry.tokens(example.shape) % loader.world.sequence > 0
            is_long = is_sampled and can_gain(math.prod(geometry.token_grid(example.shape)), loader.world.device.type)
            kind = (*ones, bool(example.shots), bool(example.references), is_uneven, is_long)
            kinds[*kind, False].append(WarmUp(example, count))
            if count > 1 and fewer:
                kinds[*kind, True].append(WarmUp(example, count, fewer[0]))

    def size(warm_up: WarmUp) -> tuple[int, Shape]:
        return warm_up.copies * geometry.tokens(warm_up.example.shape), warm_up.example.shape

    # The compiler tunes a graph for the sizes that it first sees, so the largest go first.
    ordered = (sorted(kind, key=size, reverse=True) for _, kind in sorted(kinds.items()))
    return [warm_up for kind in ordered for warm_up in kind[:1] + kind[1:][-1:]]


def _views(sample: Example) -> int:
    return sum(map(len, sample.references))


def _micro_batches(warm_up: WarmUp, data: TrainingData, loader: Loader) -> Iterator[MicroBatch]:
    (example, copies, other), conditioning = warm_up, data.recipe.conditioning
    may_give_nothing = conditioning.first_frame and conditioning.first_frame.dropout and not conditioning.references
    examples = [example] * (copies - 1) + [other or example]
    for micro in loader.begin(examples, [Slot(0, 0, index, copies) for index in range(copies)])():
        yield micro
        if may_give_nothing and micro.batch.given is not None:
            yield micro._replace(batch=replace(micro.batch, given=None))
