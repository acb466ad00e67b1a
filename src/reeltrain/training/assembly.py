"""Building the model and its optimizer, and putting a checkpoint into them."""

import logging
from dataclasses import dataclass

import torch
from torch import nn

from reeltrain.errors import ReeltrainError
from reeltrain.families.denoiser import Denoiser
from reeltrain.model.blocks import set_recomputation, wrap_blocks
from reeltrain.model.names import trained_weights
from reeltrain.model.precision import DTYPES
from reeltrain.optim.optimization import Optimization
from reeltrain.optim.schedule import batch_lr_scale
from reeltrain.parallel.devices import device_name
from reeltrain.parallel.world import World
from reeltrain.parallel.wrapping import assign, replicate, shard
from reeltrain.planning.choice import require_possible
from reeltrain.planning.memory import MemoryPlan
from reeltrain.planning.sizes import Flops, WeightSizes
from reeltrain.recipe.checks import idle_ranks
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.wiring import kind_of_run
from reeltrain.runs.checkpoint import Checkpoint
from reeltrain.training.auto import Settings, tried
from reeltrain.training.data import TrainingData
from reeltrain.weights.reading import Weights

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Skeleton:
    """A denoiser with nothing loaded yet. Making one finds the mistakes that only the network can show."""

    denoiser: Denoiser
    weights: Weights
    weight_sizes: WeightSizes

    @classmethod
    def build(
        cls, prepared: TrainingData, dtype: torch.dtype, start: Checkpoint | None, *, resuming: bool
    ) -> "Skeleton":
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
        weight_sizes = WeightSizes.of(denoiser)
        require_possible(recipe, weight_sizes)
        return cls(denoiser, weights, weight_sizes)


@dataclass(frozen=True)
class Assembly:
    denoiser: Denoiser
    model: nn.Module
    """The denoiser as training calls it, so that gradients are averaged over ranks."""
    optimization: Optimization
    weight_sizes: WeightSizes
    memory_plan: MemoryPlan
    work: Flops


def assemble(prepared: TrainingData, skeleton: Skeleton, settings: Settings, world: World, steps_left: int) -> Assembly:
    recipe, denoiser, weight_sizes = prepared.recipe, skeleton.denoiser, skeleton.weight_sizes
    if note := idle_ranks(recipe, world.size):
        logger.warning("%s", note)
    memory_plan, work = settings.memory_plan(weight_sizes)
    compiled = settings.compile(work, steps_left)
    wrap_blocks(denoiser.transformer, denoiser.blocks, compiled=compiled)
    blocks = denoiser.blocks
    set_recomputation(blocks, memory_plan.recompute, memory_plan.recompute_blocks)
    if recipe.parallel.sharded:
        shard(denoiser, blocks, recipe.parallel, world, denoiser.dtype)
    on_host = recipe.parallel.offload_optimizer
    denoiser.materialise(skeleton.weights, world.device, swapped=memory_plan.swap_blocks, weights_on_host=on_host)

    weights = trained_weights(denoiser)
    in_blocks = {id(weight) for block in blocks for weight in block.parameters()}
    optimization = Optimization(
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
        memory_plan = settings.settle(tried(memory_plan, denoiser, weight_sizes, prepared, world))
    logger.info(
        "Training %s weights (%s) on %d x %s: %s, %s, %s.",
        f"{weight_sizes.trained_values:,}",
        kind_of_run(recipe, prepared.family),
        world.size,
        device_name(world.device),
        next(name for name, dtype in DTYPES.items() if dtype == denoiser.dtype),
        "compiled" if compiled else "eager",
        memory_plan,
    )
    return Assembly(denoiser, replicate(denoiser, world), optimization, weight_sizes, memory_plan, work)


def restore(optimization: Optimization, checkpoint: Checkpoint, *, with_optimizer: bool) -> None:
    """The weights themselves came with the skeleton."""
    average = checkpoint.group("ema")
    for name in optimization.average.keys() & average.keys():
        assign(optimization.average[name], average[name])
    if with_optimizer:
        state = checkpoint.index["state"]
        optimization.load_state(checkpoint.group("optimizer"), state["optimizer"])
        optimization.loss_scale.scale, optimization.loss_scale.good_steps = state["loss_scale"]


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
