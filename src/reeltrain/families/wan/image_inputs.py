"""The first and last frames of Wan's I2V and FLF2V models, as extra input channels."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reeltrain.conditioning.config import FirstFrameConfig
from reeltrain.conditioning.first_frame import FirstFrame, end_frame, has_first_frame
from reeltrain.core.batch import Batch
from reeltrain.core.encoder import Autoencoder, Encoder, EncodeRequest, Tensors
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.example import Example


class FramesInChannels(FirstFrame):
    """Gives the network "condition_latents" [B, stride + C, T, H, W], and with CLIP "image_tokens" [B, L, D].

    The channels are a mask for each frame of a latent frame, then the latents of a clip that is grey except for the
    given frames.
    """

    takes_last = needs_image = True

    def __init__(
        self, config: FirstFrameConfig, autoencoder: Autoencoder, image_encoder: Encoder | None, needs_last: bool
    ) -> None:
        """`needs_last` is for FLF2V, whose CLIP always sees the last frame too."""
        super().__init__(config, autoencoder)
        if needs_last and config.last < 1:
            raise ReeltrainError(
                "conditioning.first_frame.last: this model always sees the last frame. Remove the key."
            )
        self._image_encoder, self._needs_last = image_encoder, needs_last
        self._stride = autoencoder.stride.frames

    def encode(self, example: Example) -> dict[str, EncodeRequest]:
        requests = {}
        if self._image_encoder and (example.known is None or example.known.first):
            ends = (0, -1) if self._needs_last else (0,)
            requests = {f"tokens {end}": end_frame(self._image_encoder, example, end) for end in ends}
        for with_last in self.endings(example) if has_first_frame(example) else ():
            for number, (part, kept) in enumerate(_kept_frames(example, with_last)):
                key = f"{part.clip.key} only {kept}" if kept and part.clip else f"grey {part.shape}"
                requests[f"{with_last} {number}"] = EncodeRequest(self.autoencoder, key, partial(_only, part, kept))
        return requests

    def apply(
        self, batch: Batch, example: Example, encoded: Mapping[str, Tensors], rng: np.random.Generator | None
    ) -> Batch:
        given = self.is_given(example, rng)
        if self._image_encoder:
            tokens = torch.cat([encoded[name]["tokens"] for name in ("tokens 0", "tokens -1") if name in encoded])
            batch = batch.with_inputs(image_tokens=tokens[None] * given)
        if not given:
            _, channels, *cells = batch.latents.shape
            return batch.with_inputs(condition_latents=torch.zeros(1, self._stride + channels, *cells))
        with_last = self.endings(example)[-1] and (rng is None or rng.random() < self.config.last)
        parts = [
            self._with_mask(encoded[f"{with_last} {number}"]["mean"], part.shape.frames, kept)
            for number, (part, kept) in enumerate(_kept_frames(example, with_last))
        ]
        return batch.with_inputs(condition_latents=torch.cat(parts, dim=1)[None])

    def check_request(self, given: Mapping[str, Any]) -> None:
        super().check_request(given)
        if self._needs_last and "image" in given and "last_image" not in given:
            raise ReeltrainError("This model needs the last frame too. Give it (--last-image, or `last_image`).")

    def _with_mask(self, latents: Tensor, frames: int, kept: list[int]) -> Tensor:
        mask = torch.zeros(frames)
        mask[kept] = 1
        # The first frame has a latent frame to itself, and so fills all of that one's channels.
        channels = torch.cat([mask[:1].expand(self._stride - 1), mask]).view(-1, self._stride).T
        return torch.cat([channels[:, :, None, None].expand(-1, -1, *latents.shape[2:]), latents])


def _kept_frames(example: Example, with_last: bool) -> list[tuple[Example, list[int]]]:
    parts = example.parts
    return [(part, [0] * (n == 0) + [-1] * (with_last and n == len(parts) - 1)) for n, part in enumerate(parts)]


def _only(part: Example, kept: list[int]) -> Tensor:
    grey = torch.zeros(3, *part.shape)
    if kept and part.clip:
        grey[:, kept] = part.clip.load()[:, kept]
    return grey
