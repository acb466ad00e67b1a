"""The one training loop. It never asks which family, objective or conditioning it has."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from reeltrain.api.objective import Objective
from reeltrain.data.loader import GlobalBatch, MicroBatch
from reeltrain.diffusion.path import masked_means
from reeltrain.optim.optimization import NormsByLayer, Optimization
from reeltrain.parallel.world import World
from reeltrain.parallel.wrapping import gradient_sync


class StepResult(NamedTuple):
    update: GlobalBatch
    losses: list[float]
    """By slot."""
    grad_norm: float
    seconds: float
    data_seconds: float
    votes: list[bool]
    """For each question of `Loop.run`, whether any rank said yes."""
    layer_norms: NormsByLayer | None = None

    @property
    def loss(self) -> float:
        return sum(self.losses) / len(self.losses)

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.loss + self.grad_norm)


def sample_losses(model: nn.Module, objective: Objective, micro: MicroBatch) -> Tensor:
    batch, draw = micro.batch, micro.draw
    noisy = batch.restore_given(objective.corrupt(batch.latents, draw))  # [B, C, T, H, W]
    prediction = model(noisy, draw.time, batch)
    return masked_means(objective.loss(prediction, batch, noisy, draw), batch.scored)  # [B]


@dataclass(frozen=True)
class Loop:
    model: nn.Module
    objective: Objective
    optimization: Optimization
    world: World
    layer_norms_every: int | None = None

    def run(self, updates: Iterator[GlobalBatch], vote: Callable[[], list[bool]]) -> Iterator[StepResult]:
        """Yield after each update. What the caller then does is not counted in the next one's time."""
        started = time.perf_counter()
        for update in updates:
            data_seconds = time.perf_counter() - started
            losses = self.accumulate(update)
            norm = self.optimization.gradient_norm().to(losses.device)

            # Everything that the host and the other ranks must know travels together: one sync for each update.
            votes = torch.tensor(vote(), dtype=torch.float32).to(losses.device, non_blocking=True)
            *shared, grad_norm = torch.cat([self.world.sum(torch.cat([losses, votes])), norm[None]]).tolist()
            outcome = StepResult(
                update, shared[: len(losses)], grad_norm, 0.0, data_seconds, [v > 0 for v in shared[len(losses) :]]
            )

            if self.layer_norms_every and update.step % self.layer_norms_every == 0:
                outcome = outcome._replace(layer_norms=self.optimization.layer_norms())
            if outcome.skipped:
                self.optimization.skip()
            else:
                self.optimization.apply(update.step, grad_norm)
            yield outcome._replace(seconds=time.perf_counter() - started)
            started = time.perf_counter()

    def accumulate(self, update: GlobalBatch) -> Tensor:
        """Backpropagate the mean loss of the whole update, and return this rank's part of its losses by slot."""
        world, size = self.world, len(update.items)
        weight = self.optimization.loss_scale.factor * world.data_ranks / size  # ranks average their gradients
        by_slot = [torch.zeros((), device=world.device)] * size
        for number, micro in enumerate(update.micro_batches, start=1):
            with gradient_sync(self.model, last=number == len(update.micro_batches)):
                losses = sample_losses(self.model, self.objective, micro.placed(world))
                (losses.sum() * (0.0 if micro.is_filler else weight)).backward()
            if not micro.is_filler:
                for slot, loss in zip(micro.batch.ids, losses.detach(), strict=True):
                    by_slot[slot] = loss
        return torch.stack(by_slot) / world.sequence
