"""LTX-2's conditionings: a compressed first frame, in-context control video, and the passes of its guidance."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from reeltrain.conditioning.config import FirstFrameConfig
from reeltrain.conditioning.first_frame import FirstFrame
from reeltrain.core.batch import Batch
from reeltrain.core.conditioning import Conditioning
from reeltrain.core.encoder import Autoencoder, EncodeRequest, Tensors, to_bytes
from reeltrain.core.example import Example, Pixels
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.families.ltx2.encoders import ltx2_convention


class CompressedStart(FirstFrame):
    """Puts a user's image through H.264. The model has seen only frames of videos, and barely moves a clean one."""

    def __init__(self, config: FirstFrameConfig, autoencoder: Autoencoder, crf: int) -> None:
        super().__init__(config, autoencoder)
        self._crf = crf

    def encode(self, example: Example) -> dict[str, EncodeRequest]:
        if (clip := example.clip) is None or example.known is None:
            return super().encode(example)

        def load() -> Tensor:
            compressed = ltx2_convention("apply_image_conditioning_crf")
            frame = compressed(to_bytes(clip.load()[:, :1])[0].numpy(), self._crf)
            return torch.from_numpy(frame).permute(2, 0, 1)[:, None] / 127.5 - 1

        return super().encode(replace(example, clip=Pixels(f"{clip.key} at CRF {self._crf}", load)))


class InContext(Conditioning):
    """Gives the network "context_latents" [B, C, T, H, W]: a control video, as clean tokens at the clip's positions.

    It may have smaller sides and a lower frame rate than the clip. "context_step" [B] is the ratio of the rates.
    """

    name = "control_video"
    reads_paired = ("control",)

    def __init__(
        self, dropout: float, autoencoder: Autoencoder, geometry: Geometry, *, downscale: int, frame_step: int
    ) -> None:
        self._dropout, self._autoencoder, self._geometry = dropout, autoencoder, geometry
        self._downscale, self._frame_step = downscale, frame_step

    def encode(self, example: Example) -> dict[str, EncodeRequest]:
        if not (control := example.paired.get("control")):
            return {}
        if self._downscale == self._frame_step == 1:
            return {"control": EncodeRequest(self._autoencoder, control.key, control.load)}
        shape, step = self._shape(example.shape), self._frame_step

        def load() -> Tensor:  # the first frame has a latent frame to itself, so the steps start after it
            pixels = control.load()
            kept = torch.cat([pixels[:, :1], pixels[:, 1::step]], dim=1)[:, : shape.frames]
            return functional.interpolate(kept, (shape.height, shape.width), mode="area")

        return {"control": EncodeRequest(self._autoencoder, f"{control.key} as {tuple(shape)} by {step}", load)}

    def apply(
        self, batch: Batch, example: Example, encoded: Mapping[str, Tensors], rng: np.random.Generator | None
    ) -> Batch:
        if not encoded or (rng is not None and rng.random() < self._dropout):
            return batch
        step = torch.tensor([float(self._frame_step)])
        return batch.with_inputs(context_latents=encoded["control"]["mean"][None], context_step=step)

    def pictures(self, example: Example) -> list[Tensor]:
        return [example.paired["control"].load()] if "control" in example.paired else []

    def training_geometry(self, geometry: Geometry) -> Geometry:
        return replace(geometry, alone=True)  # of two clips of one shape, only one may have a control video

    def context_tokens(self, example: Example) -> int:
        return self._geometry.tokens(self._shape(example.shape)) * ("control" in example.paired)

    def _shape(self, clip: Shape) -> Shape:
        """Returns the control video's shape, in whole latent cells."""
        stride, cells = self._geometry.stride, self._geometry.latent_shape(clip)
        frames = 1 + (cells.frames - 1) // self._frame_step * stride.frames
        rows, columns = (-(-count // self._downscale) for count in cells[1:])
        return Shape(frames, rows * stride.height, columns * stride.width)


class Perturbations(Conditioning):
    """Marks what a guidance pass leaves out by input names, since reading a value would wait for the device."""

    name = "perturbations"

    def apply(
        self, batch: Batch, example: Example, encoded: Mapping[str, Tensors], rng: np.random.Generator | None
    ) -> Batch:
        return batch.with_inputs(**{f"without {part}": torch.ones(1) for part in example.without})
