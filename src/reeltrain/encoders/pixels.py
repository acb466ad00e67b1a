"""Training in pixel space."""

from pathlib import Path
from typing import Any

from torch import Tensor

from reeltrain.files import write_json
from reeltrain.interfaces.encoder import Autoencoder, Tensors
from reeltrain.interfaces.geometry import UNIT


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
