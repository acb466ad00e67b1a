"""Running a causal VAE on one piece of a clip at a time."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

Convert = Callable[[Tensor], Tensor]


def in_pieces(convert: Convert, clip: Tensor, *, frames: int, side: int, overlap: int) -> Tensor:
    """`convert` on chunks of `frames`, cut into square tiles. Sizes count cells of `clip`, [B, C, T, H, W]."""
    by_columns = partial(_in_strips, convert, axis=4, size=side, overlap=overlap)
    by_tiles = partial(_in_strips, by_columns, axis=3, size=side, overlap=overlap)
    # A chunk's first frame comes out as a still, so each later chunk starts one frame early and drops that output.
    starts = range(0, max(clip.shape[2] - 1, 1), frames - 1)
    return torch.cat([by_tiles(clip[:, :, start : start + frames])[:, :, min(start, 1) :] for start in starts], dim=2)


def _in_strips(convert: Convert, clip: Tensor, *, axis: int, size: int, overlap: int) -> Tensor:
    """Neighbouring strips fade into each other linearly."""
    length = clip.shape[axis]
    joined: list[Tensor] = []
    for start in range(0, max(length - overlap, 1), size - overlap):
        cells = min(size, length - start)
        strip = convert(clip.narrow(axis, start, cells)).movedim(axis, -1)
        if joined:
            shared = overlap * strip.shape[-1] // cells
            ramp = (torch.arange(shared, device=strip.device) / shared).type_as(strip)
            joined[-1][..., -shared:].lerp_(strip[..., :shared], ramp)
            strip = strip[..., shared:]
        joined.append(strip)
    return torch.cat(joined, dim=-1).movedim(-1, axis)
