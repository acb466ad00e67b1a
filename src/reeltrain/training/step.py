"""One training step: gradient accumulation, one sync with the host, and the optimizer update."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from reeltrain.core.errors import ReeltrainError
from reeltrain.data.loader import GlobalBatch, MicroBatch
from reeltrain.methods.method import MEASURE, Phase, summed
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
        scored = (values for name, values in self.terms.items() if not name.startswith(MEASURE))
        return [sum(terms) for terms in zip(*scored, strict=True)]

    @property
    def loss(self) -> float:
        return sum(self.losses) / len(self.losses)


class Losses(NamedTuple):
    names: list[str]
    values: Tensor
    """[B, terms], without a gradient."""


class Passes:
    """Runs micro-batches forward and backward. `model` is the method, or its DDP wrapper for one network."""

    def __init__(self, model: nn.Module, world: World) -> None:
        self.model, self.world = model, world

    def accumulate(self, phase: Phase, micro_batches: Sequence[MicroBatch], factor: float) -> list[Losses]:
        """Leaves the ranks' mean gradient of `factor` times the summed losses in the weights."""
        losses = []
        for number, micro in enumerate(micro_batches, start=1):
            placed, weight = micro.placed(self.world), 0.0 if micro.is_filler else factor
            losses.append(self.in_parts(phase, placed, weight, last=number == len(micro_batches)))
        return losses

    def in_parts(self, phase: Phase, micro: MicroBatch, factor: float, *, last: bool = False) -> Losses:
        parts, each = phase.parts, []
        for part in parts:
            with gradient_sync(self.model, last=last and part is parts[-1]):
                each.append(self._run(part, micro, factor / len(parts)))
        return Losses(each[0].names, torch.stack([own.values for own in each]).mean(0)) if phase.more else each[0]

    def _run(self, phase: Phase, micro: MicroBatch, factor: float) -> Losses:
        return self.backpropagate(phase, micro, factor)

    def backpropagate(self, phase: Phase, micro: MicroBatch, factor: float | Tensor) -> Losses:
        terms = self.model(micro.batch, micro.draw, phase)
        (summed(terms).sum() * factor).backward()
        return Losses(list(terms), torch.stack(list(terms.values()), dim=1).detach())


def train_step(
    phases: Sequence[Phase],
    batch: GlobalBatch,
    passes: Mapping[str, Passes],
    optimizers: Mapping[str, Optimization],
    world: World,
    vote: Callable[[], list[bool]],
    with_layer_norms: bool = False,
) -> StepResult:
    """Make each phase's update, or skip it if it is not finite. `passes` and `optimizers` are by network."""
    if not phases:
        raise ReeltrainError(f"method.class gives step {batch.step} no phase. Return at least one from `phases`.")
    terms: dict[str, list[float]] = {}
    owners: dict[str, str] = {}
    norms, layer_norms, skipped = {}, None, False
    for phase in phases:
        optimization = optimizers[phase.network]
        names, losses = _accumulate(passes[phase.network], phase, batch, optimization.loss_scale.factor, world)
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
    passes: Passes, phase: Phase, batch: GlobalBatch, loss_scale: float, world: World
) -> tuple[list[str], Tensor]:
    """Backpropagate the mean loss of the whole batch. Returns the terms' names, and their values [slots, terms]."""
    weight = loss_scale * world.data_ranks / len(batch.items)  # ranks average their gradients
    by_slot: dict[int, Tensor] = {}
    losses = passes.accumulate(phase, batch.micro_batches, weight)
    for micro, (_, values) in zip(batch.micro_batches, losses, strict=True):
        if not micro.is_filler:
            by_slot |= zip(micro.batch.ids, values, strict=True)
    names = losses[-1].names
    nothing = torch.zeros(len(names), device=world.device)
    return names, torch.stack([by_slot.get(slot, nothing) for slot in range(len(batch.items))]) / world.sequence
