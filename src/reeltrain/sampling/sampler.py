"""The sampler: one batcher and one `generate`, for `sample`, validation and `score`."""

import logging
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import accumulate, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reeltrain.core.batch import Batch, collate, streams
from reeltrain.core.encoder import Autoencoder, to_bytes
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.example import Example
from reeltrain.core.geometry import Shape
from reeltrain.core.progress import Advance, progress
from reeltrain.data.media.write import Sound, write_video
from reeltrain.diffusion.rollout import Streams, guide, rollout
from reeltrain.diffusion.schedulers import SchedulerSteps, spread_sigmas
from reeltrain.encoders.placing import on_device
from reeltrain.families.family import Family
from reeltrain.methods.flows import Network
from reeltrain.parallel.world import World
from reeltrain.recipe.prompt_data import sampling_fps
from reeltrain.recipe.wiring import build_objective, build_scheduler, conditionings, training_geometry
from reeltrain.sampling.requests import Request

logger = logging.getLogger(__name__)

BuildInputs = Callable[[Request, Example], Batch]
"""Returns the batch of one for a request's branch."""


@dataclass(frozen=True, eq=False)
class Video:
    frames: np.ndarray
    """[frames, height, width, 3], RGB in uint8."""
    fps: float
    sound: Sound | None = None
    """The sound, if the model makes any: stereo `samples` and their `rate`."""
    tags: Mapping[str, str] = field(default_factory=dict)
    """The `prompt` and the `seed`, which `save` writes into the file."""

    def save(self, path: str | Path) -> None:
        """Write an .mp4, or without the sound, a .gif or a .png contact sheet."""
        write_video(Path(path), self.frames, self.fps, self.sound, self.tags)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.frames, dtype=dtype, copy=copy)


class Sampler(ABC):
    """Makes videos. A subclass supplies the networks: `Pipeline` loads them, and a run's validation has them already.

    Each video has its own noise and scheduler, so it depends on the rest of its batch only by rounding.
    """

    batches_per_round = 1
    """How many batches each rank denoises before it decodes them."""

    def __init__(self, family: Family, world: World) -> None:
        self.family, self.world = family, world
        self._most_videos = sys.maxsize

    @abstractmethod
    def networks(self, request: Request) -> AbstractContextManager[tuple[Network, Callable[[], Network | None]]]:
        """Lends the network, and a function that loads the other one of a pair."""

    @abstractmethod
    def decoder(self, shapes: Sequence[Shape]) -> AbstractContextManager[Autoencoder]:
        """Lends a loaded VAE that can decode videos of these shapes."""

    @abstractmethod
    def batch_size(self, tokens: int) -> int:
        """Returns how many videos of this many tokens may share a forward pass."""

    def before_step(self) -> None:
        """Called on every rank before each denoising step. It may raise to abandon the videos."""
        return

    def generate(
        self,
        requests: Sequence[Request],
        build: BuildInputs,
        advance: Advance | None = None,
        *,
        with_sound: bool = True,
    ) -> Iterator[dict[int, Video]]:
        """Yield this rank's videos of each round, by their index in `requests`. Every rank has as many rounds.

        `advance` is called after each denoising step of each video. Without it, each round shows a progress bar.
        """
        done = 0
        while done < len(requests):
            batches = list(islice(self.batches(requests[done:]), self.batches_per_round * self.world.data_ranks))
            try:
                latents = self._denoise_share(batches, done, build, advance)
            except torch.OutOfMemoryError:
                if (largest := max(map(len, batches))) == 1 or self.world.size > 1:
                    raise
                self._most_videos = largest // 2
                logger.warning("%d videos at once ran out of memory. Going on with %d.", largest, self._most_videos)
                continue
            done += sum(map(len, batches))
            yield self.world.together(partial(self.decode, requests, latents, with_sound))

    def batches(self, requests: Iterable[Request]) -> Iterator[list[Request]]:
        """Group neighbouring requests that take the same forward passes."""

        def passes(request: Request) -> tuple[Any, ...]:
            example, rate = request.example, request.example.fps if self.family.audio_encoder else None
            weights = [(*branch[1:], branch.example.without) for branch in request.branches]
            # An input that only some samples of a batch have is zeros for the others, which is not the same as none.
            given = set(example.paired), sum(map(len, example.references)), [not part.clip for part in example.parts]
            shapes = [part.shape for part in example.parts]
            return id(request.recipe), request.lora_strength, request.steps, shapes, weights, given, rate

        for _, alike in groupby(requests, passes):
            for first in alike:
                geometry = training_geometry(first.recipe, self.family)
                size = 1 if self.family.geometry.alone else self.batch_size(geometry.tokens(first.example.shape))
                yield [first, *islice(alike, max(min(size, self._most_videos) - 1, 0))]  # noqa: B031

    def _denoise_share(
        self, batches: list[list[Request]], first: int, build: BuildInputs, advance: Advance | None
    ) -> dict[int, Streams]:
        """Deal the batches to the ranks. Returns this rank's latents by request, counted from `first`."""
        world, latents = self.world, dict[int, Streams]()
        starts, total = list(accumulate(map(len, batches), initial=first)), sum(len(b) * b[0].steps for b in batches)
        with (
            self.networks(batches[0][0]) as (network, load_other),
            nullcontext(advance) if advance else progress("Sampling", total) as count,
        ):
            by_time = by_noise_level(self.family, network, load_other)
            for start in range(0, len(batches), world.data_ranks):
                # Sharded ranks must make the same passes, so a rank with no batch left repeats the last.
                number = min(start + world.data_rank, len(batches) - 1)
                videos = sum(map(len, batches[start : start + world.data_ranks]))
                result = self.denoise(batches[number], build, by_time, partial(_repeat, count, videos))
                if number == start + world.data_rank and world.rank % world.sequence == 0:
                    each = zip(*(stream.split(1) for stream in result), strict=True)
                    latents |= enumerate(each, starts[number])
            del network, load_other, by_time  # so that `networks` can free them before decoding
        return latents

    def denoise(
        self,
        batch: Sequence[Request],
        build: BuildInputs,
        by_time: Callable[[float], Network],
        after_step: Callable[[], object] = lambda: None,
    ) -> Streams:
        """Returns the latents of one of the `batches`. `by_time` gives the network for a noise level."""
        family, device, (recipe, branches, _, steps, *_) = self.family, self.world.device, batch[0]
        applied, objective = conditionings(recipe, family), build_objective(recipe.objective, family)
        inputs = [
            replace(joined.map(lambda tensor: tensor.to(device)), sequence_group=self.world.sequence_group)
            for number in range(len(branches))
            for joined in [collate([build(request, request.branches[number].example) for request in batch])]
        ]
        # Noise is drawn on the CPU, as in diffusers with a CPU generator, so that a seed means one video anywhere.
        generators = [torch.Generator().manual_seed(request.seed) for request in batch]
        noise = [
            torch.cat([torch.randn(1, *stream.latents.shape[1:], generator=each) for each in generators]).to(device)
            for stream in filter(None, (inputs[0], inputs[0].audio))
        ]
        example, scheduler = batch[0].example, build_scheduler(recipe, family)
        for conditioning in applied:
            noise[0] = conditioning.arrange_noise(noise[0], example)
        tokens = family.geometry.tokens(example.shape) + sum(each.context_tokens(example) for each in applied)
        options = family.schedule_options(scheduler.config, steps, tokens) | {"device": device}
        if recipe.sampling.sigmas:
            options["sigmas"] = spread_sigmas(recipe.sampling.sigmas, steps)

        def predict(noisy: Streams, time: float) -> Streams:
            self.before_step()
            times = [torch.full((len(batch),), time, device=device)]
            times += [family.audio_time(times[0]) for _ in noisy[1:]]
            passes = (each.with_noisy_audio(noisy[1], times[1]) if noisy[1:] else each for each in inputs)
            outputs = [streams(by_time(time)(each.restore_given(noisy[0]), times[0], each)) for each in passes]
            weights = (
                [branch.low_noise_weight if time < family.expert_boundary else branch.weight for branch in branches],
                [branch.audio_weight for branch in branches],
            )
            seen = inputs[0].restore_given(noisy[0]), *noisy[1:]
            after_step()
            by_stream = zip(zip(*outputs, strict=True), weights, seen, times, strict=False)
            return tuple(guide(objective, *stream, recipe.sampling.guidance_rescale) for stream in by_stream)

        schedule = SchedulerSteps(objective, scheduler, steps, generators, options, family.audio_time)
        video, *audio = rollout(predict, tuple(noise), schedule)
        video = inputs[0].restore_given(video)
        for conditioning in applied:
            video = conditioning.finish_latents(video)
        return video, *audio

    def decode(self, requests: Sequence[Request], latents: dict[int, Streams], with_sound: bool) -> dict[int, Video]:
        if not latents:
            return {}
        with self.decoder([requests[number].example.shape for number in latents]) as vae:
            frames = {n: self._frames(vae, requests[n].example, each[0]) for n, each in latents.items()}
        videos = {number: Video(each, sampling_fps(requests[number].recipe)) for number, each in frames.items()}
        heard = [number for number in latents if with_sound and len(frames[number]) > 1]
        if heard and (audio_vae := self.family.audio_encoder):
            with on_device(audio_vae, self.world.device, then="host"):
                for number in heard:
                    samples = _finite(audio_vae.decode(latents[number][1][0])).clamp(-1, 1).numpy()
                    fps = requests[number].example.fps or videos[number].fps
                    videos[number] = Video(frames[number], fps, Sound(samples, audio_vae.output_rate))
        return {number: replace(video, tags=requests[number].tags) for number, video in videos.items()}

    def _frames(self, vae: Autoencoder, example: Example, latents: Tensor) -> np.ndarray:
        """Decode shot by shot, without the references that follow the shots."""
        lengths = [self.family.geometry.latent_shape(part.shape).frames for part in example.parts]
        shots = latents[0, :, : sum(lengths)].split(lengths, dim=1)
        pixels, (frames, height, width) = torch.cat([vae.decode(shot).cpu() for shot in shots], dim=1), example.shape
        return to_bytes(_finite(pixels[:, :frames, :height, :width] if vae.pads else pixels)).numpy()


def by_noise_level(
    family: Family, own: Network, load_other: Callable[[], Network | None]
) -> Callable[[float], Network]:
    """Returns the network for each noise level. The other one of a pair loads on first use.

    `own` never leaves the device: that would need RAM for both, and would detach its weights from DDP.
    """
    other = cache(load_other)
    return lambda time: own if family.serves(time) else other() or own


def _repeat(call: Callable[[], object], times: int) -> None:
    for _ in range(times):
        call()


def _finite(values: Tensor) -> Tensor:
    if not values.sum(dtype=torch.float32).isfinite():
        raise ReeltrainError("The sample holds NaN. Try train.precision=bf16 or fp32, and model.vae_precision=fp32.")
    return values
