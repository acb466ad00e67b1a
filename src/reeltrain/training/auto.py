"""Resolving the `auto` settings: once, stored with each checkpoint, and reused on the same hardware.

Ranks must agree, so each choice is the main rank's.
"""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import psutil
import torch

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.core.progress import size_text
from reeltrain.core.status import phase
from reeltrain.data.cache.config import default_folder
from reeltrain.model import kernels
from reeltrain.model.precision import DTYPES
from reeltrain.model.quantised import require_kernel
from reeltrain.parallel.devices import best_precision, device_name, free_host_memory
from reeltrain.parallel.world import World
from reeltrain.planning.choice import choose_if_roomy, fallbacks, has_own_memory, require_possible, usable
from reeltrain.planning.encoders import LEAST_BETWEEN_STEPS, needs_tiling, room_between_steps
from reeltrain.planning.gpus import Target, own_host_memory, peak_flops
from reeltrain.planning.graphs import asked_tokens
from reeltrain.planning.memory import MemoryPlan
from reeltrain.planning.plan import Data, Plan, plan_step
from reeltrain.planning.remedies import on_same_devices
from reeltrain.planning.timing import compiling_pays
from reeltrain.planning.tracing import Flops, WeightSizes, meta_method
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.stages import clips_per_step
from reeltrain.runs.checkpoint import Checkpoint
from reeltrain.training.data import TrainingData, memory_budget

logger = logging.getLogger(__name__)

_MEMORY_KEYS = {"memory_gib", "recompute", "recompute_blocks", "swap_blocks", "micro_batch_tokens"}


@dataclass(frozen=True)
class AutoChoices:
    precision: str
    compile: bool
    attention: str
    memory_plan: MemoryPlan
    weight_sizes: WeightSizes
    flops: Flops
    traced: bool
    """Whether VRAM is tight enough for a trace, and a trial before step 1."""
    fallbacks: Callable[[], list[MemoryPlan]] = list
    """Returns this rank's ever leaner settings. That takes another trace, which most runs never need."""
    step_bytes: float = 0
    """The VRAM that a step's gradients and activations take, and that is free between steps."""
    graph_tokens: int = 0
    """Micro-batches of up to this many tokens are replayed as CUDA graphs."""

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def record(self, data: TrainingData, world: World) -> dict[str, Any]:
        recipe = data.recipe
        asked = {
            "precision": recipe.train.precision,
            "vae_tiling": recipe.model.vae_tiling,
            "compile": recipe.train.compile,
            "attention": recipe.train.attention,
        }
        taken = {"precision": self.precision, "vae_tiling": data.family.autoencoder.tiling, "compile": self.compile}
        taken["attention"] = self.attention
        chosen = {name: taken[name] for name, value in asked.items() if value == "auto"}
        memory = {"for": _memory_plan_key(data, self.dtype), "strategy": self.memory_plan._asdict()}
        return {"hardware": _hardware(recipe, world), "chosen": chosen | {"memory": memory}}


@phase("Choosing memory settings")
def choose_auto(data: TrainingData, world: World, resumed: Checkpoint | None) -> AutoChoices:
    recipe, family, device = data.recipe, data.family, world.device
    if recipe.train.attention in ("efficient", "cudnn") and device.type != "cuda":
        raise ReeltrainError(f"train.attention={recipe.train.attention} needs a CUDA device. Use auto or math.")
    with kernels.attention_backend(recipe.train.attention, device):  # it may need a package
        pass
    if recipe.train.matmul != "auto":
        require_kernel(recipe.train.matmul, device)
    earlier = _stored_choices(resumed.index["run"]["settings"] if resumed else {}, recipe, world)
    precision = _agreed(recipe.train.precision, earlier.get("precision", best_precision(device)), world)
    dtype, memory = DTYPES[precision], memory_budget(recipe, world)
    method = meta_method(recipe, family, dtype, resumed.group("weights") if resumed else None)
    sizes = WeightSizes.of(method.denoiser, method)
    require_possible(recipe, sizes, device.type)

    stored = earlier.get("memory", {})
    kept = MemoryPlan(**stored["strategy"]) if stored.get("for") == _memory_plan_key(data, dtype) else None
    roomy = choose_if_roomy(recipe, sizes, data.geometry.tokens(data.largest), memory, device.type)
    graph_tokens = asked_tokens(recipe, family) or 0

    def should_compile(flops: Flops) -> bool:
        done, last = resumed.step if resumed else 0, data.last_step
        work = flops.of(data.geometry, clips_per_step(data.stages, done, last)) * (last - done) / world.size
        pays_off = compiling_pays(work, peak_flops(device, dtype), device.type)
        return _agreed(recipe.train.compile, earlier.get("compile", pays_off), world) and _can_compile(device)

    if roomy:
        flops, head_size = sizes.rough_flops(), 0
        choices = AutoChoices(precision, should_compile(flops), "auto", kept or roomy, sizes, flops, traced=False)
    else:
        host = min(world.gather(own_host_memory(recipe) / world.ranks_on_host)) * world.ranks_on_host
        target = Target.of(device, world.size, memory, host, world.ranks_on_host)
        plan = plan_step(recipe, family, target, Data.of(recipe, data.stages), method)
        flops, head_size = plan.estimator.trace.flops, plan.estimator.trace.blocks[0].head_size
        plan = plan.with_best_settings(compiles := should_compile(flops))
        if kept and replace(plan, memory_plan=kept).needed_in_training <= usable(plan.host_memory):
            plan = replace(plan, memory_plan=kept)
        _require_host_memory(plan, data, world)
        _warn_if_tight(plan)
        graph_tokens = 0 if torch.version.hip and not graph_tokens else plan.graph_tokens
        leaner = partial(fallbacks, plan.estimator, plan.memory_plan, plan.room, device.type)
        spare = sum(plan.estimator.pass_peak(plan.memory_plan).values()) * has_own_memory(device.type)
        choices = AutoChoices(precision, compiles, "auto", plan.memory_plan, sizes, flops, True, leaner, spare)

    kernel = earlier.get("attention", "auto")  # a run that began with torch's choice keeps it
    if recipe.train.attention == "auto" and world.is_main and (not earlier or kernel != "auto"):
        kernel = _fastest_kernel(kernel, device, dtype, flops.tokens, head_size)
    kernel = _agreed(recipe.train.attention, kernel, world)
    memory_plan, graph_tokens = world.from_main([choices.memory_plan, graph_tokens])
    return replace(choices, attention=kernel, memory_plan=MemoryPlan(*memory_plan), graph_tokens=graph_tokens)


def _fastest_kernel(stored: str, device: torch.device, dtype: torch.dtype, tokens: int, head_size: int) -> str:
    """A resumed run keeps its `stored` kernel, unless that no longer runs or is far slower than another."""
    if not (head_size and tokens >= kernels.FEWEST_TIMED_TOKENS and device.type == "cuda"):
        return "auto"
    usual = kernels.usual_kernel(device) if stored == "auto" else stored
    try:
        seconds = kernels.time_kernels(device, dtype, tokens, head_size)
    except torch.OutOfMemoryError:
        logger.warning("The device is too full to time the attention kernels. This run takes %s.", usual)
        return usual
    finally:
        torch.cuda.empty_cache()
    chosen = kernels.fastest(seconds, usual, is_in_use=stored != "auto")
    if chosen != stored:
        times = ", ".join(f"{name} {1000 * min(each):.1f} ms" for name, each in seconds.items())
        instead = f", in place of {stored}" * (stored != "auto")
        logger.info("Attention kernels: %s. This run takes %s%s.", times or "none was timed", chosen, instead)
    return chosen


def with_chosen_tiling(data: TrainingData, world: World, resumed: Checkpoint | None) -> TrainingData:
    """Settle `model.vae_tiling=auto`. A resumed run keeps its choice if that fits."""
    recipe, stored = data.recipe, resumed.index["run"]["settings"] if resumed else {}
    if recipe.model.vae_tiling != "auto":
        return data
    if latents := next(filter(None, (stage.latents for stage in data.stages)), None):
        return data.with_tiling(latents.index.tiling)
    kept, memory = stored.get("chosen", {}).get("vae_tiling"), memory_budget(recipe, world)
    tiles = kept
    if world.is_main and kept is None:
        tiles = _only_tiles_are_cached(data) or _must_tile(data, memory, world.device)
    elif (
        world.is_main
        and not (kept or _stored_choices(stored, recipe, world))
        and _must_tile(data, memory, world.device)
    ):
        logger.warning("This run encoded its clips whole, which does not fit here. From now on it uses tiles.")
        tiles = True
    tiles = world.from_main(tiles)
    data.source.cache.reload_digests()
    return data.with_tiling(tiles)


def _only_tiles_are_cached(data: TrainingData) -> bool:
    if not (data.recipe.cache.latents and data.source.cache.folder.has("latents")):
        return False
    if found := not any(data.with_tiling(True).uncached_shapes()) and any(data.with_tiling(False).uncached_shapes()):
        logger.warning("Using the tiled latents that are cached. model.vae_tiling=false encodes the clips anew, whole.")
    return found


def _must_tile(data: TrainingData, memory: float, device: torch.device) -> bool:
    recipe, autoencoder = data.recipe, data.family.autoencoder
    if recipe.cache.latents:
        # A larger card may have encoded the clips that do not fit this one.
        missing = data.with_tiling(False).shapes_to_encode
        return needs_tiling(autoencoder, data.buckets, memory) and needs_tiling(autoencoder, missing(), memory)
    if not needs_tiling(autoencoder, data.buckets, LEAST_BETWEEN_STEPS * memory):
        return False
    precision = best_precision(device) if recipe.train.precision == "auto" else recipe.train.precision
    method = meta_method(recipe, data.family, DTYPES[precision])
    sizes = WeightSizes.of(method.denoiser, method)
    return needs_tiling(autoencoder, data.buckets, room_between_steps(recipe, sizes, memory))


def _agreed(asked: Any, automatic: Any, world: World) -> Any:
    return world.from_main(automatic) if asked == "auto" else asked


def _hardware(recipe: Recipe, world: World) -> list[Any]:
    return [device_name(world.device), world.size, recipe.parallel.shard, recipe.parallel.sequence]


def _stored_choices(stored: dict[str, Any], recipe: Recipe, world: World) -> dict[str, Any]:
    return stored.get("chosen", {}) if stored.get("hardware") == _hardware(recipe, world) else {}


def _memory_plan_key(data: TrainingData, dtype: torch.dtype) -> dict[str, Any]:
    train = data.recipe.train
    # Older checkpoints lack slice_tokens.
    asked = train.model_dump(include=_MEMORY_KEYS) | train.model_dump(include={"slice_tokens"}, exclude_defaults=True)
    return asked | {"largest": list(data.largest), "bytes_per_value": dtype.itemsize}


def _require_host_memory(plan: Plan, data: TrainingData, world: World) -> None:
    """Running out of RAM kills the process with no error, so refuse ahead of time."""
    limit = usable(plan.host_memory)
    # A warm cache needs no encoder. Whether it is this model's cannot be known before the download.
    is_warm = data.source.cache.stored or data.source.cache.folder.has("text")
    needed = plan.needed_in_training if is_warm else plan.host_peak
    if not any(world.gather(needed > limit)):
        return
    parts = ", ".join(f"{name} {size_text(size)}" for name, size in plan.host().items())
    ranks = f" for each of {plan.target.ranks_on_host} processes" * (plan.target.ranks_on_host > 1)
    options = [" ".join(remedy.changes) for remedy in on_same_devices(plan)]
    if options:
        remedy = "Each of these fits:\n  " + "\n  ".join(options)
    elif plan.needed_in_training <= limit:
        remedy = "Fill the cache first with `reeltrain cache`, in one process or on a larger machine."
    else:
        remedy = "Lower data.frames or data.resolution, or take a machine with more memory."
    raise ReeltrainError(
        f"This run needs {size_text(plan.host_peak)} of RAM, and can use {size_text(limit)} of the "
        f"{size_text(plan.host_memory)} here ({parts}{ranks}). {remedy}\n"
        "To try anyway, as with swap space, raise train.host_memory_gib."
    )


def _warn_if_tight(plan: Plan) -> None:
    if plan.estimator.trace.note:
        logger.warning("%s", plan.estimator.trace.note)
    if (needed := sum(plan.estimator.training(plan.memory_plan).values())) > usable(plan.memory):
        logger.warning(
            "This run is estimated to need %s of %s usable, which may be too much. `reeltrain plan` lists what fits.",
            size_text(needed),
            size_text(usable(plan.memory)),
        )
    free = free_host_memory() + psutil.Process().memory_info().rss * plan.target.ranks_on_host
    if plan.host_peak > free:
        logger.warning(
            "This run may need %s of RAM, and %s is free. Close other programs, or the system may kill it.",
            size_text(plan.host_peak),
            size_text(free),
        )


def _can_compile(device: torch.device) -> bool:
    """Tries torch.compile, which needs a C++ compiler or Triton, and their headers."""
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
