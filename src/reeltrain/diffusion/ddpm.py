"""DDPM (Ho et al. 2020), with the learned variance of Nichol and Dhariwal 2021. Step k of n is at time k / n."""

import math
from typing import Any

import torch
from torch import Tensor

from reeltrain.core.batch import Batch
from reeltrain.core.objective import Draw
from reeltrain.diffusion.config import PREDICTIONS, SCHEDULES, ObjectiveConfig
from reeltrain.diffusion.path import GaussianPath, per_sample

_HALF_BIN = 1 / 255
_EDGE = 0.999
_FLOOR = 1e-12


def gaussian_kl(mean: Tensor, log_variance: Tensor, other_mean: Tensor, other_log_variance: Tensor) -> Tensor:
    log_ratio = log_variance - other_log_variance
    return 0.5 * (log_ratio.exp() - log_ratio - 1 + (mean - other_mean).square() * (-other_log_variance).exp())


def pixel_bin_nll(value: Tensor, mean: Tensor, log_variance: Tensor) -> Tensor:
    """Minus the log of a Gaussian's mass in the 8-bit bin around `value`. The outermost bins are open-ended."""
    precision = (-0.5 * log_variance).exp()
    below_top = _normal_cdf((value - mean + _HALF_BIN) * precision)
    below_bottom = _normal_cdf((value - mean - _HALF_BIN) * precision)
    mass = torch.where(value < -_EDGE, below_top, torch.where(value > _EDGE, 1, below_top) - below_bottom)
    return -mass.clamp(min=_FLOOR).log()


def _normal_cdf(x: Tensor) -> Tensor:
    return 0.5 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


_SCHEDULER_NAMES = {ours: theirs for theirs, ours in (PREDICTIONS | SCHEDULES).items()}


def beta_table(config: ObjectiveConfig) -> Tensor:
    first, last = config.beta_range
    if config.beta_schedule == "linear":
        betas = torch.linspace(first, last, config.timesteps, dtype=torch.float64)
    elif config.beta_schedule == "scaled_linear":
        betas = torch.linspace(first**0.5, last**0.5, config.timesteps, dtype=torch.float64) ** 2
    else:
        angles = (torch.linspace(0, 1, config.timesteps + 1, dtype=torch.float64) + 0.008) / 1.008 * math.pi / 2
        betas = (1 - (angles[1:].cos() / angles[:-1].cos()) ** 2).clamp(max=0.999)
    if not config.zero_terminal_snr:
        return betas
    # Lin et al. 2023: shift the signal so that it ends at zero, and scale it so that it starts where it did.
    signal = (1 - betas).cumprod(0).sqrt()
    kept = ((signal - signal[-1]) * signal[0] / (signal[0] - signal[-1])) ** 2
    return 1 - kept / torch.cat([kept.new_ones(1), kept[:-1]])


class Ddpm(GaussianPath):
    def __init__(self, config: ObjectiveConfig) -> None:
        super().__init__(config)
        betas = beta_table(config)
        kept = (1 - betas).cumprod(0)
        kept_before = torch.cat([kept.new_ones(1), kept[:-1]])
        posterior_variance = betas * (1 - kept_before) / (1 - kept)
        posterior_variance[0] = posterior_variance[1]  # it is zero at the first step, which has no logarithm
        self._tables = {
            "signal": kept.sqrt(),
            "spread": (1 - kept).sqrt(),
            "log_beta": betas.log(),
            "posterior_log_variance": posterior_variance.log(),
            "posterior_of_clean": betas * kept_before.sqrt() / (1 - kept),
            "posterior_of_noisy": (1 - kept_before) * (1 - betas).sqrt() / (1 - kept),
        }
        self._placed: dict[tuple[str, torch.device, torch.dtype], Tensor] = {}

    def _at(self, name: str, time: Tensor) -> Tensor:
        key = (name, time.device, time.dtype)
        if key not in self._placed:
            self._placed[key] = self._tables[name].to(time.dtype).to(time.device)
        return per_sample(self._placed[key][(time * self.config.timesteps).round().long()])

    def usable_time(self, time: float) -> float:
        steps = self.config.timesteps
        return min(int(time * steps), steps - 1) / steps

    def coefficients(self, time: Tensor) -> tuple[Tensor, Tensor]:
        return self._at("signal", time), self._at("spread", time)

    def velocity_mix(self, time: Tensor) -> tuple[Tensor, Tensor]:
        signal, spread = self.coefficients(time)
        return -spread, signal

    def loss(self, prediction: Tensor, batch: Batch, noisy: Tensor, draw: Draw) -> Tensor:
        loss = super().loss(prediction, batch, noisy, draw)
        if self.config.learned_variance:
            loss = loss + self.variational_bound(prediction, batch.latents, noisy, draw.time)
        return loss

    def variational_bound(self, prediction: Tensor, clean: Tensor, noisy: Tensor, time: Tensor) -> Tensor:
        """Returns the bound in bits per position. The mean is detached, so that only the variance trains."""
        true_log_variance = self._at("posterior_log_variance", time)
        share = (prediction[:, noisy.shape[1] :] + 1) / 2
        log_variance = share * self._at("log_beta", time) + (1 - share) * true_log_variance
        mean = self._posterior_mean(self.clean_estimate(prediction.detach(), noisy, time), noisy, time)
        divergence = gaussian_kl(self._posterior_mean(clean, noisy, time), true_log_variance, mean, log_variance)
        return torch.where(per_sample(time == 0), pixel_bin_nll(clean, mean, log_variance), divergence) / math.log(2)

    def _posterior_mean(self, clean: Tensor, noisy: Tensor, time: Tensor) -> Tensor:
        return self._at("posterior_of_clean", time) * clean + self._at("posterior_of_noisy", time) * noisy

    def scheduler_config(self) -> dict[str, Any]:
        config = self.config
        return {
            "num_train_timesteps": config.timesteps,
            "beta_schedule": _SCHEDULER_NAMES[config.beta_schedule],
            "beta_start": config.beta_range[0],
            "beta_end": config.beta_range[1],
            "rescale_betas_zero_snr": config.zero_terminal_snr,
            "prediction_type": _SCHEDULER_NAMES[config.prediction],
            "variance_type": "learned_range" if config.learned_variance else "fixed_small",
            "clip_sample": False,
        }

    def scheduler_input(self, prediction: Tensor, noisy: Tensor, scheduler: Any, index: int) -> Tensor:
        reads_variance = self.config.learned_variance and type(scheduler).__name__ == "DDPMScheduler"
        return prediction if reads_variance else prediction[:, : noisy.shape[1]]
