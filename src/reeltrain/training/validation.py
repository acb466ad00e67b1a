"""Validation during a run: the held-out loss, preview videos, and KVD and FVD."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from reeltrain.core.batch import Batch
from reeltrain.core.encoder import Autoencoder, to_bytes
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.example import Example
from reeltrain.core.geometry import Shape
from reeltrain.core.status import phase
from reeltrain.data.media.source import MediaError
from reeltrain.data.media.write import write_video
from reeltrain.encoders.placing import on_device
from reeltrain.families.denoiser import Denoiser
from reeltrain.methods.flows import Network
from reeltrain.methods.method import Method
from reeltrain.model.adapters.overlay import overlaid_loras
from reeltrain.model.names import DEFAULT
from reeltrain.parallel.copying import copy_missing
from reeltrain.parallel.world import FailedTogether, World
from reeltrain.parallel.wrapping import release_gathered
from reeltrain.planning.encoders import needs_tiling
from reeltrain.runs.samples import sample_name
from reeltrain.sampling.metrics.detectors import FeatureCache, load_detector
from reeltrain.sampling.metrics.scoring import distances, with_error
from reeltrain.sampling.metrics.variety import diversity, miniature, motion
from reeltrain.sampling.requests import Branch, Request
from reeltrain.sampling.sampler import Sampler, Video
from reeltrain.training.checkpointing import Saver
from reeltrain.training.data import TrainingData
from reeltrain.training.evaluation import score_held_out
from reeltrain.training.monitor import Monitor
from reeltrain.training.previews import preview_changes
from reeltrain.training.setup import Run
from reeltrain.training.stopping import StopRequest
from reeltrain.training.turns import Turn

logger = logging.getLogger(__name__)

# Batches depend on no rank count and no memory setting, so neither do the videos and the score.
_MOST_TOKENS, _MOST_VIDEOS = 4096, 8


class _Abandoned(Exception):
    """The run has been told to stop."""


class RunSampler(Sampler):
    """Samples the network that is being trained, on all ranks together, with inputs from the cache."""

    batches_per_round = 16

    def __init__(self, data: TrainingData, method: Method, world: World, stop: StopRequest, turn: Turn) -> None:
        super().__init__(data.family, world)
        self._data, self._method, self._stop, self._turn = data, method, stop, turn

    def rounds(self, requests: list[Request], *, with_sound: bool = True) -> Iterator[dict[int, Video]]:
        data = self._data
        if data.recipe.parallel.sharded:  # every forward pass is a collective, so all requests need equally many
            most = max(len(request.branches) for request in requests)
            padded = (r.branches + [Branch(r.example, 0.0, 0.0, 0.0)] * (most - len(r.branches)) for r in requests)
            requests = [request._replace(branches=each) for request, each in zip(requests, padded, strict=True)]

        def build(request: Request, example: Example) -> Batch:
            return data.builder.build(example, data.source.cache.get, None)

        return self.generate(requests, build, with_sound=with_sound)

    @contextmanager
    def networks(self, request: Request) -> Iterator[tuple[Network, Callable[[], Network | None]]]:
        other = partial(self._turn.load_other, self.family, self._method.denoiser.dtype, self.world.device)
        try:
            with torch.compiler.set_stance("force_eager"):  # not worth compiling a second graph for
                yield self._method.predict, other
        finally:
            release_gathered(self._method)
        if self.family.expert:  # a pair's other network must be freed before decoding, and is in a cycle
            gc.collect()

    @contextmanager
    def decoder(self, shapes: Sequence[Shape]) -> Iterator[Autoencoder]:
        vae = self.family.autoencoder
        with vae.in_use:
            vae.unload()  # it may be loaded for live encoding
            with on_device(vae.with_tiling(self._tiles(shapes)), self.world.device, None) as lent:
                yield lent

    def _tiles(self, shapes: Sequence[Shape]) -> bool:
        """Whether to decode in tiles. A score always does, so that it depends on no device's memory."""
        return self._data.recipe.model.vae_tiling is not False

    def batch_size(self, tokens: int) -> int:
        return min(_MOST_TOKENS // tokens, _MOST_VIDEOS)

    def before_step(self) -> None:
        if self._stop.agreed_cause(self.world):  # a stop need not wait for minutes of sampling
            raise _Abandoned


class PreviewSampler(RunSampler):
    """A `RunSampler` whose networks have `validation.loras` while it samples."""

    def __init__(self, run: Run, stop: StopRequest, turn: Turn) -> None:
        super().__init__(run.data, run.method, run.world, stop, turn)
        self._changes, self._room = run.preview_changes, run.choices.step_bytes

    def _tiles(self, shapes: Sequence[Shape]) -> bool:
        """Tiles overlap, which nearly doubles the work. A whole video may take the VRAM of a step's activations."""
        if self._data.recipe.model.vae_tiling != "auto" or not self._room:
            return super()._tiles(shapes)
        return needs_tiling(self.family.autoencoder, shapes, self._room, decoding=True)

    @contextmanager
    def networks(self, request: Request) -> Iterator[tuple[Network, Callable[[], Network | None]]]:
        own = self._method.denoiser
        with super().networks(request) as (network, load_other), ExitStack() as held:

            def other_with_loras() -> Network | None:
                if isinstance(other := load_other(), Denoiser):
                    changes = preview_changes(self._data.preview_loras, other)
                    held.enter_context(overlaid_loras(other, other.blocks, changes))
                return other

            held.enter_context(overlaid_loras(own, own.blocks, self._changes))
            yield network, other_with_loras


class Validator:
    """Runs validation, with the EMA weights if there are any. Every rank calls it at the same steps."""

    def __init__(self, run: Run, monitor: Monitor | None, saver: Saver, stop: StopRequest, turn: Turn) -> None:
        self._run, self._data, self._world = run, run.data, run.world
        self._monitor, self._saver, self._turn = monitor, saver, turn
        self._sampler = RunSampler(run.data, run.method, run.world, stop, turn)
        self._previewer = PreviewSampler(run, stop, turn)
        self._averaged = run.optimizers[DEFAULT].averaged
        if scored := run.data.scored:
            detector = load_detector(scored.config.features, run.world.device, "validation.score.features")
            self._features = FeatureCache(detector, run.data.source.cache.folder, run.data.recipe.data.workers)

    def is_due(self, step: int) -> bool:
        config = self._data.recipe.validation
        return self._data.is_due(step, config.every, config.every_epochs)

    def validate(self, step: int, *, at_start: bool = False) -> None:
        """Measure the losses and sample. A failure to sample is logged, and training goes on.

        `at_start`, only what is missing is made, and a failure in the first turn ends the run.
        """
        must_succeed = at_start and self._turn.is_first
        data, monitor, world = self._data, self._monitor, self._world
        has_loss = data.dataset.held_out and data.builder.with_clips
        if has_loss and world.from_main(monitor and not monitor.has_held_out_loss(step)):
            self._measure_held_out(step)
        if self._turn.is_ahead(step):  # the second network to reach a step samples with both
            return
        kept = world.from_main([at_start and file.exists() for file in self._files(step)])
        if not all(kept):
            self._saver.keep_folder()
            with self._guarded("Sampling", step, must_succeed), self._averaged():
                self._write_previews(step, kept)
        if self._is_scored(step) and world.from_main(monitor and not monitor.has_score(step)):
            row = None
            with self._guarded("Scoring", step, must_succeed), self._averaged():
                row = self._score(step)
            self._saver.finish()
            if monitor and row:
                monitor.log_score(step, row)
            self._saver.save_if_best(step)

    @phase("Measuring the held-out loss")
    def _measure_held_out(self, step: int) -> None:
        stage = self._data.stages[-1]
        with self._averaged():
            score = score_held_out(self._run.method, stage.objective, self._run.loader(stage))
        logger.info("Held-out loss at step %d: %.4f", step, score.loss)
        self._saver.finish()  # so that the checkpoints to compare with are all there
        if self._monitor:
            self._monitor.log_held_out_loss(step, score.loss, score.by_noise)
        self._saver.save_if_best(step)

    @contextmanager
    def _guarded(self, title: str, step: int, must_succeed: bool) -> Iterator[None]:
        try:
            yield
        except _Abandoned:
            pass
        except Exception as error:
            # After any other failure, the other ranks may be inside a collective.
            if must_succeed or (self._world.size > 1 and not isinstance(error, FailedTogether)):
                raise
            logger.exception("%s at step %d failed. Training goes on.", title, step)

    def _files(self, step: int) -> list[Path]:
        stills = enumerate(request.example.shape.frames == 1 for request in self._data.validation)
        return [self._run.folder.samples / sample_name(step, number, is_still=still) for number, still in stills]

    def _write_previews(self, step: int, kept: list[bool]) -> None:
        requests, files = self._data.validation, self._files(step)
        is_measured, smalls = self._data.recipe.method.kind != "diffusion", dict[int, np.ndarray]()

        def write(videos: dict[int, Video]) -> None:
            for number, video in videos.items():
                if not kept[number]:  # it may show an earlier prompt
                    frames = self._beside_inputs(requests[number].example, video.frames)
                    write_video(files[number], frames, video.fps, video.sound)

        for videos in self._previewer.rounds(requests):
            self._world.together(partial(write, videos))
            smalls |= {number: miniature(video.frames) for number, video in videos.items() if is_measured}
            made = [files[number] for number in videos if not kept[number]]
            copy_missing(self._world, self._run.folder.samples, made, receives=self._world.is_main)
        if is_measured:
            self._log_variety(step, {number: small.tolist() for number, small in smalls.items()})
        if self._monitor:
            self._monitor.log_samples(step, files)

    def _log_variety(self, step: int, own: dict[int, Any]) -> None:
        smalls = [
            np.array(small)
            for _, small in sorted(pair for each in self._world.gather(list(own.items())) for pair in each)
        ]
        figures = {"motion": float(np.mean([motion(small) for small in smalls]))}
        if (gap := diversity(smalls, [request.title for request in self._data.validation])) is not None:
            figures["diversity"] = gap
        logger.info("Previews at step %d: %s.", step, ", ".join(f"{name} {own:.4f}" for name, own in figures.items()))
        if self._monitor:
            self._monitor.log_variety(step, figures)

    def _beside_inputs(self, example: Example, result: np.ndarray) -> np.ndarray:
        """Returns the inputs, any target, and the result, side by side."""
        builder = self._data.builder
        try:
            given = [picture for conditioning in builder.conditionings for picture in conditioning.pictures(example)]
            if example.known is None:
                given.append(torch.cat([part.clip.load() for part in example.parts if part.clip], dim=1))
        except MediaError:
            if not self._data.stages[-1].latents:
                raise
            return result  # a dataset of latents has no footage to show
        clips = [*(to_bytes(clip).numpy() for clip in given), result]
        shape = max(clip.shape for clip in clips)  # a still stays in view throughout
        gap = np.full((*shape[:2], 2 * max(shape[2] // 128, 1), 3), 128, np.uint8)
        return np.concatenate([part for clip in clips for part in (gap, np.broadcast_to(clip, shape))][1:], axis=2)

    def _is_scored(self, step: int) -> bool:
        """Whether this step is scored. A resume adds no score, which could change the best checkpoint."""
        if (scored := self._data.scored) is None:
            return False
        every = scored.config.every
        return step in (0, self._data.last_step) or (step % every == 0 if every else self.is_due(step))

    def _score(self, step: int) -> dict[str, Any] | None:
        scored, world, detector = self._data.scored, self._world, self._features.detector
        assert scored, "only a run with validation.score is scored"

        def of_real() -> list[tuple[int, list[float]]]:
            if world.is_main:
                self._features.keep(scored.real, self._run.folder.path)
            start, end = (rank * len(scored.real) // world.size for rank in (world.rank, world.rank + 1))
            described = self._features.describe(scored.real[start:end], "Real clips")
            if described.skipped:  # without it, this score could not be compared with the others
                raise ReeltrainError(f"validation.score: {described.skipped[0].path}: {described.skipped[0].reason}")
            return list(enumerate(described.features.tolist(), start))

        def of_generated(videos: dict[int, Video]) -> list[tuple[int, list[float]]]:
            return [(n, detector.features([video.frames[: scored.frames]])[0].tolist()) for n, video in videos.items()]

        def from_all_ranks(describe: Callable[[], list[tuple[int, list[float]]]]) -> list[list[float]]:
            try:
                return [row for _, row in sorted(chain.from_iterable(world.gather(world.together(describe))))]
            finally:
                detector.unload()  # free the VRAM

        real, rounds = from_all_ranks(of_real), self._sampler.rounds(scored.requests, with_sound=False)
        generated = [row for videos in rounds for row in from_all_ranks(partial(of_generated, videos))]
        if not world.is_main:
            return None
        row = distances(np.array(generated), np.array(real))
        kvd, fvd = (with_error(row[key], row[f"{key}_error"]) for key in ("kvd", "fvd"))
        logger.info("At step %d: KVD %s, FVD %s%s", step, kvd, fvd, " (too few clips)" * row["too_few_for_fvd"])
        counts = {"generated": len(generated), "real": len(real), "frames": scored.frames}
        return row | counts | {"features": str(detector.location), "protocol": scored.protocol}
