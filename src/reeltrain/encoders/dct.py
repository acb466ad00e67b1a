"""An autoencoder with nothing to download or learn: the strongest cosine coefficients of each block of pixels.

In raw pixels a patch's mean colour outweighs its detail a hundredfold, and a network learns the detail last. These
latents are a sixth the size, and their scales are closer together.
"""

import math
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from reeltrain.core.encoder import Autoencoder, Tensors, filled_up
from reeltrain.core.files import write_json
from reeltrain.core.geometry import Shape

_BLOCK = Shape(4, 16, 16)
_KEPT = 512
_COLOURS = ((1.0, 1.0, 1.0), (1.0, 0.0, -1.0), (1.0, -2.0, 1.0))
_MEAN_SQUARE = 0.1  # of a typical pixel in [-1, 1]
_WHITENING = 0.3  # 0 keeps the pixels' scales, and 1 gives every coefficient the same


class CosineBlocks(Autoencoder):
    """Trained models depend on every constant of this module."""

    channels = _KEPT
    stride = _BLOCK
    pads = True

    def settings(self) -> dict[str, Any]:
        return {"_class_name": "dct"}

    def posterior(self, pixels: Tensor) -> Tensors:
        basis, scale = _transform()
        weight = (basis * scale.view(-1, 1, 1, 1, 1)).to(pixels.device)
        return {"mean": functional.conv3d(filled_up(pixels, _BLOCK)[None], weight, stride=_BLOCK)[0]}

    def decode(self, latents: Tensor) -> Tensor:
        basis, scale = _transform()
        weight = (basis / scale.view(-1, 1, 1, 1, 1)).to(latents.device)
        return functional.conv_transpose3d(latents[None].float(), weight, stride=_BLOCK)[0].clamp(-1, 1)

    def save(self, pipeline: Path) -> dict[str, list[str]]:
        write_json(pipeline / "vae" / "config.json", self.settings())
        return {}


@cache
def _transform() -> tuple[Tensor, Tensor]:
    """The orthonormal basis [kept, 3, T, H, W], and a factor for each coefficient."""
    with torch.device("cpu"):
        variances = _typical_variances()
        order = variances.flatten().argsort(descending=True, stable=True)[:_KEPT]
        colours = functional.normalize(torch.tensor(_COLOURS, dtype=torch.float64), dim=1)
        axes = zip((colours, *map(_cosines, _BLOCK)), torch.unravel_index(order, variances.shape), strict=True)
        basis = torch.einsum("kc,kt,kh,kw->kcthw", *(rows[index] for rows, index in axes))
    kept = variances.flatten()[order]
    scale = kept ** (-_WHITENING / 2)
    return basis.float(), (scale / (kept * scale**2).mean().sqrt()).float()


def _cosines(length: int) -> Tensor:
    """The DCT-II, with a frequency in each row."""
    steps = torch.arange(length, dtype=torch.float64)
    return functional.normalize(torch.cos(math.pi * steps[:, None] * (steps + 0.5) / length), dim=1)


def _typical_variances() -> Tensor:
    """[3, T, H, W]. Footage loses power with frequency, and has less in motion, and in colour than in brightness."""
    time, rows, columns = torch.meshgrid(*(torch.arange(n, dtype=torch.float64) / n for n in _BLOCK), indexing="ij")
    power = (rows**2 + columns**2 + (0.3 * time) ** 2 + (0.3 / _BLOCK.width) ** 2) ** -1.2
    power = torch.stack([share * torch.where(time > 0, 0.15 * power, power) for share in (1.0, 0.03, 0.01)])
    return power * _MEAN_SQUARE / power.mean()
