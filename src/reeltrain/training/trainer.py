"""What happens between updates: logging, saving, validating and stopping, each when it is due."""

import logging
import math
import time
from contextlib import closing
from dataclasses import dataclass, field
from typing import NoReturn

from reeltrain.data.loader import Loader
from reeltrain.errors import ReeltrainError
from reeltrain.media.source import MediaError
from reeltrain.parallel.watchdog import Watchdog
from reeltrain.progress import progress
from reeltrain.training.checkpointing import Saver
from reeltrain.training.data import TrainingData
from reeltrain.training.held_out import score_held_out
from reeltrain.training.loop import Loop, StepResult
from reeltrain.training.monitor import Meter, Monitor, profiling
from reeltrain.training.preview import write_first_batch
from reeltrain.training.stopping import Stopped, StopRequest
from reeltrain.training.validation import Validator

logger = logging.getLogger(__name__)

_SKIPS_IN_A_ROW = 10


@dataclass
class Trainer:
    prepared: TrainingData
    loader: Loader
    loop: Loop
    saver: Saver
    validator: Validator
    stop: StopRequest
    watchdog: Watchdog
    meter: Meter
    monitor: Monitor | None
    step: int
    _skips_in_a_row: int = 0
    _saved_at: float = field(default_factory=time.monotonic)

    def train(self) -> None:
        """Return once the last step is saved."""
        try:
            if self.monitor and self.step == 0:
                write_first_batch(self.loader, self.validator.folder.first_batch)
            if self.loop.world.from_main(self.monitor and not self.monitor.has_scored(self.step)):
                self._score_held_out()
            if not self.validator.is_done(self.step):
                self._sample(must_succeed=True)
            self._stop_if_asked()
            self._run_updates()
            self._save()
        except MediaError as error:
            self._fail_on_media(error)
        finally:
            self.watchdog.rest()
            if self.loop.world.size == 1:  # with others, the writer may be waiting for a rank that has died
                self.saver.finish()

    def _run_updates(self) -> None:
        last, profiled = self.prepared.last_step, self.prepared.recipe.train.profile_steps
        trace_file = self.validator.folder.logs / f"profile-rank-{self.loop.world.rank}.json"
        with (
            closing(self.loader.updates(range(self.step + 1, last + 1))) as updates,
            progress("Training", last, self.step) as advance,
            profiling(profiled, last - self.step, trace_file) as end_profiled_step,
        ):
            self.watchdog.expect_progress()
            for outcome in self.loop.run(updates, self._vote):
                self.watchdog.rest()
                self.step = outcome.update.step
                self._log(outcome)
                advance(f"loss {outcome.loss:.4f}, {outcome.seconds:.2f} s/step")
                end_profiled_step()
                self._check_finite(outcome)
                self._do_what_is_due(*outcome.votes)
                self.watchdog.expect_progress()
        self.watchdog.rest()

    def _vote(self) -> list[bool]:
        """Clocks and signals differ between ranks, so each says what it sees."""
        minutes = self.prepared.recipe.checkpoint.every_minutes
        return [self.stop.cause is not None, minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes]

    def _do_what_is_due(self, stop_asked: bool, save_overdue: bool) -> None:
        recipe, is_last = self.prepared.recipe, self.step == self.prepared.last_step
        if stop_asked and not is_last:
            self._stop_if_asked()
        if is_last:
            self._save()
        elif save_overdue or self._is_due(recipe.checkpoint.every, recipe.checkpoint.every_epochs):
            self._save(and_go_on=True)
            self._saved_at = time.monotonic()
        if is_last or self._is_due(recipe.validation.every, recipe.validation.every_epochs):
            self._score_held_out()
            self._sample(must_succeed=False)
            if not is_last:
                self._stop_if_asked()

    def _score_held_out(self) -> None:
        if not self.prepared.dataset.held_out:
            return
        world, folder = self.loop.world, self.validator.folder
        with self.loop.optimization.averaged():
            score = score_held_out(self.validator.assembly.denoiser, self.prepared.recipe.objective, self.loader, world)
        logger.info("Held-out loss at step %d: %.4f", self.step, score.loss)
        self.saver.finish()  # so that the checkpoints to compare with are all there
        if self.monitor:
            self.monitor.scored(self.step, score.loss, score.by_noise)
        is_best = world.from_main(world.is_main and folder.best_step(self.step) == self.step)
        if is_best and self.step != self.saver.saved_step:
            self._save(and_go_on=True)

    def _sample(self, *, must_succeed: bool) -> None:
        self.validator.run(self.step, must_succeed=must_succeed)
        if self.monitor and (files := self.validator.files(self.step)) and all(file.exists() for file in files):
            self.monitor.sampled(self.step, files)

    def _is_due(self, steps: int | None, epochs: int | None) -> bool:
        return bool(steps and self.step % steps == 0) or bool(
            epochs and self.prepared.order.ends_epochs(self.step, epochs)
        )

    def _stop_if_asked(self) -> None:
        if cause := next(filter(None, self.loop.world.gather(self.stop.cause)), None):
            self._save()
            raise Stopped(
                f"Stopped by {cause} at step {self.step}, with nothing lost. The same command resumes.", cause
            )

    def _save(self, *, and_go_on: bool = False) -> None:
        if self.monitor:
            self.monitor.sync()
        self.saver.save_and_go_on(self.step) if and_go_on else self.saver.save(self.step)

    def _log(self, outcome: StepResult) -> None:
        if self.monitor and outcome.layer_norms:
            self.monitor.measured_layers(self.step, *outcome.layer_norms)
        if self.monitor:
            self.monitor.updated(
                {
                    "step": self.step,
                    "loss": outcome.loss,
                    "lr": self.loop.optimization.rate(self.step),
                    "grad_norm": outcome.grad_norm,
                    **self.meter.figures(outcome),
                    "epoch": self.prepared.order.epochs_after(self.step),
                    "skipped": outcome.skipped,
                }
            )

    def _check_finite(self, outcome: StepResult) -> None:
        if not outcome.skipped:
            self._skips_in_a_row = 0
            return
        scale = self.loop.optimization.loss_scale
        if scale.factor > 1 and math.isfinite(outcome.loss):
            logger.info("Step %d overflowed fp16 and is skipped. The loss scale is now %g.", self.step, scale.factor)
            return
        pairs = zip(outcome.update.items, outcome.losses, strict=True)
        suspects = [item for item, loss in pairs if not math.isfinite(loss)] or outcome.update.items
        names = ", ".join(dict.fromkeys(str(item.record.source) for item in suspects[:16]))
        logger.warning("Step %d is skipped: its loss or gradient is not finite. Its samples: %s", self.step, names)
        self._skips_in_a_row += 1
        if self._skips_in_a_row >= min(_SKIPS_IN_A_ROW, max(self.prepared.last_step - 1, 1)):
            self.saver.finish()
            raise ReeltrainError(
                f"{self._skips_in_a_row} updates in a row were not finite, so step {self.step} is the last. Resume "
                "with a lower optimizer.lr, or with train.precision=bf16 or fp32, and look at the samples named above."
            )

    def _fail_on_media(self, error: MediaError) -> NoReturn:
        self.prepared.remember(error)
        if self.loop.world.size == 1:
            self._save()
        raise ReeltrainError(
            f"{error}\nThe run is saved at step {self.saver.saved_step}. Repair the file, or go on without it with "
            "data.allow_changes=true."
        ) from error
