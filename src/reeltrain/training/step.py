"""One optimizer update: gradient accumulation over its micro-batches, one sync with the host, and the step itself."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from reeltrain.data.loader import GlobalBatch
from reeltrain.methods.optim.optimization import NormsByLayer, Optimization
from reeltrain.parallel.world import World
from reeltrain.parallel.wrapping import gradient_sync


class StepResult(NamedTuple):
    terms: dict[str, list[float]]
    """Each term of the loss, by slot."""
    grad_norm: float
    votes: list[bool]
    """For each question that was put, whether any rank said yes."""
    layer_norms: NormsByLayer | None = None

    @property
    def losses(self) -> list[float]:
        return [sum(terms) for terms in zip(*self.terms.values(), strict=True)]

    @property
    def loss(self) -> float:
        return sum(self.losses) / len(self.losses)

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.loss + self.grad_norm)


def train_step(
    model: nn.Module,
    batch: GlobalBatch,
    optimization: Optimization,
    world: World,
    vote: Callable[[], list[bool]],
    *,
    with_layer_norms: bool = False,
) -> StepResult:
    """`model` is a `TrainStep`, as DDP or FSDP has wrapped it. An update that is not finite is skipped."""
    names, losses = _accumulate(model, batch, optimization.loss_scale.factor, world)  # [slots, terms]
    norm = optimization.gradient_norm().to(losses.device)
    # Everything that the host and the other ranks must know travels together: one sync for each update.
    votes = torch.tensor(vote(), dtype=torch.float32).to(losses.device, non_blocking=True)
    *shared, grad_norm = torch.cat([world.sum(torch.cat([losses.flatten(), votes])), norm[None]]).tolist()
    result = StepResult(
        {name: shared[number : losses.numel() : len(names)] for number, name in enumerate(names)},
        grad_norm,
        [count > 0 for count in shared[losses.numel() :]],
        optimization.layer_norms() if with_layer_norms else None,
    )
    if result.skipped:
        optimization.skip()
    else:
        optimization.apply(batch.step, grad_norm)
    return result


def _accumulate(model: nn.Module, batch: GlobalBatch, loss_scale: float, world: World) -> tuple[list[str], Tensor]:
    """Backpropagate the mean loss of the whole batch. Returns the terms' names, and this rank's values."""
    weight = loss_scale * world.data_ranks / len(batch.items)  # ranks average their gradients
    by_slot: dict[int, Tensor] = {}
    for number, micro in enumerate(batch.micro_batches, start=1):
        with gradient_sync(model, last=number == len(batch.micro_batches)):
            samples, draw, is_filler = micro.placed(world)
            terms = model(samples, draw)
            losses = torch.stack(list(terms.values()), dim=1)  # [B, terms]
            (losses.sum() * (0.0 if is_filler else weight)).backward()
        if not is_filler:
            by_slot |= zip(samples.ids, losses.detach(), strict=True)
    nothing = torch.zeros(len(terms), device=world.device)
    return list(terms), torch.stack([by_slot.get(slot, nothing) for slot in range(len(batch.items))]) / world.sequence
