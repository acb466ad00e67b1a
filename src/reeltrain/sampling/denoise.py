"""From noise to latents."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from reeltrain.interfaces.batch import Batch
from reeltrain.interfaces.objective import Objective

Predict = Callable[[Tensor, float, Batch], Tensor]
"""The network's output for a noisy clip, at a time in [0, 1]."""


@torch.no_grad()
def denoise(
    predict: Predict,
    objective: Objective,
    scheduler: Any,
    terms: Sequence[tuple[float, Batch]],
    steps: int,
    seed: int,
    after_step: Callable[[], object] = lambda: None,
) -> Tensor:
    """`terms` are guidance weights with their conditions, the wanted one first."""
    wanted = terms[0][1]
    channels, device = wanted.latents.shape[1], wanted.latents.device
    # Drawn on the CPU, as diffusers' pipelines do with a CPU generator, so that a seed means one video anywhere.
    generator = torch.Generator().manual_seed(seed)
    scheduler.set_timesteps(steps, device=device)
    if hasattr(scheduler, "set_begin_index"):
        scheduler.set_begin_index(0)
    # Once DDIM has clipped its estimate of the clean clip, the noise must be worked out anew from it.
    options = {"generator": generator, "use_clipped_model_output": scheduler.config.get("clip_sample", False)}
    extras = {name: value for name, value in options.items() if name in inspect.signature(scheduler.step).parameters}
    latents = torch.randn(wanted.latents.shape, generator=generator).to(device) * getattr(
        scheduler, "init_noise_sigma", 1
    )

    for index, (timestep, number) in enumerate(zip(scheduler.timesteps, scheduler.timesteps.tolist(), strict=True)):
        noisy = scheduler.scale_model_input(latents, timestep) if hasattr(scheduler, "scale_model_input") else latents
        time = number / scheduler.config.num_train_timesteps
        outputs = [predict(batch.restore_given(noisy), time, batch) for _, batch in terms]
        guided = sum(weight * output[:, :channels] for (weight, _), output in zip(terms, outputs, strict=True))
        prediction = torch.cat([torch.as_tensor(guided), outputs[0][:, channels:]], dim=1)  # a variance is not guided
        step_input = objective.scheduler_input(prediction, noisy, scheduler, index)
        latents = scheduler.step(step_input, timestep, latents, **extras).prev_sample
        after_step()
    return wanted.restore_given(latents)
