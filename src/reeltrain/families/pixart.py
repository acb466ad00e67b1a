"""What Latte-1 and Open-Sora-Plan both inherit from PixArt: the names of their layers, and so how those are treated."""

import numpy as np
import torch
from torch import Tensor

from reeltrain.families.family import Family
from reeltrain.families.scratch import QUIET_PATCHES, QUIET_TIME, open_gates

_QUIET_START = {
    "pos_embed.proj.weight": QUIET_PATCHES,
    "adaln_single.emb.timestep_embedder.linear_1.weight": QUIET_TIME,
}


class PixArtFamily(Family):
    def initial_weight(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
        if name == "adaln_single.linear.bias":
            return open_gates(shape)
        if name.startswith(("proj_out.", "adaln_single.linear.")):
            return torch.zeros(shape)
        return super().initial_weight(name, shape, rng) * _QUIET_START.get(name, 1.0)

    def keeps_fp32(self, name: str) -> bool:
        return any(part in name for part in ("adaln_single.", "scale_shift_table", ".norm1.", ".norm2."))
