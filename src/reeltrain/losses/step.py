"""The forward pass of training. It never asks which family, objective or conditioning it has."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from reeltrain.api.batch import Batch
from reeltrain.api.loss import Loss, Pass
from reeltrain.api.objective import Draw, Objective
from reeltrain.errors import ReeltrainError
from reeltrain.families.denoiser import Denoiser
from reeltrain.model.precision import autocast

DIFFUSION = "diffusion"


class TrainStep(nn.Module):
    """Everything that has a gradient: what DDP and FSDP wrap, and what `plan` traces."""

    def __init__(self, denoiser: Denoiser, objective: Objective, losses: Mapping[str, Loss]) -> None:
        super().__init__()
        self.denoiser = denoiser
        self.objective = objective
        self.losses = nn.ModuleDict(losses).eval()
        self.named_losses = losses
        count = len(denoiser.blocks)
        for name, loss in losses.items():
            if missing := [tap for tap in loss.taps if not -count <= tap < count]:
                raise ReeltrainError(f"losses.{name} reads block {missing[0]}, but the model's are 0 to {count - 1}.")
        self._taps = {tap for loss in losses.values() for tap in loss.taps}

    def forward(self, batch: Batch, draw: Draw, *, diffusion_only: bool = False) -> dict[str, Tensor]:
        """Each term of each sample's loss, [B]."""
        objective = self.objective
        noisy = batch.restore_given(objective.corrupt(batch.latents, draw))  # [B, C, T, H, W]
        with self._tapping() as hidden:
            prediction = self.denoiser(noisy, draw.time, batch)
        terms = {DIFFUSION: batch.mean(objective.loss(prediction, batch, noisy, draw))}
        step = Pass(batch, draw, noisy, objective, prediction, hidden, self.denoiser)
        for name, loss in () if diffusion_only else self.losses.items():
            with autocast(noisy.device, self.denoiser.dtype):
                terms[name] = loss(step).float().clone()  # FSDP warns of a view
            if terms[name].shape != (len(noisy),):
                raise ReeltrainError(
                    f"losses.{name} gave the shape {list(terms[name].shape)}. It must give one value for each sample."
                )
        return terms

    def predict(self, noisy: Tensor, time: Tensor, batch: Batch) -> Tensor:
        """For sampling during a run. It goes through this module so that sharded weights are gathered."""
        return self.denoiser(noisy, time, batch)

    @contextmanager
    def _tapping(self) -> Iterator[dict[int, Any]]:
        hidden: dict[int, Any] = {}

        def keep(tap: int, block: nn.Module, inputs: Any, output: Any) -> None:
            hidden[tap] = output

        with ExitStack() as hooks:
            for tap in self._taps:
                hooks.enter_context(self.denoiser.blocks[tap].register_forward_hook(partial(keep, tap)))
            yield hidden
