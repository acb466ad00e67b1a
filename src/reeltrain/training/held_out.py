"""The loss on held-out items, at fixed noise and times, so that it is smooth and comparable between steps."""

from dataclasses import replace

import torch

from reeltrain.data.examples import example_of
from reeltrain.data.loader import Loader
from reeltrain.diffusion.objectives import build_objective
from reeltrain.parallel.world import World
from reeltrain.parallel.wrapping import release_gathered
from reeltrain.recipe.schema import Recipe
from reeltrain.rng import Slot
from reeltrain.training.assembly import Assembly
from reeltrain.training.loop import sample_losses

LEVELS = 4
_SEED = 0
_ITEMS_AT_ONCE = 8


@torch.no_grad()
def held_out_losses(recipe: Recipe, assembly: Assembly, loader: Loader, world: World) -> list[float]:
    """The mean loss in each quarter of the time density, from least noise to most. Every item is scored in each."""
    objective = build_objective(recipe.objective.model_copy(update={"stratify": True}))
    loader = replace(loader, objective=objective, builder=replace(loader.builder, drops=False))
    items, totals = loader.dataset.held_out, torch.zeros(LEVELS, device=world.device)
    with assembly.updater.averaged(), torch.compiler.set_stance("force_eager"):
        for first in range(0, len(items), _ITEMS_AT_ONCE):
            numbers = range(first, min(first + _ITEMS_AT_ONCE, len(items)))
            slots = [Slot(_SEED, number, level, LEVELS) for number in numbers for level in range(LEVELS)]
            examples = [example_of(loader.dataset.cutter, items[slot.step], 0) for slot in slots]
            for micro in loader.begin(examples, slots)():
                losses = sample_losses(assembly.denoiser, objective, micro.placed(world))
                if not micro.is_filler:
                    totals.index_add_(0, torch.tensor(micro.batch.ids, device=world.device), losses)
        release_gathered(assembly.denoiser)
    return (world.sum(totals) / (len(items) * world.sequence)).tolist()
