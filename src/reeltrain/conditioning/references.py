"""Reference images, as extra latent frames."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from reeltrain.conditioning.config import ReferencesConfig
from reeltrain.core.batch import Batch
from reeltrain.core.conditioning import Conditioning
from reeltrain.core.encoder import Autoencoder, EncodeRequest, Tensors
from reeltrain.core.example import Example, Pixels
from reeltrain.core.geometry import Geometry
from reeltrain.core.rng import generator

_DISTANCE = 10
_BLACK = -1.0


class References(Conditioning):
    """Appends a clean latent frame for each reference slot, with "frame_offsets" [B, T, 3] for its position.

    An empty slot holds zeros, so a sample's length does not depend on its batch.
    """

    name = "references"
    request_inputs = ("references",)

    def __init__(self, config: ReferencesConfig, autoencoder: Autoencoder, geometry: Geometry) -> None:
        self._config = config
        self._autoencoder = autoencoder
        self._geometry = geometry

    def encode(self, example: Example) -> dict[str, EncodeRequest]:
        config, encodings = self._config, {}
        for view in (view for views in example.references for view in views):
            key, load = view.key, view.load
            if config.patch_mask and example.variant is not None:
                key = f"{view.key} patches {config.patch_mask} {config.patch_size} {example.variant}"
                load = partial(self._with_patches_masked, view, key)
            encodings[view.key] = EncodeRequest(self._autoencoder, key, load)
        return encodings

    def apply(
        self, batch: Batch, example: Example, encoded: Mapping[str, Tensors], rng: np.random.Generator | None
    ) -> Batch:
        config = self._config
        _, channels, frames, *size = batch.latents.shape
        latents = torch.zeros(channels, config.slots, *size)
        for identity, views in enumerate(self.drawn(example, rng)):
            for place, view in enumerate(views, start=identity * config.views):
                latents[:, place : place + 1] = self._autoencoder.latents(encoded[view.key], rng)
        given = torch.zeros(1, 1, frames, *size, dtype=torch.bool) if batch.given is None else batch.given
        return replace(
            self.placed(batch),
            latents=torch.cat([batch.latents, latents[None]], dim=2),
            given=torch.cat([given, given.new_ones(1, 1, config.slots, *size)], dim=2),
        )

    def drawn(self, example: Example, rng: np.random.Generator | None) -> Iterator[list[Pixels]]:
        """Yields each identity's views. Stored runs depend on the order of these draws."""
        if rng is None or rng.random() >= self._config.dropout:
            yield from (self._kept(views, rng) for views in example.references)

    def pictures(self, example: Example) -> list[Tensor]:
        return [view.load() for views in example.references for view in views]

    def negative_example(self, example: Example) -> Example:
        return replace(example, references=())

    def training_geometry(self, geometry: Geometry) -> Geometry:
        return replace(geometry, extra_frames=geometry.extra_frames + self._config.slots)

    def placed(self, batch: Batch) -> Batch:
        """Adds position offsets for the clip's frames and the references."""
        _, _, frames, height, width = batch.latents.shape
        own = batch.inputs.get("frame_offsets", torch.zeros(1, frames, 3, dtype=torch.long))
        end = frames + int(own[0, -1, 0])
        far, rows, columns = end + _DISTANCE, height // self._geometry.patch.height, width // self._geometry.patch.width
        offsets = []
        for place in range(self._config.slots):
            time, row, column = {
                "after_clip": (end + place, 0, 0),
                "later": (far + place, 0, 0),
                "later_and_aside": (far + place, far, far),
                "stacked": (far, 0, 0),
                "stacked_aside": (far, far, far),
                "side_by_side": (far, (place + 1) * rows, (place + 1) * columns),
            }[self._config.positions]
            offsets.append((time - frames - place, row, column))
        return batch.with_inputs(frame_offsets=torch.cat([own, torch.tensor([offsets])], dim=1))

    def _kept(self, views: tuple[Pixels, ...], rng: np.random.Generator | None) -> list[Pixels]:
        if rng is None:
            return list(views)
        weights = self._config.count_weights
        count = len(views) if weights is None else rng.choice(len(weights), p=np.array(weights) / sum(weights))
        return [views[index] for index in rng.permutation(len(views))[:count]]

    def _with_patches_masked(self, view: Pixels, key: str) -> Tensor:
        pixels, side = view.load(), self._config.patch_size
        height, width = pixels.shape[2:]
        rows, columns = -(-height // side), -(-width // side)
        chosen = generator(key).permutation(rows * columns) < round(self._config.patch_mask * rows * columns)
        mask = chosen.reshape(rows, columns).repeat(side, axis=0).repeat(side, axis=1)[:height, :width]
        return pixels.masked_fill(torch.from_numpy(mask), _BLACK)
