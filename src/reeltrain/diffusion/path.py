"""What flow and DDPM share: noisy = signal(t) clean + spread(t) noise, and a squared error on a mix of the two."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from reeltrain.core.batch import Batch
from reeltrain.core.objective import Draw, Objective
from reeltrain.core.rng import Slot
from reeltrain.diffusion.config import ObjectiveConfig
from reeltrain.diffusion.times import TimeDensity


def normal(shape: Sequence[int], slot: Slot, purpose: str) -> Tensor:
    return torch.from_numpy(slot.generator(purpose).standard_normal(tuple(shape), dtype=np.float32))


def draw_noise(shape: Sequence[int], slot: Slot, config: ObjectiveConfig) -> Tensor:
    noise = normal(shape, slot, "noise")  # [1, C, T, H, W]
    if kept := config.shared_noise:
        fresh = math.sqrt(1 - kept**2)  # the squares add up to one, so the variance does not decay along the clip
        for frame in range(1, shape[2]):
            noise[:, :, frame] = kept * noise[:, :, frame - 1] + fresh * noise[:, :, frame]
    if config.offset_noise:
        noise += config.offset_noise * normal((*shape[:2], 1, 1, 1), slot, "offset noise")
    return noise


_CLIP_AXES = (1, 2, 3, 4)


def squared_error(error: Tensor, outlier_cut: float | None) -> Tensor:
    return error.square() if outlier_cut is None else error.square() * (error.abs() <= outlier_cut)


def blend_motion(loss: Tensor, error: Tensor, scored: Tensor | None, continuous: Tensor, weight: float) -> Tensor:
    """Mix in the squared error of frame differences, so that the masked mean is (1 - weight) loss + weight motion.

    Only scored frames of one shot are compared. A sample with no such pair, as a still, keeps its plain loss.
    """
    if scored is None:
        scored = torch.ones_like(error[:, :1], dtype=torch.bool)
    pairs = scored[:, :, 1:] & scored[:, :, :-1] & continuous
    pair_count = pairs.sum(_CLIP_AXES, keepdim=True)
    motion = torch.where(pairs, error.diff(dim=2).square(), 0)
    motion = motion * (scored.sum(_CLIP_AXES, keepdim=True) / pair_count.clamp(min=1))
    share = weight * (pair_count > 0)
    return (1 - share) * loss + share * functional.pad(motion, (0, 0, 0, 0, 1, 0))


def per_sample(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1, 1)


class GaussianPath(Objective):
    def __init__(self, config: ObjectiveConfig) -> None:
        self.config = config
        self.density = TimeDensity(config)
        self._for_stills = config.model_copy(update={"shift": config.still_shift or config.shift})

    @abstractmethod
    def coefficients(self, time: Tensor) -> tuple[Tensor, Tensor]:
        """Signal and spread, each [B, 1, 1, 1, 1]."""

    @abstractmethod
    def velocity_mix(self, time: Tensor) -> tuple[Tensor | float, Tensor | float]:
        """The factors of clean and noise that make up the velocity."""

    def usable_time(self, time: float) -> float:
        return time

    def weight(self, time: Tensor) -> Tensor | float:
        if self.config.weighting == "clean_at_low_noise":
            of_clean_error = self.coefficients(time)[1].square() / self._determinant(time).square().clamp(min=1e-20)
            return torch.where(per_sample(time) < 0.25, of_clean_error, 1.0)
        if self.config.weighting != "min_snr":
            return 1.0
        # Hang et al. 2023: min(SNR, gamma) on the clean clip's error, converted to the error of what is predicted.
        signal, spread = self.coefficients(time)
        capped = torch.minimum(signal.square(), self.config.snr_gamma * spread.square())
        return capped / self._determinant(time).square().clamp(min=1e-20)

    def draw(self, shape: Sequence[int], slot: Slot) -> Draw:
        time = torch.tensor([self.draw_time(shape, slot)], dtype=torch.float32)
        strength = self.config.input_perturbation
        perturbation = strength * normal(shape, slot, "perturbation") if strength else None
        return Draw(time, draw_noise(shape, slot, self.config), perturbation)

    def draw_time(self, shape: Sequence[int], slot: Slot, purpose: str = "time") -> float:
        return self.usable_time(self._density_for(math.prod(shape[2:]), is_still=shape[2] == 1).draw(slot, purpose))

    def draw_for(self, sample: Batch, slot: Slot) -> Draw:
        draw = super().draw_for(sample, slot)
        if not (sample.audio and self.config.independent_audio_time):
            return draw
        time = self._density_for(sample.audio.latents.shape[2]).at(slot.uniform("audio time"))  # a token for each frame
        return draw._replace(audio_time=torch.tensor([self.usable_time(time)], dtype=torch.float32))

    def _density_for(self, tokens: int, *, is_still: bool = False) -> TimeDensity:
        if is_still:
            return TimeDensity(self._for_stills, tokens)
        return TimeDensity(self.config, tokens) if self.config.time_density == "by_tokens" else self.density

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
        """The determinant of the map from (clean, noise) to (noisy, target)."""
        signal, spread = self.coefficients(time)
        of_clean, of_noise = self._target_mix(time)
        return signal * of_noise - spread * of_clean
