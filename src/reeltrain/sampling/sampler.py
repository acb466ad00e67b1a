"""From requests to videos, for validation and `sample` alike."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reeltrain.api.batch import Batch, collate
from reeltrain.api.encoder import Autoencoder, to_bytes
from reeltrain.api.example import Example
from reeltrain.api.geometry import Shape
from reeltrain.api.objective import Objective
from reeltrain.data.samples import Fetch, SampleBuilder
from reeltrain.diffusion.objectives import build_objective
from reeltrain.errors import ReeltrainError
from reeltrain.families.denoiser import load_denoiser
from reeltrain.families.family import Family
from reeltrain.media.write import write_video
from reeltrain.parallel.world import World
from reeltrain.recipe.schema import Recipe
from reeltrain.sampling.requests import Request, sampling_fps
from reeltrain.sampling.schedulers import build_scheduler

Network = Callable[[Tensor, Tensor, Batch], Tensor]
Predict = Callable[[Tensor, float, Batch], Tensor]
"""The network's output for noisy clips, at a time in [0, 1]."""


@dataclass(frozen=True, eq=False)
class Video:
    frames: np.ndarray
    """[frames, height, width, 3], RGB in uint8."""
    fps: float

    def save(self, path: str | Path) -> None:
        """Write an .mp4, a .gif, or a .png contact sheet."""
        write_video(Path(path), self.frames, self.fps)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.frames, dtype=dtype, copy=copy)


@dataclass(frozen=True)
class Sampler:
    """Each video has its own noise and scheduler, so it depends on the rest of its batch only by rounding."""

    recipe: Recipe
    family: Family
    builder: SampleBuilder
    fetch: Fetch
    predict: Predict
    decoder: Callable[[Shape], AbstractContextManager[Autoencoder]]
    """Lends a loaded VAE that can decode a video of this shape."""
    world: World
    batch_tokens: int = 0
    """The most tokens in one pass. A video that has more goes alone."""
    after_step: Callable[[], object] = lambda: None

    def generate(self, requests: Iterable[Request]) -> Iterator[Video]:
        """In the order of the requests."""
        for batch in self.batches(requests):
            for request, latents in zip(batch, self.denoise(batch), strict=True):
                yield self.decode(request, latents)

    def batches(self, requests: Iterable[Request]) -> Iterator[list[Request]]:
        """Neighbours that take the same passes share them."""

        def passes(request: Request) -> tuple[Any, ...]:
            weights = [(branch.weight, branch.low_noise_weight) for branch in request.branches]
            example = request.example
            # In a batch, an input that only some samples have is zeros for the others, which is not the same as none.
            references = _leading_frames(self.family, example) or bool(example.references)
            given = set(example.paired), references, [part.clip is None for part in example.parts]
            return request.steps, [part.shape for part in example.parts], weights, given

        for _, alike in groupby(requests, passes):
            group = list(alike)
            size = max(self.batch_tokens // self.family.geometry.tokens(group[0].example.shape), 1)
            yield from (group[first : first + size] for first in range(0, len(group), size))

    def denoise(self, batch: Sequence[Request]) -> list[Tensor]:
        """The latents [1, C, T, H, W] of one of the `batches`."""
        world, steps, conditions = self.world, batch[0].steps, []
        for branches in zip(*(request.branches for request in batch), strict=True):
            joined = collate([self.builder.build(branch.example, self.fetch, None) for branch in branches])
            placed = replace(joined.map(lambda tensor: tensor.to(world.device)), sequence_group=world.sequence_group)
            conditions.append((branches[0].weight, placed))
        schedulers = [build_scheduler(self.recipe, self.family) for _ in batch]
        for scheduler in schedulers:
            tokens = self.family.geometry.tokens(batch[0].example.shape)
            if steps == 1 and scheduler.config.get("shift_terminal"):  # stretching a single time would divide 0 by 0
                scheduler.register_to_config(shift_terminal=None)
            options = self.family.schedule_options(scheduler.config, steps, tokens)
            scheduler.set_timesteps(steps, device=world.device, **_accepted(scheduler.set_timesteps, options))
        objective, seeds = build_objective(self.recipe.objective, self.family), [request.seed for request in batch]
        start, end = self.family.time_range
        boundary = (start or end) if self.family.is_expert else 0.0
        low_noise = boundary, [branch.low_noise_weight for branch in batch[0].branches]
        leading = _leading_frames(self.family, batch[0].example)
        latents = denoise(self.predict, objective, schedulers, conditions, seeds, self.after_step, low_noise, leading)
        return list(latents.split(1))

    def decode(self, request: Request, latents: Tensor) -> Video:
        """Shot by shot, and without the references that follow them."""
        lengths = [self.family.geometry.latent_shape(part.shape).frames for part in request.example.parts]
        with self.decoder(request.example.shape) as autoencoder:
            shots = latents[0, :, : sum(lengths)].split(lengths, dim=1)
            pixels = torch.cat([autoencoder.decode(shot).cpu() for shot in shots], dim=1)
        if autoencoder.pads:
            frames, height, width = request.example.shape
            pixels = pixels[:, :frames, :height, :width]
        if not pixels.isfinite().all():
            raise ReeltrainError(
                "The sample holds NaN. Try train.precision=bf16 or fp32, and model.vae_precision=fp32."
            )
        return Video(to_bytes(pixels).numpy(), sampling_fps(self.recipe))


@torch.no_grad()
def denoise(
    predict: Predict,
    objective: Objective,
    schedulers: Sequence[Any],
    branches: Sequence[tuple[float, Batch]],
    seeds: Sequence[int],
    after_step: Callable[[], object] = lambda: None,
    low_noise: tuple[float, Sequence[float]] = (0.0, ()),
    leading: int = 0,
) -> Tensor:
    """From noise to latents. `branches` are guidance weights with their conditions, the wanted one first.

    Each sample has a seed, and a scheduler whose timesteps are set. `low_noise` is a time, and the weights below it.
    The last `leading` frames lie before the others in time, and so get the first of the noise.
    """
    wanted, leader = branches[0][1], schedulers[0]
    shape, device = wanted.latents.shape[1:], wanted.latents.device
    # Drawn on the CPU, as diffusers' pipelines do with a CPU generator, so that a seed means one video anywhere.
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    # Once DDIM has clipped its estimate of the clean clip, the noise must be worked out anew from it.
    clips = {"use_clipped_model_output": leader.config.get("clip_sample", False)}
    extras = [_accepted(leader.step, clips | {"generator": generator}) for generator in generators]
    noise = [torch.randn(1, *shape, generator=generator).roll(-leading, 2) for generator in generators]
    latents = [one.to(device) * getattr(leader, "init_noise_sigma", 1) for one in noise]
    for scheduler in schedulers:
        if hasattr(scheduler, "set_begin_index"):
            scheduler.set_begin_index(0)
    for index, (timestep, number) in enumerate(zip(leader.timesteps, leader.timesteps.tolist(), strict=True)):
        scaled = [
            scheduler.scale_model_input(one, timestep) if hasattr(scheduler, "scale_model_input") else one
            for scheduler, one in zip(schedulers, latents, strict=True)
        ]
        noisy, time = torch.cat(scaled), number / leader.config.num_train_timesteps
        outputs = [predict(batch.restore_given(noisy), time, batch) for _, batch in branches]
        weights = low_noise[1] if time < low_noise[0] else [weight for weight, _ in branches]
        guided = sum(weight * output[:, : shape[0]] for weight, output in zip(weights, outputs, strict=True))
        prediction = torch.cat([torch.as_tensor(guided), outputs[0][:, shape[0] :]], dim=1)  # a variance is not guided
        inputs = objective.scheduler_input(prediction, noisy, leader, index).split(1)
        latents = [
            scheduler.step(own, timestep, one, **extra).prev_sample
            for scheduler, own, one, extra in zip(schedulers, inputs, latents, extras, strict=True)
        ]
        after_step()
    return wanted.restore_given(torch.cat(latents))


def _leading_frames(family: Family, example: Example) -> int:
    """VACE makes its references along with the video."""
    return sum(map(len, example.references)) if family.control_input and family.control_input.side_branch else 0


def _accepted(function: Callable[..., Any], options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in inspect.signature(function).parameters}


def by_expert(family: Family, own: Network, load_other: Callable[[], Network | None]) -> Predict:
    """Each time goes to the network that serves it. The other expert is loaded when it is first needed.

    `own` never moves: that would need host memory for both, and would detach its weights from DDP.
    """
    (low, high), other = family.time_range, cache(load_other)

    def predict(noisy: Tensor, time: float, batch: Batch) -> Tensor:
        is_own = low <= time < high or time >= high == 1
        return (own if is_own else other() or own)(noisy, torch.full((len(noisy),), time, device=noisy.device), batch)

    return predict


def stock_expert(family: Family, dtype: torch.dtype, device: torch.device) -> Network | None:
    """The other expert as it was released. Its blocks only visit the device, one by one."""
    other = family.other_expert()
    return None if other is None else load_denoiser(other, dtype, device, swap=True)


def side_by_side(clips: list[np.ndarray]) -> np.ndarray:
    """Clips of one size, of which a still stays in view throughout."""
    shape = max(clip.shape for clip in clips)
    gap = np.full((*shape[:2], 2 * max(shape[2] // 128, 1), 3), 128, np.uint8)
    return np.concatenate([part for clip in clips for part in (gap, np.broadcast_to(clip, shape))][1:], axis=2)
