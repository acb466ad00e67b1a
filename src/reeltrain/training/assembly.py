"""Building the model and its optimizer, and putting a checkpoint into them."""

import logging
from dataclasses import dataclass

import torch
from torch import nn

from reeltrain.errors import ReeltrainError
from reeltrain.families.denoiser import Denoiser
from reeltrain.nn.blocks import wrap_blocks
from reeltrain.nn.names import trained_weights
from reeltrain.nn.precision import DTYPES
from reeltrain.optim.schedule import batch_lr_scale
from reeltrain.optim.updater import Updater
from reeltrain.parallel.devices import device_name
from reeltrain.parallel.shards import assign
from reeltrain.parallel.world import World
from reeltrain.parallel.wrapping import replicate, shard
from reeltrain.planning.memory import Footprint
from reeltrain.recipe.schema import Recipe
from reeltrain.runs.checkpoint import Checkpoint
from reeltrain.training.preparation import Prepared
from reeltrain.training.settings import Settings
from reeltrain.weights.reading import Weights

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Skeleton:
    """A denoiser with nothing loaded yet. Making one finds the mistakes that only the network can show."""

    denoiser: Denoiser
    weights: Weights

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
        return cls(denoiser, weights)


@dataclass(frozen=True)
class Assembly:
    denoiser: Denoiser
    model: nn.Module
    """The denoiser as training calls it, so that gradients are averaged over ranks."""
    updater: Updater
    footprint: Footprint
    micro_batch_tokens: int


def assemble(prepared: Prepared, skeleton: Skeleton, settings: Settings, world: World, steps_left: int) -> Assembly:
    recipe, denoiser = prepared.recipe, skeleton.denoiser
    footprint = Footprint.of(denoiser)
    recompute, compiled = settings.recompute(footprint), settings.compile(footprint, steps_left)
    tokens = settings.micro_batch_tokens(footprint, recompute)
    logger.info(
        "Training %s weights (%s) on %d x %s: %s, %s, %s, up to %s tokens a pass.",
        f"{footprint.trained_values:,}",
        f"a LoRA of rank {recipe.lora.rank}"
        if recipe.lora.rank
        else "fine-tuning"
        if prepared.family.has_weights
        else "from scratch",
        world.size,
        device_name(world.device),
        next(name for name, dtype in DTYPES.items() if dtype == denoiser.dtype),
        "compiled" if compiled else "eager",
        "blocks recomputed" if recompute else "nothing recomputed",
        f"{tokens:,}",
    )

    stacks = prepared.family.blocks(denoiser.transformer)
    wrap_blocks(stacks, recompute=recompute, compiled=compiled)
    blocks = [block for stack in stacks for block in stack]
    if recipe.parallel.sharded:
        shard(denoiser, blocks, recipe.parallel, world, denoiser.dtype)
    denoiser.materialise(skeleton.weights, world.device, weights_on_host=recipe.parallel.offload_optimizer)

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
    )
    return Assembly(denoiser, replicate(denoiser, world), updater, footprint, tokens)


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
