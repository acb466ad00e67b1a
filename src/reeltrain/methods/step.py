"""The forward pass of training. It never asks which family, objective or conditioning it has."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from reeltrain.core.batch import Batch, Prediction, streams
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.loss import Loss, Pass
from reeltrain.core.objective import Draw, Objective
from reeltrain.families.denoiser import Denoiser
from reeltrain.model.precision import autocast

DIFFUSION, AUDIO = "diffusion", "audio"


class TrainStep(nn.Module):
    """Everything that has a gradient: what DDP and FSDP wrap, and what `plan` traces."""

    def __init__(
        self, denoiser: Denoiser, objective: Objective, losses: Mapping[str, Loss], audio_weight: float = 1.0
    ) -> None:
        super().__init__()
        self.audio_weight = audio_weight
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
        """Each term of each sample's loss, [B]. The diffusion loss has one for each stream."""
        step, terms = self._pass(batch, draw), {}
        noisy, scored, adding = step.noisy, [own.prediction for own in step.streams], {}
        for name, loss in self.losses.items():
            if (revised := self.named_losses[name].revise(step)) is None:
                adding[name] = loss
            else:
                scored = list(revised)
        for name, own, prediction in zip((DIFFUSION, AUDIO), step.streams, scored, strict=False):
            terms[name] = own.batch.mean(self.objective.loss(prediction, own.batch, own.noisy, own.draw))
        if step.audio:
            terms[AUDIO] = self.audio_weight * terms[AUDIO]
        for name, loss in () if diffusion_only else adding.items():
            with autocast(noisy.device, self.denoiser.dtype):
                terms[name] = loss(step).float().clone()  # FSDP warns of a view
            if terms[name].shape != (len(noisy),):
                raise ReeltrainError(
                    f"losses.{name} gave the shape {list(terms[name].shape)}. It must give one value for each sample."
                )
        return terms

    def _pass(self, batch: Batch, draw: Draw) -> Pass:
        objective, denoiser = self.objective, self.denoiser
        noisy = batch.restore_given(objective.corrupt(batch.latents, draw))  # [B, C, T, H, W]
        if audio := batch.audio:
            of_audio = Draw(denoiser.family.audio_time(draw.time, audio.inputs["heard"]), audio.targets["noise"])
            batch = batch.with_noisy_audio(objective.corrupt(audio.latents, of_audio), of_audio.time)
        with self._tapping() as hidden:
            predictions = streams(denoiser(noisy, draw.time, batch))
        step = Pass(batch, draw, noisy, objective, predictions[0], hidden, denoiser)
        if audio := batch.audio:
            own = replace(step, batch=audio, draw=of_audio, noisy=audio.inputs["noisy"], prediction=predictions[1])
            return replace(step, audio=own)
        return step

    def predict(self, noisy: Tensor, time: Tensor, batch: Batch) -> Prediction:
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
