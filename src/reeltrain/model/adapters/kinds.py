"""The kinds of adapter that can be trained: how each is added to a model, how it starts, and what it has learned."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from reeltrain.core import rng
from reeltrain.core.errors import ReeltrainError
from reeltrain.model.adapters.config import LoraConfig
from reeltrain.model.adapters.updates import Decomposed, Kronecker, LowRank, Update, row_norms
from reeltrain.model.compat import use_lora_layer
from reeltrain.model.names import DEFAULT
from reeltrain.model.weights.reading import Weights

DOWN, UP, MAGNITUDE = ".lora_A.weight", ".lora_B.weight", ".lora_magnitude_vector.weight"
SMALL, LARGE, LARGE_UP, LARGE_DOWN = ".lokr_w1", ".lokr_w2", ".lokr_w2_a", ".lokr_w2_b"

Readers = dict[str, Callable[[], Tensor]]


class Site(NamedTuple):
    name: str
    shapes: Mapping[str, tuple[int, ...]]
    """The shapes of the adapter's weights, by what follows the layer's name."""
    base: Callable[[], Tensor]
    """Reads the base weight."""


class AdapterKind(Protocol):
    def inject(self, model: nn.Module, targets: str, config: LoraConfig) -> None:
        """Wrap the layers that match the regular expression, with new weights on the meta device."""

    def initial(self, site: Site, config: LoraConfig, seed: int, start: Update | None) -> Readers:
        """Returns initial weights that leave the layer unchanged, or that reproduce `start`."""

    def learned(self, weights: Mapping[str, Tensor], layer: str, scale: float) -> Update:
        """Returns the update that the layer's trained weights make."""


class Lora:
    def inject(self, model: nn.Module, targets: str, config: LoraConfig) -> None:
        import peft

        from reeltrain.model.adapters.layer import DoraLinear, LoraLinear

        is_dora = config.kind == "dora"
        settings = peft.LoraConfig(
            r=config.rank, lora_alpha=config.alpha or config.rank, target_modules=targets, use_dora=is_dora
        )
        use_lora_layer(settings, DoraLinear if is_dora else LoraLinear)
        peft.inject_adapter_in_model(settings, model, low_cpu_mem_usage=True)

    def initial(self, site: Site, config: LoraConfig, seed: int, start: Update | None) -> Readers:
        """Pads a `start` of lower rank."""
        down, up = _uniform(site.shapes[DOWN], seed, "lora", site.name), torch.zeros(site.shapes[UP])
        if start is not None:
            start = _require(start, LowRank, config)
            if (rank := len(start.down)) > config.rank:
                raise ReeltrainError(f"{config.init_from} has rank {rank}. Raise lora.rank to that, or remove the key.")
            down[:rank], up[:, :rank] = start.down, start.up / config.scale
        return {DOWN: lambda: down, UP: lambda: up}

    def learned(self, weights: Mapping[str, Tensor], layer: str, scale: float) -> Update:
        return LowRank(weights[layer + DOWN], weights[layer + UP] * scale)


class Dora(Lora):
    def initial(self, site: Site, config: LoraConfig, seed: int, start: Update | None) -> Readers:

        def magnitude() -> Tensor:
            weight = site.base().float()
            return row_norms(weight) if start is None else row_norms(start.merged(weight)) * _signs(start)

        direction = start.direction if isinstance(start, Decomposed) else start
        return super().initial(site, config, seed, direction) | {MAGNITUDE: magnitude}

    def learned(self, weights: Mapping[str, Tensor], layer: str, scale: float) -> Update:
        return Decomposed(LowRank(weights[layer + DOWN], weights[layer + UP] * scale), weights[layer + MAGNITUDE])


class Lokr:
    def inject(self, model: nn.Module, targets: str, config: LoraConfig) -> None:
        import peft

        from reeltrain.model.adapters.layer import LokrTuner

        settings = peft.LoKrConfig(
            r=config.rank,
            alpha=config.alpha or config.rank,
            decompose_factor=config.factor or -1,
            target_modules=targets,
        )
        LokrTuner(model, settings, DEFAULT, low_cpu_mem_usage=True)

    def initial(self, site: Site, config: LoraConfig, seed: int, start: Update | None) -> Readers:
        if start is None:
            return {
                part: partial(torch.zeros, shape) if part == SMALL else partial(_uniform, shape, seed, part, site.name)
                for part, shape in site.shapes.items()
            }
        start = _require(start, Kronecker, config)
        parts = {SMALL: start.small / config.scale}
        parts |= (
            {LARGE_UP: start.large.up, LARGE_DOWN: start.large.down}
            if isinstance(start.large, LowRank)
            else {LARGE: start.large}
        )
        if {part: tuple(tensor.shape) for part, tensor in parts.items()} != site.shapes:
            raise ReeltrainError(
                f"{config.init_from} splits {site.name} in another way than lora.rank={config.rank} and "
                f"lora.factor={config.factor} do. Remove these keys, or give the values that it was trained with."
            )
        return {part: tensor.clone for part, tensor in parts.items()}

    def learned(self, weights: Mapping[str, Tensor], layer: str, scale: float) -> Update:
        is_whole = layer + LARGE in weights
        large = weights[layer + LARGE] if is_whole else LowRank(weights[layer + LARGE_DOWN], weights[layer + LARGE_UP])
        return Kronecker(weights[layer + SMALL] * scale, large)


KINDS: dict[str, AdapterKind] = {"lora": Lora(), "dora": Dora(), "lokr": Lokr()}
_Kind = TypeVar("_Kind", bound=Update)


def _require(start: Update, kind: type[_Kind], config: LoraConfig) -> _Kind:
    if not isinstance(start, kind):
        raise ReeltrainError(
            f"{config.init_from} is of the kind {start.kind}, which lora.kind={config.kind} cannot continue. "
            "Remove lora.kind."
        )
    return start


def _signs(start: Update) -> Tensor | float:
    return start.magnitude.sign() if isinstance(start, Decomposed) else 1.0


def _uniform(shape: tuple[int, ...], *key: int | str) -> Tensor:
    """peft's default, but keyed by name so that it is the same on any layout of ranks."""
    bound = shape[1] ** -0.5
    return torch.from_numpy(rng.generator(*key).uniform(-bound, bound, shape).astype(np.float32))


def linear_layers(model: nn.Module) -> dict[str, tuple[int, int]]:
    return {
        name: (layer.out_features, layer.in_features)
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear)
    }


def add_adapters(model: nn.Module, layers: Sequence[str], config: LoraConfig) -> None:
    """Adapt exactly `layers` and freeze all else."""
    # A list would also match every layer whose name merely ends the same way.
    KINDS[config.kind].inject(model, "|".join(map(re.escape, layers)), config)
    # Left to the class's defaults, the first change of either would compile the blocks again.
    switch_adapter(adapter_layers(model), DEFAULT)
    set_strength(model, 1.0)


def adapted_layers(names: Iterable[str]) -> list[str]:
    return [name.removesuffix(DOWN).removesuffix(SMALL) for name in names if name.endswith((DOWN, SMALL))]


def initial_weights(sites: Iterable[Site], config: LoraConfig, seed: int, start: Mapping[str, Update]) -> Weights:
    readers, shapes = {}, {}
    for site in sites:
        for part, read in KINDS[config.kind].initial(site, config, seed, start.get(site.name)).items():
            readers[site.name + part], shapes[site.name + part] = read, site.shapes[part]
    return Weights(readers, shapes)


def learned_update(weights: Mapping[str, Tensor], layer: str, config: LoraConfig) -> Update:
    return KINDS[config.kind].learned(weights, layer, config.scale)


def can_be_trained(update: Update) -> bool:
    """Whether a trainable kind of adapter can continue from `update`."""
    if isinstance(update, Decomposed):
        return update.axis == 0 and isinstance(update.direction, LowRank)
    return isinstance(update, LowRank | Kronecker)


def adapter_layers(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if hasattr(type(layer), "adapter_layer_names")]


def set_strength(model: nn.Module, strength: float) -> None:
    for layer in adapter_layers(model):
        vars(layer)["strength"] = strength


def duplicate_adapter(layers: Sequence[Any], name: str) -> None:
    for layer in layers:
        for weights in (getattr(layer, part) for part in layer.adapter_layer_names):
            if DEFAULT in weights:
                weights[name] = deepcopy(weights[DEFAULT])


def switch_adapter(layers: Sequence[nn.Module], name: str | None) -> None:
    """Choose the adapter that runs, or none. peft's own switch also freezes weights, which DDP must not see."""
    for layer in layers:
        vars(layer)["adapter"] = name
