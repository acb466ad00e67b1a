"""Saving checkpoints: write, sync, rename, and only then prune."""

import logging
import re
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from torch import Tensor, distributed

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import atomic_folder
from reeltrain.families.family import Family
from reeltrain.methods.optim.optimization import Optimization
from reeltrain.parallel.devices import free_host_memory
from reeltrain.parallel.launch import PATIENCE
from reeltrain.parallel.world import World
from reeltrain.parallel.wrapping import local, own_rows
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.stages import stage_recipes
from reeltrain.results.export.model import write_lora
from reeltrain.results.trained import TrainedModel
from reeltrain.runs.checkpoint import Checkpoint, Piece, write_index, write_pieces
from reeltrain.runs.folder import RunFolder

logger = logging.getLogger(__name__)


_RETRY_SECONDS = 2.0


class SaveFailed(ReeltrainError):
    pass


class Saver:
    """Every rank calls every method at the same steps. A failure on one rank is a failure on all."""

    def __init__(
        self,
        folder: RunFolder,
        recipe: Recipe,
        family: Family,
        optimization: Optimization,
        world: World,
        run: Mapping[str, Any],
        saved_step: int,
    ) -> None:
        self.saved_step = self._first_step = saved_step
        self.saved_at = time.monotonic()
        self._folder = folder
        self._recipe = recipe
        self._family = family
        self._updater = optimization
        self._run = run
        # The writing thread talks to the other ranks while the main one does too, so it needs a channel of its own.
        channel = distributed.new_group(backend="gloo", timeout=PATIENCE) if world.size > 1 else None
        self._world = replace(world, control=channel)
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="reeltrain-save")
        self._pending: Future[None] | None = None

    def save_and_go_on(self, step: int) -> None:
        """A failure is reported, and training goes on: the state is still in memory, and a later save may succeed."""
        self.finish()
        pieces, content = self._collect(step)
        needed = sum(piece.rows.nbytes for piece in pieces.values()) * self._world.ranks_on_host
        in_background = self._recipe.checkpoint.background and needed < free_host_memory() / 2
        if in_background:
            pieces = {name: piece._replace(rows=piece.rows.to("cpu", copy=True)) for name, piece in pieces.items()}
        self._pending = self._writer.submit(self._write_or_report, step, pieces, content)
        if not in_background:
            self._pending.result()

    def save(self, step: int, *, wait_for_room: Callable[[], bool] = lambda: False) -> None:
        """Return only once this step is on disk. After a failure it tries again while `wait_for_room` says so."""
        self.finish()
        for attempt in count():
            try:
                if self.saved_step != step:
                    self._write(step, *self._collect(step))
                return
            except SaveFailed as error:
                if not all(self._world.gather(wait_for_room())):
                    raise
                if not attempt:
                    logger.error("%s Trying again, for as long as it took to train what is unsaved.", error)
                time.sleep(_RETRY_SECONDS)

    def finish(self) -> None:
        """Wait for the save that is being written."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def _collect(self, step: int) -> tuple[dict[str, Piece], dict[str, Any]]:
        optimization, optimizer = self._updater, self._updater.state()
        groups: dict[str, Mapping[str, Tensor]] = {
            "weights": optimization.weights,
            "ema": optimization.average,
            "optimizer": optimizer.tensors,
        }
        pieces = {}
        for group, tensors in groups.items():
            for name, tensor in tensors.items():
                rows = own_rows(tensor)
                # Replicas hold the same values, so only the first writes them.
                if self._world.rank < (1 if rows is None else self._recipe.parallel.shard):
                    pieces[f"{group}/{name}"] = Piece(local(tensor), rows.start if rows else 0, tuple(tensor.shape))
        scale = optimization.loss_scale
        values = {"optimizer": optimizer.values, "loss_scale": [scale.scale, scale.good_steps]}
        return pieces, {"step": step, "recipe": self._recipe.to_dict(), "run": self._run, "state": values}

    def _write_or_report(self, step: int, pieces: Mapping[str, Piece], content: Mapping[str, Any]) -> None:
        try:
            self._write(step, pieces, content)
        except SaveFailed as error:
            logger.error("%s Training goes on, and will try again at the next save.", error)

    def _write(self, step: int, pieces: Mapping[str, Piece], content: Mapping[str, Any]) -> None:
        world, folder = self._world, self._folder
        with ExitStack() as publishing:

            def begin() -> str:
                if folder.checkpoint_path(step).exists():
                    folder.set_aside(step)
                return str(publishing.enter_context(atomic_folder(folder.checkpoint_path(step))))

            def publish() -> None:
                write_index(partial, parts, content)
                publishing.close()

            partial = Path(self._together(step, begin if world.is_main else None)[0])
            parts = self._together(step, lambda: write_pieces(partial, pieces, world.rank))
            self._together(step, publish if world.is_main else None)
        self.saved_step, self.saved_at = step, time.monotonic()
        if world.is_main:
            self.follow_up(step)

    def follow_up(self, step: int) -> None:
        """What comes after a checkpoint, and may fail without harm to it. A resumed run makes up for it."""
        folder, file = self._folder, self._folder.lora_file(step)
        try:
            folder.mark(saved=True)
            if self._recipe.lora.rank and (step != self._first_step or not file.exists()):
                trained = Checkpoint.open(folder.checkpoint_path(step)).trained()
                model = TrainedModel(stage_recipes(self._recipe)[-1], self._family, trained, step)
                cannot_be_fused = self._family.placement and self._recipe.lora.kind != "lora"
                write_lora(model, file, "kohya" if cannot_be_fused else "comfyui")
            folder.prune(self._recipe.checkpoint.keep)
        except OSError as error:
            logger.error("Step %d is saved, but %s could not be written: %s.", step, error.filename, error.strerror)
        except ReeltrainError as error:  # a DoRA's file needs the base weights and frozen LoRAs, which may have moved
            logger.error("Step %d is saved, but %s could not be written: %s", step, file, error)

    def _together(self, step: int, work: Callable[[], Any] | None) -> list[Any]:
        """Every rank's result, or the first rank's failure."""
        try:
            report = {"result": work and work()}
        except (OSError, ReeltrainError) as error:
            report = {"error": (getattr(error, "strerror", None) or _without_partial(str(error))).rstrip(".")}
        reports = self._world.gather(report)
        if errors := [report["error"] for report in reports if "error" in report]:
            raise SaveFailed(
                f"Saving step {step} in {self._folder.checkpoints} failed: {errors[0]}. {self._what_is_kept()}"
            )
        return [report["result"] for report in reports]

    def _what_is_kept(self) -> str:
        kept = (
            f"The checkpoint of step {self.saved_step} is intact" if self.saved_step else "There is no checkpoint yet"
        )
        return f"{kept}. Check the disk's free space and permissions."


def _without_partial(message: str) -> str:
    return re.sub(r"^.*\.partial-.*?: ", "", message)
