"""From requests to videos, for validation and `sample` alike."""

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

from reeltrain.core.batch import Batch, Prediction, collate
from reeltrain.core.encoder import Autoencoder, to_bytes
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.example import Example
from reeltrain.core.geometry import Shape
from reeltrain.data.media.write import Sound, write_video
from reeltrain.data.samples import Fetch, SampleBuilder
from reeltrain.diffusion.objectives import build_objective
from reeltrain.families.denoiser import load_denoiser
from reeltrain.families.family import Family
from reeltrain.parallel.world import World
from reeltrain.recipe.schedulers import build_scheduler
from reeltrain.recipe.schema import Recipe
from reeltrain.sampling.denoising import Branch, Denoising, Latents, Predict, accepted
from reeltrain.sampling.requests import Request, sampling_fps

Network = Callable[[Tensor, Tensor, Batch], Prediction]


@dataclass(frozen=True, eq=False)
class Video:
    frames: np.ndarray
    """[frames, height, width, 3], RGB in uint8."""
    fps: float
    sound: Sound | None = None
    """Of a model that makes any: its stereo `samples` and their `rate`."""

    def save(self, path: str | Path) -> None:
        """Write an .mp4, or without the sound, a .gif or a .png contact sheet."""
        write_video(Path(path), self.frames, self.fps, self.sound)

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
            weights = [(branch.weight, *branch[2:], branch.example.without) for branch in request.branches]
            example = request.example
            # In a batch, an input that only some samples have is zeros for the others, which is not the same as none.
            references = _leading_frames(self.family, example) or bool(example.references)
            given = set(example.paired), references, [part.clip is None for part in example.parts]
            rate = example.fps if self.family.audio_encoder else None
            return request.steps, [part.shape for part in example.parts], weights, given, rate

        for _, alike in groupby(requests, passes):
            group = list(alike)
            geometry = self.family.geometry
            size = 1 if geometry.alone else max(self.batch_tokens // geometry.tokens(group[0].example.shape), 1)
            yield from (group[first : first + size] for first in range(0, len(group), size))

    def denoise(self, batch: Sequence[Request]) -> list[Latents]:
        """Those of each video in one of the `batches`."""
        world, steps, conditions = self.world, batch[0].steps, []
        for branches in zip(*(request.branches for request in batch), strict=True):
            joined = collate([self.builder.build(branch.example, self.fetch, None) for branch in branches])
            placed = replace(joined.map(lambda tensor: tensor.to(world.device)), sequence_group=world.sequence_group)
            conditions.append(Branch(placed, branches[0].weight, *branches[0][2:]))
        schedulers = [build_scheduler(self.recipe, self.family) for _ in batch]
        for scheduler in schedulers:
            # diffusers counts the tokens of a control video that is given in context.
            copies = 2 if "context_latents" in conditions[0].batch.inputs else 1
            tokens = copies * self.family.geometry.tokens(batch[0].example.shape)
            if steps == 1 and scheduler.config.get("shift_terminal"):  # stretching a single time would divide 0 by 0
                scheduler.register_to_config(shift_terminal=None)
            options = self.family.schedule_options(scheduler.config, steps, tokens)
            scheduler.set_timesteps(steps, device=world.device, **accepted(scheduler.set_timesteps, options))
        objective, seeds = build_objective(self.recipe.objective, self.family), [request.seed for request in batch]
        start, end = self.family.time_range
        boundary = (start or end) if self.family.expert else 0.0
        denoising = Denoising(
            self.predict,
            objective,
            schedulers,
            conditions,
            boundary,
            self.recipe.sampling.guidance_rescale,
            self.family.audio_time,
            _leading_frames(self.family, batch[0].example),
        )
        return denoising.run(seeds, self.after_step).split()

    def decode(self, request: Request, latents: Latents) -> Video:
        frames, fps, encoder = (
            self.decode_frames(request, latents),
            sampling_fps(self.recipe),
            self.family.audio_encoder,
        )
        if encoder is None or latents.audio is None or len(frames) == 1:
            return Video(frames, fps)
        with encoder.in_use:
            try:
                encoder.load(self.world.device)
                samples = encoder.decode(latents.audio[0]).clamp(-1, 1)
            finally:
                encoder.load(torch.device("cpu"))
        _require_finite(samples)
        return Video(frames, request.example.fps or fps, Sound(samples.numpy(), encoder.output_rate))

    def decode_frames(self, request: Request, latents: Latents) -> np.ndarray:
        """Shot by shot, and without the references that follow them."""
        lengths = [self.family.geometry.latent_shape(part.shape).frames for part in request.example.parts]
        with self.decoder(request.example.shape) as autoencoder:
            shots = latents.video[0, :, : sum(lengths)].split(lengths, dim=1)
            pixels = torch.cat([autoencoder.decode(shot).cpu() for shot in shots], dim=1)
        if autoencoder.pads:
            frames, height, width = request.example.shape
            pixels = pixels[:, :frames, :height, :width]
        _require_finite(pixels)
        return to_bytes(pixels).numpy()


def _require_finite(values: Tensor) -> None:
    if not values.isfinite().all():
        raise ReeltrainError("The sample holds NaN. Try train.precision=bf16 or fp32, and model.vae_precision=fp32.")


def _leading_frames(family: Family, example: Example) -> int:
    """VACE makes its references along with the video."""
    return sum(map(len, example.references)) if family.control_input and family.control_input.side_branch else 0


def by_expert(family: Family, own: Network, load_other: Callable[[], Network | None]) -> Predict:
    """Each time goes to the network that serves it. The other expert is loaded when it is first needed.

    `own` never moves: that would need host memory for both, and would detach its weights from DDP.
    """
    (low, high), other = family.time_range, cache(load_other)

    def predict(noisy: Tensor, time: float, batch: Batch) -> Prediction:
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
