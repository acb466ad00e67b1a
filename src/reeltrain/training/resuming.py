"""Deciding where a run starts, and whether it may."""

import logging
from typing import Any

from reeltrain.errors import ReeltrainError
from reeltrain.parallel.world import World
from reeltrain.recipe.changes import changes
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.trees import Tree, flatten, nest
from reeltrain.runs.checkpoint import Checkpoint
from reeltrain.runs.folder import RunFolder, find_checkpoint
from reeltrain.runs.inventory import describe_changes
from reeltrain.training.data import TrainingData

logger = logging.getLogger(__name__)

_FRESH_START = "To go on with the change, start a new run: another out, with train.start_from={}."
# These follow the machine and the moment, not the run.
_NEVER_SETTLED = ("out", "cache.dir")


def own_checkpoint(folder: RunFolder, world: World) -> Checkpoint | None:
    """The main rank verifies it, so that all ranks take the same one and the files are read only once."""
    newest = folder.newest() if world.is_main else None
    if world.is_main and newest is None and folder.final.exists():
        raise ReeltrainError(
            f"{folder.path} holds a finished run but no checkpoint, and starting again would overwrite its final/. "
            "Name another out, or delete that folder."
        )
    step = world.from_main(newest and newest.step)
    return None if step is None else Checkpoint.open(folder.checkpoint_path(step))


def foreign_checkpoint(recipe: Recipe) -> Checkpoint | None:
    path = recipe.train.start_from
    if path is None:
        return None
    checkpoint = find_checkpoint(path)
    if checkpoint is None:
        raise ReeltrainError(
            f"train.start_from: {path} is neither a checkpoint nor a run that has one. Name one that is."
        )
    logger.info("Starting from the weights of %s.", checkpoint.path)
    return checkpoint


def settled_defaults(checkpoint: Checkpoint) -> Tree:
    """The values that the run took by default. Keeping them means that new defaults never change an old run."""
    given = set(checkpoint.index["run"]["given"])
    stored = flatten(checkpoint.index["recipe"])
    return nest({key: value for key, value in stored.items() if key not in given and key not in _NEVER_SETTLED})


def require_same_recipe(checkpoint: Checkpoint, recipe: Recipe, folder: RunFolder) -> None:
    stored = Recipe.from_dict(checkpoint.index["recipe"]).to_dict()  # a key that is newer than the run gets its default
    if refused := [change for change in changes(stored, recipe.to_dict()) if change.corrupts]:
        raise ReeltrainError(
            f"{folder.path} is at step {checkpoint.step}, and these changes would corrupt it:\n  "
            + "\n  ".join(map(str, refused))
            + f"\nPut them back to resume. {_FRESH_START.format(folder.path)}"
        )


def require_same_run(
    checkpoint: Checkpoint, prepared: TrainingData, identity: dict[str, Any], folder: RunFolder
) -> None:
    recipe, earlier = prepared.recipe, checkpoint.index["run"]["identity"]
    require_same_recipe(checkpoint, recipe, folder)
    if differing := [role for role in identity["model"] if identity["model"][role] != earlier["model"].get(role)]:
        raise ReeltrainError(
            f"model.name={recipe.model.name}: its {' and '.join(differing)} differs from what {folder.path} "
            f"trained with, from {checkpoint.index['recipe']['model']['name']}. Name that model, or another out."
        )
    found = changes(Recipe.from_dict(checkpoint.index["recipe"]).to_dict(), recipe.to_dict())
    of_data = [str(change) for change in found if change.alters_data]
    if identity["data"] != earlier["data"]:
        of_data += describe_changes(folder, prepared.dataset)
    if of_data and not recipe.data.allow_changes:
        raise ReeltrainError(
            f"The data of {folder.path} has changed since step {checkpoint.step}:\n  "
            + "\n  ".join(of_data)
            + "\nPut it back to resume exactly, or add data.allow_changes=true to go on with the new data."
        )
    if prepared.last_step < checkpoint.step:
        raise ReeltrainError(
            f"{folder.path} is already at step {checkpoint.step}, past the {prepared.last_step} that are asked for. "
            "Raise train.steps, or name another out."
        )
    for line in dict.fromkeys([*map(str, found), *of_data]):
        logger.warning("Changed since step %d: %s", checkpoint.step, line)
