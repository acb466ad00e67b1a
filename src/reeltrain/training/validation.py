"""Sampling the validation prompts during a run."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from reeltrain.core.encoder import Autoencoder, to_bytes
from reeltrain.core.example import Example
from reeltrain.core.geometry import Shape
from reeltrain.core.progress import Advance, progress
from reeltrain.data.media.write import write_video
from reeltrain.methods.step import TrainStep
from reeltrain.parallel.world import World
from reeltrain.parallel.wrapping import release_gathered
from reeltrain.results.trained import TrainedModel
from reeltrain.runs.folder import RunFolder
from reeltrain.runs.samples import sample_name
from reeltrain.sampling.denoising import Latents
from reeltrain.sampling.requests import GuidanceBranch, Request
from reeltrain.sampling.sampler import Network, Sampler, by_expert, side_by_side, stock_expert
from reeltrain.training.data import TrainingData

logger = logging.getLogger(__name__)


class Abandoned(Exception):
    """The run has been told to stop."""


@dataclass(frozen=True)
class Validator:
    data: TrainingData
    step: TrainStep
    folder: Path
    world: World
    should_stop: Callable[[], bool]
    """A collective, so that a stop need not wait for minutes of sampling."""
    partner: RunFolder | None = None
    """The run of the other expert, if that is trained too."""

    def files(self, step: int) -> list[Path]:
        stills = (request.example.shape.frames == 1 for request in self.data.validation)
        return [self.folder / sample_name(step, number, is_still=is_still) for number, is_still in enumerate(stills)]

    def is_done(self, step: int) -> bool:
        return self.world.from_main(all(file.exists() for file in self.files(step)))

    def run(self, step: int, *, must_succeed: bool) -> None:
        """A failure at the start ends the run, while little is lost. A later one is loud, but keeps the run."""
        data, sampler = self.data, self.sampler()
        batches = [[request] for request in self.in_lockstep(data.validation)]
        try:
            with self.progress("Sampling", batches) as advance:
                own = self.denoise_own_share(batches, advance)
        except Abandoned:
            return
        except Exception:
            if must_succeed or self.world.size > 1:  # the other ranks may be inside a collective
                raise
            logger.exception("Sampling at step %d failed. Training goes on.", step)
            return
        try:
            for number, [result] in own.items():
                if must_succeed and self.files(step)[number].exists():  # perhaps of an earlier prompt, and to be kept
                    continue
                video = sampler.decode(data.validation[number], result)
                frames = self._with_its_sources(data.validation[number].example, video.frames)
                write_video(self.files(step)[number], frames, video.fps, video.sound)
        except Exception:
            if must_succeed:
                raise
            logger.exception("Decoding the samples of step %d failed. Training goes on.", step)
        self.world.wait()

    def sampler(self) -> Sampler:
        """Without the other expert."""
        data = self.data
        alone = by_expert(data.family, self.step.predict, lambda: None)
        return Sampler(
            data.last_recipe, data.family, data.builder, data.source.cache.get, alone, self._decoder, self.world
        )

    def _other_expert(self) -> Network | None:
        dtype, device = self.step.denoiser.dtype, self.world.device
        if self.partner is None:
            return stock_expert(self.data.family, dtype, device)
        return TrainedModel.of_expert(self.partner).load(device, dtype, swap=True)

    def progress(self, title: str, batches: list[list[Request]]) -> AbstractContextManager[Advance]:
        return progress(title, sum(batch[0].steps for batch in batches[:: self.world.data_ranks]))

    def denoise_own_share(self, batches: list[list[Request]], advance: Advance) -> dict[int, list[Latents]]:
        """By the number of the batch. Ranks must make the same number of steps to agree on a stop."""
        world, family, latents = self.world, self.data.family, {}

        def after_step() -> None:
            advance()
            if self.should_stop():
                raise Abandoned

        predict = by_expert(family, self.step.predict, self._other_expert)
        sampler = replace(self.sampler(), predict=predict, after_step=after_step)
        with torch.compiler.set_stance("force_eager"):  # not worth compiling a second graph for
            try:
                for first in range(0, len(batches), world.data_ranks):
                    # Sharded ranks must make the same passes, so one with no prompt left repeats the last.
                    number = min(first + world.data_rank, len(batches) - 1)
                    result = sampler.denoise(batches[number])
                    if number == first + world.data_rank and world.rank % world.sequence == 0:
                        latents[number] = result
            finally:
                release_gathered(self.step)
        if family.expert:  # the other one must be gone before decoding, and its hooks keep it in a cycle
            del sampler, predict
            gc.collect()
        return latents

    def in_lockstep(self, requests: list[Request]) -> list[Request]:
        if not self.data.recipe.parallel.sharded:
            return requests
        most = max(len(request.branches) for request in requests)
        return [
            one._replace(branches=one.branches + [GuidanceBranch(0.0, one.example)] * (most - len(one.branches)))
            for one in requests
        ]

    @contextmanager
    def _decoder(self, shape: Shape) -> Iterator[Autoencoder]:
        """Unless the recipe forbids it, decoding is tiled, since the run's state already fills part of the device."""
        encoder = self.data.family.autoencoder
        decoder = encoder.with_tiling(self.data.recipe.model.vae_tiling is not False)
        with encoder.in_use:
            encoder.unload()
            try:
                decoder.load(self.world.device)
                yield decoder
            finally:
                decoder.unload()

    def _with_its_sources(self, example: Example, result: np.ndarray) -> np.ndarray:
        """From the left: the pictures that the model was given, the target if there is one, and the result."""
        builder = self.data.builder
        clips = [picture for conditioning in builder.conditionings for picture in conditioning.pictures(example)]
        if example.known is None:
            clips.append(torch.cat([encoding.load() for encoding in builder.clip_encodings(example)], dim=1))
        return side_by_side([*(to_bytes(clip).numpy() for clip in clips), result])
