"""Changes to a recipe that make it fit."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from reeltrain.planning.plan import Plan

_SHOWN = 4
_MOST_DEVICES = 1024


class Remedy(NamedTuple):
    changes: tuple[str, ...]
    plan: Plan


def remedies(plan: Plan) -> list[Remedy]:
    """The least intrusive first. For a plan that fits only by swapping, those that fit without."""
    if plan.fits and not plan.memory_plan.swap_blocks:
        return []
    found: list[Remedy] = []
    for changes in sorted(_combinations(plan), key=lambda changes: sum(changes.values())):
        if any(set(remedy.changes) <= set(changes) for remedy in found):
            continue
        changed = plan.with_changes(*changes)
        if changed.fits and not (plan.fits and changed.memory_plan.swap_blocks):
            found.append(Remedy(tuple(changes), changed))
    return found[:_SHOWN] + list(_more_devices(plan))


def _combinations(plan: Plan) -> Iterator[dict[str, int]]:
    """Each change with its cost: small where only time is lost, and larger where the results change."""
    recipe, train = plan.recipe, plan.recipe.train
    frozen, whole = recipe.lora.rank > 0, not recipe.parallel.sharded
    keys = ("recompute", "recompute_blocks", "swap_blocks", "micro_batch_tokens")
    automatic = {f"train.{key}=auto": 1 for key in keys if getattr(train, key) != "auto"}
    quantised = [{"model.quantize=int8": 5}, {"model.quantize=nf4": 8}] * (frozen and whole)
    sharded = {f"parallel.shard={plan.target.count}": 2}
    plain = recipe.optimizer.name == "adamw" and not recipe.model.quantize and not recipe.ema.on_host
    axes: list[list[dict[str, int]]] = [
        [{change: cost} for change, cost in automatic.items()] + [automatic] * (len(automatic) > 1),
        [{"model.vae_tiling=auto": 1}] * (recipe.model.vae_tiling is False),
        [{"model.text_encoder_precision=int8": 4}] * (sum(plan.stages()["caching"].values()) > 0.8 * plan.memory),
        [
            *quantised,
            *[{"ema.on_host=true": 2}] * bool(recipe.ema.decay and whole),
            *[{"optimizer.name=adamw_8bit": 4}] * (recipe.optimizer.name == "adamw" and whole),
            *[sharded] * (plain and plan.target.count > recipe.parallel.shard),
            *[{"parallel.offload_optimizer=true": 7}] * (plain and plan.target.kind == "cuda" and not plan.fits),
        ],
    ]
    for choice in product(*([{}, *axis] for axis in axes)):
        if changes := {change: cost for part in choice for change, cost in part.items()}:
            yield changes


def _more_devices(plan: Plan) -> Iterator[Remedy]:
    """The fewest that hold it when sharded."""
    count, recipe = 2 * plan.target.count, plan.recipe
    if plan.target.kind != "cuda" or recipe.model.quantize or recipe.optimizer.name != "adamw" or recipe.ema.on_host:
        return
    while count <= _MOST_DEVICES:
        splits = [1, min(count, 8)] if plan.family.splits_tokens and recipe.parallel.sequence == 1 else [1]
        for split in splits:
            changes = (f"parallel.shard={count}", *[f"parallel.sequence={split}"] * (split > 1))
            if (changed := plan.on(count).with_changes(*changes)).fits:
                yield Remedy(changes, changed)
                return
        count *= 2
