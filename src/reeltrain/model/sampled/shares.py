"""Choosing each layer's share, by measuring the variance that sampling adds to the weights' gradient.

One layer's noise passes through all layers before it, and grows. So a model of it only proposes shares, and whole
backward passes judge them.
"""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from reeltrain.model.sampled.sampler import SHARES, AttentionSampler

logger = logging.getLogger(__name__)

MOST_VARIANCE = 0.1
"""The most that sampling may add, as a multiple of the variance between samples."""
_AIM, _GOOD_ENOUGH, _ACCEPTED = 0.06, 0.04, 0.08  # a few samples measure it only roughly
_ROUNDS = 3

Gradient = Callable[[int], Sequence[Tensor]]
"""Runs a sample forward and backward, and returns the gradient of each layer's weights, or a sketch of it."""


class Choice(NamedTuple):
    shares: list[float]
    variance: float
    """What they add, as a multiple of the variance between samples."""


class Measurement:
    """The exact gradients of some samples, and the error that each layer would make on them."""

    def __init__(self, sampler: AttentionSampler, gradient: Gradient, samples: int, device: torch.device) -> None:
        self._sampler, self._gradient = sampler, gradient
        self.noise = sampler.noise = torch.zeros(len(sampler.shares), 1 + len(SHARES), device=device)
        try:
            self._exact = [gradient(number) for number in range(samples)]
        finally:
            sampler.noise = None
        layers = (torch.stack(layer).double() for layer in zip(*self._exact, strict=True))
        self._between = torch.stack([(each - each.mean(0)).square().sum() / (samples - 1) for each in layers])

    def added_variance(self, shares: Sequence[float]) -> float:
        self._sampler.shares = shares
        error = 0.0
        for number, exact in enumerate(self._exact):
            pairs = zip(self._gradient(number), exact, strict=True)
            error += sum(float((drawn - right).double().square().sum()) for drawn, right in pairs)
        return float(error / len(self._exact) / self._between.sum())

    def choose(self, is_faster: Callable[[float], bool]) -> Choice:
        """Returns the smallest shares found that add less than `MOST_VARIANCE`, or 1 for every layer."""
        noise, best = self.noise.cpu().double(), Choice([1.0] * len(self.noise), 0.0)
        # A layer's relative error reaches its own weights, and those of every layer before it.
        reach = self._between.cumsum(0) / self._between.sum()
        errors = (reach[:, None] * noise[:, 1:] / noise[:, :1]).nan_to_num(torch.inf, torch.inf)
        errors[:, [not is_faster(share) for share in SHARES]] = torch.inf
        # The model tends to expect too much, so the first try leaves no layer exact that need not be.
        budget = max(_AIM, 1.01 * float(errors.amin(1).nan_to_num(posinf=0).sum()))
        errors, tried = torch.cat([errors, torch.zeros_like(errors[:, :1])], 1), [best.shares]
        for _ in range(_ROUNDS):
            shares, expected = smallest_shares(errors, budget)
            if shares in tried:
                break
            tried.append(shares)
            variance = self.added_variance(shares)
            logger.debug("The shares %s add a variance of %.3g, where %.3g was expected.", shares, variance, expected)
            if variance <= _ACCEPTED and sum(shares) < sum(best.shares):
                best = Choice(shares, variance)
            if _GOOD_ENOUGH <= variance <= _ACCEPTED:
                break
            # Noise compounds, so far from the aim the variance changes faster than the budget.
            budget = expected * min(max(_AIM / (variance + 1e-12), 0.05), 8) if variance < torch.inf else expected / 20
        return best


def smallest_shares(errors: Tensor, budget: float) -> tuple[list[float], float]:
    """Returns the shares of least sum whose errors [layers, shares] keep the budget, and the sum of those errors."""
    ladder = torch.tensor([*SHARES, 1.0], dtype=torch.float64)
    # Each price of error gives the best trade of its kind. The lowest that keeps the budget gives the fewest blocks.
    prices = torch.logspace(-3, 9, 600, dtype=torch.float64)[:, None, None]
    picks = (ladder + prices * errors).argmin(2)  # [prices, layers]
    totals = errors.expand(len(prices), -1, -1).gather(2, picks[:, :, None]).sum((1, 2))
    if not (kept := (totals <= budget).nonzero()).numel():
        return [1.0] * len(errors), 0.0
    return ladder[picks[kept[0, 0]]].tolist(), float(totals[kept[0, 0]])
