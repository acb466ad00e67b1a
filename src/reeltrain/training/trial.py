"""Trying a run's most demanding passes before its first step, so that it does not run out of memory hours in."""

import gc
import logging
from collections.abc import Iterator
from dataclasses import replace

import torch

from reeltrain.data.loader import Loader, Share
from reeltrain.families.denoiser import Denoiser
from reeltrain.interfaces.example import Example
from reeltrain.interfaces.geometry import Shape
from reeltrain.nn.blocks import set_recomputation
from reeltrain.parallel.world import World
from reeltrain.planning.choice import strategies
from reeltrain.planning.footprint import Footprint
from reeltrain.planning.memory import Strategy, optimizer_bytes
from reeltrain.rng import Slot
from reeltrain.training.loop import sample_losses
from reeltrain.training.preparation import Prepared

logger = logging.getLogger(__name__)


def tried(strategy: Strategy, denoiser: Denoiser, footprint: Footprint, prepared: Prepared, world: World) -> Strategy:
    """`strategy` if it fits, or else a leaner one that the recipe allows. It leaves no trace in the run."""
    recipe = prepared.recipe
    options = [strategy, *_fallbacks(strategy, footprint, prepared, world)]
    # Ranks that depend on each other in a pass cannot agree to start it again.
    if recipe.parallel.sharded or world.sequence > 1:
        del options[1:]
    for option in options:
        set_recomputation(denoiser.blocks, option.recompute, option.recompute_blocks)
        try:
            _rehearse(option, denoiser, footprint, prepared, world)
            failed = False
        except torch.OutOfMemoryError:
            if option is options[-1]:
                raise
            failed = True
        denoiser.zero_grad()
        if not any(world.gather(failed)):
            break
        logger.warning("The device ran out of memory with %s. Trying leaner settings.", option)
        gc.collect()
    if world.device.type == "cuda":
        torch.cuda.empty_cache()  # NCCL and cuDNN cannot take what the allocator holds back
    return option


def _fallbacks(strategy: Strategy, footprint: Footprint, prepared: Prepared, world: World) -> Iterator[Strategy]:
    """Each kind of recomputation at its fullest. Swapping is settled when the weights load."""
    tokens = prepared.geometry.tokens(prepared.largest)
    allowed = strategies(prepared.recipe, footprint, tokens, world.device.type)
    fullest = {option.recompute: option._replace(swap_blocks=strategy.swap_blocks) for option in allowed}
    kinds = list(fullest)
    leaner = (fullest[kind] for kind in kinds[kinds.index(strategy.recompute) :])
    return (option for option in leaner if option != strategy)


def _rehearse(strategy: Strategy, denoiser: Denoiser, footprint: Footprint, prepared: Prepared, world: World) -> None:
    recipe, tokens = prepared.recipe, prepared.geometry.tokens
    loader = replace(prepared.loader(strategy.micro_batch_tokens, world), share=Share())
    samples = -(-recipe.train.batch_size // world.data_ranks)
    # The optimizer makes its state at the first update, and DDP its buckets after this.
    missing = optimizer_bytes(recipe, footprint) * (not recipe.parallel.offload_optimizer) // recipe.parallel.shard
    missing += 4 * footprint.trained_values * recipe.parallel.replicates(world.size)
    ballast = torch.empty(missing, dtype=torch.uint8, device=world.device)
    # Many small clips bring more text into a pass than one large one.
    shapes = [prepared.largest, min(prepared.buckets, key=tokens)][: 2 if samples > 1 else 1]
    for shape in shapes:
        count = min(max(strategy.micro_batch_tokens // tokens(shape), 1), samples)
        slots = [Slot(0, 0, index, count) for index in range(count)]
        example = _example(loader, shape)
        if recipe.lora.text_encoder:
            captions = (caption for item in loader.dataset.items for caption in item.captions)
            example = replace(example, captions=(max(captions, key=len),))
        for micro in loader.begin([example] * count, slots)():
            sample_losses(denoiser, loader.objective, micro.placed(world)).sum().backward()
    del ballast


def _example(loader: Loader, shape: Shape) -> Example:
    dataset = loader.dataset
    cuts = ((item, n) for item in dataset.items for n in range(loader.variants or dataset.cutter.useful_variants))
    return dataset.example(*next(cut for cut in cuts if dataset.cutter.shape(*cut) == shape))
