"""Joint training on images and videos."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from reeltrain.conditioning.captions import pick_caption
from reeltrain.conditioning.config import StillsConfig
from reeltrain.core.batch import Batch, collate
from reeltrain.core.conditioning import Conditioning
from reeltrain.core.encoder import Autoencoder, EncodeRequest, Tensors
from reeltrain.core.example import Example
from reeltrain.core.geometry import Geometry


class Stills(Conditioning):
    """Appends stills to the clip's latent frames. Each input of `captioners` is given for them as `still_<name>`."""

    name = "stills"

    def __init__(self, config: StillsConfig, autoencoder: Autoencoder, captioners: Sequence[Conditioning]) -> None:
        self._dropout, self._count = config.dropout, config.count
        self._autoencoder = autoencoder
        self._captioners = captioners

    def encode(self, example: Example) -> dict[str, EncodeRequest]:
        encodings: dict[str, EncodeRequest] = {}
        for still in example.stills:
            for captioner in self._captioners:
                encodings |= captioner.encode(replace(still, captions=(*still.captions, "")))
            if still.clip:
                encodings[still.clip.key] = EncodeRequest(self._autoencoder, still.clip.key, still.clip.load)
        return encodings

    def apply(
        self, batch: Batch, example: Example, encoded: Mapping[str, Tensors], rng: np.random.Generator | None
    ) -> Batch:
        if not example.stills:
            return batch
        dropped = rng is not None and rng.random() < self._dropout
        stills = collate([self._still_batch(still, encoded, rng, dropped) for still in example.stills])
        latents = torch.cat([batch.latents, stills.latents.transpose(0, 2)], dim=2)
        inputs = {f"still_{name}": value[None] for name, value in stills.inputs.items()}
        return replace(batch.with_inputs(**inputs), latents=latents, stills=len(example.stills))

    def training_geometry(self, geometry: Geometry) -> Geometry:
        return replace(geometry, extra_frames=geometry.extra_frames + self._count)

    def _still_batch(
        self, still: Example, encoded: Mapping[str, Tensors], rng: np.random.Generator | None, dropped: bool
    ) -> Batch:
        assert still.clip is not None, "stills come from a dataset"
        batch = Batch(self._autoencoder.latents(encoded[still.clip.key], rng)[None])
        captioned = Example(still.shape) if dropped else replace(still, captions=(pick_caption(still, rng),))
        for captioner in self._captioners:
            batch = captioner.apply(batch, captioned, encoded, None)
        return batch
