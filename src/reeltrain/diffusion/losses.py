"""Errors per position, and their reduction to one number per sample."""

import torch
from torch import Tensor
from torch.nn import functional

_CLIP_AXES = (1, 2, 3, 4)


def masked_means(values: Tensor, mask: Tensor | None) -> Tensor:
    """Each sample's mean of [B, C, T, H, W] over the positions where `mask` [B, 1, T, H, W] is true."""
    if mask is None:
        return values.mean(_CLIP_AXES)
    positions = mask.sum(_CLIP_AXES).clamp(min=1) * values.shape[1]
    return torch.where(mask, values, 0).sum(_CLIP_AXES) / positions


def squared_error(error: Tensor, outlier_cut: float | None) -> Tensor:
    return error.square() if outlier_cut is None else error.square() * (error.abs() <= outlier_cut)


def blend_motion(loss: Tensor, error: Tensor, scored: Tensor | None, continuous: Tensor, weight: float) -> Tensor:
    """Mix in the squared error of frame differences, so that the masked mean is (1 - weight) loss + weight motion.

    Only scored frames of one shot are compared. A sample with no such pair, as a still, keeps its plain loss.
    """
    if scored is None:
        scored = torch.ones_like(error[:, :1], dtype=torch.bool)
    pairs = scored[:, :, 1:] & scored[:, :, :-1] & continuous
    pair_count = pairs.sum(_CLIP_AXES, keepdim=True)
    motion = torch.where(pairs, error.diff(dim=2).square(), 0)
    motion = motion * (scored.sum(_CLIP_AXES, keepdim=True) / pair_count.clamp(min=1))
    share = weight * (pair_count > 0)
    return (1 - share) * loss + share * functional.pad(motion, (0, 0, 0, 0, 1, 0))
