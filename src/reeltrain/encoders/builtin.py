"""Encoders with nothing to download: pixel space, a cosine transform of pixel blocks, and hashed word vectors."""

import hashlib
import math
import re
import unicodedata
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from reeltrain.core.encoder import Autoencoder, Tensors, TextEncoder, pad_to_cells
from reeltrain.core.files import write_json
from reeltrain.core.geometry import UNIT, Shape


class PixelSpace(Autoencoder):
    """No VAE: the latents are the pixels."""

    channels = 3
    stride = UNIT

    def settings(self) -> dict[str, Any]:
        return {"_class_name": "pixels"}

    def posterior(self, pixels: Tensor) -> Tensors:
        return {"mean": pixels}

    def decode(self, latents: Tensor) -> Tensor:
        return latents.clamp(-1, 1)

    def save(self, pipeline: Path) -> dict[str, list[str]]:
        write_json(pipeline / "vae" / "config.json", self.settings())
        return {}


# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+|[^\w\s.,;:!?'\"-]")
_POSITION_WEIGHT = 0.25


class WordVectors(TextEncoder):
    """A text encoder that gives each word a fixed vector made from its hash, plus a smaller one for its position."""

    width = 64

    def __init__(self, length: int) -> None:
        self.length = length

    def settings(self) -> dict[str, Any]:
        return {"model_type": "words", "length": self.length}

    def encode(self, value: str) -> Tensors:
        words = _WORD.findall(unicodedata.normalize("NFKC", value).casefold())[: self.length - 1]
        rows = [self._vector(word) + _POSITION_WEIGHT * self._vector(f"<{at}>") for at, word in enumerate(words)]
        return {"text": torch.from_numpy(np.stack([*rows, self._vector("<end>")]))}

    def _vector(self, word: str) -> np.ndarray:
        # Trained models depend on these values, and a hash, unlike a library's generator, never changes.
        digest = hashlib.shake_128(word.encode(errors="replace")).digest(self.width // 8)
        return np.unpackbits(np.frombuffer(digest, np.uint8)).astype(np.float32) * 2 - 1

    def save(self, pipeline: Path) -> dict[str, list[str]]:
        write_json(pipeline / "text_encoder" / "config.json", {"model_type": "words"})
        return {}


_BLOCK = Shape(4, 16, 16)
_KEPT = 512
_COLOURS = ((1.0, 1.0, 1.0), (1.0, 0.0, -1.0), (1.0, -2.0, 1.0))
_MEAN_SQUARE = 0.1  # of a typical pixel in [-1, 1]
_WHITENING = 0.3  # 0 keeps the pixels' scales, and 1 gives every coefficient the same


class CosineBlocks(Autoencoder):
    """An autoencoder that keeps the strongest DCT coefficients of each block of pixels.

    In raw pixels a patch's mean colour outweighs its detail a hundredfold, so a network learns the detail last. These
    latents are a sixth the size and closer in scale. Trained models depend on all the constants above.
    """

    channels = _KEPT
    stride = _BLOCK
    pads = True

    def settings(self) -> dict[str, Any]:
        return {"_class_name": "dct"}

    def posterior(self, pixels: Tensor) -> Tensors:
        basis, scale = _transform()
        weight = (basis * scale.view(-1, 1, 1, 1, 1)).to(pixels.device)
        return {"mean": functional.conv3d(pad_to_cells(pixels, _BLOCK)[None], weight, stride=_BLOCK)[0]}

    def decode(self, latents: Tensor) -> Tensor:
        basis, scale = _transform()
        weight = (basis / scale.view(-1, 1, 1, 1, 1)).to(latents.device)
        return functional.conv_transpose3d(latents[None].float(), weight, stride=_BLOCK)[0].clamp(-1, 1)

    def save(self, pipeline: Path) -> dict[str, list[str]]:
        write_json(pipeline / "vae" / "config.json", self.settings())
        return {}


@cache
def _transform() -> tuple[Tensor, Tensor]:
    """Returns the orthonormal basis [kept, 3, T, H, W], and a scale for each coefficient."""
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
    """Returns the DCT-II matrix, with one frequency in each row."""
    steps = torch.arange(length, dtype=torch.float64)
    return functional.normalize(torch.cos(math.pi * steps[:, None] * (steps + 0.5) / length), dim=1)


def _typical_variances() -> Tensor:
    """Variances [3, T, H, W] of a typical clip: they fall with frequency, and are lower for motion and colour."""
    time, rows, columns = torch.meshgrid(*(torch.arange(n, dtype=torch.float64) / n for n in _BLOCK), indexing="ij")
    power = (rows**2 + columns**2 + (0.3 * time) ** 2 + (0.3 / _BLOCK.width) ** 2) ** -1.2
    power = torch.stack([share * torch.where(time > 0, 0.15 * power, power) for share in (1.0, 0.03, 0.01)])
    return power * _MEAN_SQUARE / power.mean()
