"""KVD and FVD during a run: the same requests at each validation, against the same real clips."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.sampling.denoising import Latents
from reeltrain.sampling.metrics.detectors import FeatureCache, load_detector
from reeltrain.sampling.metrics.requests import ScoredSet
from reeltrain.sampling.metrics.scoring import distances, with_error
from reeltrain.sampling.requests import Request
from reeltrain.training.validation import Abandoned, Validator

logger = logging.getLogger(__name__)

_MOST_TOKENS, _MOST_VIDEOS = 4096, 8  # in one pass
_BATCHES_PER_ROUND = 16  # of each rank, whose latents and frames wait together


class _FailedOnAll(ReeltrainError):
    pass


class RunScorer:
    """Every rank calls it at the same steps, and makes and describes its share of the videos."""

    def __init__(self, validator: Validator, scored: ScoredSet, run: Path) -> None:
        self._validator, self._world, self._scored, self._run = validator, validator.world, scored, run
        data = validator.data
        self._detector = load_detector(scored.config.features, self._world.device, "validation.score.features")
        self._cache = FeatureCache(self._detector, data.source.cache.folder, data.recipe.data.workers)

    def is_due(self, step: int, *, validates: bool) -> bool:
        """A resume between two scores adds none, since that could change which checkpoint is the best."""
        every = self._scored.config.every
        return step in (0, self._validator.data.last_step) or (step % every == 0 if every else validates)

    def score(self, step: int, *, must_succeed: bool) -> dict[str, Any] | None:
        """The row for `scores.jsonl`, on the main rank. None after a stop, or a failure that the run survives."""
        try:
            real, generated = self._real_features(), self._generated_features()
        except Abandoned:
            return None
        except Exception as error:
            if must_succeed or (self._world.size > 1 and not isinstance(error, _FailedOnAll)):
                raise
            logger.exception("Scoring at step %d failed. Training goes on.", step)
            return None
        finally:
            self._detector.unload()
        if not self._world.is_main:
            return None
        row = distances(generated, real)
        kvd, fvd = (with_error(row[key], row[f"{key}_error"]) for key in ("kvd", "fvd"))
        logger.info("At step %d: KVD %s, FVD %s%s", step, kvd, fvd, " (too few clips)" * row["too_few_for_fvd"])
        return row | {
            "generated": len(generated),
            "real": len(real),
            "frames": self._scored.frames,
            "features": str(self._detector.location),
            "protocol": self._scored.protocol,
        }

    def _real_features(self) -> np.ndarray:
        """Each rank takes a stretch, which after the first time it finds in the cache."""
        world, cuts = self._world, self._scored.real

        def own() -> list[list[float]]:
            if world.is_main:
                self._cache.keep(cuts, self._run)
            start, end = (rank * len(cuts) // world.size for rank in (world.rank, world.rank + 1))
            described = self._cache.describe(cuts[start:end], "Real clips")
            if described.skipped:  # without it, this score could not be compared with the others
                raise ReeltrainError(f"{described.skipped[0].path}: {described.skipped[0].reason}")
            return described.features.tolist()

        return np.array([row for rows in self._from_all(own) for row in rows])

    def _generated_features(self) -> np.ndarray:
        """Batches depend on no rank count and no memory setting, so neither does the score."""
        validator, requests = self._validator, self._scored.requests
        rows: dict[int, list[list[float]]] = {}
        tokens = min(validator.data.family.geometry.tokens(request.example.shape) for request in requests)
        batching = replace(validator.sampler(), batch_tokens=min(_MOST_TOKENS, _MOST_VIDEOS * tokens))
        batches = list(batching.batches(validator.in_lockstep(requests)))
        per_round = _BATCHES_PER_ROUND * self._world.data_ranks
        with validator.progress("Scoring", batches) as advance:
            for first in range(0, len(batches), per_round):
                self._detector.unload()  # the transformer may need the room
                some = batches[first : first + per_round]
                own = partial(self._features_of, some, validator.denoise_own_share(some, advance))
                rows |= {first + number: part for parts in self._from_all(own) for number, part in parts}
        return np.concatenate([rows[number] for number in range(len(batches))])

    def _features_of(self, batches: list[list[Request]], latents: dict[int, list[Latents]]) -> list[tuple[int, Any]]:
        """The VAE is loaded once for all, and is gone before the detector comes."""
        if not latents:
            return []
        sampler, frames = self._validator.sampler(), self._scored.frames
        with sampler.decoder(batches[0][0].example.shape) as decoder:
            decode = replace(sampler, decoder=lambda _: nullcontext(decoder)).decode_frames
            clips = {
                number: [decode(*pair)[:frames].copy() for pair in zip(batches[number], own, strict=True)]
                for number, own in latents.items()
            }
        return [(number, self._detector.features(own).tolist()) for number, own in clips.items()]

    def _from_all(self, work: Callable[[], Any]) -> list[Any]:
        """Every rank's result. One rank's failure is raised on all, so that they stay in step."""
        try:
            failure, report = None, {"result": work()}
        except Exception as error:  # noqa: BLE001  (raised below)
            failure, report = error, {"error": first_line(error)}
        reports = self._world.gather(report)
        if errors := [report["error"] for report in reports if "error" in report]:
            raise _FailedOnAll(f"validation.score: {errors[0]}.") from failure
        return [report["result"] for report in reports]
