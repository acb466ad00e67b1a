"""The base of the methods that sample a flow model. They work on clean estimates, of picture and sound alike."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from reeltrain.core.batch import Batch, Prediction, streams
from reeltrain.core.objective import Draw
from reeltrain.diffusion.flow import RectifiedFlow
from reeltrain.diffusion.path import normal, per_sample
from reeltrain.diffusion.rollout import Streams
from reeltrain.methods.losses import NEGATIVE, with_other_caption
from reeltrain.methods.method import Method

Network = Callable[[Tensor, Tensor, Batch], Prediction]
ByNoiseLevel = Callable[[float], Network]


def batches_of(batch: Batch) -> list[Batch]:
    """Returns a batch for each stream."""
    return [batch, batch.audio] if batch.audio else [batch]


def guidance_scales(config: Any) -> tuple[float, float]:
    """Returns the CFG scales of the picture and of the sound."""
    audio = getattr(config, "audio_guidance", None)
    return config.guidance, config.guidance if audio is None else audio


class RolloutMethod(Method):
    """Trains on the model's own videos, which `generate` makes once in each step, before its phases."""

    objective: RectifiedFlow
    needs_base = True

    def levels(self, time: Tensor, batch: Batch) -> list[Tensor]:
        """Returns each stream's noise level [B], given the picture's."""
        return [time, *([self.denoiser.family.audio_time(time, batch.audio.inputs["heard"])] if batch.audio else [])]

    def noise(self, batch: Batch, purpose: str) -> Streams:
        """Draws frame by frame, so that a sample's noise does not depend on how it is padded."""

        def like(latents: Tensor, name: str) -> Tensor:
            channels, frames, *sides = latents.shape[1:]
            each = [normal((frames, channels, *sides), slot, f"{purpose} {name}") for slot in batch.slots]
            return torch.stack(each).to(latents.device).transpose(1, 2).contiguous()

        return tuple(like(own.latents, name) for own, name in zip(batches_of(batch), ("noise", "audio"), strict=False))

    def time(self, batch: Batch, purpose: str) -> Tensor:
        times = [self.objective.draw_time(batch.latents.shape, slot, f"{purpose} time") for slot in batch.slots]
        return torch.tensor(times, dtype=torch.float32).to(batch.latents.device)

    def noised(self, clean: Streams, noise: Streams, time: Tensor, batch: Batch) -> Streams:
        return tuple(x.lerp(e, per_sample(t)) for x, e, t in zip(clean, noise, self.levels(time, batch), strict=True))

    def stepped(self, noisy: Streams, clean: Streams, time: Tensor, later: Tensor, batch: Batch) -> Streams:
        """One Euler step from `time` down to `later`, towards the clean estimate."""
        each = zip(noisy, clean, self.levels(time, batch), self.levels(later, batch), strict=True)
        return tuple(x.lerp(to, per_sample((start - end) / start.clamp(min=1e-8))) for x, to, start, end in each)

    def clean(self, network: str | Network | None, noisy: Streams, time: Tensor, batch: Batch) -> Streams:
        """Returns the clean estimates of a named network, of the base model for None, or of any other network."""
        times, seen = self.levels(time, batch), (batch.restore_given(noisy[0]), *noisy[1:])
        inputs = seen[0], time, batch.with_noisy_audio(seen[1], times[1]) if batch.audio else batch
        outputs = streams(network(*inputs) if callable(network) else self.run(network, *inputs))
        return tuple(map(self.objective.clean_estimate, outputs, seen, times))

    def guided(self, network: str | Network | None, noisy: Streams, time: Tensor, batch: Batch) -> Streams:
        """`clean` with the method's classifier-free guidance."""
        wanted, scales = self.clean(network, noisy, time, batch), guidance_scales(self.config)[: len(noisy)]
        if all(scale == 1 for scale in scales):
            return wanted
        unwanted = self.clean(network, noisy, time, with_other_caption(batch, NEGATIVE))
        return tuple(map(torch.lerp, unwanted, wanted, scales))

    def mean(self, values: Iterable[Tensor], batch: Batch) -> Tensor:
        """Returns each sample's mean over its scored positions, summed over the streams."""
        picture, *sound = map(Batch.mean, batches_of(batch), values)
        return picture + self.audio_weight * sum(sound)

    @property
    def sample_count(self) -> int:
        """How many samples `generate` returns."""
        raise NotImplementedError

    def generate(self, batch: Batch, by_level: ByNoiseLevel) -> list[Streams]:
        """Called without gradients. `by_level` gives this network or, outside its noise levels, the other expert."""
        raise NotImplementedError

    def sampling_network(self, noisy: Tensor, time: Tensor, batch: Batch) -> Prediction:
        return self.predict(noisy, time, batch)

    def for_trial(self, batch: Batch) -> Batch:
        return with_samples(batch, [self.noise(batch, "trial")] * self.sample_count)

    def trial(self, batch: Batch, draw: Draw) -> None:
        with torch.no_grad():  # a rollout's pass has its own graph
            self.clean(self.sampling_network, self.noise(batch, "trial"), draw.time, batch)
        super().trial(batch, draw)


def with_samples(batch: Batch, samples: Sequence[Streams]) -> Batch:
    picture, *sound = (torch.stack(stream, dim=1) for stream in zip(*samples, strict=True))  # [B, N, C, T, H, W]
    return replace(
        batch.with_targets(samples=picture), audio=batch.audio and batch.audio.with_targets(samples=sound[0])
    )


def sample_of(batch: Batch, number: int) -> Streams:
    picture, *sound = (own.targets["samples"][:, number] for own in batches_of(batch))
    return batch.restore_given(picture), *sound


def filled(batch: Batch, level: float) -> Tensor:
    return batch.latents.new_full((len(batch.latents),), level)


def error_scale(errors: Streams, batch: Batch) -> Streams:
    """Returns each sample's mean absolute error. Dividing by it evens out the noise levels."""
    means = (own.mean(error.detach().abs()) for own, error in zip(batches_of(batch), errors, strict=True))
    return tuple(per_sample(mean.clamp(min=1e-5)) for mean in means)


def differences(first: Streams, second: Streams) -> Streams:
    return tuple(map(torch.sub, first, second))
