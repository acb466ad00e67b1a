"""Sampling with a model whose times are served by two networks."""

import torch
from torch import Tensor

from reeltrain.families.denoiser import Denoiser
from reeltrain.interfaces.batch import Batch
from reeltrain.sampling.denoise import Predict


def predictor(own: Denoiser, device: torch.device, other: Denoiser | None = None) -> Predict:
    """The other expert is the model's stock one, unless it is given. Its blocks only visit the device, one by one.

    `own` never moves: that would need host memory for both, and would detach its weights from DDP.
    """
    low, high = own.family.time_range

    def predict(noisy: Tensor, time: float, batch: Batch) -> Tensor:
        nonlocal other
        expert = own
        if not (low <= time < high or time >= high == 1):
            if other is None and (family := own.family.other_expert()):
                other = Denoiser.frozen(family, own.dtype, device, swap=True)
            expert = other or own
        return expert(noisy, torch.full((len(noisy),), time, device=noisy.device), batch)

    return predict
