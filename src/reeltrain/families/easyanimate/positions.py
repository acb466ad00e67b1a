"""EasyAnimate's rotary positions, as the original has them. diffusers' differ at every aspect but 2:3."""

from collections.abc import Sequence

import torch

from reeltrain.nn.rotary import Rotary, grid_positions, rotary_tables

_BOX_CELLS = (60, 90)  # the latent of a 480 x 720 frame


def video_rotary(grid: Sequence[int], patch: int, head_size: int, device: torch.device) -> Rotary:
    """Time counts latent frames. Rows and columns are fitted, centred, into one box at any resolution."""
    frames, rows, columns = grid
    box_rows, box_columns = (cells // patch for cells in _BOX_CELLS)
    if rows / columns > box_rows / box_columns:
        height, width = box_rows, round(box_rows / rows * columns)
    else:
        height, width = round(box_columns / columns * rows), box_columns

    def axis(count: int, length: int, box: int) -> torch.Tensor:
        return round((box - length) / 2) + torch.arange(count, device=device) * length / count

    axes = [axis(frames, frames, frames), axis(rows, height, box_rows), axis(columns, width, box_columns)]
    side = head_size // 8 * 3
    return rotary_tables(grid_positions(axes), (head_size // 4, side, side))
