"""Resolving the `auto` settings: once, stored with each checkpoint, and reused on the same hardware.

Ranks must agree, so each choice is the main rank's.
"""

import gc
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from reeltrain.api.example import Example
from reeltrain.api.geometry import Shape
from reeltrain.cache.config import default_folder
from reeltrain.data.loader import Loader
from reeltrain.errors import ReeltrainError, first_line
from reeltrain.families.family import Family
from reeltrain.losses.step import TrainStep
from reeltrain.model.blocks import set_recomputation
from reeltrain.model.precision import DTYPES
from reeltrain.parallel.devices import best_precision, device_memory, device_name
from reeltrain.parallel.world import World
from reeltrain.planning.choice import GIB, choose, choose_if_roomy, fits, memory_plans, require_possible
from reeltrain.planning.encoders import resident_bytes, tiles_in_training
from reeltrain.planning.gpus import peak_flops
from reeltrain.planning.memory import Estimator, MemoryPlan, optimizer_bytes
from reeltrain.planning.sizes import Flops, WeightSizes
from reeltrain.planning.tracing import outline, trace
from reeltrain.progress import size_text
from reeltrain.recipe.schema import Recipe
from reeltrain.rng import Slot
from reeltrain.runs.checkpoint import Checkpoint

if TYPE_CHECKING:
    from reeltrain.training.data import TrainingData

logger = logging.getLogger(__name__)

# Compiling takes a minute or two and saves a tenth or more, so it repays itself after about this long at peak speed.
_COMPILE_FROM_SECONDS = 10 * 60
_MEMORY_KEYS = {"memory_gib", "recompute", "recompute_blocks", "swap_blocks", "micro_batch_tokens"}


@dataclass(frozen=True)
class AutoChoices:
    precision: str
    vae_tiling: bool
    compile: bool
    memory_plan: MemoryPlan
    weight_sizes: WeightSizes
    flops: Flops
    traced: bool
    """Whether memory was worth working out, and so is worth trying out too."""

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def record(self, data: "TrainingData", world: World) -> dict[str, Any]:
        """As a checkpoint stores them."""
        recipe = data.recipe
        asked = {
            "precision": recipe.train.precision,
            "vae_tiling": recipe.model.vae_tiling,
            "compile": recipe.train.compile,
        }
        chosen = {name: getattr(self, name) for name, value in asked.items() if value == "auto"}
        memory = {"for": _memory_question(data, self.dtype), "strategy": self.memory_plan._asdict()}
        return {"hardware": _hardware(recipe, world), "chosen": chosen | {"memory": memory}}


def choose_auto(data: "TrainingData", world: World, resumed: Checkpoint | None) -> AutoChoices:
    """It needs no weights, and finds the mistakes that only the network's outline can show."""
    recipe, family, device = data.recipe, data.family, world.device
    if recipe.train.attention in ("efficient", "cudnn") and device.type != "cuda":
        raise ReeltrainError(f"train.attention={recipe.train.attention} needs a CUDA device. Use auto or math.")
    earlier = _earlier(resumed.index["run"]["settings"] if resumed else {}, recipe, world)
    precision = _agreed(recipe.train.precision, earlier.get("precision", best_precision(device)), world)
    dtype, memory = DTYPES[precision], _budget(recipe, world)
    step = outline(recipe, family, dtype, resumed.group("weights") if resumed else None)
    sizes = WeightSizes.of(step.denoiser, step)
    require_possible(recipe, sizes)

    flops = sizes.rough_flops()
    memory_plan = choose_if_roomy(recipe, sizes, data.geometry.tokens(data.largest), memory, device.type)
    traced = memory_plan is None
    if memory_plan is None:
        estimator = Estimator(
            recipe,
            sizes,
            trace(recipe, family, step, data.largest, device.type),
            world.size,
            resident_bytes(recipe, family),
        )
        memory_plan, flops = choose(estimator, memory, device.type), estimator.trace.flops
        _warn_of_doubts(estimator, memory_plan, memory)
    stored = earlier.get("memory", {})
    fields = stored["strategy"] if stored.get("for") == _memory_question(data, dtype) else memory_plan._asdict()

    steps_left = data.last_step - (resumed.step if resumed else 0)
    work = flops.mean(data.geometry, data.buckets) * data.order.batch_size * steps_left / world.size
    repays = work / peak_flops(device, dtype) > _COMPILE_FROM_SECONDS and device.type != "mps"
    compiles = _agreed(recipe.train.compile, earlier.get("compile", repays), world) and _can_compile(device)
    memory_plan = MemoryPlan(**world.from_main(fields))
    return AutoChoices(precision, family.autoencoder.tiling, compiles, memory_plan, sizes, flops, traced)


def choose_tiling(
    recipe: Recipe, family: Family, shapes: Iterable[Shape], world: World, stored: dict[str, Any]
) -> bool:
    """It comes before the others, since the cache's keys depend on it."""
    needed = tiles_in_training(recipe, family.autoencoder, shapes, _budget(recipe, world))
    return _agreed(recipe.model.vae_tiling, _earlier(stored, recipe, world).get("vae_tiling", needed), world)


def _agreed(asked: Any, automatic: Any, world: World) -> Any:
    return world.from_main(automatic) if asked == "auto" else asked


def _hardware(recipe: Recipe, world: World) -> list[Any]:
    return [device_name(world.device), world.size, recipe.parallel.shard, recipe.parallel.sequence]


def _earlier(stored: dict[str, Any], recipe: Recipe, world: World) -> dict[str, Any]:
    return stored.get("chosen", {}) if stored.get("hardware") == _hardware(recipe, world) else {}


def _budget(recipe: Recipe, world: World) -> float:
    free = min(world.gather(device_memory(world.device, world.ranks_on_host)))
    return recipe.train.memory_gib * GIB if recipe.train.memory_gib else free


def _memory_question(data: "TrainingData", dtype: torch.dtype) -> dict[str, Any]:
    asked = data.recipe.train.model_dump(include=_MEMORY_KEYS)
    return asked | {"largest": list(data.largest), "bytes_per_value": dtype.itemsize}


def _warn_of_doubts(estimator: Estimator, memory_plan: MemoryPlan, memory: float) -> None:
    if estimator.trace.note:
        logger.warning("%s", estimator.trace.note)
    if not fits(estimator, memory_plan, memory):
        logger.warning(
            "This run is estimated to need %s of %s, which may be too much. `reeltrain plan` lists what fits.",
            size_text(sum(estimator.training(memory_plan).values())),
            size_text(memory),
        )


def _can_compile(device: torch.device) -> bool:
    """Trying is the only reliable test: it takes a C++ compiler, or Triton, and their headers."""
    # torch's own default is a temporary folder, which it puts into the variable as soon as anything asks for it.
    # Compiled code is run, so it goes to this user's folder and never to a `cache.dir` that others may write to.
    if "torchinductor_" in os.environ.get("TORCHINDUCTOR_CACHE_DIR", "torchinductor_"):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(default_folder().absolute() / "compiled")
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except RuntimeError as error:
        cause = first_line(getattr(error, "inner_exception", error))
        logger.warning("Running eagerly, since torch.compile has no working compiler here (%s).", cause)
        return False
    return True


def fit_by_trial(choices: AutoChoices, step: TrainStep, data: "TrainingData", world: World) -> AutoChoices:
    """Run the largest clip and the fullest micro-batch once, so that the run cannot run out of memory hours in.

    If they do not fit, leaner settings are tried. It leaves no trace in the run.
    """
    options = [choices.memory_plan, *_fallbacks(choices, data, world)]
    # Ranks that depend on each other in a pass cannot agree to start it again.
    if data.recipe.parallel.sharded or world.sequence > 1:
        del options[1:]
    for option in options:
        set_recomputation(step.denoiser.blocks, option.recompute, option.recompute_blocks)
        try:
            _rehearse(option, step, choices.weight_sizes, data, world)
            failed = False
        except torch.OutOfMemoryError:
            if option is options[-1]:
                raise
            failed = True
        step.zero_grad()
        if not any(world.gather(failed)):
            break
        logger.warning("The device ran out of memory with %s. Trying leaner settings.", option)
        gc.collect()
    if world.device.type == "cuda":
        torch.cuda.empty_cache()  # NCCL and cuDNN cannot take what the allocator holds back
    return replace(choices, memory_plan=option)


def _fallbacks(choices: AutoChoices, data: "TrainingData", world: World) -> Iterator[MemoryPlan]:
    """Each kind of recomputation at its fullest. Swapping is settled when the weights load."""
    chosen, tokens = choices.memory_plan, data.geometry.tokens(data.largest)
    allowed = memory_plans(data.recipe, choices.weight_sizes, tokens, world.device.type)
    fullest = {option.recompute: option._replace(swap_blocks=chosen.swap_blocks) for option in allowed}
    kinds = list(fullest)
    leaner = (fullest[kind] for kind in kinds[kinds.index(chosen.recompute) :])
    return (option for option in leaner if option != chosen)


def _rehearse(memory_plan: MemoryPlan, step: TrainStep, sizes: WeightSizes, data: "TrainingData", world: World) -> None:
    recipe, tokens = data.recipe, data.geometry.tokens
    loader = data.loader(memory_plan.micro_batch_tokens, World(world.device))
    samples = -(-recipe.train.batch_size // world.data_ranks)
    # The optimizer makes its state at the first update, and DDP its buckets after this.
    missing = optimizer_bytes(recipe, sizes) * (not recipe.parallel.offload_optimizer) // recipe.parallel.shard
    missing += 4 * sizes.trained_values * recipe.parallel.replicates(world.size)
    ballast = torch.empty(missing, dtype=torch.uint8, device=world.device)
    # Many small clips bring more text into a pass than one large one.
    shapes = [data.largest, min(data.buckets, key=tokens)][: 2 if samples > 1 else 1]
    for shape in shapes:
        count = min(max(memory_plan.micro_batch_tokens // tokens(shape), 1), samples)
        slots = [Slot(0, 0, index, count) for index in range(count)]
        example = _example(loader, shape)
        if recipe.lora.text_encoder:
            captions = (caption for item in loader.dataset.items for caption in item.captions)
            example = replace(example, captions=(max(captions, key=len),))
        for micro in loader.begin([example] * count, slots)():
            batch, draw, _ = micro.placed(world)
            torch.stack(list(step(batch, draw).values())).sum().backward()
    del ballast


def _example(loader: Loader, shape: Shape) -> Example:
    dataset = loader.dataset
    cuts = ((item, n) for item in dataset.items for n in range(loader.variants or dataset.clip_sampler.useful_variants))
    return dataset.example(*next(cut for cut in cuts if dataset.clip_sampler.shape(*cut) == shape))
