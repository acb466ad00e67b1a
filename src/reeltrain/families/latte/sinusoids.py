"""The fixed features of time and position in the class-conditional network."""

import math

import torch
from torch import Tensor

TIME_FEATURES = 256
_BASE = 10_000.0


def time_features(timestep: Tensor) -> Tensor:
    """[B] to [B, 256]: cosines, then sines. The frequencies are rounded in fp32, as the released weights saw them."""
    half = TIME_FEATURES // 2
    angles = timestep[:, None] * torch.exp(-math.log(_BASE) * torch.arange(half, device=timestep.device) / half)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def line_table(length: int, width: int) -> Tensor:
    """[1, length, width]: sines, then cosines."""
    frequencies = _BASE ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)
    angles = torch.arange(length)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=1).float()[None]


def grid_table(side: int, width: int) -> Tensor:
    """[1, side x side, width]: the first half of the channels tells the column, and the second the row."""
    line = line_table(side, width // 2)
    return torch.cat([line.repeat(1, side, 1), line.repeat_interleave(side, dim=1)], dim=2)
