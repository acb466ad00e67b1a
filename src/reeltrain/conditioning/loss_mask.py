"""Masked loss: a clip's mask, as the weight of each latent cell."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from reeltrain.core.batch import Batch
from reeltrain.core.conditioning import Conditioning
from reeltrain.core.encoder import Encoder, EncodeRequest, Tensors, pad_to_cells
from reeltrain.core.example import Example
from reeltrain.core.geometry import Geometry, Shape


class LossMask(Conditioning):
    """Sets `Batch.weight`: 1 where the mask is white, and `outside` where it is black. Must be applied last."""

    name = "loss mask"
    reads_paired = ("mask",)

    def __init__(self, outside: float, geometry: Geometry) -> None:
        self._outside = outside
        self._geometry = geometry
        self._pool = MaskPool(geometry.stride, pads=geometry.pads, cycle=geometry.cycle)

    def encode(self, example: Example) -> dict[str, EncodeRequest]:
        masks = (part.paired["mask"] for part in (*example.parts, *example.stills) if "mask" in part.paired)
        return {mask.key: EncodeRequest(self._pool, mask.key, mask.load) for mask in masks}

    def apply(
        self, batch: Batch, example: Example, encoded: Mapping[str, Tensors], rng: np.random.Generator | None
    ) -> Batch:
        if not encoded:
            return batch
        weight = torch.ones_like(batch.latents[:, :1])
        # The clip's shots come first and its stills last. References, which lie between, are never scored.
        for parts, start in ((example.parts, 0), (example.stills, weight.shape[2] - len(example.stills))):
            for part in parts:
                end = start + self._geometry.latent_shape(part.shape).frames
                if "mask" in part.paired:
                    inside = encoded[part.paired["mask"].key]["inside"]
                    weight[0, 0, start:end] = self._outside + (1 - self._outside) * inside
                start = end
        return replace(batch, weight=weight)


class MaskPool(Encoder):
    """Pools a mask's pixels to each latent cell's "inside" share. An `Encoder`, so that it is cached."""

    role = "loss-masks"

    def __init__(self, stride: Shape, *, pads: bool = False, cycle: tuple[int, ...] = ()) -> None:
        self._stride, self._pads, self._cycle = stride, pads, cycle

    def settings(self) -> dict[str, Any]:
        return {"stride": self._stride, "pool": self._cycle or ("mean of blocks" if self._pads else "mean")}

    def encode(self, value: Tensor) -> Tensors:
        if self._pads:
            inside = pad_to_cells((value.mean(0, keepdim=True) + 1) / 2, self._stride)
            return {"inside": functional.avg_pool3d(inside, self._stride)[0]}
        frames = functional.avg_pool2d((value.mean(0) + 1) / 2, self._stride[1:])
        if self._cycle:
            ends = takewhile(lambda end: end < len(frames), accumulate(itertools.cycle(self._cycle)))
            return {"inside": torch.stack([part.mean(0) for part in frames.tensor_split(list(ends))])}
        groups, alone = divmod(len(frames), self._stride.frames)  # a causal VAE's first frame is alone
        later = frames[alone:].unflatten(0, (groups, self._stride.frames))
        return {"inside": torch.cat([frames[:alone], later.mean(1)])}
