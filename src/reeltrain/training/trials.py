"""Trial passes before step 1, which leave no trace in the run: do the memory settings fit?"""

import gc
import logging
from collections.abc import Callable
from dataclasses import replace

import torch

from reeltrain.core.example import Example
from reeltrain.core.geometry import Shape
from reeltrain.core.rng import Slot
from reeltrain.data.loader import Loader
from reeltrain.methods.method import Method
from reeltrain.parallel.world import World
from reeltrain.planning.memory import MemoryPlan, optimizer_bytes
from reeltrain.planning.tracing import WeightSizes
from reeltrain.training.auto import AutoChoices
from reeltrain.training.data import TrainingData

logger = logging.getLogger(__name__)


def fit_by_trial(choices: AutoChoices, method: Method, data: TrainingData, world: World) -> AutoChoices:
    """Run the largest clip and the fullest micro-batch once, so that the run cannot run out of memory hours in.

    If they do not fit, leaner settings are tried.
    """
    # Ranks that depend on each other in a pass cannot agree to start it again.
    can_retry = not (data.recipe.parallel.sharded or world.sequence > 1)
    option, leaner = choices.memory_plan, None
    while True:
        for network in method.denoisers:
            option.apply(network.blocks)
        method.denoiser.swap_blocks(option.swap_blocks, world.device)
        try:
            _rehearse(option, method, choices.weight_sizes, data, world)
            failure = ""
        except torch.OutOfMemoryError as error:
            if not can_retry:
                raise
            failure = str(error) or "out of memory"  # the error itself would hold the pass's tensors
        method.zero_grad()
        if not (failures := list(filter(None, world.gather(failure)))):
            break
        if leaner is None:
            leaner = [MemoryPlan(*each) for each in world.from_main(choices.fallbacks() if world.is_main else None)]
        if not leaner:
            raise torch.OutOfMemoryError(failures[0])
        logger.warning("The device ran out of memory with %s. Trying leaner settings.", option)
        option = leaner.pop(0)
        gc.collect()
    if world.device.type == "cuda":
        torch.cuda.empty_cache()  # NCCL and cuDNN cannot take what the allocator holds back
    return replace(choices, memory_plan=option, fallbacks=list, step_bytes=choices.step_bytes * (leaner is None))


def _rehearse(memory_plan: MemoryPlan, method: Method, sizes: WeightSizes, data: TrainingData, world: World) -> None:
    recipe, tokens = data.recipe, data.geometry.tokens
    # The optimizer makes its state at the first update, and DDP its buckets after this.
    missing = optimizer_bytes(recipe, sizes) * (not recipe.parallel.offload_optimizer) // recipe.parallel.shard
    missing += 4 * sizes.trained_values * recipe.parallel.replicates(world.size)
    ballast = torch.empty(missing, dtype=torch.uint8, device=world.device)
    loaders = [data.loader(memory_plan.micro_batch_tokens, World(world.device), stage) for stage in data.stages]
    for loader, example in ((each, one) for each in loaders for one in _extremes(each, tokens, world)):
        samples = -(-loader.order.batch_size // world.data_ranks)
        count = min(max(memory_plan.micro_batch_tokens // tokens(example.shape), 1), samples)
        slots = [Slot(0, 0, index, count) for index in range(count)]
        if recipe.lora.text_encoder:
            example = replace(example, captions=(data.longest_caption,))
        for micro in loader.begin([example] * count, slots)():
            batch, draw, _ = micro.placed(world)
            method.trial(batch, draw)
    del ballast


def _extremes(loader: Loader, tokens: Callable[[Shape], int], world: World) -> list[Example]:
    """Returns the largest example, and the smallest, since many small clips bring more text into a pass."""
    examples = sorted(loader.rehearsed, key=lambda each: -sum(map(len, each.references)))  # each may be a frame more
    picks = (max, min) if loader.order.batch_size > world.data_ranks else (max,)
    return [pick(examples, key=lambda example: tokens(example.shape)) for pick in picks if examples]
