"""A run on machines that share no disk: each gets the newest checkpoint, from whichever has it."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import INDEX, MIRROR_MARK, digest_of
from reeltrain.parallel.copying import copy_missing, speaks_for_disk
from reeltrain.parallel.world import World
from reeltrain.runs.checkpoint import Checkpoint
from reeltrain.runs.folder import RunFolder
from reeltrain.runs.mirror import small_files

logger = logging.getLogger(__name__)


def share_newest(folder: RunFolder, keep: int | None, world: World) -> None:
    """Every rank calls this. After a restart the main rank may be on another machine, and so may receive too."""
    if world.size == 1:
        return
    root, receives = folder.shown_in, speaks_for_disk(world, folder.path)
    seen = world.gather(_state(folder))
    if all(each == seen[0] for each in seen):
        return
    source = max(range(world.size), key=lambda rank: (seen[rank]["step"], seen[rank]["recipe"]))  # the first of equals
    if len({own["kind"] for own in seen} - {None}) > 1:
        raise ReeltrainError(f"The machines have different runs in {folder.path}. Delete one, or name another out.")
    if source and seen[source]["step"]:
        logger.info("The machine of rank %d has the newest checkpoint, of step %d.", source, seen[source]["step"])
    if receives and world.rank != source:
        for leftover in folder.checkpoints.glob(".partial-*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def offer() -> list[Path]:
        """The checkpoint comes last, and its index last of all."""
        files = [*small_files(root).values(), *root.path.glob(MIRROR_MARK)]
        if folder.shown_in is not folder:
            partner = [run.path for run in root.networks.values() if run.path != folder.path]
            files = [file for file in files if not any(map(file.is_relative_to, partner))]
        files = [file for file in files if not {"final", "logs"} & set(file.relative_to(root.path).parts)]
        newest = folder.newest()
        steps = dict.fromkeys(filter(None, [folder.best_step(), newest.step if newest else None]))
        for path in map(folder.checkpoint_path, steps):
            files += sorted(path.iterdir(), key=lambda file: file.name == INDEX)
        return files

    offered = world.together(lambda: offer() if world.rank == source else [])
    if copy_missing(world, root.path, offered, receives=receives):
        with suppress(OSError, ReeltrainError):  # another machine may share this disk, and prune it too
            folder.prune(keep)


def _state(folder: RunFolder) -> dict[str, Any]:
    step = max(folder.steps(), default=0)
    state: dict[str, Any] = {"step": step, "recipe": folder.recipe.exists(), "index": None, "kind": None}
    with suppress(ReeltrainError):  # `RunFolder.newest` reports it
        index = Checkpoint.open(folder.checkpoint_path(step)).index
        kind = index["run"]["identity"]["model"], index["recipe"]["train"]["seed"], index["recipe"]["lora"]["rank"]
        state |= {"index": digest_of(index), "kind": digest_of(kind)}
    return state
