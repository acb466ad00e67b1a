from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from reeltrain.errors import ReeltrainError
from reeltrain.interfaces.encoder import Autoencoder, to_bytes
from reeltrain.media.write import write_video


@dataclass(frozen=True, eq=False)
class Video:
    frames: np.ndarray
    """[frames, height, width, 3], RGB in uint8."""
    fps: float

    def save(self, path: str | Path) -> None:
        """Write an .mp4, a .gif, or a .png contact sheet."""
        write_video(Path(path), self.frames, self.fps)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.frames, dtype=dtype, copy=copy)


def decode_video(autoencoder: Autoencoder, latents: Tensor, fps: float) -> Video:
    """The autoencoder must be loaded."""
    pixels = autoencoder.decode(latents[0])
    if not pixels.isfinite().all():
        raise ReeltrainError("The sample holds NaN. Try train.precision=bf16 or fp32, and model.vae_precision=fp32.")
    return Video(to_bytes(pixels.cpu()).numpy(), fps)
