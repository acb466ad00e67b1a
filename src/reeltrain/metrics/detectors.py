"""The networks whose features are compared."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from reeltrain.metrics import i3d
from reeltrain.metrics.i3d_files import read_i3d


class Detector:
    def __init__(self, file: Path, device: torch.device) -> None:
        self.device = device
        self._network = i3d.I3D(read_i3d(file)).to(device)

    @torch.no_grad()
    def features(self, clips: np.ndarray | Tensor) -> np.ndarray:
        """uint8 [N, T, H, W, 3] to float32 [N, D]."""
        rows = []
        for clip in clips:
            frames = torch.as_tensor(clip).to(self.device).permute(0, 3, 1, 2).float()
            frames = functional.interpolate(frames, (i3d.SIDE, i3d.SIDE), mode="bilinear") / 127.5 - 1
            rows.append(self._network(frames.transpose(0, 1)[None]))
        return torch.cat(rows).cpu().numpy()


def load_detector(name: str | Path, device: torch.device | str = "cpu") -> Detector:
    return Detector(Path(name), torch.device(device))
