"""Sampling the validation prompts during a run."""

import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from reeltrain.api.batch import Batch
from reeltrain.api.encoder import to_bytes
from reeltrain.api.example import Example
from reeltrain.api.objective import Objective
from reeltrain.media.write import write_video
from reeltrain.parallel.world import World
from reeltrain.parallel.wrapping import release_gathered
from reeltrain.progress import progress
from reeltrain.runs.folder import RunFolder
from reeltrain.sampling.requests import GuidanceBranch, sampling_fps
from reeltrain.sampling.sampler import decode_frames, denoise, predictor, side_by_side
from reeltrain.sampling.schedulers import build_scheduler
from reeltrain.training.assembly import Assembly
from reeltrain.training.data import TrainingData

logger = logging.getLogger(__name__)


class _Abandoned(Exception):
    pass


@dataclass(frozen=True)
class Validator:
    prepared: TrainingData
    assembly: Assembly
    objective: Objective
    folder: RunFolder
    world: World
    should_stop: Callable[[], bool]
    """A collective, so that a stop need not wait for minutes of sampling."""

    def path(self, step: int, number: int) -> Path:
        suffix = "png" if self.prepared.validation[number].branches[0].example.shape.frames == 1 else "mp4"
        return self.folder.samples / f"step-{step:08d}-{number}.{suffix}"

    def files(self, step: int) -> list[Path]:
        return [self.path(step, number) for number in range(len(self.prepared.validation))]

    def is_done(self, step: int) -> bool:
        return self.world.from_main(all(file.exists() for file in self.files(step)))

    def run(self, step: int, *, must_succeed: bool) -> None:
        """A failure at the start ends the run, while little is lost. A later one is loud, but keeps the run."""
        if not self.prepared.validation:
            return
        try:
            latents = self._denoise_own_share()
        except _Abandoned:
            return
        except Exception:
            if must_succeed or self.world.size > 1:  # the other ranks may be inside a collective
                raise
            logger.exception("Sampling at step %d failed. Training goes on.", step)
            return
        if self.prepared.family.is_expert:
            gc.collect()  # the other expert's hooks keep it in a cycle
        try:
            self._decode_and_save(step, latents)
        except Exception:
            if must_succeed:
                raise
            logger.exception("Decoding the samples of step %d failed. Training goes on.", step)
        self.world.wait()

    def _denoise_own_share(self) -> dict[int, Tensor]:
        recipe, world, requests = self.prepared.recipe, self.world, self.prepared.validation
        steps = recipe.validation.steps or recipe.sampling.steps
        rounds = range(0, len(requests), world.data_ranks)
        latents, predict = {}, predictor(self.assembly.denoiser, world.device)
        with (
            self.assembly.optimization.averaged(),
            torch.compiler.set_stance("force_eager"),  # not worth compiling a second graph for
            progress("Sampling", len(rounds) * steps) as advance,
        ):

            def after_step() -> None:
                advance()
                if self.should_stop():
                    raise _Abandoned

            try:
                for first in rounds:
                    # Sharded ranks must make the same passes, so one with no prompt left repeats the last.
                    number = min(first + world.data_rank, len(requests) - 1)
                    branches = self._conditions(requests[number].branches)
                    scheduler = build_scheduler(recipe, self.prepared.family)
                    result = denoise(
                        predict, self.objective, scheduler, branches, steps, recipe.validation.seed + number, after_step
                    )
                    if number == first + world.data_rank and world.rank % world.sequence == 0:
                        latents[number] = result
            finally:
                release_gathered(self.assembly.denoiser)
        return latents

    def _conditions(self, branches: list[GuidanceBranch]) -> list[tuple[float, Batch]]:
        prepared, world = self.prepared, self.world
        if prepared.recipe.parallel.sharded:
            branches = branches + [GuidanceBranch(0.0, branches[0].example)] * (
                max(len(r.branches) for r in prepared.validation) - len(branches)
            )
        batches = (prepared.builder.build(branch.example, prepared.source.cache.get, None) for branch in branches)
        placed = (
            replace(batch.map(lambda tensor: tensor.to(world.device)), sequence_group=world.sequence_group)
            for batch in batches
        )
        return [(branch.weight, batch) for branch, batch in zip(branches, placed, strict=True)]

    def _decode_and_save(self, step: int, latents: dict[int, Tensor]) -> None:
        if not latents:
            return
        autoencoder = self.prepared.family.autoencoder
        with autoencoder.in_use:
            # Unless the recipe forbids it, decoding is tiled, since the run's state already fills part of the device.
            tiling, autoencoder.tiling = autoencoder.tiling, self.prepared.recipe.model.vae_tiling is not False
            try:
                autoencoder.load(self.world.device)
                for number, result in latents.items():
                    example = self.prepared.validation[number].branches[0].example
                    frames = self._with_its_sources(example, decode_frames(self.prepared.family, result, example))
                    write_video(self.path(step, number), frames, sampling_fps(self.prepared.recipe))
            finally:
                autoencoder.tiling = tiling
                autoencoder.unload()

    def _with_its_sources(self, example: Example, result: np.ndarray) -> np.ndarray:
        """From the left: the pictures that the model was given, the target if there is one, and the result."""
        builder = self.prepared.builder
        clips = [picture for conditioning in builder.conditionings for picture in conditioning.pictures(example)]
        if example.known is None:
            clips.append(torch.cat([encoding.load() for encoding in builder.clip_encodings(example)], dim=1))
        return side_by_side([*(to_bytes(clip).numpy() for clip in clips), result])
