"""Saving checkpoints (write, sync, rename, and only then prune), and restoring the optimizers from one."""

import logging
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

from torch import Tensor, distributed

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import atomic_folder
from reeltrain.core.status import phase
from reeltrain.methods.method import Method
from reeltrain.methods.optim.optimization import Optimization
from reeltrain.model.names import DEFAULT, network_of, trained_weights
from reeltrain.parallel.copying import copy_missing
from reeltrain.parallel.devices import free_host_memory
from reeltrain.parallel.launch import PATIENCE
from reeltrain.parallel.world import World
from reeltrain.parallel.wrapping import assign, local, own_rows
from reeltrain.recipe.stages import data_before_last, stage_recipes
from reeltrain.results.export.model import write_lora
from reeltrain.results.trained import TrainedModel
from reeltrain.runs.checkpoint import Checkpoint, Piece, write_index, write_pieces
from reeltrain.runs.folder import RunFolder
from reeltrain.training.data import TrainingData
from reeltrain.training.describing import remake_if_moved
from reeltrain.training.monitor import Monitor

logger = logging.getLogger(__name__)


_RETRY_SECONDS = 2.0


class SaveFailed(ReeltrainError):
    pass


class Saver:
    """Writes checkpoints. All ranks call it at the same steps, and fail together."""

    def __init__(
        self,
        folder: RunFolder,
        data: TrainingData,
        method: Method,
        optimizers: Mapping[str, Optimization],
        world: World,
        record: Mapping[str, Any],
        saved_step: int,
        monitor: Monitor | None,
    ) -> None:
        self.saved_step = self._first_step = saved_step
        self._saved_at = self._tried_at = time.monotonic()
        self._folder, self._data, self._recipe, self._monitor = folder, data, data.recipe, monitor
        self._weights, self._optimizers, self._record = trained_weights(method), optimizers, record
        # The writing thread talks to the other ranks while the main one does too, so it needs a channel of its own.
        channel = distributed.new_group(backend="gloo", timeout=PATIENCE) if world.size > 1 else None
        self._main_world, self._world = world, replace(world, control=channel)
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="reeltrain-save")
        self._pending: Future[None] | None = None

    def is_due(self, step: int) -> bool:
        config, ends_stage = self._recipe.checkpoint, step == self._data.stage_at(step).until
        return ends_stage or self._data.is_due(step, config.every, config.every_epochs)

    @property
    def is_overdue(self) -> bool:
        minutes = self._recipe.checkpoint.every_minutes
        return minutes is not None and time.monotonic() - self._tried_at >= 60 * minutes

    def keep_folder(self) -> None:
        if self._monitor:
            remake_if_moved(self._folder, self._data)
            self._monitor.sync()

    def save_if_best(self, step: int) -> None:
        world = self._main_world
        if world.from_main(world.is_main and self._folder.best_step(step) == step) and step != self.saved_step:
            self.save_async(step)

    @phase("Saving")
    def save_async(self, step: int) -> None:
        """Save, in the background if there is RAM for a copy. A failure is only reported: a later save may succeed."""
        self.keep_folder()
        self.finish()
        pieces, content = self._collect(step)
        needed = sum(piece.rows.nbytes for piece in pieces.values()) * self._world.ranks_on_host
        in_background = self._recipe.checkpoint.background and needed < free_host_memory() / 2
        if in_background:
            pieces = {name: piece._replace(rows=piece.rows.to("cpu", copy=True)) for name, piece in pieces.items()}
        self._pending = self._writer.submit(self._write_or_report, step, pieces, content)
        if not in_background:
            self._pending.result()
        self._tried_at = time.monotonic()

    @phase("Saving")
    def save(self, step: int, *, may_wait: Callable[[], bool]) -> None:
        """Save and wait. While `may_wait()`, retry a failure for as long as the unsaved steps took."""
        self.keep_folder()
        deadline = 2 * time.monotonic() - self._saved_at
        self.finish()
        for attempt in count():
            try:
                if self.saved_step != step:
                    self._write(step, *self._collect(step))
                return
            except SaveFailed as error:
                if not all(self._world.gather(may_wait() and time.monotonic() < deadline)):
                    raise
                if not attempt:
                    logger.error("%s Trying again, for as long as it took to train what is unsaved.", error)
                time.sleep(_RETRY_SECONDS)

    def finish(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def _collect(self, step: int) -> tuple[dict[str, Piece], dict[str, Any]]:
        states = {name: each.state() for name, each in self._optimizers.items()}
        groups: dict[str, Mapping[str, Tensor]] = {
            "weights": self._weights,
            "ema": self._optimizers[DEFAULT].average,
            "optimizer": {name: tensor for state in states.values() for name, tensor in state.tensors.items()},
        }
        pieces = {}
        for group, tensors in groups.items():
            for name, tensor in tensors.items():
                rows = own_rows(tensor)
                # Replicas hold the same values, so only the first writes them.
                if self._world.rank < (1 if rows is None else self._recipe.parallel.shard):
                    pieces[f"{group}/{name}"] = Piece(local(tensor), rows.start if rows else 0, tuple(tensor.shape))
        values = {
            name: {"optimizer": states[name].values, "loss_scale": [each.loss_scale.scale, each.loss_scale.good_steps]}
            for name, each in self._optimizers.items()
        }
        state = values.pop(DEFAULT) | ({"extra": values} if values else {})
        return pieces, {"step": step, "recipe": self._recipe.to_dict(), "run": dict(self._record), "state": state}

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
                return publishing.enter_context(atomic_folder(folder.checkpoint_path(step))).name

            def publish() -> None:
                write_index(partial, parts, content)
                publishing.close()

            def write() -> dict[str, Any]:
                if not world.is_main and pieces:  # its machine may have a disk of its own
                    partial.mkdir(parents=True, exist_ok=True)
                    publishing.callback(shutil.rmtree, partial, ignore_errors=True)
                return write_pieces(partial, pieces, world.rank)

            partial = folder.checkpoints / self._together(step, begin if world.is_main else None)[0]
            parts = self._together(step, write)
            with self._failing_as(step):
                own = [partial / name for name in parts[world.rank]["files"]]
                copy_missing(world, partial, own, receives=world.is_main)
            self._together(step, publish if world.is_main else None)
        self.saved_step, self._saved_at = step, time.monotonic()
        if world.is_main:
            self.follow_up(step)

    def follow_up(self, step: int) -> None:
        """Write a checkpoint's LoRA file, and prune. A failure does not harm the checkpoint, and a resume retries."""
        folder, file = self._folder, self._folder.lora_file(step)
        try:
            folder.mark(saved=True)
            if self._recipe.lora.rank and (step != self._first_step or not file.exists()):
                trained = Checkpoint.open(folder.checkpoint_path(step)).trained()
                last, earlier = stage_recipes(self._recipe)[-1], data_before_last(self._recipe.to_dict())
                model = TrainedModel(last, self._data.family, trained, step, earlier_data=earlier)
                if self._data.family.placement and self._recipe.lora.kind == "lokr":
                    write_lora(model, folder.unfused / file.name, "kohya", fuse=False)
                write_lora(model, file, "comfyui")
            folder.prune(self._recipe.checkpoint.keep)
        except OSError as error:
            logger.error("Step %d is saved, but %s could not be written: %s.", step, error.filename, error.strerror)
        except ReeltrainError as error:  # a DoRA's file needs the base weights and frozen LoRAs, which may have moved
            logger.error("Step %d is saved, but %s could not be written: %s", step, file, error)
        if self._monitor:
            self._monitor.update_mirror()

    def _together(self, step: int, work: Callable[[], Any] | None) -> list[Any]:
        with self._failing_as(step):
            return self._world.gather(self._world.together(work or (lambda: None)))

    @contextmanager
    def _failing_as(self, step: int) -> Iterator[None]:
        try:
            yield
        except (OSError, ReeltrainError) as error:
            cause = getattr(error, "strerror", None) or re.sub(r"^.*\.partial-.*?: ", "", str(error))
            kept = (
                f"The checkpoint of step {self.saved_step} is intact"
                if self.saved_step
                else "There is no checkpoint yet"
            )
            raise SaveFailed(
                f"Saving step {step} in {self._folder.checkpoints} failed: {cause.rstrip('.')}. {kept}. Check the "
                "disk's free space and permissions."
            ) from error


def restore(optimizers: Mapping[str, Optimization], checkpoint: Checkpoint, *, with_optimizer: bool) -> None:
    """Load the EMA and the optimizers' state. The weights are loaded with the model."""
    average, state = checkpoint.group("ema"), checkpoint.index["state"]
    for name, tensor in optimizers[DEFAULT].average.items():
        if average.shapes.get(name) == tensor.shape:
            assign(tensor, average[name])
    if not with_optimizer:
        return
    shapes = {name: weight.shape for each in optimizers.values() for name, weight in each.weights.items()}
    stored = checkpoint.group("weights").shapes
    if shapes != {name: shape for name, shape in stored.items() if network_of(name) in optimizers}:
        raise ReeltrainError(
            f"{checkpoint.path} was trained with other losses, so its optimizer's state does not fit. Use the same "
            "losses, or remove train.start_with_optimizer."
        )
    for network, optimization in optimizers.items():
        own, tensors = state if network == DEFAULT else state["extra"][network], checkpoint.group("optimizer")
        kept = {name: name for name in tensors if network_of(name) == network}
        optimization.load_state(tensors.renamed(kept.get), own["optimizer"])
        optimization.loss_scale.scale, optimization.loss_scale.good_steps = own["loss_scale"]
