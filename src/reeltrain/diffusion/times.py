"""Densities over time and loss weights by time (Esser et al. 2024, "Scaling Rectified Flow Transformers")."""

import math
from statistics import NormalDist

import torch
from torch import Tensor

from reeltrain.diffusion.config import ObjectiveConfig
from reeltrain.rng import Slot

_EDGE = 1e-12  # keeps the normal quantile finite
_SMALLEST_WEIGHTED_TIME = 1e-3  # keeps the sigma^-2 weight finite, as the 1,000-entry tables of other trainers do


class TimeDensity:
    """Draws by the inverse CDF, so that a range and stratification are both just slices of [0, 1]."""

    def __init__(self, config: ObjectiveConfig) -> None:
        self._config = config
        self._low, self._high = (self._probability_below(time) for time in config.time_range)

    def draw(self, slot: Slot) -> float:
        share = slot.uniform("time")
        if self._config.stratify:
            share = (slot.index + share) / slot.count
        return self.at(share)

    def at(self, share: float) -> float:
        """The time below which `share` of the draws fall."""
        return self._quantile(self._low + share * (self._high - self._low))

    def _quantile(self, share: float) -> float:
        config = self._config
        if config.time_density == "logit_normal":
            logit = NormalDist(config.logit_mean, config.logit_std).inv_cdf(min(max(share, _EDGE), 1 - _EDGE))
            share = 0.5 * (1 + math.tanh(logit / 2))
        elif config.time_density == "mode":
            share += config.mode_scale * (math.cos(math.pi * share / 2) ** 2 - 1 + share)
        return config.shift * share / (1 + (config.shift - 1) * share)

    def _probability_below(self, time: float) -> float:
        if time in (0.0, 1.0):
            return time
        low, high = 0.0, 1.0
        for _ in range(60):
            middle = (low + high) / 2
            low, high = (middle, high) if self._quantile(middle) < time else (low, middle)
        return high


def sigma_sqrt_weight(time: Tensor) -> Tensor:
    return time.clamp(min=_SMALLEST_WEIGHTED_TIME) ** -2


def cosmap_weight(time: Tensor) -> Tensor:
    return 2 / (math.pi * (1 - 2 * time + 2 * time**2))


def bell(time: Tensor) -> Tensor:
    """A Gaussian around the middle, lowered to reach zero at both ends."""
    return (torch.exp(-2 * (time - 0.5) ** 2) - math.exp(-0.5)).clamp(min=0)


def mean_bell(shift: float) -> float:
    """What `bell` averages over DiffSynth's table of 1,000 shifted times."""
    shares = torch.arange(1, 1001, dtype=torch.float64) / 1000
    return bell(shift * shares / (1 + (shift - 1) * shares)).mean().item()
