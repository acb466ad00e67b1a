"""The encoders with nothing to download: pixel space, and word vectors."""

import hashlib
import re
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reeltrain.core.encoder import Autoencoder, Tensors, TextEncoder
from reeltrain.core.files import write_json
from reeltrain.core.geometry import UNIT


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
    """Each word is a fixed vector made from its hash, plus a fainter one for its position."""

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
