"""Changes to a recipe that make it fit, or faster."""

import re
import sys
from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import NamedTuple

from reeltrain.methods.config import FROM_PROMPTS
from reeltrain.model.sampled.backward import ASSUMED_SHARE
from reeltrain.planning.choice import has_own_memory
from reeltrain.planning.plan import Plan
from reeltrain.recipe.wiring import frozen_format

_MOST_REMEDIES = 4
_MOST_DEVICES = 1024
_LOWEST_RANK = 8
_SLOW_TO_PLAN = ("lora.rank=", "train.precision=")
_WITH_FP8 = re.compile(r"\b([HB][12]00|L4|L40S?|Ada|RTX PRO|RTX [45]0[5-9]0)\b")
_LEAST_GAIN = 0.05  # of a step's time, for 8-bit products to be worth their rounding

Axis = list[dict[str, int]]
"""Mutually exclusive changes with their costs, which are higher if results change than if only time is lost."""


class Remedy(NamedTuple):
    changes: tuple[str, ...]
    plan: Plan


def remedies(plan: Plan) -> list[Remedy]:
    """Returns changes that fit, least intrusive first. If the plan fits only by swapping, they fit without."""
    if plan.fits and not plan.memory_plan.swap_blocks:
        return []
    return on_same_devices(plan) + list(_more_devices(plan))


def product_format_note(plan: Plan) -> str | None:
    """Recommends fp8 products where they pay, and warns of a `train.matmul` that does not."""
    recipe, name = plan.recipe, plan.target.name
    if plan.target.kind != "cuda" or not plan.fits:
        return None
    if (chosen := recipe.train.matmul) != "auto":
        stored = plan.with_changes("train.matmul=auto", f"model.quantize={chosen}")
        if stored.fits and stored.seconds_per_step <= plan.seconds_per_step:
            return (
                f"At an H100's rates, train.matmul={chosen} gains no time here. model.quantize={chosen} saves the same "
                "VRAM, and rounds less."
            )
        return None
    is_possible = recipe.lora.rank and recipe.model.quantize in (None, "fp8") and not recipe.parallel.sharded
    # Without compiling, the conversions are kernels of their own. A card that is only like a known one may lack fp8.
    if not (is_possible and plan.estimator.compiled and _WITH_FP8.search(name) and "as fast as" not in name):
        return None
    faster = plan.with_changes("train.matmul=fp8")
    if not faster.fits or (gain := 1 - faster.seconds_per_step / plan.seconds_per_step) < _LEAST_GAIN:
        return None
    return f"With train.matmul=fp8, a step takes {gain:.0%} less time. It changes the gradients slightly."


def on_same_devices(plan: Plan) -> list[Remedy]:
    """Returns the cheapest combinations that fit and hold no needless change."""
    found: list[Remedy] = []
    fitted, start = plan.fits, cache(plan.with_changes)
    for changes in sorted(_combinations(plan), key=lambda changes: sum(changes.values())):
        if any(set(remedy.changes) <= set(changes) for remedy in found):
            continue
        changed = start(*(change for change in changes if change.startswith(_SLOW_TO_PLAN))).with_changes(*changes)
        if changed.fits and not (fitted and changed.memory_plan.swap_blocks):
            found.append(Remedy(tuple(changes), changed))
        if len(found) == _MOST_REMEDIES:
            break
    return found


def _combinations(plan: Plan) -> Iterator[dict[str, int]]:
    """Yields sets of changes. FSDP's sharding and offloading go with nothing else that places the weights."""
    common, seen = _general_axes(plan), set()
    for axes in (_unsharded_axes(plan), _sharded_axes(plan)):
        for choice in product(*([{}, *axis] for axis in (*common, *axes))):
            changes = {change: cost for part in choice for change, cost in part.items()}
            if changes and tuple(changes) not in seen:
                seen.add(tuple(changes))
                yield changes


def _general_axes(plan: Plan) -> list[Axis]:
    recipe, train, lora = plan.recipe, plan.recipe.train, plan.recipe.lora
    keys = ("recompute", "recompute_blocks", "slice_tokens", "swap_blocks", "micro_batch_tokens")
    automatic = {f"train.{key}=auto": 1 for key in keys if getattr(train, key) != "auto"}
    stays = not (recipe.cache.latents or recipe.model.offload_encoders)
    axes: list[Axis] = [
        [{change: cost} for change, cost in automatic.items()] + [automatic] * (len(automatic) > 1),
        [{"model.vae_tiling=auto": 1}] * (recipe.model.vae_tiling is False),
        [{"model.offload_encoders=true": 2}] * (stays and has_own_memory(plan.target.kind)),
        [{"parallel.keep_gathered=false": 1}] * recipe.parallel.keep_gathered,
    ]
    if plan.fits:
        return axes
    sampling = {"validation.prompts=[]": 6}
    sampling |= {"validation.items=[]": 0} if recipe.validation.items else {}
    sampling |= {"validation.held_out=0": 0} if recipe.validation.held_out else {}
    ranks = [] if lora.init_from or train.start_from else [lora.rank // 2, lora.rank // 4]
    return [
        *axes,
        [{"data.workers=0": 3}] * bool(recipe.data.workers and not plan.fits_host and "decoded clips" in plan.host()),
        [{"train.precision=auto": 3}] * (plan.dtype.itemsize == 4 and plan.target.precision != "fp32"),
        [sampling] * plan.validates,
        [{f"lora.rank={rank}": cost} for rank, cost in zip(ranks, (6, 10), strict=False) if rank >= _LOWEST_RANK],
    ]


def _unsharded_axes(plan: Plan) -> list[Axis]:
    recipe = plan.recipe
    if recipe.parallel.sharded:
        return []
    has_bitsandbytes = plan.target.kind != "mps"
    formats: Axis = [{"model.quantize=int8": 5}] * (not frozen_format(recipe))
    formats += [{"model.quantize=nf4": 8}] * (recipe.model.quantize != "nf4" and has_bitsandbytes)
    on_host = "false" if recipe.ema.on_host else "true"
    return [
        formats * (recipe.lora.rank > 0 and recipe.train.matmul == "auto"),
        [{"optimizer.name=adamw_8bit": 4}] * (recipe.optimizer.name == "adamw" and has_bitsandbytes),
        [{f"ema.on_host={on_host}": 2}] * bool(recipe.ema.decay and has_own_memory(plan.target.kind)),
    ]


def _sharded_axes(plan: Plan) -> list[Axis]:
    parallel, count = plan.recipe.parallel, plan.target.count
    if not _can_shard(plan):
        return []
    offloads = plan.target.kind == "cuda" and not (plan.fits or parallel.offload_optimizer)
    return [
        [{f"parallel.shard={count}": 2}] * (count > parallel.shard),
        [{"parallel.offload_optimizer=true": 7}] * offloads,
    ]


def _can_shard(plan: Plan) -> bool:
    recipe = plan.recipe
    places_weights = frozen_format(recipe) or recipe.ema.on_host or recipe.train.swap_blocks not in ("auto", 0)
    is_supported = sys.platform != "win32" and plan.target.kind != "mps"  # FSDP needs NCCL
    return is_supported and recipe.optimizer.name == "adamw" and not places_weights


def _more_devices(plan: Plan) -> Iterator[Remedy]:
    """Yields the fewest devices that fit when sharded."""
    count, recipe = 2 * plan.target.count, plan.recipe
    if plan.target.kind != "cuda" or not _can_shard(plan):
        return
    while count <= _MOST_DEVICES:
        splits = [1, min(count, 8)] if plan.family.splits_tokens and recipe.parallel.sequence == 1 else [1]
        for split in splits:
            changes = (f"parallel.shard={count}", *[f"parallel.sequence={split}"] * (split > 1))
            if (changed := plan.on(count).with_changes(*changes)).fits:
                yield Remedy(changes, changed)
                return
        count *= 2


def sampled_gradient_note(plan: Plan) -> str | None:
    """Says what a sampled attention gradient would gain on a GPU, if that is worth a mention."""
    train = plan.recipe.train
    if not plan.fits or plan.target.kind != "cuda" or train.attention_share or plan.recipe.method.kind in FROM_PROMPTS:
        return None
    assumption = f"if {ASSUMED_SHARE:.0%} of attention's blocks are enough, which the run measures"
    if train.attention_gradient == "sampled":
        return f"The step's time holds {assumption}."
    sampled = plan.with_changes("train.attention_gradient=sampled")
    if not sampled.fits or (gain := 1 - sampled.seconds_per_step / plan.seconds_per_step) < 0.05:
        return None
    return f"With train.attention_gradient=sampled, a step takes {gain:.0%} less time, {assumption}."
