"""What flow and DDPM share: noisy = signal(t) clean + spread(t) noise, and a squared error on a mix of the two."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from reeltrain.diffusion.config import ObjectiveConfig
from reeltrain.diffusion.losses import blend_motion, squared_error
from reeltrain.diffusion.noise import draw_noise, normal
from reeltrain.diffusion.times import TimeDensity
from reeltrain.interfaces.batch import Batch
from reeltrain.interfaces.objective import Draw, Objective
from reeltrain.rng import Slot


def per_sample(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1, 1)


class GaussianPath(Objective):
    def __init__(self, config: ObjectiveConfig) -> None:
        self.config = config
        self.density = TimeDensity(config)

    @abstractmethod
    def coefficients(self, time: Tensor) -> tuple[Tensor, Tensor]:
        """Signal and spread, each [B, 1, 1, 1, 1]."""

    @abstractmethod
    def velocity_mix(self, time: Tensor) -> tuple[Tensor | float, Tensor | float]:
        """The factors of clean and noise that make up the velocity."""

    def usable_time(self, time: float) -> float:
        return time

    def weight(self, time: Tensor) -> Tensor | float:
        if self.config.weighting != "min_snr":
            return 1.0
        # Hang et al. 2023: min(SNR, gamma) on the clean clip's error, converted to the error of what is predicted.
        signal, spread = self.coefficients(time)
        capped = torch.minimum(signal.square(), self.config.snr_gamma * spread.square())
        return capped / self._determinant(time).square().clamp(min=1e-20)

    def draw(self, shape: Sequence[int], slot: Slot) -> Draw:
        time = torch.tensor([self.usable_time(self.density.draw(slot))], dtype=torch.float32)
        strength = self.config.input_perturbation
        perturbation = strength * normal(shape, slot, "perturbation") if strength else None
        return Draw(time, draw_noise(shape, slot, self.config), perturbation)

    def corrupt(self, clean: Tensor, draw: Draw) -> Tensor:
        signal, spread = self.coefficients(draw.time)
        return signal * clean + spread * (draw.noise if draw.perturbation is None else draw.noise + draw.perturbation)

    def target(self, clean: Tensor, draw: Draw) -> Tensor:
        of_clean, of_noise = self._target_mix(draw.time)
        return of_clean * clean + of_noise * draw.noise

    def loss(self, prediction: Tensor, batch: Batch, noisy: Tensor, draw: Draw) -> Tensor:
        # A network with variance channels puts them last.
        error = prediction[:, : noisy.shape[1]] - self.target(batch.latents, draw)
        loss = squared_error(error, self.config.outlier_cut)
        if self.config.motion_weight:
            loss = blend_motion(loss, error, batch.scored, batch.continuous, self.config.motion_weight)
        return loss * self.weight(draw.time)

    def clean_estimate(self, prediction: Tensor, noisy: Tensor, time: Tensor) -> Tensor:
        prediction = prediction[:, : noisy.shape[1]]
        if self.config.prediction == "clean":
            return prediction
        _, spread = self.coefficients(time)
        _, of_noise = self._target_mix(time)
        return (of_noise * noisy - spread * prediction) / self._determinant(time)

    def _target_mix(self, time: Tensor) -> tuple[Tensor | float, Tensor | float]:
        if self.config.prediction == "velocity":
            return self.velocity_mix(time)
        return (1.0, 0.0) if self.config.prediction == "clean" else (0.0, 1.0)

    def _determinant(self, time: Tensor) -> Tensor:
        """Of the linear map from (clean, noise) to (noisy, target)."""
        signal, spread = self.coefficients(time)
        of_clean, of_noise = self._target_mix(time)
        return signal * of_noise - spread * of_clean
