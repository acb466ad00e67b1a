"""One run, from its recipe to its `final/` folder, in the order in which mistakes are cheapest to find."""

import logging
import math
import time
from collections.abc import Generator
from contextlib import ExitStack, closing
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.progress import progress
from reeltrain.core.status import phase
from reeltrain.data.loader import GlobalBatch, Loader
from reeltrain.data.media.source import MediaError
from reeltrain.diffusion.objectives import build_objective
from reeltrain.families.denoiser import build_denoiser
from reeltrain.methods.optim.optimization import Optimization
from reeltrain.methods.optim.optimizers import block_matrices
from reeltrain.methods.step import TrainStep
from reeltrain.model.blocks import wrap_blocks
from reeltrain.model.kernels import attention_backend
from reeltrain.model.names import trained_weights
from reeltrain.model.precision import tf32
from reeltrain.model.weights.reading import Weights
from reeltrain.parallel.devices import device_name
from reeltrain.parallel.launch import Watchdog
from reeltrain.parallel.world import World
from reeltrain.parallel.wrapping import replicate, shard
from reeltrain.recipe.notes import idle_ranks
from reeltrain.recipe.resolve import resolve
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.stages import Stage
from reeltrain.recipe.wiring import kind_of_run
from reeltrain.results.export.model import write_final
from reeltrain.results.trained import TrainedModel
from reeltrain.runs.checkpoint import Checkpoint
from reeltrain.runs.folder import RunFolder
from reeltrain.training import resuming
from reeltrain.training.auto import AutoChoices, choose_auto, fit_by_trial
from reeltrain.training.checkpointing import Saver
from reeltrain.training.compiling import compile_ahead
from reeltrain.training.data import TrainingData, load_data, report_data
from reeltrain.training.describing import describe_run, remake_if_moved
from reeltrain.training.evaluation import score_held_out
from reeltrain.training.inventory import read_histories
from reeltrain.training.monitor import Monitor, logging_to, profiling, speed_figures
from reeltrain.training.preview import write_first_batch
from reeltrain.training.scoring import RunScorer
from reeltrain.training.step import StepResult, train_step
from reeltrain.training.stopping import Stopped, StopRequest
from reeltrain.training.validation import Validator

logger = logging.getLogger(__name__)

_SKIPS_IN_A_ROW = 10


class Turn(NamedTuple):
    """One of two experts trains until it is ahead of the other at a step that saves or validates."""

    partner: RunFolder
    partner_step: int
    partner_waits: bool
    is_first: bool


class Trainer:
    """`run` reads top to bottom, and so does the class. Every rank has one, and calls the same methods."""

    # Set by `_choose` and `_check`.
    recipe: Recipe
    data: TrainingData
    identity: dict[str, Any]
    choices: AutoChoices
    model: TrainStep
    weights: Weights
    # Set by `_load_model` and `_connect`.
    optimization: Optimization
    saver: Saver
    validator: Validator
    scorer: RunScorer | None
    monitor: Monitor | None

    def __init__(
        self, asked: Recipe, folder: RunFolder, world: World, stop: StopRequest, turn: Turn | None = None
    ) -> None:
        self.asked, self.folder, self.world, self.stop = asked, folder, world, stop
        self.turn = turn
        self._is_first_turn = turn is None or turn.is_first
        self.step = 0
        self.resumed: Checkpoint | None = None
        self.start: Checkpoint | None = None
        """Its own checkpoint, or that of `train.start_from`."""
        self._held = ExitStack()
        self._log_file = folder.logs / f"rank-{world.rank}.log"
        self._owns_folder = False
        self._skips_in_a_row = 0
        self._saved_at = 0.0

    def run(self) -> bool:
        """Whether the run is finished. If not, it is the other expert's turn."""
        with self._held:
            self._find_checkpoint()
            self._load_data()
            if self.world.is_main:
                describe_run(self.folder, self.data, self.resumed, self.identity)
            with attention_backend(self.choices.attention, self.world.device), tf32(self.recipe.train.tf32):
                self._load_model()
                self._connect()
                with self.stop.deferring():
                    self._train()
                    if self.step == self.data.last_step:
                        self._finish()
        return self.step == self.data.last_step

    def _find_checkpoint(self) -> None:
        if self.world.is_main:
            self.folder.require_usable()
        # A new folder is made only once the recipe, the model and the data have proved usable.
        if self.world.from_main(self.folder.path.exists()):
            self._take_folder()
        self.resumed = resuming.own_checkpoint(self.folder, self.world)
        self.step = self.resumed.step if self.resumed else 0

    def _take_folder(self) -> None:
        if self._owns_folder:
            return
        self._owns_folder = True
        if self.world.is_main:
            self._held.enter_context(self.folder.locked())
        self.world.wait()
        self._held.enter_context(logging_to(self._log_file))

    @phase("Reading the data")
    def _load_data(self) -> None:
        resumed = self.resumed
        self.start = resumed or resuming.foreign_checkpoint(self.asked)
        asked = resuming.with_autoencoder_of(self.start, self.asked)
        recipe, family = resolve(asked, resuming.settled_defaults(resumed) if resumed else None)
        if resumed:
            resuming.require_same_recipe(resumed, recipe, family, self.folder)
        if family.expert and recipe.model.expert is None:
            logger.warning("This trains one of the model's two experts. model.expert=both trains each in turn.")
        histories = read_histories(self.folder, resumed, recipe) if resumed else []
        stored = resumed.index["run"]["settings"] if resumed else None
        load_data(recipe, family, self.world, stored, self._check, histories, self._choose)

    @phase("Choosing memory settings")
    def _choose(self, data: TrainingData) -> None:
        """Before any weights are downloaded."""
        self._take_folder()
        if self.resumed:
            resuming.extend_decay(data, self.resumed)
        if self._is_first_turn:
            report_data(data)
        self.choices = choose_auto(data, self.world, self.resumed)

    def _check(self, data: TrainingData) -> None:
        """Everything that can fail without a tensor being read, before hours go into the cache."""
        self.data, self.recipe, resumed = data, data.recipe, self.resumed
        recipe, family = data.recipe, data.family
        self.identity = resuming.identity_of(data, self.world, resumed, self.start)
        if resumed:
            resuming.require_same_run(resumed, data, self.identity, self.folder)
        stored = resumed.trained(ema=False) if resumed else None
        denoiser = build_denoiser(family, self.choices.dtype, recipe.lora, trains=recipe.train.weights, stored=stored)
        self.model = TrainStep(
            denoiser, build_objective(recipe.objective, family), data.losses, recipe.objective.audio_weight
        )
        if recipe.parallel.sequence > 1 and (tapping := [name for name, loss in data.losses.items() if loss.taps]):
            raise ReeltrainError(
                f"losses.{tapping[0]} reads blocks' tokens, which parallel.sequence splits. Use parallel.shard instead."
            )
        self.weights = denoiser.initial_weights(recipe.train.seed)
        if self.start:
            resuming.require_same_weights(self.start, denoiser, recipe)
            self.weights = self.weights.overlaid(resuming.stored_weights(self.start, self.model))

    @phase("Loading the model")
    def _load_model(self) -> None:
        recipe, world, model, denoiser = self.recipe, self.world, self.model, self.model.denoiser
        memory_plan, on_host = self.choices.memory_plan, recipe.parallel.offload_optimizer
        if note := idle_ranks(recipe, world.size):
            logger.warning("%s", note)
        wrap_blocks(denoiser.transformer, denoiser.blocks, compiled=self.choices.compile)
        memory_plan.apply(denoiser.blocks)
        if recipe.parallel.sharded:
            shard(model, denoiser.blocks, recipe.parallel, world, denoiser.dtype, denoiser.fp32_weights())
        denoiser.materialise(
            self.weights,
            world.device,
            swapped=memory_plan.swap_blocks,
            weights_on_host=on_host,
            root=model,
            matmul=recipe.train.matmul,
        )
        del self.weights  # the adapters' first values, and any pickled checkpoint, are in memory
        trained = trained_weights(model)
        self.optimization = Optimization(
            trained,
            block_matrices(trained, denoiser.blocks),
            recipe.optimizer,
            recipe.ema,
            scale_loss=denoiser.dtype == torch.float16,
            keep_gradients=recipe.parallel.replicates(world.size),
        )
        if self.choices.traced and self.step < self.data.last_step:
            self.choices = fit_by_trial(self.choices, model, self.data, world)
        if self.start:
            with_optimizer = self.start is self.resumed or recipe.train.start_with_optimizer
            resuming.restore(self.optimization, self.start, with_optimizer=with_optimizer)
        logger.info(
            "Training %s weights (%s) on %d x %s: %s, %s, %s.",
            f"{sum(weight.numel() for weight in trained.values()):,}",
            kind_of_run(recipe, self.data.family),
            world.size,
            device_name(world.device),
            self.choices.precision,
            "compiled" if self.choices.compile else "eager",
            self.choices.memory_plan,
        )

    def _connect(self) -> None:
        """What records the steps."""
        recipe, data, world, choices = self.recipe, self.data, self.world, self.choices
        run = {
            "given": resuming.given_keys(self.asked, self.resumed),
            "held_out": sorted({item.digest for item in data.dataset.held_out}),
            "identity": self.identity,
            "settings": choices.record(data, world),
        }
        self.saver = Saver(self.folder, recipe, data.family, self.optimization, world, run, self.step)
        self.validator = Validator(
            data,
            self.model,
            self.folder.samples,
            world,
            lambda: any(world.gather(self.stop.cause)),
            self.turn and self.turn.partner,
        )
        self.scorer = RunScorer(self.validator, data.scored, self.folder.path) if data.scored else None
        self.monitor = (
            self._held.enter_context(closing(Monitor(recipe, self.folder, self.step))) if world.is_main else None
        )

    def _loader(self, stage: Stage) -> Loader:
        tokens, break_even = self.choices.memory_plan.micro_batch_tokens, self.choices.weight_sizes.attention_break_even
        return self.data.loader(tokens, self.world, stage, lockstep=self.recipe.parallel.sharded, break_even=break_even)

    def _stages_left(self) -> list[Stage]:
        return [stage for stage in self.data.stages if stage.steps(self.step, self.data.last_step)]

    def _batches(self) -> Generator[GlobalBatch, None, None]:
        for stage in self._stages_left():
            self.optimization.lr_scale = stage.lr_scale
            yield from self._loader(stage).batches(stage.steps(self.step, self.data.last_step))

    def _train(self) -> None:
        """Return once the last step, or that of this turn, is saved."""
        self._saved_at = time.monotonic()
        try:
            if self.monitor and self.step == 0:
                write_first_batch(self._loader(self.data.stages[0]), self.folder.first_batch)
            if self.monitor and self.resumed:
                self.saver.follow_up(self.step)
            if self._is_first_turn or self._validates():
                if self.world.from_main(self.monitor and not self.monitor.has_scored(self.step)):
                    self._score_held_out()
                if not self.validator.is_done(self.step):
                    self._sample(must_succeed=self._is_first_turn)
                self._score_samples(must_succeed=self._is_first_turn)
            self._stop_if_asked()
            if self.choices.compile and self._is_first_turn:
                for stage in reversed(self._stages_left()):  # graphs are tuned for the sizes that they first see
                    compile_ahead(self.model, self.data, self._loader(stage))
            self._run_steps(replicate(self.model, self.world))
            self._save()
        except MediaError as error:
            self._fail_on_media(error)
        finally:
            if self.world.size == 1:  # with others, the writer may be waiting for a rank that has died
                self.saver.finish()

    def _run_steps(self, model: nn.Module) -> None:
        recipe, world, last = self.recipe, self.world, self.data.last_step
        trace_file, norms_every = (
            self.folder.logs / f"profile-rank-{world.rank}.json",
            recipe.tracking.layer_norms_every,
        )
        watchdog = Watchdog(recipe.parallel.timeout_minutes, self._log_file if world.size > 1 else None)
        with (
            closing(self._batches()) as batches,
            progress("Training", last, self.step) as advance,
            profiling(recipe.train.profile_steps, last - self.step, trace_file) as end_profiled_step,
        ):
            while self.step < last:
                with watchdog.expecting_progress():
                    started = time.perf_counter()
                    batch = next(batches)
                    waited = time.perf_counter() - started
                    with_norms = bool(norms_every and batch.step % norms_every == 0)
                    result = train_step(model, batch, self.optimization, world, self._vote, with_layer_norms=with_norms)
                    seconds = time.perf_counter() - started
                self.step = batch.step
                self._log(batch, result, seconds, waited)
                advance(f"loss {result.loss:.4f}, {seconds:.2f} s/step")
                end_profiled_step()
                self._check_finite(batch, result)
                self._do_what_is_due(*result.votes)
                if self._ends_turn():
                    break

    def _vote(self) -> list[bool]:
        """Clocks and signals differ between ranks, so each says what it sees."""
        minutes = self.recipe.checkpoint.every_minutes
        return [self.stop.cause is not None, minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes]

    def _log(self, batch: GlobalBatch, result: StepResult, seconds: float, waited: float) -> None:
        if self.monitor is None:
            return
        if result.layer_norms:
            self.monitor.measured_layers(self.step, *result.layer_norms)
        terms = {f"loss/{name}": sum(values) / len(values) for name, values in result.terms.items()}
        self.monitor.updated(
            {
                "step": self.step,
                "loss": result.loss,
                **(terms if len(terms) > 1 else {}),
                "lr": self.optimization.rate(self.step),
                "grad_norm": result.grad_norm,
                "step_seconds": seconds,
                "data_seconds": waited,
                **speed_figures(batch.tokens, seconds, self.choices.flops, self.choices.dtype, self.world),
                "epoch": self.data.epochs_after(self.step),
                **({"stage": self.data.stages.index(self.data.stage_at(self.step)) + 1} if self.recipe.stages else {}),
                "skipped": result.skipped,
            }
        )

    def _check_finite(self, batch: GlobalBatch, result: StepResult) -> None:
        if not result.skipped:
            self._skips_in_a_row = 0
            return
        scale = self.optimization.loss_scale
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
                "with a lower optimizer.lr, or with train.precision=bf16 or fp32, and look at the samples named above."
            )

    def _do_what_is_due(self, stop_asked: bool, save_overdue: bool) -> None:
        is_last = self.step == self.data.last_step
        if stop_asked and not is_last:
            self._stop_if_asked()
        if is_last:
            self._save()
        elif save_overdue or self._saves():
            self._save(and_go_on=True)
            self._saved_at = time.monotonic()
        if is_last or self._validates():
            self._score_held_out()
            self._sample(must_succeed=False)
            self._score_samples(must_succeed=False)
            if not is_last:
                self._stop_if_asked()

    def _saves(self) -> bool:
        config, ends_stage = self.recipe.checkpoint, self.step == self.data.stage_at(self.step).until
        return ends_stage or self._is_due(config.every, config.every_epochs)

    def _validates(self) -> bool:
        return self._is_due(self.recipe.validation.every, self.recipe.validation.every_epochs)

    def _ends_turn(self) -> bool:
        turn = self.turn
        ends = bool(
            turn and turn.partner_waits and self.step > turn.partner_step and (self._saves() or self._validates())
        )
        if self.monitor:
            self.monitor.goes_on = ends
        return ends

    def _is_due(self, steps: int | None, epochs: int | None) -> bool:
        order = self.data.stage_at(self.step).order
        return bool(steps and self.step % steps == 0) or bool(epochs and order.ends_epochs(self.step, epochs))

    @phase("Saving")
    def _save(self, *, and_go_on: bool = False) -> None:
        """If the run cannot go on, a full disk is waited out for as long as repeating the unsaved steps would take."""
        if self.world.is_main:
            remake_if_moved(self.folder, self.data)
        if self.monitor:
            self.monitor.sync()
        if and_go_on:
            self.saver.save_and_go_on(self.step)
            return
        deadline = 2 * time.monotonic() - self.saver.saved_at
        self.saver.save(self.step, wait_for_room=lambda: self.stop.cause is None and time.monotonic() < deadline)

    @phase("Measuring the held-out loss")
    def _score_held_out(self) -> None:
        if not self.data.dataset.held_out:
            return
        with self.optimization.averaged():
            score = score_held_out(self.model, self.data.stages[-1].objective, self._loader(self.data.stages[-1]))
        logger.info("Held-out loss at step %d: %.4f", self.step, score.loss)
        self.saver.finish()  # so that the checkpoints to compare with are all there
        if self.monitor:
            self.monitor.scored(self.step, score.loss, score.by_noise)
        self._save_if_best()

    def _score_samples(self, *, must_succeed: bool) -> None:
        scorer, is_ahead = self.scorer, self.turn and self.step > self.turn.partner_step
        if is_ahead or not (scorer and scorer.is_due(self.step, validates=self._validates())):
            return
        if self.world.from_main(self.monitor and self.monitor.has_scored_samples(self.step)):
            return
        with self.optimization.averaged():
            row = scorer.score(self.step, must_succeed=must_succeed)
        self.saver.finish()
        if self.monitor and row:
            self.monitor.scored_samples(self.step, row)
        self._save_if_best()

    def _save_if_best(self) -> None:
        is_best = self.world.from_main(self.world.is_main and self.folder.best_step(self.step) == self.step)
        if is_best and self.step != self.saver.saved_step:
            self._save(and_go_on=True)

    def _sample(self, *, must_succeed: bool) -> None:
        # Of two experts, the one that reaches a step second makes its videos, with both.
        if not self.data.validation or (self.turn and self.step > self.turn.partner_step):
            return
        if self.world.is_main:
            remake_if_moved(self.folder, self.data)
        with self.optimization.averaged():
            self.validator.run(self.step, must_succeed=must_succeed)
        if self.monitor and all(file.exists() for file in self.validator.files(self.step)):
            self.monitor.sampled(self.step, self.validator.files(self.step))

    def _stop_if_asked(self) -> None:
        if cause := next(filter(None, self.world.gather(self.stop.cause)), None):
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

    @phase("Writing the result")
    def _finish(self) -> None:
        if self.world.is_main:
            last = Checkpoint.open(self.folder.checkpoint_path(self.step))
            base = self.identity["model"]["transformer"]
            model = TrainedModel(self.data.last_recipe, self.data.family, last.trained(), last.step, base_digest=base)
            write_final(model, self.folder.final)
            self.folder.drop_earlier_final()
        self.world.wait()
        logger.info("Finished at step %d. The model is in %s.", self.step, self.folder.final)
