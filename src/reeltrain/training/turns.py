"""Training Wan 2.2's two experts in turns, as two runs inside one folder."""

import gc
import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import NamedTuple

import torch

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import write_text
from reeltrain.families.denoiser import Denoiser, load_other_expert
from reeltrain.families.family import Family
from reeltrain.methods.config import FROM_PROMPTS
from reeltrain.parallel.world import World
from reeltrain.recipe.resolve import resolve
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.trees import Tree, merge
from reeltrain.results.export.model import write_final
from reeltrain.results.trained import TrainedModel
from reeltrain.runs.folder import EXPERTS, RunFolder
from reeltrain.runs.ref import RunRef
from reeltrain.training.data import TrainingData
from reeltrain.training.sharing import share_newest
from reeltrain.training.stopping import Stopped, StopRequest

logger = logging.getLogger(__name__)


class Turn(NamedTuple):
    """One expert's stretch of training. The defaults describe a run of a single network, which has one turn."""

    partner: RunFolder | None = None
    partner_step: float = math.inf
    partner_waits: bool = False
    """Whether the other expert has steps left."""
    is_first: bool = True
    """Whether this is the network's first turn in this process."""

    def is_ahead(self, step: int) -> bool:
        return step > self.partner_step

    def may_end(self, step: int) -> bool:
        """Whether the turn ends at this step, provided that the step saves or validates."""
        return self.partner_waits and self.is_ahead(step)

    def load_other(self, family: Family, dtype: torch.dtype, device: torch.device) -> Denoiser | None:
        """Loads the other expert for sampling, trained or as released."""
        if self.partner is None:
            return load_other_expert(family, dtype, device)
        return TrainedModel.of_expert(self.partner).load(device, dtype, swap=True)


def pair_recipes(recipe: Recipe, out: Path) -> dict[str, Recipe]:
    """Returns each expert's checked recipe if both are trained, or else nothing."""
    if recipe.model.expert != "both":
        if RunFolder(out).is_pair:
            raise ReeltrainError(f"out: {out} is a run of both experts. Set model.expert=both, or name another folder.")
        return {}
    start = recipe.train.start_from
    if recipe.lora.text_encoder or (start and RunRef(start).exists and len(RunRef(start).networks) == 1):
        raise ReeltrainError(
            "With model.expert=both, lora.text_encoder cannot be used, and train.start_from must name a run of both "
            "experts. Remove the key, or train each expert by itself."
        )
    family = resolve(recipe).family  # as a whole, so that a LoRA that names no expert is refused
    recipes = {}
    for expert in EXPERTS:
        keys: Tree = {"out": str(out / expert), "model": family.expert_keys(expert)}
        if start:  # not checked, since it may be gone when the run resumes
            keys["train"] = {
                "start_from": str(start.parent / expert / "best" if start.name == "best" else start / expert)
            }
        recipes[expert] = Recipe.from_dict(merge(recipe.given(), keys))
        resolve(recipes[expert])
    return recipes


def check_half_pair(asked: Recipe, data: TrainingData) -> None:
    """Find the other expert before anything is encoded, if previews or scores will need it."""
    family = data.family
    if data.validation or data.scored or data.recipe.method.kind in FROM_PROMPTS:
        family.other_expert()
    if family.expert and asked.model.expert is None:
        logger.warning(
            "Training only the %s-noise expert. The model has two, and model.expert=both trains both in turn.",
            family.expert,
        )


def train_in_turns(
    recipes: dict[str, Recipe],
    pair: RunFolder,
    world: World,
    stop: StopRequest,
    take_turn: Callable[[Recipe, RunFolder, World, StopRequest, Turn], bool],
    finishing: AbstractContextManager[None],
) -> None:
    """Train whichever expert is behind, so that any stop leaves both about equally trained.

    A method that makes its own videos needs the other expert to stay as it is, so it finishes the high-noise one first.
    `finishing` ends while the pair is still locked.
    """
    folders = {expert: RunFolder(pair.path / expert, pair) for expert in EXPERTS}
    with ExitStack() as held:
        for folder in folders.values():  # before any is marked, since another machine may have the later save
            share_newest(folder, recipes["high"].checkpoint.keep, world)
        if world.is_main:
            pair.mark_as_pair()
            held.enter_context(pair.locked())
            _describe_untrained(recipes["low"], folders["low"])
        held.enter_context(finishing)
        waiting, begun, in_order = list(EXPERTS), set[str](), recipes["high"].method.kind in FROM_PROMPTS
        while waiting:
            steps = world.from_main({expert: max(folder.steps(), default=0) for expert, folder in folders.items()})
            own = waiting[0] if in_order else min(waiting, key=steps.__getitem__)
            [other] = set(EXPERTS) - {own}
            if begun and (cause := stop.agreed_cause(world)):
                raise Stopped(cause, f"at step {steps[own]}")
            logger.info("The %s-noise expert's turn.", own)
            share_newest(folders[other], recipes[other].checkpoint.keep, world)  # every rank samples with it
            # In order, the other expert comes too late to sample for both, so each samples during its own turn.
            reached = math.inf if in_order else steps[other]
            turn = Turn(folders[other], reached, other in waiting and not in_order, own not in begun)
            begun.add(own)
            if take_turn(recipes[own], folders[own], world, stop, turn):
                waiting.remove(own)
            gc.collect()  # the other expert needs the memory
        if world.is_main:
            write_final(TrainedModel.open(pair.path), pair.final)
            pair.drop_earlier_final()
            logger.info("Both experts are in %s.", pair.final)
        world.wait()


def _describe_untrained(recipe: Recipe, folder: RunFolder) -> None:
    """Write the recipe from which samples and exports build an untrained expert."""
    if not folder.steps():
        folder.require_usable()
        with folder.locked():
            write_text(folder.recipe, resolve(recipe).recipe.to_yaml())
