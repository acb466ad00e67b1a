"""Optimizer state keyed by the weights' names, as tensors and JSON values.

`load_state_dict` would key it by position, and cast some of it to the weights' format.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from reeltrain.parallel.shards import assign

# Prodigy keeps its estimate of the step size among the settings of each group.
_LEARNED_SETTINGS = ("d", "d_max", "d_numerator", "d_denom", "d_hat", "k")


class OptimizerState(NamedTuple):
    tensors: dict[str, Tensor]
    values: dict[str, Any]


def optimizer_state(optimizers: Sequence[Optimizer], weights: Mapping[str, nn.Parameter]) -> OptimizerState:
    entries = {
        f"{name}/{key}": value
        for optimizer in optimizers
        for name, weight in weights.items()
        for key, value in optimizer.state.get(weight, {}).items()
    }
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return OptimizerState(
        {key: value for key, value in entries.items() if isinstance(value, Tensor)},
        {
            "weights": {key: value for key, value in entries.items() if not isinstance(value, Tensor)},
            "groups": [{key: group[key] for key in _LEARNED_SETTINGS if key in group} for group in groups],
        },
    )


def load_optimizer_state(
    optimizers: Sequence[Optimizer],
    weights: Mapping[str, nn.Parameter],
    tensors: Mapping[str, Tensor],
    values: Mapping[str, Any],
) -> None:
    groups = [(optimizer, group) for optimizer in optimizers for group in optimizer.param_groups]
    for (_, group), learned in zip(groups, values["groups"], strict=True):
        group.update(learned)
    states = {id(weight): optimizer.state for optimizer, group in groups for weight in group["params"]}
    for entry in [*tensors, *values["weights"]]:
        name, _, key = entry.rpartition("/")
        weight = weights[name]
        value = _placed(tensors[entry], weight) if entry in tensors else values["weights"][entry]
        states[id(weight)][weight][key] = value


def _placed(stored: Tensor, weight: Tensor) -> Tensor:
    if stored.shape != weight.shape:
        return stored.to(weight.device, copy=True)
    placed = torch.empty_like(weight, dtype=stored.dtype, requires_grad=False)  # sharded as the weight is
    assign(placed, stored)
    return placed
