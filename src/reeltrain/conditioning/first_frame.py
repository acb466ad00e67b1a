"""Image to video: the frames that a clip starts or ends with."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reeltrain.conditioning.config import FirstFrameConfig
from reeltrain.core.batch import Batch
from reeltrain.core.conditioning import Conditioning
from reeltrain.core.encoder import Autoencoder, Encoder, EncodeRequest, Tensors
from reeltrain.core.errors import ReeltrainError, refuse
from reeltrain.core.example import Example, Pixels


class FirstFrame(Conditioning):
    """Makes the first latent frame clean and unscored. A network that takes the frame in another way subclasses it."""

    name = "first_frame"
    request_inputs = ("image", "last_image")
    takes_last = False
    """Whether the last frame can be given too."""
    needs_image = False
    """Whether sampling needs an image, unless the run trained with `dropout`."""

    def __init__(self, config: FirstFrameConfig, autoencoder: Autoencoder) -> None:
        require_first_only(config, self.takes_last)
        self.config, self.autoencoder = config, autoencoder

    def encode(self, example: Example) -> dict[str, EncodeRequest]:
        return {"first": end_frame(self.autoencoder, example, 0)} if has_first_frame(example) else {}

    def apply(
        self, batch: Batch, example: Example, encoded: Mapping[str, Tensors], rng: np.random.Generator | None
    ) -> Batch:
        return with_clean_start(batch, encoded["first"]["mean"]) if self.is_given(example, rng) else batch

    def is_given(self, example: Example, rng: np.random.Generator | None) -> bool:
        return has_first_frame(example) and not (rng is not None and rng.random() < self.config.dropout)

    def endings(self, example: Example) -> list[bool]:
        """Returns the possible values of "the last frame is given"."""
        return outcomes(self.config.last) if example.known is None else [example.known.last]

    def pictures(self, example: Example) -> list[Tensor]:
        ends = (0, -1)[: has_first_frame(example) * (1 + self.endings(example)[-1])]
        return [end_frame(self.autoencoder, example, end).load() for end in ends]

    def check_request(self, given: Mapping[str, Any]) -> None:
        needs_image = "last_image" in given or (self.needs_image and not self.config.dropout)
        refuse(
            (needs_image and "image" not in given, "This model starts from an image. Give one (--image, or `image`)."),
            ("last_image" in given and not self.takes_last, FIRST_ONLY),
        )


FIRST_ONLY = "This model takes a first image only. Leave out the last one."


def require_first_only(config: FirstFrameConfig | None, takes_last: bool) -> None:
    if config and config.last and not takes_last:
        raise ReeltrainError(
            "conditioning.first_frame.last: this model takes a first frame only. Remove the key, or name an I2V model."
        )


def has_first_frame(example: Example) -> bool:
    """Whether the first frame can be given. For a still, that would leave nothing to learn."""
    return example.shape.frames > 1 if example.known is None else example.known.first


def with_clean_start(batch: Batch, first: Tensor) -> Batch:
    given = torch.zeros_like(batch.latents[:, :1], dtype=torch.bool)
    given[:, :, 0] = True
    return replace(batch, latents=torch.cat([first[None], batch.latents[:, :, 1:]], dim=2), given=given)


def outcomes(chance: float) -> list[bool]:
    """Returns the results that a draw with this chance can have."""
    return [False] * (chance < 1) + [True] * (chance > 0)


def end_frame(encoder: Encoder, example: Example, end: int) -> EncodeRequest:
    """`end` is 0 for the first frame, and -1 for the last."""
    clip = example.parts[end].clip
    assert clip is not None, "an example whose frames are known has pixels"
    return frame_request(encoder, clip, end)


def frame_request(encoder: Encoder, clip: Pixels, index: int) -> EncodeRequest:
    return EncodeRequest(encoder, f"{clip.key} frame {index}", lambda: clip.load()[:, [index]])
