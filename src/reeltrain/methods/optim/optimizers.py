"""Building the optimizers that a recipe names, and their state, keyed by the weights' names."""

import importlib
import importlib.util
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from reeltrain.core.errors import ReeltrainError
from reeltrain.methods.optim.config import OptimizerConfig
from reeltrain.model.names import is_adapter
from reeltrain.parallel.wrapping import assign

TEXT_ENCODER_PREFIX = "text_encoder."

# Optimizer -> (module, the name that pip knows).
_EXTRAS = {
    "adamw_8bit": ("bitsandbytes", "bitsandbytes"),
    "prodigy": ("prodigyopt", "prodigyopt"),
    "came": ("came_pytorch", "came-pytorch"),
}


def require_usable(config: OptimizerConfig, *, sharded: bool) -> None:
    if sharded and config.name != "adamw":
        raise ReeltrainError(
            f"optimizer.name={config.name} needs whole weight matrices, which parallel.shard splits. "
            "Use optimizer.name=adamw, or parallel.shard=1."
        )
    if config.name in _EXTRAS and importlib.util.find_spec(_EXTRAS[config.name][0]) is None:
        raise ReeltrainError(f"optimizer.name={config.name} needs a package: pip install {_EXTRAS[config.name][1]}")
    if config.name == "prodigy" and config.text_encoder_lr not in (None, config.lr):
        raise ReeltrainError("Prodigy finds one rate for all weights. Remove optimizer.text_encoder_lr, or use adamw.")


def block_matrices(weights: Mapping[str, nn.Parameter], blocks: Sequence[nn.Module]) -> set[str]:
    """Returns the names of the blocks' weight and adapter matrices, which Muon updates."""
    inside = {id(weight) for block in blocks for weight in block.parameters()}
    matrices = (name for name, weight in weights.items() if id(weight) in inside and weight.ndim == 2)
    return {name for name in matrices if name.endswith("weight") or is_adapter(name)}


def build_optimizers(
    config: OptimizerConfig, weights: Mapping[str, nn.Parameter], for_muon: Collection[str]
) -> list[Optimizer]:
    """Returns optimizers whose groups' "lr" is the peak rate. Muon takes `for_muon`, and AdamW the rest."""
    if config.name != "muon":
        return [_elementwise(config, _groups(config, weights))]
    matrices = {name: weight for name, weight in weights.items() if name in for_muon}
    others = {name: weight for name, weight in weights.items() if name not in for_muon}
    if not matrices:
        raise ReeltrainError("optimizer.name=muon updates the blocks' matrices, and none is trained. Use adamw.")
    # Matching AdamW's update size lets one learning rate serve both (Liu et al. 2025, "Muon is Scalable").
    muon = torch.optim.Muon(_groups(config, matrices), adjust_lr_fn="match_rms_adamw")
    return [muon, _elementwise(config, _groups(config, others))] if others else [muon]


def _groups(config: OptimizerConfig, weights: Mapping[str, nn.Parameter]) -> list[dict[str, Any]]:
    text_lr = config.text_encoder_lr or (config.lr if config.name == "prodigy" else config.lr / 2)
    text_decay = config.weight_decay if config.text_encoder_weight_decay is None else config.text_encoder_weight_decay
    groups = []
    for is_text, lr, decay in ((False, config.lr, config.weight_decay), (True, text_lr, text_decay)):
        if members := [weight for name, weight in weights.items() if name.startswith(TEXT_ENCODER_PREFIX) == is_text]:
            groups.append({"params": members, "lr": lr, "weight_decay": decay})
    return groups


def _elementwise(config: OptimizerConfig, groups: list[dict[str, Any]]) -> Optimizer:
    if config.name not in _EXTRAS:
        fused = groups[0]["params"][0].device.type in ("cpu", "cuda", "mps", "xpu")
        return torch.optim.AdamW(groups, betas=config.betas, eps=config.eps, fused=fused)
    library = importlib.import_module(_EXTRAS[config.name][0])
    if config.name == "adamw_8bit":
        return library.optim.AdamW8bit(groups, betas=config.betas, eps=config.eps)
    if config.name == "came":
        return library.CAME(groups, lr=config.lr, betas=(*config.betas, config.beta3 or 0.9999))
    return library.Prodigy(
        groups,
        betas=config.betas,
        beta3=config.beta3,
        eps=config.eps,
        decouple=config.decouple,
        use_bias_correction=config.bias_correction,
        safeguard_warmup=config.safeguard_warmup,
    )


# Prodigy keeps its estimate of the step size among the settings of each group.
_LEARNED_SETTINGS = ("d", "d_max", "d_numerator", "d_denom", "d_hat", "k")


class OptimizerState(NamedTuple):
    """Optimizer state by weight name. `load_state_dict` would key it by position, and cast some of it."""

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
        value = _like_weight(tensors[entry], weight) if entry in tensors else values["weights"][entry]
        states[id(weight)][weight][key] = value


def _like_weight(stored: Tensor, weight: Tensor) -> Tensor:
    if stored.shape != weight.shape:
        return stored.to(weight.device, copy=True)
    placed = torch.empty_like(weight, dtype=stored.dtype, requires_grad=False)  # sharded as the weight is
    assign(placed, stored)
    return placed
