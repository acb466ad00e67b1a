"""The two terms of DDPM's variational bound, in nats per position."""

import math

import torch
from torch import Tensor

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
