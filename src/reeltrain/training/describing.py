"""Writing down in the run folder what a run is. Only the main rank does."""

import logging
from typing import Any

from reeltrain.core.errors import ReeltrainError
from reeltrain.data.cache.folder import claim
from reeltrain.runs.checkpoint import Checkpoint
from reeltrain.runs.folder import RunFolder
from reeltrain.runs.samples import retitle
from reeltrain.training.data import TrainingData
from reeltrain.training.inventory import write_inventory

logger = logging.getLogger(__name__)


def describe_run(folder: RunFolder, data: TrainingData, resumed: Checkpoint | None, identity: dict[str, Any]) -> None:
    """Before the first step. What no longer describes the run is set aside, not deleted."""
    recipe, step = data.recipe, resumed.step if resumed else 0
    earlier = resumed.index["run"]["identity"] if resumed else {}
    for later in folder.steps():
        if later > step:
            folder.set_aside(later)
    if step < data.last_step:
        for run in {folder, folder.shown_in}:
            run.withdraw_final()
    scored = "held_out" if "held_out" in earlier else "data"  # the first release stored no more
    if resumed and earlier[scored] != identity[scored]:
        folder.restart_held_out(step)
    if data.scored:
        folder.restart_scores_unless(data.scored.protocol, step)
    _write_recipe_and_items(folder, data, items_changed=earlier.get("data") != identity["data"])
    titles = [request.title for request in data.validation]
    retitle(folder, titles, step, is_trained_at_start=bool(recipe.train.start_from or recipe.lora.init_from))
    claim(data.source.cache.folder, folder.path, "run", data.source.cache.needed)
    if resumed:
        logger.info("Resuming from step %d of %d, in %s.", step, data.last_step, folder.path)


def remake_if_moved(folder: RunFolder, data: TrainingData) -> None:
    """A run folder that is moved or deleted under a run is made anew, where the same command will look for it."""
    if folder.recipe.exists():
        return
    logger.warning("%s has been moved or deleted. The run goes on in a new folder of that name.", folder.path)
    try:
        if folder.shown_in is not folder:
            folder.shown_in.mark_as_pair()
        folder.mark()
        _write_recipe_and_items(folder, data, items_changed=True)
    except (OSError, ReeltrainError) as error:
        logger.error("It cannot be made yet: %s", error)


def _write_recipe_and_items(folder: RunFolder, data: TrainingData, *, items_changed: bool) -> None:
    folder.write_recipe(data.recipe.to_dict())
    for own, stage in zip(folder.of_stages(len(data.stages)), data.stages, strict=True):
        write_inventory(own, stage.dataset, stage.buckets, data.source.cache.folder, items_changed=items_changed)
