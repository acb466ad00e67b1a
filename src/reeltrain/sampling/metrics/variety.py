"""How much videos move, and how much they differ. Distillation and rewards are known to lower both."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from PIL import Image

_SIDE = 32


def miniature(frames: np.ndarray) -> np.ndarray:
    """Returns [T, 32, 32, 3] in [0, 1]. Grain and fine detail average out, so that they do not count as motion."""
    small = [Image.fromarray(frame).resize((_SIDE, _SIDE), Image.Resampling.BOX) for frame in frames]
    return np.array(small, np.float32) / 255


def motion(small: np.ndarray) -> float:
    """Returns a `miniature`'s mean change from frame to frame, without that of a whole frame's colour: flicker."""
    changes = np.diff(small - small.mean((1, 2), keepdims=True), axis=0)
    return float(np.abs(changes).mean()) if len(changes) else 0.0


def diversity(smalls: Sequence[np.ndarray], prompts: Sequence[object]) -> float | None:
    """Returns the mean difference between two `miniature`s of the same prompt, or None if no prompt has two."""
    pairs = combinations(zip(smalls, prompts, strict=True), 2)
    gaps = [np.abs(a - b).mean() for (a, own), (b, other) in pairs if own == other and a.shape == b.shape]
    return float(np.mean(gaps)) if gaps else None
