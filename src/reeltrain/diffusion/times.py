"""Densities over time and loss weights by time (Esser et al. 2024, "Scaling Rectified Flow Transformers")."""

import math
from collections.abc import Callable
from functools import partial
from statistics import NormalDist

import torch
from torch import Tensor

from reeltrain.core.rng import Slot
from reeltrain.diffusion.config import ObjectiveConfig

_EDGE = 1e-12  # keeps the normal quantile finite
_SMALLEST_WEIGHTED_TIME = 1e-3  # keeps the sigma^-2 weight finite, as the 1,000-entry tables of other trainers do
_STRETCHED = (0.005, 0.999)  # the quantiles that become 0 and 1
_MOST_TOKENS = 200_000  # the density has long stopped changing


class TimeDensity:
    """Timestep sampling by the inverse CDF, so that a range and stratification are both slices of [0, 1]."""

    def __init__(self, config: ObjectiveConfig, tokens: int = 0) -> None:
        self._config, self._tokens = config, tokens
        self._low, self._high = (self._probability_below(time) for time in config.time_range)

    def draw(self, slot: Slot, purpose: str = "time") -> float:
        share = slot.uniform(purpose)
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
        elif config.time_density == "by_tokens":
            share = _inverse(partial(_share_below, self._tokens), share)
        return config.shift * share / (1 + (config.shift - 1) * share)

    def _probability_below(self, time: float) -> float:
        return time if time in (0.0, 1.0) else _inverse(self._quantile, time)


def _inverse(rising: Callable[[float], float], value: float) -> float:
    low, high = 0.0, 1.0
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if rising(middle) < value else (low, middle)
    return high


def _share_below(tokens: int, time: float) -> float:
    """The CDF of LTX-2's density: 0.9 of a stretched logit-normal whose mean follows the tokens, and 0.1 uniform."""
    mean = 0.95 + (2.05 - 0.95) * (min(tokens, _MOST_TOKENS) - 1024) / (4096 - 1024)
    # As distances from 1, which keep their precision on a long clip.
    low, high = (1 / (1 + math.exp(mean + NormalDist().inv_cdf(share))) for share in _STRETCHED)
    distance = (1 - time) * low + time * high
    share = NormalDist(mean).cdf(math.log((1 - distance) / distance))
    return 0.9 * (share - _STRETCHED[0]) / (_STRETCHED[1] - _STRETCHED[0]) + 0.1 * time


def sigma_sqrt_weight(time: Tensor) -> Tensor:
    return time.clamp(min=_SMALLEST_WEIGHTED_TIME) ** -2


def cosmap_weight(time: Tensor) -> Tensor:
    return 2 / (math.pi * (1 - 2 * time + 2 * time**2))


def bell(time: Tensor) -> Tensor:
    """A Gaussian around the middle, lowered to reach zero at both ends."""
    return (torch.exp(-2 * (time - 0.5) ** 2) - math.exp(-0.5)).clamp(min=0)


def mean_bell(shift: float) -> float:
    """The mean of `bell` over DiffSynth's table of 1,000 shifted times."""
    shares = torch.arange(1, 1001, dtype=torch.float64) / 1000
    return bell(shift * shares / (1 + (shift - 1) * shares)).mean().item()


def few_step_levels(steps: int, shift: float) -> list[float]:
    """Returns falling noise levels that are evenly spaced before the shift, as ComfyUI's `simple` scheduler does."""
    return [shift * left / (steps + (shift - 1) * left) for left in range(steps, 0, -1)]
