from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reeltrain.errors import ReeltrainError
from reeltrain.families.family import Family
from reeltrain.interfaces.encoder import to_bytes
from reeltrain.interfaces.example import Example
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


def decode_frames(family: Family, latents: Tensor, example: Example) -> np.ndarray:
    """Shot by shot, and without the references that follow them. The autoencoder must be loaded."""
    lengths = [family.geometry.latent_shape(part.shape).frames for part in example.parts]
    shots = latents[0, :, : sum(lengths)].split(lengths, dim=1)
    pixels = torch.cat([family.autoencoder.decode(shot).cpu() for shot in shots], dim=1)
    if not pixels.isfinite().all():
        raise ReeltrainError("The sample holds NaN. Try train.precision=bf16 or fp32, and model.vae_precision=fp32.")
    return to_bytes(pixels).numpy()


def side_by_side(clips: list[np.ndarray]) -> np.ndarray:
    """Clips of one size, of which a still stays in view throughout."""
    shape = max(clip.shape for clip in clips)
    gap = np.full((*shape[:2], 2 * max(shape[2] // 128, 1), 3), 128, np.uint8)
    return np.concatenate([part for clip in clips for part in (gap, np.broadcast_to(clip, shape))][1:], axis=2)
