"""Choosing the fastest settings that fit the device and the host, and those to fall back on."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from reeltrain.core.errors import ReeltrainError
from reeltrain.planning.memory import Estimator, MemoryPlan, whole_state
from reeltrain.planning.tracing import WeightSizes
from reeltrain.recipe.schema import Recipe

GIB = 1 << 30

_USABLE_SHARE = 0.9  # the rest is for the allocator's gaps and the kernels' workspaces, or for the operating system
_SATURATING_CPU_TOKENS, _SATURATING_GPU_TOKENS = 8192, 65_536
_ROUGH_MARGIN = 4
_SLICES = 8  # with more, attention takes the most memory anyway
_FEWEST_CPU_SLICE_TOKENS, _FEWEST_GPU_SLICE_TOKENS = 512, 2048  # below these, starting the kernels takes too long
_KEEP_LEVELS = 10
_BUS_BYTES_PER_SECOND = 16e9  # PCIe 4.0, as if no copy overlapped with the computation
_FALLBACK_SHARE = 0.85


def usable(memory: float) -> float:
    return _USABLE_SHARE * memory


def has_own_memory(kind: str) -> bool:
    """Whether this kind of device has VRAM apart from the host's RAM."""
    return kind not in ("cpu", "mps")


class Room(NamedTuple):
    """One rank's memory budget, in bytes."""

    device: float
    between_steps: Callable[[MemoryPlan], float]
    """The device memory that validation and live encoding leave for the run's state."""
    host: float
    spare_host: float
    """The part of `host` that may go to speed alone."""
    speed: Callable[[], float]
    """FLOPs per second."""


def _device_bytes(estimator: Estimator, memory_plan: MemoryPlan) -> float:
    return sum(estimator.training(memory_plan).values())


def _host_bytes(estimator: Estimator, memory_plan: MemoryPlan) -> float:
    return sum(estimator.host(memory_plan).values())


def _why_no_slices(recipe: Recipe, sizes: WeightSizes, kind: str) -> str | None:
    if not sizes.can_slice:
        return "this model's blocks run only whole"
    if recipe.parallel.sequence > 1:
        return "parallel.sequence splits the tokens already"
    return "the math kernel would keep every attention matrix" * (kind == "mps" or recipe.train.attention == "math")


def _slice_sizes(recipe: Recipe, sizes: WeightSizes, tokens: int, kind: str) -> list[int]:
    """Returns the slice sizes to try, in tokens. 0 means whole blocks."""
    train = recipe.train
    if train.slice_tokens != "auto":
        return [train.slice_tokens]
    size = max(-(-tokens // _SLICES), _FEWEST_CPU_SLICE_TOKENS if kind == "cpu" else _FEWEST_GPU_SLICE_TOKENS)
    if train.recompute == "offload_attention":
        return [size]
    gains = size < tokens and train.recompute != "none" and not _why_no_slices(recipe, sizes, kind)
    return [0, size] if gains else [0]


def checkpointing_plans(recipe: Recipe, sizes: WeightSizes, tokens: int, kind: str) -> Iterator[MemoryPlan]:
    """Yields the gradient checkpointing settings that the recipe allows, from the fastest to the leanest."""
    train, total = recipe.train, len(sizes.blocks)
    swapped = 0 if train.swap_blocks == "auto" else train.swap_blocks
    budget = tokens if train.micro_batch_tokens == "auto" else train.micro_batch_tokens
    for size in _slice_sizes(recipe, sizes, tokens, kind):
        # A whole last block's activations are needed straight away, so recomputing them would save nothing.
        most = total - (not size) if train.recompute_blocks == "auto" else train.recompute_blocks
        modes: list[tuple[str, int, int]] = [(train.recompute, 0 if train.recompute == "none" else most, 0)]
        if train.recompute == "auto":
            counts = range(most if size or train.recompute_blocks != "auto" else 0, most + 1)
            some = range(0, most, -(-total // _KEEP_LEVELS))
            modes = [("keep_attention", count, 0) for count in counts]
            modes += [*(("keep_attention", most, count) for count in some[1:]), ("all", most, 0)]
            if has_own_memory(kind):
                modes += [*(("offload_attention", most, count) for count in some if size), ("offload", most, 0)]
        for mode, count, with_attention in modes:
            yield MemoryPlan(mode if count else "none", count, swapped, budget, size, with_attention)


def _swap_counts(estimator: Estimator, kind: str, least: int = 0) -> list[int]:
    """Returns the numbers of blocks to try swapping. Fewer than 3 save nothing, as 2 are on the device at a time."""
    recipe, sizes = estimator.recipe, estimator.weight_sizes
    if recipe.train.swap_blocks != "auto":
        return [recipe.train.swap_blocks]
    can_swap = has_own_memory(kind) and _has_frozen_blocks(sizes) and not recipe.parallel.sharded
    return [count for count in (0, *range(3, len(sizes.blocks) + 1 if can_swap else 0)) if count >= least]


def leanest(estimator: Estimator, kind: str) -> MemoryPlan:
    *_, last = checkpointing_plans(estimator.recipe, estimator.weight_sizes, estimator.trace.flops.tokens, kind)
    return last._replace(swap_blocks=_swap_counts(estimator, kind)[-1])


def _best(estimator: Estimator, room: Room, kind: str, least_swapped: int = 0) -> MemoryPlan | None:
    """Returns the fastest plan that fits the device and the spare host memory, or else the one with least host memory.

    Each checkpointing setting gets as few swapped blocks as it needs. None if nothing fits the device.
    """
    counts = _swap_counts(estimator, kind, least_swapped)
    options = list(checkpointing_plans(estimator.recipe, estimator.weight_sizes, estimator.trace.flops.tokens, kind))

    @cache
    def state(swapped: int) -> float:
        return sum(estimator.state(options[0]._replace(swap_blocks=swapped)).values())

    def cost(option: MemoryPlan) -> float:
        """Returns the extra time, in FLOPs."""
        copied = estimator.copied_bytes(option)
        return estimator.recomputed_flops(option) + (copied and copied / _BUS_BYTES_PER_SECOND * room.speed())

    def between_steps(option: MemoryPlan) -> float:
        """Returns the room for the state, which is no limit if not even the leanest plan meets it."""
        least = state(counts[-1])
        left = room.between_steps(option)
        return math.inf if least > left and least > room.between_steps(options[-1]) else left

    spare = max(room.spare_host, _host_bytes(estimator, options[0]._replace(swap_blocks=counts[0])))
    best, least = None, (math.inf, math.inf)
    for candidate in sorted(options, key=cost):
        if least <= (spare, cost(candidate)):
            break
        limit = min(room.device - sum(estimator.pass_peak(candidate).values()), between_steps(candidate))
        if (swapped := next((count for count in counts if state(count) <= limit), None)) is not None:
            option = candidate._replace(swap_blocks=swapped)
            if (score := (max(_host_bytes(estimator, option), spare), cost(option))) < least:
                best, least = option, score
    return best


def choose(estimator: Estimator, room: Room, kind: str) -> MemoryPlan:
    """Returns the fastest plan that fits, with micro-batches as large as memory allows, or else the leanest."""
    chosen, tokens = _best(estimator, room, kind), estimator.trace.flops.tokens
    if chosen is None:
        return leanest(estimator, kind)
    if estimator.recipe.train.micro_batch_tokens == "auto" and not estimator.trace.alone:
        host = max(room.spare_host, _host_bytes(estimator, chosen))
        for clips in range(min(saturating_tokens(kind) // tokens, estimator.samples_per_rank), 1, -1):
            larger = chosen._replace(micro_batch_tokens=clips * tokens)
            if _host_bytes(estimator, larger) <= host and _device_bytes(estimator, larger) <= room.device:
                return larger
    return chosen


def fallbacks(estimator: Estimator, chosen: MemoryPlan, room: Room, kind: str) -> list[MemoryPlan]:
    """Returns ever leaner plans that the host can hold, to try after running out of VRAM. None swaps fewer blocks."""
    found, last = [chosen], leanest(estimator, kind)
    while (size := _device_bytes(estimator, found[-1])) > _device_bytes(estimator, last):
        smaller = (
            _best(estimator, room._replace(device=share * size), kind, found[-1].swap_blocks) or last
            for share in (_FALLBACK_SHARE, 0.95, 0.99)
        )
        if (option := next((one for one in smaller if _host_bytes(estimator, one) <= room.host), None)) is None:
            break
        found.append(option)
    return found[1:]


def choose_if_roomy(recipe: Recipe, sizes: WeightSizes, tokens: int, memory: float, kind: str) -> MemoryPlan | None:
    """Returns the fastest plan for a CPU run that is small enough to need no trace, or else None."""
    if kind != "cpu" or recipe.train.memory_gib:
        return None
    fastest = next(checkpointing_plans(recipe, sizes, max(tokens, _SATURATING_CPU_TOKENS), "cpu"))
    passes = 1 + len(recipe.losses.active) + (recipe.method.kind == "dpo")
    activations = passes * sizes.rough_bytes_per_token * max(fastest.micro_batch_tokens, tokens)
    return fastest if _ROUGH_MARGIN * (sum(whole_state(recipe, sizes).values()) + activations) < memory else None


def saturating_tokens(kind: str) -> int:
    return _SATURATING_CPU_TOKENS if kind == "cpu" else _SATURATING_GPU_TOKENS


def _has_frozen_blocks(sizes: WeightSizes) -> bool:
    return any(block.quantisable_values for block in sizes.blocks[:-1] or sizes.blocks)


def require_possible(recipe: Recipe, sizes: WeightSizes, kind: str) -> None:
    train, total = recipe.train, len(sizes.blocks)
    for key, count in (("recompute_blocks", train.recompute_blocks), ("swap_blocks", train.swap_blocks)):
        if count != "auto" and count > total:
            raise ReeltrainError(f"train.{key} is {count}, but the model has {total} blocks. Lower it.")
    for_frozen = {
        "model.quantize": recipe.model.quantize,
        "train.matmul": train.matmul != "auto",
        "train.swap_blocks": train.swap_blocks not in ("auto", 0),
    }
    if not _has_frozen_blocks(sizes) and (key := next(filter(for_frozen.get, for_frozen), "")):
        raise ReeltrainError(f"{key} is for frozen weights, and this run trains them all. Remove it, or train a LoRA.")
    asks_for_slices = train.slice_tokens not in ("auto", 0) or train.recompute == "offload_attention"
    if asks_for_slices and (reason := _why_no_slices(recipe, sizes, kind)):
        key = "train.recompute=offload_attention" if train.slice_tokens == "auto" else "train.slice_tokens"
        raise ReeltrainError(f"{key} needs slices, but {reason}. Remove it.")
