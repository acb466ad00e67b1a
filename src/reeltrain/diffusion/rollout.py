"""The denoising loop and its guidance."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from reeltrain.core.objective import Objective
from reeltrain.diffusion.flow import RectifiedFlow

Streams = tuple[Tensor, ...]
"""A batch of clips [B, C, T, H, W], followed by their sound if the model has any."""


class Schedule(Protocol):
    """The noise levels of a rollout, and the step from each to the next."""

    times: Sequence[float]
    """The noise level at each step, falling from 1 towards 0."""

    def start(self, noise: Streams) -> Streams:
        """Returns the first latents, given unit Gaussian noise."""

    def network_input(self, index: int, latents: Streams) -> Streams: ...

    def step(self, index: int, prediction: Streams, latents: Streams) -> Streams: ...


@torch.no_grad()
def rollout(predict: Callable[[Streams, float], Streams], noise: Streams, schedule: Schedule) -> Streams:
    latents = schedule.start(noise)
    for index, time in enumerate(schedule.times):
        latents = schedule.step(index, predict(schedule.network_input(index, latents), time), latents)
    return latents


def guide(
    objective: Objective,
    outputs: Sequence[Tensor],
    weights: Sequence[float],
    noisy: Tensor,
    time: Tensor,
    rescale: float,
) -> Tensor:
    """Returns the weighted sum of the passes of classifier-free guidance. The first output is the conditional one.

    `rescale` moves the guided clean estimate's contrast towards the conditional one's (Lin et al. 2024).
    """
    channels = noisy.shape[1]
    guided = torch.as_tensor(
        sum(weight * output[:, :channels] for weight, output in zip(weights, outputs, strict=True))
    )
    if rescale:
        assert isinstance(objective, RectifiedFlow), "the recipe refuses it for other objectives"
        cleans = [objective.clean_estimate(output, noisy, time) for output in (outputs[0], guided)]
        wanted, found = (clean.std((1, 2, 3, 4), keepdim=True) for clean in cleans)
        guided = objective.prediction_for(
            cleans[1] * (1 - rescale + rescale * wanted / found.clamp(min=1e-12)), noisy, time
        )
    return torch.cat([guided, outputs[0][:, channels:]], dim=1)  # a predicted variance is not guided
