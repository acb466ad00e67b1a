"""What both Latte networks do with tokens laid out as [B, frames, positions, D]."""

from typing import Any

import torch
from torch import Tensor, nn

from reeltrain.nn.attention import attention

TIMESTEPS = 1000


def timestep_of(time: Tensor) -> Tensor:
    """Time on the networks' scale. A whole step stays exactly whole, which fp32's k / 1000 x 1000 does not."""
    timestep = time * TIMESTEPS
    return torch.where((timestep - timestep.round()).abs() < 1e-4, timestep.round(), timestep)


def attend_in_groups(query: Tensor, key: Tensor, value: Tensor, heads: int, bias: Tensor | None = None) -> Tensor:
    """Attention within each group of [B, groups, tokens, D]. `bias` is [B x groups, 1, 1, keys]."""
    parts = (part.flatten(0, 1).unflatten(2, (heads, -1)) for part in (query, key, value))
    return attention(*parts, bias=bias).unflatten(0, query.shape[:2])


def across_frames(block: nn.Module, x: Tensor, frames: int, table: Tensor | None, *condition: Any) -> Tensor:
    """Run `block` along time at each position, after adding `table` [1, F, D]. Stills, after `frames`, skip both."""
    clip = x[:, :frames].transpose(1, 2).contiguous()
    if table is not None:
        clip = (clip + table[:, :frames]).type_as(x)
    clip = block(clip, *condition).transpose(1, 2)
    return clip.contiguous() if frames == x.shape[1] else torch.cat([clip, x[:, frames:]], dim=1)
