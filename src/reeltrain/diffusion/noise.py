"""The noise that corrupts a clip."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from reeltrain.diffusion.config import ObjectiveConfig
from reeltrain.rng import Slot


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
