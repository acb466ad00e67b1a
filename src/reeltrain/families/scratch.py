"""Training any family from scratch: recipe defaults, and a start from which it learns quickly."""

from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from reeltrain.core.geometry import UNIT
from reeltrain.families.family import Family

QUIET_PATCHES, QUIET_TIME = 0.05, 0.1
"""Scales on the initial patch and time embeddings, so that neither drowns out the positions and the text."""


class Size(NamedTuple):
    """A built-in model size. `vae=None` means the VAE of the family's released model."""

    layers: int
    heads: int
    head_size: int
    lr: float
    vae: str | None = None
    text_encoder: str = "google/flan-t5-base"
    text_length: int = 128

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    def config(self) -> dict[str, Any]:
        return {"num_layers": self.layers, "num_attention_heads": self.heads, "attention_head_dim": self.head_size}


def open_gates(shape: tuple[int, ...]) -> Tensor:
    """Returns the bias of an adaLN layer, (shift, scale, gate) twice, with the gates at 0.5.

    With DiT's zero gates, a short run ends before attention contributes much.
    """
    return torch.tensor([0.0, 0.0, 0.5] * 2).repeat_interleave(shape[0] // 6)


class QuickStartFamily(Family):
    """An initialisation that learns quickly, for networks with one modulation layer. A subclass names the layers."""

    modulation_layer: ClassVar[str]
    patch_layer: ClassVar[str]
    time_layer: ClassVar[str]

    def initial_weight(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
        if name == f"{self.modulation_layer}.bias":
            return open_gates(shape)
        if name.startswith(("proj_out.", f"{self.modulation_layer}.")):
            return torch.zeros(shape)
        quiet = {f"{self.patch_layer}.weight": QUIET_PATCHES, f"{self.time_layer}.weight": QUIET_TIME}
        return super().initial_weight(name, shape, rng) * quiet.get(name, 1.0)


def scratch_defaults(family: Family, lr: float) -> dict[str, Any]:
    if family.autoencoder.pads:  # the best settings in benchmarks/quality.py
        return {
            "data": {"frames": 8, "fps": 8, "resolution": 48},
            "objective": {
                "prediction": "clean",
                "time_density": "logit_normal",
                "logit_mean": 0.3,
                "logit_std": 1.5,
                "shift": 5.0,
                "stratify": True,
            },
            "optimizer": {"lr": lr, "betas": [0.9, 0.99], "warmup_steps": 50},
            "train": {"batch_size": 16, "steps": 1000},
            "ema": {"decay": 0.995},
            "sampling": {"steps": 20, "guidance": 1.5},
        }
    if family.autoencoder.stride != UNIT:
        return {
            "data": {"frames": 17, "fps": 8, "resolution": 256},
            "objective": {"time_density": "logit_normal"},
            "optimizer": {"lr": lr, "warmup_steps": 100},
            "train": {"batch_size": 32, "steps": 100_000},
            "ema": {"decay": 0.999},
            "sampling": {"steps": 30, "guidance": 4.0},
        }
    # A patch of pixels can hold more values than the network is wide. Noise then cannot pass through it, but clean
    # clips, which vary in far fewer ways, can (Li and He 2025, "Back to Basics").
    return {
        "data": {"frames": 8, "fps": 8, "resolution": 48},
        "objective": {
            "prediction": "clean",
            "time_density": "logit_normal",
            "logit_mean": 1.2,
            "logit_std": 1.5,
            "shift": 2.0,
            "stratify": True,
        },
        "optimizer": {"lr": lr, "betas": [0.9, 0.99], "warmup_steps": 50},
        "train": {"batch_size": 8, "steps": 1000},
        "ema": {"decay": 0.98},
        "sampling": {"steps": 20, "guidance": 2.0},
    }


class PixArtFamily(QuickStartFamily):
    modulation_layer = "adaln_single.linear"
    patch_layer = "pos_embed.proj"
    time_layer = "adaln_single.emb.timestep_embedder.linear_1"

    def keeps_fp32(self, name: str) -> bool:
        return any(part in name for part in ("adaln_single.", "scale_shift_table", ".norm1.", ".norm2."))
