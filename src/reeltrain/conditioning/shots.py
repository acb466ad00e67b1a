"""Multi-shot clips."""

from collections.abc import Mapping

import numpy as np
import torch
from torch.nn import functional

from reeltrain.conditioning.config import ShotsConfig
from reeltrain.core.batch import Batch
from reeltrain.core.conditioning import Conditioning
from reeltrain.core.encoder import Tensors
from reeltrain.core.example import Example
from reeltrain.core.geometry import Geometry


class Shots(Conditioning):
    """Gives the network each latent frame's "frame_shot" [B, T], and "frame_offsets" [B, T, 3] for its positions."""

    name = "shots"
    request_inputs = ("shots",)

    def __init__(self, config: ShotsConfig, geometry: Geometry) -> None:
        self._gap = config.gap
        self._geometry = geometry

    def apply(
        self, batch: Batch, example: Example, encoded: Mapping[str, Tensors], rng: np.random.Generator | None
    ) -> Batch:
        if not example.shots:
            return batch
        lengths = [self._geometry.latent_shape(shot.shape).frames for shot in example.shots]
        shot = torch.repeat_interleave(torch.tensor(lengths))[None]
        return batch.with_inputs(frame_shot=shot, frame_offsets=functional.pad(self._gap * shot[..., None], (0, 2)))
