"""Resolving the `auto` settings: once, stored with each checkpoint, and reused on the same hardware."""

import gc
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from reeltrain.api.example import Example
from reeltrain.api.geometry import Shape
from reeltrain.cache.config import default_folder
from reeltrain.data.loader import Loader, Share
from reeltrain.errors import ReeltrainError, first_line
from reeltrain.families.denoiser import Denoiser
from reeltrain.model.blocks import set_recomputation
from reeltrain.model.precision import DTYPES
from reeltrain.parallel.devices import best_precision, device_memory, device_name
from reeltrain.parallel.world import World
from reeltrain.planning.choice import GIB, choose, choose_if_roomy, fits, memory_plans
from reeltrain.planning.encoders import resident_bytes, tiles_in_training
from reeltrain.planning.gpus import peak_flops
from reeltrain.planning.memory import Estimator, MemoryPlan, optimizer_bytes
from reeltrain.planning.sizes import Flops, WeightSizes
from reeltrain.planning.tracing import trace
from reeltrain.progress import size_text
from reeltrain.rng import Slot
from reeltrain.training.data import TrainingData
from reeltrain.training.loop import sample_losses

logger = logging.getLogger(__name__)


# Compiling takes a minute or two and saves a tenth or more, so it repays itself after about this long at peak speed.
_COMPILE_FROM_SECONDS = 10 * 60
_MEMORY_KEYS = {"memory_gib", "recompute", "recompute_blocks", "swap_blocks", "micro_batch_tokens"}


@dataclass
class Settings:
    """Ranks must agree, so each choice is the main rank's."""

    prepared: TrainingData
    world: World
    stored: dict[str, Any]
    traced: bool = False
    """Whether memory was worth working out, and so is worth trying out too."""

    def __post_init__(self) -> None:
        recipe, device = self.prepared.recipe, self.world.device
        if recipe.train.attention in ("efficient", "cudnn") and device.type != "cuda":
            raise ReeltrainError(f"train.attention={recipe.train.attention} needs a CUDA device. Use auto or math.")
        hardware = [device_name(device), self.world.size, recipe.parallel.shard, recipe.parallel.sequence]
        self._earlier = self.stored.get("chosen", {}) if self.stored.get("hardware") == hardware else {}
        self.record: dict[str, Any] = {"hardware": hardware, "chosen": {}}
        free = min(self.world.gather(device_memory(device, self.world.ranks_on_host)))
        self._memory = recipe.train.memory_gib * GIB if recipe.train.memory_gib else free

    @cached_property
    def dtype(self) -> torch.dtype:
        return DTYPES[
            self._choose("precision", self.prepared.recipe.train.precision, best_precision(self.world.device))
        ]

    def vae_tiling(self) -> bool:
        prepared = self.prepared
        needed = tiles_in_training(prepared.recipe, prepared.family.autoencoder, prepared.buckets, self._memory)
        return self._choose("vae_tiling", self.prepared.recipe.model.vae_tiling, needed)

    def memory_plan(self, weight_sizes: WeightSizes) -> tuple[MemoryPlan, Flops]:
        recipe, family, shape = self.prepared.recipe, self.prepared.family, self.prepared.largest
        kind, work = self.world.device.type, weight_sizes.rough_work()
        chosen = choose_if_roomy(recipe, weight_sizes, self.prepared.geometry.tokens(shape), self._memory, kind)
        if chosen is None:
            traced = trace(recipe, family, self.dtype, shape)
            estimator = Estimator(recipe, weight_sizes, traced, self.world.size, resident_bytes(recipe, family))
            chosen, work, self.traced = choose(estimator, self._memory, kind), traced.work, True
            if not fits(estimator, chosen, self._memory):
                logger.warning(
                    "This run is estimated to need %s of %s, which may be too much. `reeltrain plan` lists what fits.",
                    size_text(sum(estimator.training(chosen).values())),
                    size_text(self._memory),
                )
        earlier = self._earlier.get("memory", {})
        same = earlier.get("for") == self._memory_question
        return self.settle(MemoryPlan(**earlier["strategy"]) if same else chosen), work

    def settle(self, memory_plan: MemoryPlan) -> MemoryPlan:
        agreed = self.world.from_main(memory_plan._asdict())
        self.record["chosen"]["memory"] = {"for": self._memory_question, "strategy": agreed}
        return MemoryPlan(**agreed)

    def compile(self, work: Flops, steps_left: int) -> bool:
        prepared, device = self.prepared, self.world.device
        total = (
            work.mean(prepared.geometry, prepared.buckets) * prepared.order.batch_size * steps_left / self.world.size
        )
        repays = total / peak_flops(device, self.dtype) > _COMPILE_FROM_SECONDS and device.type != "mps"
        return self._choose("compile", prepared.recipe.train.compile, repays) and _can_compile(device)

    @property
    def _memory_question(self) -> dict[str, Any]:
        asked = self.prepared.recipe.train.model_dump(include=_MEMORY_KEYS)
        return asked | {"largest": list(self.prepared.largest), "bytes_per_value": self.dtype.itemsize}

    def _choose(self, name: str, asked: Any, automatic: Any) -> Any:
        if asked != "auto":
            return asked
        self.record["chosen"][name] = self.world.from_main(self._earlier.get(name, automatic))
        return self.record["chosen"][name]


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


def tried(
    memory_plan: MemoryPlan, denoiser: Denoiser, weight_sizes: WeightSizes, prepared: TrainingData, world: World
) -> MemoryPlan:
    """`strategy` if it fits, or else a leaner one that the recipe allows. It leaves no trace in the run."""
    recipe = prepared.recipe
    options = [memory_plan, *_fallbacks(memory_plan, weight_sizes, prepared, world)]
    # Ranks that depend on each other in a pass cannot agree to start it again.
    if recipe.parallel.sharded or world.sequence > 1:
        del options[1:]
    for option in options:
        set_recomputation(denoiser.blocks, option.recompute, option.recompute_blocks)
        try:
            _rehearse(option, denoiser, weight_sizes, prepared, world)
            failed = False
        except torch.OutOfMemoryError:
            if option is options[-1]:
                raise
            failed = True
        denoiser.zero_grad()
        if not any(world.gather(failed)):
            break
        logger.warning("The device ran out of memory with %s. Trying leaner settings.", option)
        gc.collect()
    if world.device.type == "cuda":
        torch.cuda.empty_cache()  # NCCL and cuDNN cannot take what the allocator holds back
    return option


def _fallbacks(
    memory_plan: MemoryPlan, weight_sizes: WeightSizes, prepared: TrainingData, world: World
) -> Iterator[MemoryPlan]:
    """Each kind of recomputation at its fullest. Swapping is settled when the weights load."""
    tokens = prepared.geometry.tokens(prepared.largest)
    allowed = memory_plans(prepared.recipe, weight_sizes, tokens, world.device.type)
    fullest = {option.recompute: option._replace(swap_blocks=memory_plan.swap_blocks) for option in allowed}
    kinds = list(fullest)
    leaner = (fullest[kind] for kind in kinds[kinds.index(memory_plan.recompute) :])
    return (option for option in leaner if option != memory_plan)


def _rehearse(
    memory_plan: MemoryPlan, denoiser: Denoiser, weight_sizes: WeightSizes, prepared: TrainingData, world: World
) -> None:
    recipe, tokens = prepared.recipe, prepared.geometry.tokens
    loader = replace(prepared.loader(memory_plan.micro_batch_tokens, world), share=Share())
    samples = -(-recipe.train.batch_size // world.data_ranks)
    # The optimizer makes its state at the first update, and DDP its buckets after this.
    missing = optimizer_bytes(recipe, weight_sizes) * (not recipe.parallel.offload_optimizer) // recipe.parallel.shard
    missing += 4 * weight_sizes.trained_values * recipe.parallel.replicates(world.size)
    ballast = torch.empty(missing, dtype=torch.uint8, device=world.device)
    # Many small clips bring more text into a pass than one large one.
    shapes = [prepared.largest, min(prepared.buckets, key=tokens)][: 2 if samples > 1 else 1]
    for shape in shapes:
        count = min(max(memory_plan.micro_batch_tokens // tokens(shape), 1), samples)
        slots = [Slot(0, 0, index, count) for index in range(count)]
        example = _example(loader, shape)
        if recipe.lora.text_encoder:
            captions = (caption for item in loader.dataset.items for caption in item.captions)
            example = replace(example, captions=(max(captions, key=len),))
        for micro in loader.begin([example] * count, slots)():
            sample_losses(denoiser, loader.objective, micro.placed(world)).sum().backward()
    del ballast


def _example(loader: Loader, shape: Shape) -> Example:
    dataset = loader.dataset
    cuts = ((item, n) for item in dataset.items for n in range(loader.variants or dataset.clip_sampler.useful_variants))
    return dataset.example(*next(cut for cut in cuts if dataset.clip_sampler.shape(*cut) == shape))
