"""Choosing the fastest settings that fit the device and the host, and those to fall back on."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from reeltrain.errors import ReeltrainError
from reeltrain.planning.memory import Estimator, MemoryPlan, whole_state
from reeltrain.planning.sizes import WeightSizes
from reeltrain.recipe.schema import Recipe

GIB = 1 << 30

_USABLE_SHARE = 0.9  # the rest is for the allocator's gaps and the kernels' workspaces, or for the operating system
_SATURATING_CPU_TOKENS, _SATURATING_GPU_TOKENS = 8192, 65_536
_ROUGH_MARGIN = 4
_SWAPPING_TRIALS = 10


def usable(memory: float) -> float:
    return _USABLE_SHARE * memory


def has_own_memory(kind: str) -> bool:
    """Whether moving something to the host makes room on this kind of device."""
    return kind not in ("cpu", "mps")


class Room(NamedTuple):
    """The bytes that one rank's settings may fill."""

    device: float
    between_steps: float
    """On the device, beside what samples or encodes there."""
    host: float


def _device_bytes(estimator: Estimator, memory_plan: MemoryPlan) -> float:
    return sum(estimator.training(memory_plan).values())


def _host_bytes(estimator: Estimator, memory_plan: MemoryPlan) -> float:
    return sum(estimator.host(memory_plan).values())


def memory_plans(recipe: Recipe, weight_sizes: WeightSizes, tokens: int, kind: str) -> Iterator[MemoryPlan]:
    """Those that the recipe allows on this kind of device, from the fastest to the leanest.

    Swapping without offloading comes last: it is slower, but may take less host memory.
    """
    train, total = recipe.train, len(weight_sizes.blocks)
    offloads = has_own_memory(kind)
    # The last block's activations are needed straight away, so recomputing them would save nothing.
    most = total - 1 if train.recompute_blocks == "auto" else train.recompute_blocks
    ways: list[tuple[str, int]] = [(train.recompute, 0 if train.recompute == "none" else most)]
    if train.recompute == "auto":
        counts = range(total) if train.recompute_blocks == "auto" else [most]
        ways = [*(("keep_attention", count) for count in counts), ("all", most), *[("offload", most)] * offloads]
    swapped = 0 if train.swap_blocks == "auto" else train.swap_blocks
    budget = tokens if train.micro_batch_tokens == "auto" else train.micro_batch_tokens
    fastest_first = [MemoryPlan(way if count else "none", count, swapped, budget) for way, count in ways]
    yield from fastest_first
    if train.swap_blocks == "auto" and offloads and _has_frozen_blocks(weight_sizes) and not recipe.parallel.sharded:
        for leanest in reversed(fastest_first[-2:]):
            yield from (leanest._replace(swap_blocks=count) for count in range(3, total + 1))


def choose(estimator: Estimator, room: Room, kind: str) -> MemoryPlan:
    """If none fits, the one that takes the least of the host among those that fit the device, or else the leanest.

    Memory that is left over goes to larger micro-batches.
    """
    recipe, tokens = estimator.recipe, estimator.trace.flops.tokens
    options = list(memory_plans(recipe, estimator.weight_sizes, tokens, kind))
    leanest = max(options, key=_leanness)
    if min(_device_bytes(estimator, option) for option in (options[0], leanest)) > room.device:
        return leanest
    if sum(estimator.state(leanest).values()) > room.between_steps:  # no setting helps there
        room = room._replace(between_steps=math.inf)

    def fits_device(option: MemoryPlan) -> bool:
        is_roomy = sum(estimator.state(option).values()) <= room.between_steps
        return is_roomy and _device_bytes(estimator, option) <= room.device

    def fits(option: MemoryPlan) -> bool:
        return _host_bytes(estimator, option) <= room.host and fits_device(option)

    chosen = next(filter(fits, options), None)
    if chosen is None:
        return min(filter(fits_device, options), key=lambda option: _host_bytes(estimator, option), default=leanest)
    if recipe.train.micro_batch_tokens == "auto":
        for clips in range(min(saturating_tokens(kind) // tokens, estimator.samples_per_rank), 1, -1):
            if fits(larger := chosen._replace(micro_batch_tokens=clips * tokens)):
                return larger
    return chosen


def fallbacks(estimator: Estimator, chosen: MemoryPlan, room: Room, kind: str) -> list[MemoryPlan]:
    """To try in turn if `chosen` runs out of memory: each kind of recomputation at its fullest, then more swapping.

    Only those that the host can hold. A block that has been swapped stays so.
    """
    sizes = estimator.weight_sizes
    allowed = list(memory_plans(estimator.recipe, sizes, estimator.trace.flops.tokens, kind))
    fullest = {option.recompute: option._replace(swap_blocks=chosen.swap_blocks) for option in allowed}
    found = [chosen] + [
        option
        for option in fullest.values()
        if option != chosen and _leanness(option) >= _leanness(chosen) and _host_bytes(estimator, option) <= room.host
    ]
    held = [option for option in allowed if _host_bytes(estimator, option) <= room.host]
    most, stride = max((option.swap_blocks for option in held), default=0), -(-len(sizes.blocks) // _SWAPPING_TRIALS)
    for count in range(chosen.swap_blocks + 1, most + 1):
        option = next((option for option in held if option.swap_blocks == count), None)
        is_due = count == most or count >= found[-1].swap_blocks + stride
        if option and is_due and _device_bytes(estimator, option) < _device_bytes(estimator, found[-1]):
            found.append(option)
    return found[1:]


def _leanness(memory_plan: MemoryPlan) -> tuple[int, int, int]:
    way = ("none", "keep_attention", "all", "offload").index(memory_plan.recompute)
    return memory_plan.swap_blocks, way, memory_plan.recompute_blocks


def choose_if_roomy(
    recipe: Recipe, weight_sizes: WeightSizes, tokens: int, memory: float, kind: str
) -> MemoryPlan | None:
    """A small run on a CPU fits so clearly that it need not wait for a trace."""
    if kind != "cpu" or recipe.train.memory_gib:
        return None
    fastest = next(memory_plans(recipe, weight_sizes, max(tokens, _SATURATING_CPU_TOKENS), "cpu"))
    passes = 1 + len(recipe.losses.active)
    activations = passes * weight_sizes.rough_bytes_per_token * max(fastest.micro_batch_tokens, tokens)
    return fastest if _ROUGH_MARGIN * (sum(whole_state(recipe, weight_sizes).values()) + activations) < memory else None


def saturating_tokens(kind: str) -> int:
    return _SATURATING_CPU_TOKENS if kind == "cpu" else _SATURATING_GPU_TOKENS


def _has_frozen_blocks(weight_sizes: WeightSizes) -> bool:
    return any(block.quantisable_values for block in weight_sizes.blocks[:-1] or weight_sizes.blocks)


def require_possible(recipe: Recipe, weight_sizes: WeightSizes) -> None:
    train, total = recipe.train, len(weight_sizes.blocks)
    for key, count in (("recompute_blocks", train.recompute_blocks), ("swap_blocks", train.swap_blocks)):
        if count != "auto" and count > total:
            raise ReeltrainError(f"train.{key} is {count}, but the model has {total} blocks. Lower it.")
    if not _has_frozen_blocks(weight_sizes) and (recipe.model.quantize or train.swap_blocks not in ("auto", 0)):
        key = "model.quantize" if recipe.model.quantize else "train.swap_blocks"
        raise ReeltrainError(f"{key} is for frozen weights, and this run trains them all. Remove it, or train a LoRA.")
