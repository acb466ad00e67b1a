"""`reeltrain.train`, and the training loop."""

import gc
import logging
import math
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.plugins import import_named_classes
from reeltrain.core.progress import progress
from reeltrain.core.status import phase
from reeltrain.core.storage import SharedStorageError, StorageError
from reeltrain.data.loader import GlobalBatch
from reeltrain.data.media.source import MediaError
from reeltrain.methods.flows import RolloutMethod
from reeltrain.methods.method import MEASURE
from reeltrain.methods.optim.optimizers import require_usable
from reeltrain.model.names import DEFAULT
from reeltrain.model.quantised import require_quantiser
from reeltrain.parallel.launch import Watchdog, join
from reeltrain.parallel.world import World
from reeltrain.recipe.idle import refuse_idle_for_training
from reeltrain.recipe.overwriting import recipe_inputs, require_own_folder
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.stages import Stage, data_before_last, require_paths
from reeltrain.results.export.hub import require_login, upload
from reeltrain.results.export.model import explain_schedule, write_final
from reeltrain.results.report.trackers import require_trackers
from reeltrain.results.trained import TrainedModel
from reeltrain.runs.checkpoint import Checkpoint
from reeltrain.runs.folder import RunFolder
from reeltrain.sampling.rewards import RewardFailed
from reeltrain.training.checkpointing import Saver
from reeltrain.training.compiling import compile_ahead
from reeltrain.training.graphs import ShortBatches, passes_of
from reeltrain.training.mirroring import Mirroring
from reeltrain.training.monitor import Monitor, profiling, speed_figures, write_first_batch
from reeltrain.training.rollouts import Rollouts
from reeltrain.training.setup import Run, set_up
from reeltrain.training.step import StepResult, train_step
from reeltrain.training.stopping import Stopped, StopRequest
from reeltrain.training.turns import Turn, pair_recipes, train_in_turns
from reeltrain.training.validation import Validator

logger = logging.getLogger(__name__)

_SKIPS_IN_A_ROW = 10


def train(recipe: Recipe | Mapping[str, Any] | str | Path) -> Path:
    """Train, or resume, and return the run folder. `recipe` may also be a dictionary or the path of a YAML file."""
    folder = Path(recipe).parent if isinstance(recipe, str | Path) else None
    if not isinstance(recipe, Recipe):
        recipe = Recipe.from_dict(dict(recipe)) if isinstance(recipe, Mapping) else Recipe.load(recipe)
    import_named_classes(recipe.given(), folder)
    return train_recipe(recipe)


def train_recipe(recipe: Recipe) -> Path:
    """`train` without importing plug-ins, for a recipe from someone else's run folder."""
    if recipe.out is None:
        raise ReeltrainError("out (--out) is not set. Name a folder for the run, such as runs/first.")
    if any(Path(path).resolve() == recipe.out.resolve() for path in require_paths(recipe)):
        raise ReeltrainError(f"out: {recipe.out} is the folder of the data. Name another for the run.")
    if not RunFolder(recipe.out).steps():
        require_own_folder("out", recipe.out, "run", recipe_inputs(recipe))
    refuse_idle_for_training(recipe)
    require_usable(recipe.optimizer, sharded=recipe.parallel.sharded)
    require_quantiser(recipe.model.quantize)
    out, stop = recipe.out.absolute(), StopRequest(recipe.train.max_minutes)
    with stop.listening():
        pair = pair_recipes(recipe, out)
        with join(recipe.parallel, recipe.train.device) as world:
            if world.is_main:
                require_trackers(recipe.tracking)
                require_login(recipe.hub)
            mirroring = Mirroring(recipe, pair, world, stop)
            with mirroring.explaining():
                if pair:
                    take_turn = partial(_take_turn, mirroring=mirroring)
                    train_in_turns(pair, RunFolder(out), world, stop, take_turn, mirroring.finishing())
                else:
                    _take_turn(recipe, RunFolder(out), world, stop, Turn(), mirroring)
            if world.device.type != "cpu":
                gc.collect()  # the caller needs the memory
    if world.is_main:  # outside the job, so that no rank times out waiting for it
        upload(recipe.hub, out)
    return out


def _take_turn(
    recipe: Recipe, folder: RunFolder, world: World, stop: StopRequest, turn: Turn, mirroring: Mirroring
) -> bool:
    """Returns whether the network has finished training."""
    with ExitStack() as held:
        run = set_up(recipe, folder, world, held, turn)
        if turn.partner is None:
            held.enter_context(mirroring.finishing())
        monitor = None
        if world.is_main:
            monitor = held.enter_context(closing(Monitor(run.data.recipe, folder, run.first_step, mirroring.begin())))
        with stop.deferring():
            return Trainer(run, monitor, stop, turn).train()


class Trainer:
    """The training loop, on every rank. Only the main rank has a `monitor`."""

    def __init__(self, run: Run, monitor: Monitor | None, stop: StopRequest, turn: Turn) -> None:
        self.run, self.data, self.recipe, self.world = run, run.data, run.data.recipe, run.world
        self.monitor, self.stop, self.turn = monitor, stop, turn
        self.saver = Saver(
            run.folder, run.data, run.method, run.optimizers, run.world, run.record, run.first_step, monitor
        )
        self.validator = Validator(run, monitor, self.saver, stop, turn)
        self.short = ShortBatches.of(run.data.family, run.choices, run.world.device)
        self.rollouts = Rollouts(run, run.method, stop, turn) if isinstance(run.method, RolloutMethod) else None
        self.step = run.first_step
        self._skips_in_a_row = 0
        parts = [part for stage in run.data.stages for part in stage.recipe.data.datasets]
        self._reads_urls = run.world.any(
            [any(isinstance(own, str) for part in parts for own in (part.path, part.root))]
        )[0]

    def train(self) -> bool:
        """Returns whether the run is finished."""
        try:
            self._begin()
            self._loop()
            self._save()
        except MediaError as error:
            self._fail_on_media(error)
        except RewardFailed as error:
            self._save()
            saved = f"The run is saved at step {self.step}" if self.step else "Nothing is trained yet"
            raise ReeltrainError(f"{error}\n{saved}. Once that is mended, the same command goes on.") from error
        except StorageError as error:
            self._fail_on_storage(error, together=self.world.size == 1 or isinstance(error, SharedStorageError))
        finally:
            if self.world.size == 1:  # with more ranks, the writer may be waiting for a dead one
                self.saver.finish()
        if self.step == self.data.last_step:
            self._write_final()
        return self.step == self.data.last_step

    def _begin(self) -> None:
        """Validate and compile before the first step, so that a failure of either costs no training."""
        run, is_first = self.run, self.turn.is_first
        if self.monitor and self.step:
            self.saver.follow_up(self.step)
        elif self.monitor:
            write_first_batch(run.loader(self.data.stages[0]), run.folder.first_batch)
        if is_first or self.validator.is_due(self.step):
            self.validator.validate(self.step, at_start=True)
        self._stop_if_asked()
        if run.choices.compile and is_first:
            for stage in reversed(self._stages_left()):  # graphs are tuned for the sizes that they first see
                compile_ahead(run.method, self.data, run.loader(stage), self.short.padded)

    def _loop(self) -> None:
        run, recipe, world, last = self.run, self.recipe, self.world, self.data.last_step
        trained = {name: list(each.weights.values()) for name, each in run.optimizers.items()}
        passes = {name: passes_of(run.method, weights, world, self.short) for name, weights in trained.items()}
        watchdog = Watchdog(
            recipe.parallel.timeout_minutes, run.folder.log_file(world.rank) if world.size > 1 else None
        )
        trace_file, norms_every = run.folder.logs / f"profile-rank-{world.rank}.json", recipe.tracking.layer_norms_every
        with (
            closing(self._batches()) as batches,
            progress("Training", last, self.step) as advance,
            profiling(recipe.train.profile_steps, last - self.step, trace_file) as end_profiled_step,
        ):
            while self.step < last:
                self._prepare_sampled_gradient(self.step + 1)
                with watchdog.expecting_progress():
                    started = time.perf_counter()
                    batch = self._next(batches)
                    waited = time.perf_counter() - started
                    with_norms = bool(norms_every and batch.step % norms_every == 0)
                    batch = self.rollouts.added_to(batch) if self.rollouts else batch
                    phases = run.method.phases(batch.step)
                    result = train_step(phases, batch, passes, run.optimizers, world, self._vote, with_norms)
                    run.method.after_step(batch.step)
                    seconds = time.perf_counter() - started
                self.step = batch.step
                self._log(batch, result, seconds, waited)
                lag = self.monitor.mirror_lag if self.monitor else ""
                advance(f"loss {result.loss:.4f}, {seconds:.2f} s/step{lag}")
                end_profiled_step()
                self._check_finite(batch, result)
                if self._after_step(*result.votes) and self.turn.may_end(self.step):
                    if self.monitor:
                        self.monitor.goes_on = True
                    break

    def _prepare_sampled_gradient(self, step: int) -> None:
        if sampled := self.run.sampled:
            sampled.prepare(step, self.run.loader, self.run.optimizers[DEFAULT])
            self.run.record["attention_shares"] = sampled.record

    def _stages_left(self) -> list[Stage]:
        return [stage for stage in self.data.stages if stage.steps(self.step, self.data.last_step)]

    def _batches(self) -> Generator[GlobalBatch, None, None]:
        for stage in self._stages_left():
            for optimization in self.run.optimizers.values():
                optimization.lr_scale = stage.lr_scale
            for steps in self.data.stretches(stage, self.step, self.world):
                yield from self.run.loader(stage).batches(steps)

    def _next(self, batches: Iterator[GlobalBatch]) -> GlobalBatch:
        """If one rank cannot read its share, all stop before the step, where they can still save."""
        if self.world.size == 1 or not self._reads_urls:
            return next(batches)
        failure = ""
        try:
            batch = next(batches)
        except StorageError as error:
            failure = str(error)
        if self.world.any([bool(failure)])[0]:
            self._fail_on_storage(next(filter(None, self.world.gather(failure))), together=True)
        return batch

    def _vote(self) -> list[bool]:
        """Returns this rank's wish to stop, and to save."""
        return [self.stop.cause is not None, self.saver.is_overdue]

    def _after_step(self, stop_asked: bool, save_overdue: bool) -> bool:
        """Save and validate if due. Returns whether the step number made either due."""
        step, is_last = self.step, self.step == self.data.last_step
        saves, validates = self.saver.is_due(step), self.validator.is_due(step)
        if stop_asked and not is_last:
            self._stop_if_asked()
        if is_last:
            self._save()
        elif saves or save_overdue:
            self.saver.save_async(step)
        if is_last or validates:
            self.validator.validate(step)
            if not is_last:
                self._stop_if_asked()
        return saves or validates

    def _log(self, batch: GlobalBatch, result: StepResult, seconds: float, waited: float) -> None:
        if self.monitor is None:
            return
        if result.layer_norms:
            self.monitor.log_layer_norms(self.step, *result.layer_norms)
        data, choices = self.data, self.run.choices
        means = {name: sum(values) / len(values) for name, values in result.terms.items()}
        measures = {name: mean for name, mean in means.items() if name.startswith(MEASURE)}
        terms = {f"loss/{name}": mean for name, mean in means.items() if name not in measures}
        self.monitor.log_step(
            {
                "step": self.step,
                "loss": result.loss,
                **(terms if len(terms) > 1 else {}),
                **measures,
                "lr": self.run.optimizers[DEFAULT].rate(self.step),
                "grad_norm": result.grad_norm,
                "step_seconds": seconds,
                "data_seconds": waited,
                **speed_figures(batch.tokens, seconds, choices.flops, choices.dtype, self.world),
                "epoch": data.epochs_after(self.step),
                **({"stage": data.stages.index(data.stage_at(self.step)) + 1} if self.recipe.stages else {}),
                "skipped": result.skipped,
            }
        )

    def _check_finite(self, batch: GlobalBatch, result: StepResult) -> None:
        if not result.skipped:
            self._skips_in_a_row = 0
            return
        scale = self.run.optimizers[DEFAULT].loss_scale
        if scale.factor > 1 and math.isfinite(result.loss):
            logger.info("Step %d overflowed fp16 and is skipped. The loss scale is now %g.", self.step, scale.factor)
            return
        pairs = zip(batch.items, result.losses, strict=True)
        suspects = [item for item, loss in pairs if not math.isfinite(loss)] or batch.items
        names = ", ".join(dict.fromkeys(str(item.record.source) for item in suspects[:16]))
        logger.warning("Step %d is skipped: its loss or gradient is not finite. Its samples: %s", self.step, names)
        self._skips_in_a_row += 1
        if self._skips_in_a_row >= min(_SKIPS_IN_A_ROW, max(self.data.last_step - 1, 1)):
            self.saver.finish()
            raise ReeltrainError(
                f"{self._skips_in_a_row} updates in a row were not finite, so step {self.step} is the last. Resume "
                "with a lower optimizer.lr, or with train.precision=bf16 or fp32, and look at the clips in the log."
            )

    def _save(self) -> None:
        """Waits out a full disk, unless the run is told to stop."""
        self.saver.save(self.step, may_wait=lambda: self.stop.cause is None)

    def _stop_if_asked(self) -> None:
        if cause := self.stop.agreed_cause(self.world):
            self._save()
            raise Stopped(cause, f"at step {self.step}")

    def _fail_on_media(self, error: MediaError) -> NoReturn:
        self.data.remember(error)
        if self.world.size == 1:
            self._save()
        raise ReeltrainError(
            f"{error}\nThe run is saved at step {self.saver.saved_step}. Repair the file, or go on without it with "
            "data.allow_changes=true."
        ) from error

    def _fail_on_storage(self, error: object, *, together: bool) -> NoReturn:
        if together:
            self._save()
        saved = f"The run is saved at step {self.saver.saved_step}" if self.saver.saved_step else "No step is saved"
        raise ReeltrainError(f"{error}\n{saved}. Once the data can be read, the same command goes on.") from None

    @phase("Writing the result")
    def _write_final(self) -> None:
        if self.world.is_main:
            last = Checkpoint.open(self.run.folder.checkpoint_path(self.step))
            base = self.run.record["identity"]["model"]["transformer"]
            data, earlier = self.data, data_before_last(self.data.recipe.to_dict())
            model = TrainedModel(
                data.last_recipe, data.family, last.trained(), last.step, base_digest=base, earlier_data=earlier
            )
            write_final(model, self.run.folder.final)
            self.run.folder.drop_earlier_final()
            explain_schedule(model)
        self.world.wait()
        logger.info("Finished at step %d. The model is in %s.", self.step, self.run.folder.final)
