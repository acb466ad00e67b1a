"""What EasyAnimate V3 and V4 add to inpainting: a mask that goes through the VAE, and CLIP's view of one frame."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from reeltrain.conditioning.config import ClipImageConfig
from reeltrain.conditioning.inpaint import Inpaint
from reeltrain.core.batch import Batch
from reeltrain.core.conditioning import Conditioning
from reeltrain.core.encoder import Encoder, EncodeRequest, Tensors
from reeltrain.core.example import Example
from reeltrain.core.rng import generator

_ALWAYS = 2.0  # beyond every time


class EncodedMaskInpaint(Inpaint):
    """Inpainting with an encoded mask: "inpaint_latents" [B, 2 C, T, H, W] start with the latents of the mask."""

    def encode(self, example: Example) -> dict[str, EncodeRequest]:
        requests = super().encode(example)
        if not requests:
            return requests
        mask = requests.get("mask")

        def load() -> Tensor:
            return (mask.load().float() if mask else torch.ones(())).expand(3, *example.shape).clone()

        key = f"pixels of the mask {mask.key if mask else example.shape}"
        return requests | {"mask clip": EncodeRequest(self._autoencoder, key, load)}

    def _mask_channels(self, batch: Batch, encoded: Mapping[str, Tensors], rng: np.random.Generator | None) -> Tensor:
        return self._autoencoder.latents(encoded["mask clip"], rng)


class ClipFrame(Conditioning):
    """Gives the network "clip_tokens" [B, L, D] of one unmasked frame, to be read at times below "clip_below" [B]."""

    name = "clip_image"
    request_inputs = ("image",)

    def __init__(self, config: ClipImageConfig, encoder: Encoder) -> None:
        self._config = config
        self._encoder = encoder

    def encode(self, example: Example) -> dict[str, EncodeRequest]:
        clip, frame = example.clip, self._frame(example)
        if clip is None or frame is None:
            return {}
        return {"frame": EncodeRequest(self._encoder, f"{clip.key} frame {frame}", lambda: clip.load()[:, [frame]])}

    def apply(
        self, batch: Batch, example: Example, encoded: Mapping[str, Tensors], rng: np.random.Generator | None
    ) -> Batch:
        if not encoded:
            return batch
        below = self._config.sampling_below
        if rng is not None:
            below = 0.0 if rng.random() < self._config.dropout else _ALWAYS
        return batch.with_inputs(clip_tokens=encoded["frame"]["tokens"][None], clip_below=torch.tensor([below]))

    def pictures(self, example: Example) -> list[Tensor]:
        return [request.load() for request in self.encode(example).values()]

    def negative_example(self, example: Example) -> Example:
        return replace(example, without=example.without | {self.name})

    def _frame(self, example: Example) -> int | None:
        if example.clip is None or self.name in example.without or (example.known and not example.known.first):
            return None
        if example.variant is None or example.shape.frames == 1:
            return 0
        rng = generator(example.clip.key, example.variant, "clip frame")
        return 0 if rng.random() < self._config.first else int(rng.integers(1, example.shape.frames))


class ImageSizes(Conditioning):
    """Gives the network "image_sizes" [B, 6]: an original size, the clip's, and the corner of a crop."""

    name = "image sizes"

    def apply(
        self, batch: Batch, example: Example, encoded: Mapping[str, Tensors], rng: np.random.Generator | None
    ) -> Batch:
        return batch.with_inputs(image_sizes=torch.tensor([[1024.0, 1024, *example.shape[1:], 0, 0]]))
