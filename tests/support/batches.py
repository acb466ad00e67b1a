"""The batches that a prepared run would train on."""

from contextlib import nullcontext

import torch

from reeltrain.core.rng import Slot
from reeltrain.methods.method import DiffusionMethod
from reeltrain.recipe.wiring import build_objective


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


def assert_sound_is_recovered(data, scheduler, audio_scheduler, sign=1):
    """Both streams, as the step noises and scores them, under stock schedulers. `sign` is that of their velocity."""
    batch, seen = training_batch(data), []
    objective = build_objective(data.recipe.objective, data.family)
    draw = objective.draw(batch.latents.shape, Slot(0, 1, 0, 1))

    class Guessing(torch.nn.Module):
        blocks, family, has_adapters, using = (), data.family, False, nullcontext

        def forward(self, noisy, time, batch):
            seen.append(batch.audio.inputs)
            return guesses

    guesses = tuple(torch.zeros_like(own.latents, requires_grad=True) for own in (batch, batch.audio))
    step, latents = DiffusionMethod(None, Guessing(), objective, {}), [draw.noise, batch.audio.targets["noise"]]
    for each in (scheduler, audio_scheduler):
        each.set_timesteps(4)
    for index, time in enumerate(scheduler.sigmas[:-1]):
        slopes = torch.autograd.grad(
            sum(step.held_out_loss(batch, draw._replace(time=time[None])).values()).sum(), guesses
        )
        torch.testing.assert_close(seen[-1]["time"], audio_scheduler.sigmas[[index]])
        torch.testing.assert_close(seen[-1]["noisy"], latents[1], atol=1e-4, rtol=0)
        latents = [  # the slope of a mean squared error at 0 gives its target
            each.step(-sign * slope * slope.numel() / 2, each.timesteps[index], own).prev_sample
            for each, slope, own in zip((scheduler, audio_scheduler), slopes, latents, strict=True)
        ]
    torch.testing.assert_close(latents, [batch.latents, batch.audio.latents], atol=1e-3, rtol=0)
