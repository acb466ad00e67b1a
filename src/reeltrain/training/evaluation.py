"""The loss on held-out items, at fixed noise and times, so that it is smooth and comparable between runs."""

from dataclasses import replace
from typing import NamedTuple

import torch

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.example import Example
from reeltrain.core.rng import Slot
from reeltrain.core.storage import SharedStorageError, StorageError
from reeltrain.data.loader import Loader, MicroBatch
from reeltrain.diffusion.config import ObjectiveConfig
from reeltrain.methods.config import LossesConfig, MethodConfig
from reeltrain.methods.method import Method, Phase, summed
from reeltrain.model.names import DEFAULT
from reeltrain.model.precision import DTYPES
from reeltrain.parallel.config import ParallelConfig
from reeltrain.parallel.devices import best_precision
from reeltrain.parallel.launch import join
from reeltrain.parallel.wrapping import release_gathered
from reeltrain.recipe.wiring import build_method, build_objective
from reeltrain.results.trained import TrainedModel
from reeltrain.training.setup import load_data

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
def score_held_out(method: Method, config: ObjectiveConfig, loader: Loader) -> Score:
    objective = build_objective(config.model_copy(update={"stratify": True}), method.denoiser.family)
    loader, world = replace(loader, objective=objective, builder=replace(loader.builder, drops=False)), loader.world
    items = [item for item in loader.dataset.held_out if loader.decodes(loader.dataset.example(item, 0))]
    totals = torch.zeros(LEVELS, device=world.device)
    with torch.compiler.set_stance("force_eager"):
        for first in range(0, len(items), _ITEMS_AT_ONCE):
            numbers = range(first, min(first + _ITEMS_AT_ONCE, len(items)))
            slots = [Slot(_SEED, number, level, LEVELS) for number in numbers for level in range(LEVELS)]
            examples = [loader.dataset.example(items[slot.step], 0) for slot in slots]
            for micro in _read_together(loader, examples, slots):
                batch, draw, is_filler = micro.placed(world)
                losses = summed(method(batch, draw, Phase(DEFAULT, method.held_out_loss)))
                if not is_filler:
                    totals.index_add_(0, torch.tensor(batch.ids, device=world.device), losses)
        release_gathered(method)
    return Score((world.sum(totals) / (len(items) * world.sequence)).tolist())


def _read_together(loader: Loader, examples: list[Example], slots: list[Slot]) -> list[MicroBatch]:
    """If one rank cannot read its share, all stop here, where they can still save."""
    micro_batches, failure = [], ""
    try:
        micro_batches = loader.begin(examples, slots)()
    except StorageError as error:
        failure = str(error)
    if failure := next(filter(None, loader.world.gather(failure)), ""):
        raise SharedStorageError(failure)
    return micro_batches


def evaluate(model: TrainedModel, *, all_items: bool) -> tuple[Score, int]:
    """Returns one network's loss over its noise levels, and the number of items: the held-out ones, or all."""
    recipe = model.recipe.model_copy(deep=True)
    recipe.data.require_path()
    if not all_items and not recipe.data.held_out:
        raise ReeltrainError("This run held nothing out (data.held_out is 0). Name clips to score with --data.")
    if all_items:
        recipe.data.held_out = 0
    recipe.validation.prompts, recipe.validation.items, recipe.validation.held_out = [], [], 0
    recipe.validation.score = None

    recipe.method, recipe.losses = MethodConfig(), LossesConfig(guidance=recipe.losses.guidance)
    with join(ParallelConfig(), recipe.train.device) as world:
        data = load_data(recipe, model.family, world, held_out_only=True)
        precision = world.from_main(best_precision(world.device))
        denoiser = model.load(world.device, DTYPES.get(recipe.train.precision, DTYPES[precision]))
        loader = data.loader(data.geometry.tokens(data.largest), world)
        return score_held_out(build_method(recipe, denoiser, data.losses), recipe.objective, loader), len(
            data.dataset.held_out
        )
