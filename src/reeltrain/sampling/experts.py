"""Sampling with a model whose times are served by two networks."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from reeltrain.families.denoiser import Denoiser
from reeltrain.interfaces.batch import Batch
from reeltrain.sampling.denoise import Predict

_CPU = torch.device("cpu")


@contextmanager
def predictor(
    own: Denoiser, device: torch.device, other: Denoiser | None = None, *, own_stays: bool = False
) -> Iterator[Predict]:
    """Only one expert is on the device at a time. The other is the model's stock one, unless it is given.

    Sharded or swapped weights cannot be moved. Then `own` stays, and the other's blocks visit the device one by one.
    """
    other_family = own.family.other_expert()
    low, high = own.family.time_range
    own_stays = own_stays or bool(own.swapped)
    current = own

    def use(denoiser: Denoiser) -> None:
        nonlocal current
        if denoiser is not current and not own_stays:
            current.to(_CPU)
            denoiser.to(device)
        current = denoiser

    def predict(noisy: Tensor, time: float, batch: Batch) -> Tensor:
        nonlocal other
        if other_family is None or low <= time < high or time == high == 1:
            use(own)
        else:
            other = other or Denoiser.frozen(other_family, own.dtype, device if own_stays else _CPU, swap=own_stays)
            use(other)
        return current(noisy, torch.full((len(noisy),), time, device=noisy.device), batch)

    try:
        yield predict
    finally:
        use(own)
