"""Items as conditionings and encoders see them."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from reeltrain.data.clips import Clip, Cutter, Item
from reeltrain.interfaces.example import Example, Pixels
from reeltrain.media.read import DECODER_VERSION


def to_pixels(frames: np.ndarray) -> Tensor:
    """From [T, H, W, 3] in uint8 to [3, T, H, W] in [-1, 1]."""
    return torch.from_numpy(frames).permute(3, 0, 1, 2).float().contiguous() / 127.5 - 1


def example_of(cutter: Cutter, item: Item, variant: int) -> Example:
    clip = cutter.clip(item, variant)
    return Example(clip.shape, item.captions, item.record.label, _pixels(item, clip))


def _pixels(item: Item, clip: Clip) -> Pixels:
    window = clip.window
    # A still is the same at any rate, and a clip of constant rate is the same whether it is cut by time or by count.
    timing = (window.step, window.by_time and not item.info.constant_rate) if item.length > 1 else ()
    cut = (*clip.shape, window.first, window.end, window.offset, *timing, *clip.scaled, *clip.corner, clip.flipped)
    return Pixels(f"{item.digest} {DECODER_VERSION} {cut}", partial(_load, item, clip))


def _load(item: Item, clip: Clip) -> Tensor:
    return to_pixels(clip.read(item))
