"""Recipe defaults for the built-in sizes of any family."""

from typing import Any

from reeltrain.families.family import Family
from reeltrain.interfaces.geometry import UNIT


def scratch_defaults(family: Family, lr: float) -> dict[str, Any]:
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
        "objective": {"prediction": "clean", "time_density": "logit_normal", "logit_mean": 1.2},
        "optimizer": {"lr": lr, "betas": [0.9, 0.99]},
        "train": {"batch_size": 8, "steps": 1000},
        "ema": {"decay": 0.98},
        "sampling": {"steps": 20, "guidance": 2.0},
    }
