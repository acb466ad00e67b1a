"""Choosing the fastest strategy that fits."""

from collections.abc import Iterator

from reeltrain.errors import ReeltrainError
from reeltrain.planning.memory import Estimator, MemoryPlan, whole_state
from reeltrain.planning.sizes import WeightSizes
from reeltrain.recipe.schema import Recipe

GIB = 1 << 30

_USABLE_SHARE = 0.9  # the rest is for the allocator's gaps and the kernels' workspaces
_SATURATING_CPU_TOKENS, _SATURATING_GPU_TOKENS = 8192, 65_536
_ROUGH_MARGIN = 4


def usable(memory: float) -> float:
    return _USABLE_SHARE * memory


def fits(estimator: Estimator, memory_plan: MemoryPlan, memory: float) -> bool:
    return sum(estimator.training(memory_plan).values()) <= usable(memory)


def memory_plans(recipe: Recipe, weight_sizes: WeightSizes, tokens: int, kind: str) -> Iterator[MemoryPlan]:
    """Those that the recipe allows on this kind of device, from the fastest to the leanest."""
    train, total = recipe.train, len(weight_sizes.blocks)
    has_own_memory = kind not in ("cpu", "mps")
    # The last block's activations are needed straight away, so recomputing them would save nothing.
    most = total - 1 if train.recompute_blocks == "auto" else train.recompute_blocks
    ways: list[tuple[str, int]] = [(train.recompute, 0 if train.recompute == "none" else most)]
    if train.recompute == "auto":
        counts = range(total) if train.recompute_blocks == "auto" else [most]
        ways = [*(("keep_attention", count) for count in counts), ("all", most), *[("offload", most)] * has_own_memory]
    swapped = 0 if train.swap_blocks == "auto" else train.swap_blocks
    budget = tokens if train.micro_batch_tokens == "auto" else train.micro_batch_tokens
    fastest_first = [MemoryPlan(way if count else "none", count, swapped, budget) for way, count in ways]
    yield from fastest_first
    if (
        train.swap_blocks == "auto"
        and has_own_memory
        and _has_frozen_blocks(weight_sizes)
        and not recipe.parallel.sharded
    ):
        yield from (fastest_first[-1]._replace(swap_blocks=count) for count in range(3, total + 1))


def choose(estimator: Estimator, memory: float, kind: str) -> MemoryPlan:
    """The leanest one if none fits. Memory that is left over goes to larger micro-batches."""
    recipe, tokens = estimator.recipe, estimator.trace.flops.tokens
    options = list(memory_plans(recipe, estimator.weight_sizes, tokens, kind))
    chosen = next((option for option in options if fits(estimator, option, memory)), options[-1])
    if recipe.train.micro_batch_tokens == "auto":
        for clips in range(min(_saturating_tokens(kind) // tokens, estimator.samples_per_rank), 1, -1):
            if fits(estimator, larger := chosen._replace(micro_batch_tokens=clips * tokens), memory):
                return larger
    return chosen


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


def _saturating_tokens(kind: str) -> int:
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
