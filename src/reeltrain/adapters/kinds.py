"""Adding peft's LoRA layers to a model, and their weights."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from reeltrain import rng
from reeltrain.adapters.config import LoraConfig
from reeltrain.errors import ReeltrainError

DOWN, UP = ".lora_A.weight", ".lora_B.weight"

Layers = Mapping[str, tuple[int, int]]
"""Linear layers by name, as (outputs, inputs)."""


class Adapter(NamedTuple):
    """A layer's weight changes by `up @ down`: any scale is already folded in."""

    down: Tensor
    up: Tensor


def linear_layers(model: nn.Module) -> dict[str, tuple[int, int]]:
    return {
        name: (layer.out_features, layer.in_features)
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear)
    }


def add_adapters(model: nn.Module, layers: Sequence[str], config: LoraConfig) -> None:
    """Adapt exactly `layers` and freeze all else. The new weights are on the meta device."""
    import peft

    from reeltrain.adapters.layer import LoraLinear

    # A list would also match every layer whose name merely ends the same way.
    targets = "|".join(map(re.escape, layers))
    settings = peft.LoraConfig(r=config.rank, lora_alpha=config.alpha or config.rank, target_modules=targets)
    settings._register_custom_module({nn.Linear: LoraLinear})
    peft.inject_adapter_in_model(settings, model, low_cpu_mem_usage=True)


def initial_weights(layers: Layers, config: LoraConfig, seed: int, start: Mapping[str, Adapter]) -> dict[str, Tensor]:
    """Weights that leave the model as it is, or as `start` makes it. A lower rank in `start` is filled up."""
    weights = {}
    for name, (outputs, inputs) in layers.items():
        bound = inputs**-0.5  # peft's default, but keyed by name so that it is the same on any layout of ranks
        values = rng.generator(seed, "lora", name).uniform(-bound, bound, (config.rank, inputs))
        down, up = torch.from_numpy(values.astype(np.float32)), torch.zeros(outputs, config.rank)
        if name in start:
            rank = len(start[name].down)
            if rank > config.rank:
                raise ReeltrainError(f"{config.init_from} has rank {rank}. Raise lora.rank to that, or remove the key.")
            down[:rank], up[:, :rank] = start[name].down, start[name].up / config.scale
        weights[name + DOWN], weights[name + UP] = down, up
    return weights


def adapted_layers(weights: Mapping[str, Tensor]) -> list[str]:
    return [name.removesuffix(DOWN) for name in weights if name.endswith(DOWN)]


def adapters_of(weights: Mapping[str, Tensor], scale: float) -> dict[str, Adapter]:
    return {name: Adapter(weights[name + DOWN], weights[name + UP] * scale) for name in adapted_layers(weights)}


def set_strength(model: nn.Module, strength: float) -> None:
    from peft.tuners.lora import LoraLayer

    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            layer.set_scale("default", strength)
