"""Building the model and its optimizer, and putting a checkpoint into them."""

import logging
from dataclasses import dataclass

import torch
from torch import nn

from reeltrain.errors import ReeltrainError
from reeltrain.families.denoiser import Denoiser
from reeltrain.nn.blocks import set_recomputation, wrap_blocks
from reeltrain.nn.names import trained_weights
from reeltrain.nn.precision import DTYPES
from reeltrain.optim.schedule import batch_lr_scale
from reeltrain.optim.updater import Updater
from reeltrain.parallel.devices import device_name
from reeltrain.parallel.shards import assign
from reeltrain.parallel.world import World
from reeltrain.parallel.wrapping import replicate, shard
from reeltrain.planning.choice import require_possible
from reeltrain.planning.footprint import Footprint, Work
from reeltrain.planning.memory import Strategy
from reeltrain.recipe.checks import idle_ranks
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.wiring import kind_of_run
from reeltrain.runs.checkpoint import Checkpoint
from reeltrain.training.preparation import Prepared
from reeltrain.training.settings import Settings
from reeltrain.training.trial import tried
from reeltrain.weights.reading import Weights

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Skeleton:
    """A denoiser with nothing loaded yet. Making one finds the mistakes that only the network can show."""

    denoiser: Denoiser
    weights: Weights
    footprint: Footprint

    @classmethod
    def build(cls, prepared: Prepared, dtype: torch.dtype, start: Checkpoint | None, *, resuming: bool) -> "Skeleton":
        recipe = prepared.recipe
        denoiser = Denoiser(prepared.family, dtype, with_text_encoder=recipe.lora.text_encoder)
        weights = denoiser.base_weights(recipe.train.seed)
        stored = start.group("weights") if start else None
        if recipe.lora.rank:
            weights = weights.overlaid(denoiser.add_lora(recipe.lora, recipe.train.seed, stored if resuming else None))
        else:
            denoiser.train_only(recipe.train.weights)
        denoiser.set_storage()
        if start and stored:
            _require_same_weights(start, denoiser, recipe)
            weights = weights.overlaid(stored)
        footprint = Footprint.of(denoiser)
        require_possible(recipe, footprint)
        return cls(denoiser, weights, footprint)


@dataclass(frozen=True)
class Assembly:
    denoiser: Denoiser
    model: nn.Module
    """The denoiser as training calls it, so that gradients are averaged over ranks."""
    updater: Updater
    footprint: Footprint
    strategy: Strategy
    work: Work


def assemble(prepared: Prepared, skeleton: Skeleton, settings: Settings, world: World, steps_left: int) -> Assembly:
    recipe, denoiser, footprint = prepared.recipe, skeleton.denoiser, skeleton.footprint
    if note := idle_ranks(recipe, world.size):
        logger.warning("%s", note)
    strategy, work = settings.strategy(footprint)
    compiled = settings.compile(work, steps_left)
    wrap_blocks(denoiser.transformer, denoiser.blocks, compiled=compiled)
    blocks = denoiser.blocks
    set_recomputation(blocks, strategy.recompute, strategy.recompute_blocks)
    if recipe.parallel.sharded:
        shard(denoiser, blocks, recipe.parallel, world, denoiser.dtype)
    on_host = recipe.parallel.offload_optimizer
    denoiser.materialise(skeleton.weights, world.device, swapped=strategy.swap_blocks, weights_on_host=on_host)

    weights = trained_weights(denoiser)
    in_blocks = {id(weight) for block in blocks for weight in block.parameters()}
    updater = Updater(
        weights,
        {
            name
            for name, weight in weights.items()
            if id(weight) in in_blocks and weight.ndim == 2 and name.endswith("weight")
        },
        recipe.optimizer,
        recipe.ema,
        lr_scale=batch_lr_scale(recipe.optimizer, recipe.train.batch_size),
        scale_loss=denoiser.dtype == torch.float16,
        keep_gradients=recipe.parallel.replicates(world.size),
    )
    if settings.traced and steps_left:
        strategy = settings.settle(tried(strategy, denoiser, footprint, prepared, world))
    logger.info(
        "Training %s weights (%s) on %d x %s: %s, %s, %s.",
        f"{footprint.trained_values:,}",
        kind_of_run(recipe, prepared.family),
        world.size,
        device_name(world.device),
        next(name for name, dtype in DTYPES.items() if dtype == denoiser.dtype),
        "compiled" if compiled else "eager",
        strategy,
    )
    return Assembly(denoiser, replicate(denoiser, world), updater, footprint, strategy, work)


def restore(updater: Updater, checkpoint: Checkpoint, *, with_optimizer: bool) -> None:
    """The weights themselves came with the skeleton."""
    average = checkpoint.group("ema")
    for name in updater.average.keys() & average.keys():
        assign(updater.average[name], average[name])
    if with_optimizer:
        state = checkpoint.index["state"]
        updater.load_state(checkpoint.group("optimizer"), state["optimizer"])
        updater.loss_scale.scale, updater.loss_scale.good_steps = state["loss_scale"]


def _require_same_weights(start: Checkpoint, denoiser: Denoiser, recipe: Recipe) -> None:
    ours = {name: tuple(weight.shape) for name, weight in trained_weights(denoiser).items()}
    theirs, earlier = start.group("weights").shapes, start.index["recipe"]
    if ours != theirs:
        name = next(name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name))
        raise ReeltrainError(
            f"{start.path} trained other weights than this recipe: {name} is {theirs.get(name, 'absent')} there and "
            f"{ours.get(name, 'absent')} here. It has model.name={earlier['model']['name']} and "
            f"lora.rank={earlier['lora']['rank']}; use the same model and lora keys. To build on a finished run in "
            "another way, name its final/ folder as the model, or its LoRA file as lora.init_from."
        )
    if recipe.lora.rank and recipe.lora.alpha != earlier["lora"]["alpha"]:
        raise ReeltrainError(f"{start.path} was trained with lora.alpha={earlier['lora']['alpha']}. Use the same.")
    if recipe.train.start_with_optimizer and recipe.optimizer.name != earlier["optimizer"]["name"]:
        raise ReeltrainError(
            f"{start.path} holds the state of {earlier['optimizer']['name']}, not of {recipe.optimizer.name}. "
            "Use the same optimizer.name, or remove train.start_with_optimizer."
        )
