"""From noise to latents: the steps of a scheduler, under guidance."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reeltrain.core.batch import Batch, Prediction, streams
from reeltrain.core.objective import Objective

Predict = Callable[[Tensor, float, Batch], Prediction]
"""The network's output for noisy clips, at a time in [0, 1]."""


class Branch(NamedTuple):
    """One pass of guidance. The prediction is the sum of each one's weight times its output."""

    batch: Batch
    weight: float = 1.0
    low_noise_weight: float = 1.0
    audio_weight: float = 1.0


class Latents(NamedTuple):
    video: Tensor
    audio: Tensor | None = None

    def split(self) -> list["Latents"]:
        """Into batches of one."""
        sounds = [None] * len(self.video) if self.audio is None else self.audio.split(1)
        return list(map(Latents, self.video.split(1), sounds))


@dataclass(frozen=True)
class Denoising:
    predict: Predict
    objective: Objective
    schedulers: Sequence[Any]
    """One for each sample, with its timesteps set."""
    branches: Sequence[Branch]
    """The wanted one first."""
    low_noise_below: float = 0.0
    rescale: float = 0.0
    audio_time: Callable[[Tensor], Tensor] = lambda time: time
    leading: int = 0
    """This many of the last frames lie before the others in time, and so get the first of the noise."""

    @torch.no_grad()
    def run(self, seeds: Sequence[int], after_step: Callable[[], object] = lambda: None) -> Latents:
        wanted, leader = self.branches[0].batch, self.schedulers[0]
        shape, device = wanted.latents.shape[1:], wanted.latents.device
        # Drawn on the CPU, as diffusers' pipelines do with a CPU generator, so that a seed means one video anywhere.
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        # Once DDIM has clipped its estimate of the clean clip, the noise must be worked out anew from it.
        clips = {"use_clipped_model_output": leader.config.get("clip_sample", False)}
        extras = [accepted(leader.step, clips | {"generator": generator}) for generator in generators]
        noise = [torch.randn(1, *shape, generator=generator).roll(-self.leading, 2) for generator in generators]
        latents, audio = [one.to(device) * getattr(leader, "init_noise_sigma", 1) for one in noise], None
        if wanted.audio:
            sizes = wanted.audio.latents.shape[1:]
            audio = torch.stack([torch.randn(sizes, generator=generator) for generator in generators]).to(device)
        for scheduler in self.schedulers:
            if hasattr(scheduler, "set_begin_index"):
                scheduler.set_begin_index(0)
        times = [number / leader.config.num_train_timesteps for number in leader.timesteps.tolist()]
        for index, (timestep, time, later) in enumerate(zip(leader.timesteps, times, [*times[1:], 0.0], strict=True)):
            scaled = [
                scheduler.scale_model_input(one, timestep) if hasattr(scheduler, "scale_model_input") else one
                for scheduler, one in zip(self.schedulers, latents, strict=True)
            ]
            noisy = torch.cat(scaled)
            outputs = [self._output(branch.batch, noisy, time, audio) for branch in self.branches]
            inputs = self._scheduler_input([output[0] for output in outputs], noisy, time, index).split(1)
            latents = [
                scheduler.step(own, timestep, one, **extra).prev_sample
                for scheduler, own, one, extra in zip(self.schedulers, inputs, latents, extras, strict=True)
            ]
            if audio is not None:
                audio = self._audio_step([output[1] for output in outputs], audio, time, later)
            after_step()
        return Latents(wanted.restore_given(torch.cat(latents)), audio)

    def _output(self, batch: Batch, noisy: Tensor, time: float, audio: Tensor | None) -> tuple[Tensor, ...]:
        if audio is not None:
            batch = batch.with_noisy_audio(audio, self.audio_time(audio.new_full((len(audio),), time)))
        return streams(self.predict(batch.restore_given(noisy), time, batch))

    def _scheduler_input(self, outputs: list[Tensor], noisy: Tensor, time: float, index: int) -> Tensor:
        channels = noisy.shape[1]
        weights = [one.low_noise_weight if time < self.low_noise_below else one.weight for one in self.branches]
        if self.rescale:
            shown = self.branches[0].batch.restore_given(noisy)
            return self._velocity(weights, outputs, shown, noisy.new_full((len(noisy),), time))
        guided = sum(weight * output[:, :channels] for weight, output in zip(weights, outputs, strict=True))
        prediction = torch.cat([torch.as_tensor(guided), outputs[0][:, channels:]], dim=1)  # a variance is not guided
        return self.objective.scheduler_input(prediction, noisy, self.schedulers[0], index)

    def _audio_step(self, outputs: list[Tensor], audio: Tensor, time: float, later: float) -> Tensor:
        """Euler's, between the times that the model pairs with the picture's."""
        now, then = (self.audio_time(audio.new_full((len(audio),), each)) for each in (time, later))
        velocity = self._velocity([branch.audio_weight for branch in self.branches], outputs, audio, now)
        return audio + (then - now).view(-1, 1, 1, 1, 1) * velocity

    def _velocity(self, weights: list[float], outputs: list[Tensor], noisy: Tensor, time: Tensor) -> Tensor:
        """Of a flow, with the guided clean estimate scaled towards the spread of the unguided one (Lin et al. 2024)."""
        cleans = [self.objective.clean_estimate(output, noisy, time) for output in outputs]
        clean = torch.stack([weight * one for weight, one in zip(weights, cleans, strict=True)]).sum(0)
        if self.rescale:
            own, guided = (one.std((1, 2, 3, 4), keepdim=True) for one in (cleans[0], clean))
            clean = clean * (1 - self.rescale + self.rescale * own / guided.clamp(min=1e-12))
        return (noisy - clean) / time.view(-1, 1, 1, 1, 1)


def accepted(function: Callable[..., Any], options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in inspect.signature(function).parameters}
