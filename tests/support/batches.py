"""The batches that a prepared run would train on."""

import torch

from reeltrain.diffusion.objectives import build_objective
from reeltrain.rng import Slot


def training_batch(data, item=0, step=1, variant=0):
    example = data.dataset.example(data.dataset.items[item], variant, step)
    return data.builder.build(example, data.source.cache.get, Slot(0, step, 0, 1))


def assert_target_recovers_the_clip(data, scheduler):
    """The prediction with no loss is found from the loss alone, and then drives the stock `scheduler`."""
    objective, batch = build_objective(data.recipe.objective, data.family), training_batch(data)
    draw = objective.draw(batch.latents.shape, Slot(0, 1, 0, 1))
    scheduler.set_timesteps(4)
    latents = objective.corrupt(batch.latents, draw._replace(time=scheduler.sigmas[:1]))
    for timestep, time in zip(scheduler.timesteps, scheduler.sigmas, strict=False):
        now = draw._replace(time=time[None])
        below, at, above = (
            objective.loss(torch.full_like(latents, guess), batch, objective.corrupt(batch.latents, now), now)
            for guess in (-1.0, 0.0, 1.0)
        )
        target = (below - above) / (2 * (below + above - 2 * at))  # the vertex of a parabola
        latents = scheduler.step(target, timestep, latents).prev_sample
    torch.testing.assert_close(latents, batch.latents, atol=1e-3, rtol=0)
