"""Sets up a `Run` from a recipe, in the order in which mistakes are cheapest to find."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.status import phase
from reeltrain.data.loader import Loader
from reeltrain.data.media.source import Source
from reeltrain.data.table import Items
from reeltrain.families.denoiser import build_denoiser
from reeltrain.families.family import Family
from reeltrain.families.loras import start_file, warn_of_lost_base
from reeltrain.methods.method import Method
from reeltrain.methods.optim.config import EmaConfig
from reeltrain.methods.optim.optimization import Optimization
from reeltrain.methods.optim.optimizers import block_matrices
from reeltrain.model.adapters.reading import LoraFile
from reeltrain.model.adapters.updates import Changes
from reeltrain.model.blocks import wrap_blocks
from reeltrain.model.kernels import attention_backend
from reeltrain.model.names import DEFAULT, trained_weights
from reeltrain.model.precision import tf32
from reeltrain.model.weights.reading import Weights
from reeltrain.parallel.devices import device_name
from reeltrain.parallel.world import ALONE, World
from reeltrain.parallel.wrapping import shard
from reeltrain.recipe.idle import distillation_note, idle_ranks
from reeltrain.recipe.post_training import method_notes
from reeltrain.recipe.resolve import resolve
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.stages import Stage
from reeltrain.recipe.wiring import build_method, kind_of_run, method_config
from reeltrain.results.export.fused import refuse_oversized_files
from reeltrain.runs.checkpoint import Checkpoint
from reeltrain.runs.folder import RunFolder
from reeltrain.sampling.rewards import Rewards
from reeltrain.training import resuming
from reeltrain.training.attention_gradient import SampledGradient, sampling_attention
from reeltrain.training.auto import AutoChoices, choose_auto, with_chosen_tiling
from reeltrain.training.checkpointing import restore
from reeltrain.training.data import TrainingData, read_data, report_data
from reeltrain.training.describing import describe_run, read_histories
from reeltrain.training.latents import with_latents_checked
from reeltrain.training.monitor import logging_to
from reeltrain.training.previews import preview_changes
from reeltrain.training.sharing import share_newest
from reeltrain.training.trials import fit_by_trial
from reeltrain.training.turns import Turn, check_half_pair

logger = logging.getLogger(__name__)

_CAPTIONS_AHEAD = 1024
"""For each rank: about a minute of a large text encoder, for an hour of training."""


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    world: World
    data: TrainingData
    choices: AutoChoices
    method: Method
    optimizers: dict[str, Optimization]
    """The optimizers, by network name."""
    first_step: int
    """The step of the checkpoint that it resumes from, or 0."""
    record: dict[str, Any]
    """What each checkpoint stores about the run."""
    preview_changes: Changes
    """What `validation.loras` do to the trained network."""
    sampled: SampledGradient | None
    rewards: Rewards | None

    def loader(self, stage: Stage) -> Loader:
        tokens, break_even = self.choices.memory_plan.micro_batch_tokens, self.choices.weight_sizes.attention_break_even
        lockstep = self.data.recipe.parallel.sharded
        return self.data.loader(tokens, self.world, stage, lockstep=lockstep, break_even=break_even)


def set_up(asked: Recipe, folder: RunFolder, world: World, held: ExitStack, turn: Turn) -> Run:
    """Every rank calls this. The folder's lock and torch's settings last until `held` closes."""
    # 1. The checkpoint. A new folder is made only once the recipe, the model and the data have proved usable.
    if world.is_main:
        folder.require_usable()
    share_newest(folder, asked.checkpoint.keep, world)
    if existed := world.from_main(folder.path.exists()):
        held.enter_context(_locked(folder, world))
    resumed = resuming.newest_checkpoint(folder, world)
    start, step = resumed or resuming.start_checkpoint(asked), resumed.step if resumed else 0

    # 2. The recipe, with the defaults that a resumed run started with.
    with phase("Reading the data"):
        settled = resuming.settled_defaults(resumed) if resumed else None
        resolved, family = resolve(
            resuming.with_autoencoder_of(start, resuming.with_commits_of(resumed, asked)), settled
        )
        if resumed:
            resuming.require_same_recipe(resumed, resolved, family, folder)
        if not resumed and (file := resolved.lora.init_from):
            warn_of_lost_base(LoraFile(start_file(file, family)), resolved.model.loras)
        if turn.is_first and (note := distillation_note(resolved, family)):
            logger.warning("%s", note)
        for note in () if resumed else method_notes(resolved, family, start):
            logger.warning("%s", note)
        rewards = Rewards(method_config(resolved), world.device) if resolved.method.kind == "nft" else None

        # 3. The data.
        histories = read_histories(folder, resumed, resolved) if resumed else []
        data, failures = read_data(resolved, family, world, histories, step), Counter[Source]()
        check_half_pair(asked, data)
        if not existed:
            held.enter_context(_locked(folder, world))
        while True:
            if resumed:
                resuming.extend_decay(data, resumed)
            if turn.is_first:
                report_data(data)

            # 4. Precision, compiling and memory settings, before any weights are downloaded.
            choices = choose_auto(data, world, resumed)
            data = with_latents_checked(with_chosen_tiling(data, world, resumed), world)

            # 5. The network on the meta device, and all that can fail before hours go into the cache.
            identity = resuming.identity_of(data, world, resumed, start)
            if resumed:
                resuming.require_same_run(resumed, data, identity, folder)
            method, weights = _build(data, choices.dtype, resumed, start)
            for_previews = preview_changes(data.preview_loras, method.denoiser)

            # 6. The cache. If a file does not decode, the data is read again without it.
            if not (choices.memory_plan.swap_blocks or data.recipe.parallel.offload_optimizer):
                data.captions_ahead = _CAPTIONS_AHEAD * world.size  # there is RAM for the text encoder between steps
            if data.fill_cache(world, failures):
                break
            data = read_data(resolved, family, world, histories, step)
    if world.is_main:
        describe_run(folder, data, resumed, identity)

    # 7. The weights and the optimizers.
    recipe = data.recipe
    held.enter_context(attention_backend(choices.attention, world.device))
    held.enter_context(tf32(recipe.train.tf32))
    with phase("Loading the model"):
        _load(method, weights, recipe, choices, world)
        del weights  # the adapters' first values, and any pickled checkpoint, are in memory
        optimizers = _build_optimizers(method, recipe, world)
        shares = resumed.index["run"].get("attention_shares") if resumed else None
        sampled = held.enter_context(sampling_attention(method, data, world, shares))
        if choices.traced and step < data.last_step:
            choices = fit_by_trial(choices, method, data, world)
        if start:
            restore(optimizers, start, with_optimizer=start is resumed or recipe.train.start_with_optimizer)
    record = {
        "given": resuming.given_keys(asked, resumed),
        "held_out": sorted({item.digest for item in data.dataset.held_out}),
        "identity": identity,
        "settings": choices.record(data, world),
    }
    run = Run(folder, world, data, choices, method, optimizers, step, record, for_previews, sampled, rewards)
    _announce(run)
    return run


@contextmanager
def _locked(folder: RunFolder, world: World) -> Iterator[None]:
    with folder.locked() if world.is_main else nullcontext():
        world.wait()
        with logging_to(folder.log_file(world.rank)):
            yield


def _build(
    data: TrainingData, dtype: torch.dtype, resumed: Checkpoint | None, start: Checkpoint | None
) -> tuple[Method, Weights]:
    """Returns the method on the meta device, and its lazy initial weights."""
    recipe, stored = data.recipe, resumed.trained(ema=False) if resumed else None
    denoiser = build_denoiser(data.family, dtype, recipe.lora, trains=recipe.train.weights, stored=stored)
    if not resumed:
        refuse_oversized_files(denoiser, recipe.lora)
    method = build_method(recipe, denoiser, data.losses)
    if recipe.parallel.sequence > 1 and (tapping := [name for name, loss in data.losses.items() if loss.taps]):
        raise ReeltrainError(
            f"losses.{tapping[0]} reads blocks' tokens, which parallel.sequence splits. Use parallel.shard instead."
        )
    weights = base = denoiser.initial_weights(recipe.train.seed)
    if start:
        resuming.require_same_weights(start, denoiser, recipe)
        weights = weights.overlaid(resuming.stored_weights(start, method))
    return method, method.with_copies(weights, base)


def _load(method: Method, weights: Weights, recipe: Recipe, choices: AutoChoices, world: World) -> None:
    memory_plan, networks = choices.memory_plan, method.denoisers
    for network in networks:
        wrap_blocks(network.transformer, network.blocks, compiled=choices.compile)
        memory_plan.apply(network.blocks)
    if recipe.parallel.sharded:
        blocks = [block for network in networks for block in network.blocks]
        exact = [weight for network in networks for weight in network.fp32_weights()]
        shard(method, blocks, recipe.parallel, world, choices.dtype, exact)
    method.denoiser.materialise(
        weights,
        world.device,
        swapped=memory_plan.swap_blocks,
        weights_on_host=recipe.parallel.offload_optimizer,
        root=method,
        matmul=recipe.train.matmul,
    )


def _build_optimizers(method: Method, recipe: Recipe, world: World) -> dict[str, Optimization]:
    blocks = [block for network in method.denoisers for block in network.blocks]
    return {
        name: Optimization(
            weights,
            block_matrices(weights, blocks),
            recipe.optimizer.model_copy(update={"lr": recipe.optimizer.lr * method.lr_scale(name)}),
            recipe.ema if name == DEFAULT else EmaConfig(),
            scale_loss=method.denoiser.dtype == torch.float16,
            keep_gradients=recipe.parallel.replicates(world.size),
        )
        for name, weights in method.optimizers().items()
    }


def _announce(run: Run) -> None:
    recipe, world, choices = run.data.recipe, run.world, run.choices
    if note := idle_ranks(recipe, world.size):
        logger.warning("%s", note)
    logger.info(
        "Training %s weights (%s) on %d x %s: %s, %s, %s.",
        f"{sum(weight.numel() for weight in trained_weights(run.method).values()):,}",
        kind_of_run(recipe, run.data.family),
        world.size,
        device_name(world.device),
        choices.precision,
        "to be compiled" if choices.compile else "eager",
        choices.memory_plan,
    )


def load_data(
    recipe: Recipe, family: Family, world: World = ALONE, *, reports: bool = False, held_out_only: bool = False
) -> TrainingData:
    """Read the data and fill the cache without a run, as steps 3 and 6 of `set_up` do."""
    failures = Counter[Source]()
    while True:
        data = with_latents_checked(with_chosen_tiling(read_data(recipe, family, world), world, None), world)
        if reports:
            report_data(data)
        if held_out_only:
            dataset = data.dataset
            data.stages[-1].dataset = replace(dataset, items=Items(), held_out=dataset.held_out or dataset.items)
        if data.fill_cache(world, failures):
            return data
