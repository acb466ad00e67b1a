"""Wan attends to its text padded with zeros to 512 tokens, unmasked, so the padding cannot simply be dropped.

But n equal keys act exactly like one key whose logit is raised by log n, which spares most of the cross-attention.
"""

import torch
from torch import Tensor
from torch.nn import functional

_ALIGNMENT = 16  # GPU kernels want aligned masks, and fewer distinct lengths mean fewer compilations


def collapse_padding(text: Tensor, visible: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Make `text` [B, L, D] a few tokens longer, with the bias that pads it to `length`.

    `visible` [B, rows, L] says which tokens each row of queries reads. The bias has the same rows.
    """
    added = 2 + -(text.shape[1] + 2) % _ALIGNMENT
    padding = (length - visible.sum(2, keepdim=True)).float()  # [B, rows, 1]
    # bf16 would round log n by up to 2 % of n. So one token gets a value that bf16 holds exactly, and another the rest.
    coarse = (padding.log() * 16).floor() / 16
    rest = (padding - coarse.exp()).clamp(min=0).log()
    own = functional.pad(torch.where(visible, 0.0, -torch.inf), (0, added - 2), value=-torch.inf)
    return functional.pad(text, (0, 0, 0, added)), torch.cat([own, coarse, rest], dim=2)
