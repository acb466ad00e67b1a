"""`reeltrain.train`: a `Trainer` for the run, or one for each of two experts."""

import gc
import logging
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import write_text
from reeltrain.methods.optim.optimizers import require_usable
from reeltrain.model.quantised import require_quantiser
from reeltrain.parallel.launch import join
from reeltrain.parallel.world import World
from reeltrain.recipe.resolve import resolve
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.stages import require_paths
from reeltrain.recipe.trees import Tree, merge
from reeltrain.results.export.hub import require_login, upload
from reeltrain.results.export.model import write_final
from reeltrain.results.report.trackers import require_trackers
from reeltrain.results.trained import TrainedModel
from reeltrain.runs.folder import EXPERTS, RunFolder
from reeltrain.runs.ref import RunRef
from reeltrain.training.stopping import Stopped, StopRequest
from reeltrain.training.trainer import Trainer, Turn

logger = logging.getLogger(__name__)


def train(recipe: Recipe | Mapping[str, Any] | str | Path) -> Path:
    """Train, or resume, and return the run folder. `recipe` may also be a dictionary or the path of a YAML file."""
    if not isinstance(recipe, Recipe):
        recipe = Recipe.from_dict(dict(recipe)) if isinstance(recipe, Mapping) else Recipe.load(recipe)
    if recipe.out is None:
        raise ReeltrainError("out (--out) is not set. Name a folder for the run, such as runs/first.")
    for path in require_paths(recipe):
        if path.resolve() == recipe.out.resolve():
            raise ReeltrainError(f"out: {recipe.out} is the folder of the data. Name another for the run.")
    require_usable(recipe.optimizer, sharded=recipe.parallel.sharded)
    require_quantiser(recipe.model.quantize)
    out, stop = recipe.out.absolute(), StopRequest(recipe.train.max_minutes)
    both = recipe.model.expert == "both"
    if RunFolder(out).is_pair and not both:
        raise ReeltrainError(f"out: {out} is a run of both experts. Set model.expert=both, or name another folder.")
    with stop.listening():
        experts = _expert_recipes(recipe, out) if both else []
        with join(recipe.parallel, recipe.train.device) as world:
            if world.is_main:
                require_trackers(recipe.tracking)
                require_login(recipe.hub)
            if both:
                _train_in_turns(dict(zip(EXPERTS, experts, strict=True)), RunFolder(out), world, stop)
            else:
                Trainer(recipe, RunFolder(out), world, stop).run()
            if world.device.type != "cpu":
                gc.collect()  # the caller needs the memory
    if world.is_main:  # outside the job, so that no rank times out waiting for it
        upload(recipe.hub, out)
    return out


def _train_in_turns(recipes: dict[str, Recipe], pair: RunFolder, world: World, stop: StopRequest) -> None:
    """Whichever expert is behind trains next, so that any stop leaves a pair that is trained about equally."""
    folders = {expert: RunFolder(pair.path / expert, pair) for expert in EXPERTS}
    with ExitStack() as held:
        if world.is_main:
            pair.mark_as_pair()
            held.enter_context(pair.locked())
            _describe_untrained(recipes["low"], folders["low"])
        waiting, begun = list(EXPERTS), set[str]()
        while waiting:
            steps = world.from_main({expert: max(folder.steps(), default=0) for expert, folder in folders.items()})
            own = min(waiting, key=steps.__getitem__)
            [other] = set(EXPERTS) - {own}
            if begun and (cause := next(filter(None, world.gather(stop.cause)), None)):
                raise Stopped(cause, f"at step {steps[own]}")
            logger.info("The %s-noise expert's turn.", own)
            turn = Turn(folders[other], steps[other], other in waiting, own not in begun)
            begun.add(own)
            if Trainer(recipes[own], folders[own], world, stop, turn).run():
                waiting.remove(own)
            gc.collect()  # the other expert needs the memory
        if world.is_main:
            write_final(TrainedModel.open(pair.path), pair.final)
            pair.drop_earlier_final()
            logger.info("Both experts are in %s.", pair.final)
        world.wait()


def _describe_untrained(recipe: Recipe, folder: RunFolder) -> None:
    """Until its first turn, an expert's recipe says what it starts as, which samples and exports then use."""
    if not folder.steps():
        folder.require_usable()
        with folder.locked():
            write_text(folder.recipe, resolve(recipe).recipe.to_yaml())


def _expert_recipes(recipe: Recipe, out: Path) -> list[Recipe]:
    """One for each run. All are checked now, so that the second cannot fail on its keys a day later."""
    start = recipe.train.start_from and RunRef(recipe.train.start_from)
    if recipe.lora.text_encoder or (start and start.exists and len(start.networks) == 1):
        raise ReeltrainError(
            "With model.expert=both, lora.text_encoder cannot be used, and train.start_from must name a run of both "
            "experts. Remove the key, or train each expert by itself."
        )
    family = resolve(recipe).family  # as a whole, so that no LoRA goes on both experts for want of being told
    recipes = []
    for expert in EXPERTS:
        own: Tree = {"out": str(out / expert), "model": family.expert_keys(expert)}
        if start:  # it may be gone by the time that the run resumes
            path = start.path
            own["train"] = {"start_from": str(path.parent / expert / "best" if path.name == "best" else path / expert)}
        recipes.append(Recipe.from_dict(merge(recipe.given(), own)))
        resolve(recipes[-1])
    return recipes
