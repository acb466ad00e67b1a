"""One training step: gradient accumulation, one sync with the host, and the optimizer update."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from reeltrain.core.errors import ReeltrainError
from reeltrain.data.loader import GlobalBatch
from reeltrain.methods.method import Phase
from reeltrain.methods.optim.optimization import NormsByLayer, Optimization
from reeltrain.model.names import DEFAULT
from reeltrain.parallel.world import World
from reeltrain.parallel.wrapping import gradient_sync


class StepResult(NamedTuple):
    terms: dict[str, list[float]]
    """The terms of the loss, by slot."""
    grad_norm: float
    skipped: bool
    """Whether an update was not finite."""
    votes: list[bool]
    """Whether any rank said yes, for each entry of `vote`."""
    layer_norms: NormsByLayer | None = None

    @property
    def losses(self) -> list[float]:
        return [sum(terms) for terms in zip(*self.terms.values(), strict=True)]

    @property
    def loss(self) -> float:
        return sum(self.losses) / len(self.losses)


def train_step(
    phases: Sequence[Phase],
    batch: GlobalBatch,
    modules: Mapping[str, nn.Module],
    optimizers: Mapping[str, Optimization],
    world: World,
    vote: Callable[[], list[bool]],
    with_layer_norms: bool = False,
) -> StepResult:
    """Make each phase's update, or skip it if it is not finite. `modules` has the DDP wrapper for each network."""
    if not phases:
        raise ReeltrainError(f"method.class gives step {batch.step} no phase. Return at least one from `phases`.")
    terms: dict[str, list[float]] = {}
    owners: dict[str, str] = {}
    norms, layer_norms, skipped = {}, None, False
    for phase in phases:
        optimization = optimizers[phase.network]
        names, losses = _accumulate(modules[phase.network], phase, batch, optimization.loss_scale.factor, world)
        norm, count = optimization.gradient_norm().to(losses.device), losses.numel()
        # Everything that the host and the other ranks must know travels together: one sync for each update.
        votes = torch.tensor(vote(), dtype=torch.float32).to(losses.device, non_blocking=True)
        *shared, norms[phase.network] = torch.cat(
            [world.sum(torch.cat([losses.flatten(), votes])), norm[None]]
        ).tolist()
        for number, name in enumerate(names):
            key = name if owners.setdefault(name, phase.network) == phase.network else f"{phase.network}/{name}"
            terms[key] = shared[number : count : len(names)]
        if with_layer_norms and phase.network == DEFAULT:
            layer_norms = optimization.layer_norms()
        if math.isfinite(sum(shared[:count]) + norms[phase.network]):
            optimization.apply(batch.step, norms[phase.network])
        else:
            optimization.skip()
            skipped = True
    return StepResult(terms, norms.get(DEFAULT, 0.0), skipped, [total > 0 for total in shared[count:]], layer_norms)


def _accumulate(
    model: nn.Module, phase: Phase, batch: GlobalBatch, loss_scale: float, world: World
) -> tuple[list[str], Tensor]:
    """Backpropagate the mean loss of the whole batch. Returns the terms' names, and their values [slots, terms]."""
    weight = loss_scale * world.data_ranks / len(batch.items)  # ranks average their gradients
    by_slot: dict[int, Tensor] = {}
    for number, micro in enumerate(batch.micro_batches, start=1):
        with gradient_sync(model, last=number == len(batch.micro_batches)):
            samples, draw, is_filler = micro.placed(world)
            terms = model(samples, draw, phase)
            losses = torch.stack(list(terms.values()), dim=1)  # [B, terms]
            (losses.sum() * (0.0 if is_filler else weight)).backward()
        if not is_filler:
            by_slot |= zip(samples.ids, losses.detach(), strict=True)
    nothing = torch.zeros(len(terms), device=world.device)
    return list(terms), torch.stack([by_slot.get(slot, nothing) for slot in range(len(batch.items))]) / world.sequence
