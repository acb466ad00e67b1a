from collections.abc import Mapping

import numpy as np
import torch
from torch.nn import functional

from reeltrain.api.batch import Batch
from reeltrain.api.conditioning import Conditioning
from reeltrain.api.encoder import Tensors
from reeltrain.api.example import Example
from reeltrain.api.geometry import Geometry
from reeltrain.conditioning.config import ShotsConfig


class Shots(Conditioning):
    """Gives the network each latent frame's "frame_shot" [B, T], and "frame_offsets" [B, T, 3] for its positions."""

    name = "shots"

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
