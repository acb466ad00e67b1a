"""Rotary and absolute positions, with the original's interpolation."""

import torch
from torch import Tensor

from reeltrain.families.opensora.architecture import Architecture
from reeltrain.interfaces.geometry import Shape
from reeltrain.nn.rotary import Rotary, grid_positions, rotary_tables


def rotary_positions(architecture: Architecture, grid: Shape, device: torch.device) -> Rotary:
    """Time, row and column each turn a third of a head."""
    axes = [torch.arange(size, device=device) / scale for size, scale in zip(grid, architecture.scales, strict=True)]
    return rotary_tables(grid_positions(axes), [architecture.attention_head_dim // 3] * 3)


def as_adjacent_pairs(head: Tensor) -> Tensor:
    """The original pairs channel j of each third with j + half. Reordering query and key alike keeps their product."""
    return head.unflatten(-1, (3, 2, -1)).transpose(-1, -2).flatten(-3)


def absolute_positions(architecture: Architecture, grid: Shape, device: torch.device) -> Tensor:
    """[1, N, D] in fp32. Any grid is stretched over the extent of the configured one."""
    time, rows, columns = (
        torch.arange(size, device=device) * (configured / size / scale)
        for size, configured, scale in zip(grid, architecture.configured_grid, architecture.scales, strict=True)
    )
    half = architecture.width // 2
    in_frame = torch.cat(torch.broadcast_tensors(_waves(columns, half)[None], _waves(rows, half)[:, None]), dim=-1)
    return (_waves(time, architecture.width)[:, None, None] + in_frame).flatten(0, 2)[None]


def _waves(positions: Tensor, channels: int) -> Tensor:
    tables = rotary_tables(positions[None, :, None], [channels])
    return torch.cat([tables.sin, tables.cos], dim=-1)[0, :, 0]
