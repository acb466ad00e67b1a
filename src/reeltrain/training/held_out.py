"""The loss on held-out items, at fixed noise and times, so that it is smooth and comparable between runs."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from reeltrain.data.loader import Loader
from reeltrain.diffusion.config import ObjectiveConfig
from reeltrain.diffusion.objectives import build_objective
from reeltrain.parallel.world import World
from reeltrain.parallel.wrapping import release_gathered
from reeltrain.rng import Slot
from reeltrain.training.loop import sample_losses

LEVELS = 4
_SEED = 0
_ITEMS_AT_ONCE = 8


class Score(NamedTuple):
    by_noise: list[float]
    """The mean loss in each quarter of the time density, from least noise to most. Every item is scored in each."""

    @property
    def loss(self) -> float:
        return sum(self.by_noise) / len(self.by_noise)


@torch.no_grad()
def score_held_out(denoiser: nn.Module, config: ObjectiveConfig, loader: Loader, world: World) -> Score:
    objective = build_objective(config.model_copy(update={"stratify": True}))
    loader = replace(loader, objective=objective, builder=replace(loader.builder, drops=False))
    items, totals = loader.dataset.held_out, torch.zeros(LEVELS, device=world.device)
    with torch.compiler.set_stance("force_eager"):
        for first in range(0, len(items), _ITEMS_AT_ONCE):
            numbers = range(first, min(first + _ITEMS_AT_ONCE, len(items)))
            slots = [Slot(_SEED, number, level, LEVELS) for number in numbers for level in range(LEVELS)]
            examples = [loader.dataset.example(items[slot.step], 0) for slot in slots]
            for micro in loader.begin(examples, slots)():
                losses = sample_losses(denoiser, objective, micro.placed(world))
                if not micro.is_filler:
                    totals.index_add_(0, torch.tensor(micro.batch.ids, device=world.device), losses)
        release_gathered(denoiser)
    return Score((world.sum(totals) / (len(items) * world.sequence)).tolist())
