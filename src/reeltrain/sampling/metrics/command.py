"""`reeltrain score`, from its arguments to its result."""

import gc
import logging
import os
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from reeltrain.core.errors import ReeltrainError
from reeltrain.data.cache.config import default_folder
from reeltrain.data.cache.folder import CacheFolder
from reeltrain.data.clips import resampled_length
from reeltrain.data.config import DataConfig, DatasetConfig
from reeltrain.parallel.config import ParallelConfig
from reeltrain.parallel.devices import find_device
from reeltrain.parallel.launch import join, place_in_job
from reeltrain.recipe.prompt_data import sampling_fps
from reeltrain.recipe.sections import DEFAULT_FEATURES
from reeltrain.results.trained import TrainedModel
from reeltrain.sampling.bulk import Target, sample_into
from reeltrain.sampling.metrics import generating
from reeltrain.sampling.metrics.clips import PAPERS_COUNT, Cut, Footage, Protocol
from reeltrain.sampling.metrics.detectors import FeatureCache, load_detector
from reeltrain.sampling.metrics.scoring import Scorer

logger = logging.getLogger(__name__)

_MOST_WORKERS = 16


@dataclass(frozen=True)
class Comparison:
    """What the samples are compared with, and how."""

    real: DatasetConfig
    protocol: Protocol
    preset: str | None
    features: str | None
    training: Path | str | None
    nearest: bool
    device: str

    def of_folder(self, generated: Path) -> dict[str, Any] | None:
        """Scores a folder of videos. Returns None on all ranks but the main one."""
        if place_in_job().rank:
            return None
        cache = self._feature_cache(self._device())
        footage = self._footage(DatasetConfig(path=generated), "GENERATED")
        scorer = Scorer.against(self._real_footage(), self.protocol, self.preset, cache)
        return scorer.score(footage, *self._training(scorer, None))

    def of_model(self, model: TrainedModel, source: str, ema: bool | None, out: Path | None) -> dict[str, Any] | None:
        """Samples on all ranks and scores on the main one. Checks come first, since sampling can take hours."""
        with ExitStack() as held:
            self._device()
            world = held.enter_context(join(ParallelConfig(), self.device))
            if world.size > 1 and out is None:
                raise ReeltrainError("Several ranks need one folder for their videos. Name it with --out.")
            cache, real = self._feature_cache(world.device), self._real_footage()
            count = self.protocol.count or min(len(real.items), PAPERS_COUNT)
            samples = generating.scored_samples(model, self.real, count, self.protocol)
            self._require_long_enough(model, min(sample.request.example.shape.frames for sample in samples))
            if world.is_main:
                scorer = Scorer.against(real, self.protocol, self.preset, cache)
                training = self._training(scorer, model)
                cache.detector.unload()
            folder = out or Path(held.enter_context(tempfile.TemporaryDirectory(prefix="reeltrain-")))
            [files] = sample_into([Target(model, folder, samples)], source, ema, world)
            if not world.is_main:
                return None
            gc.collect()  # the detector needs the transformer's memory
            footage, asked = self._footage(DatasetConfig(path=folder), "--out"), {file.name for file in files}
            footage.items = [item for item in footage.items if Path(str(item.record.source)).name in asked]
            result = scorer.score(footage, *training)
        prompts = {file.name: sample.row for file, sample in zip(files, samples, strict=True)}
        for row in result.get("nearest", ()):
            name = Path(row["sample"]).name
            row |= {
                "sample": row["sample"] if out else name,
                "prompt": prompts[name]["prompt"],
                "seed": prompts[name]["seed"],
            }
        result["generated"]["path"] = str(out.absolute()) if out else None
        sampling = model.recipe.sampling.model_dump(mode="json")
        return result | {"model": {"source": source, "step": model.step, "ema": ema, "sampling": sampling}}

    def _device(self) -> torch.device:
        try:
            return find_device(self.device, place_in_job().local_rank)
        except ReeltrainError as error:
            raise ReeltrainError(str(error).replace("train.device", "--device")) from None

    def _feature_cache(self, device: torch.device) -> FeatureCache:
        detector = load_detector(self.features or DEFAULT_FEATURES, device)
        detector.require_frames(self.protocol.frames, "--frames")
        if device.type == "cpu" and not self.features:
            logger.warning("The default detector is slow on a CPU. --features facebook/dinov2-small is far quicker.")
        return FeatureCache(detector, CacheFolder(default_folder()), min(os.cpu_count() or 1, _MOST_WORKERS))

    def _real_footage(self) -> Footage:
        return self._footage(self.real, "REAL", self.protocol.real_stride)

    def _footage(self, where: DatasetConfig, argument: str, stride: int = 1) -> Footage:
        rate = {"fps": self.protocol.fps} if self.protocol.fps else {"stride": stride}
        config = DataConfig(**where.model_dump(), frames=self.protocol.frames, window="first", **rate)
        try:
            return Footage.read(config, CacheFolder(default_folder()))
        except ReeltrainError as error:
            raise ReeltrainError(str(error).replace("data.path", argument)) from None

    def _require_long_enough(self, model: TrainedModel, frames: int) -> None:
        rate, wanted = sampling_fps(model.recipe), self.protocol
        if wanted.fps and (left := resampled_length(frames, rate / wanted.fps)) < wanted.frames:
            raise ReeltrainError(
                f"The model's {frames} frames at {rate:g} fps become {left} at --fps {wanted.fps:g}, and "
                f"{wanted.frames} are scored. Raise --fps or sampling.frames, or lower --frames."
            )

    def _training(self, scorer: Scorer, model: TrainedModel | None) -> tuple[list[Cut], Path | str | None]:
        """Returns the clips to search for copies: `--training`, or else the run's data, or else the real clips."""
        if not self.nearest:
            return [], None
        if self.training:
            footage = self._footage(DatasetConfig(path=self.training), "--training", self.protocol.real_stride)
            return scorer.every_cut(footage), footage.config.require_path()
        if model and (path := model.recipe.data.path):
            if cuts := generating.training_cuts(model, self.protocol, scorer.size):
                return cuts, path.absolute() if isinstance(path, Path) else path
            logger.warning("The run's clips (%s) are gone or too short, so samples are matched with REAL's.", path)
        return scorer.every_cut(scorer.footage), self.real.require_path()
