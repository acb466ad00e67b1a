"""Which blocks of attention's backward pass are computed, and with which weights.

The queries are ordered so that similar ones share a block, and so are the keys. That gathers most of the attention in
few blocks. Each block is then drawn with a probability p that follows its part in the gradient, and weighted by 1 / p.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from reeltrain.model.sampled.plain import Blocks

_TOKENS_IN_A_LEAF, _MOST_LEAVES = 16, 512
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, and follow no row or frame
_FLOOR = 0.01  # of an even spread of attention, which bounds a block's weight
_TINY = 1e-20


def block_size(tokens: int) -> int:
    """Returns the largest size that a GPU's kernels gain by, and that leaves at least 128 blocks of queries."""
    return 128 if tokens >= 16_384 else 64 if tokens >= 8192 else 32


def similar_together(query: Tensor, key: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns an order of each head's queries, and of its keys, for `count` blocks: [heads, tokens].

    A sample of the tokens is halved again and again along its principal axis. Each token then goes to the nearest
    leaf of that tree, whose neighbours are similar too.
    """
    heads, tokens, size = query.shape
    leaves = min(1 << count.bit_length() - 1, _MOST_LEAVES)
    places = (torch.arange(leaves * _TOKENS_IN_A_LEAF, device=query.device) * _GOLDEN % 1 * tokens).long() % tokens
    sample = torch.cat([query[:, places], key[:, places]]).float()
    mean = sample.mean(1, keepdim=True)
    sample = sample - mean
    # Two queries differ most along the axes on which the keys vary, and the other way round.
    spread = (sample.mT @ sample).roll(heads, 0)
    spread = size * spread / (spread.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + _TINY)
    metric = torch.linalg.cholesky_ex(spread + torch.eye(size, device=query.device)).L
    groups = sample @ metric
    while len(groups) < 2 * heads * leaves:
        centred = groups - groups.mean(1, keepdim=True)
        axis = centred.take_along_dim(centred.norm(dim=2, keepdim=True).argmax(1, keepdim=True), 1).mT
        for _ in range(2):
            axis = centred.mT @ (centred @ axis)
        groups = groups.take_along_dim((centred @ axis).argsort(dim=1, stable=True), 1).view(2 * len(groups), -1, size)
    centres = groups.mean(1).view(2 * heads, leaves, size)
    directions = metric @ centres.mT / size
    offsets = -mean @ directions - centres.square().sum(2)[:, None] / (2 * size)
    for_queries, for_keys = (
        torch.baddbmm(offset.type_as(x), x, direction.type_as(x)).argmax(2).short().argsort(dim=1, stable=True)
        for x, offset, direction in zip((query, key), offsets.chunk(2), directions.chunk(2), strict=True)
    )
    return for_queries, for_keys


def scores(blocks: Blocks, peaks: Callable[..., Tensor]) -> Tensor:
    """Returns each block's part in the gradient: [heads, query blocks, key blocks].

    It is the norm, over the block's queries, of their largest attention weight in it times the norm of their output's
    gradient. Every logit is looked at, in 8 bits: probing a few queries misses the peaks of sharp heads.
    """
    mean_key = blocks.mean_key.type_as(blocks.keys)
    queries, query_scales = _int8(blocks.queries, (3,))
    keys, key_scales = _int8((blocks.keys - mean_key[:, None, None]) * blocks.levels[..., None].isfinite(), (2, 3))
    norms = torch.linalg.vector_norm(blocks.gradients, dim=3, dtype=blocks.sums.dtype).float()
    largest = norms.amax((1, 2), keepdim=True) + _TINY
    norms = norms / largest  # their squares could underflow
    centring = (blocks.queries.flatten(1, 2) @ mean_key[:, :, None]).view_as(norms)
    shifts = norms.log() + (blocks.scale * centring.float() - blocks.sums.float())
    found = peaks(queries, keys, blocks.scale * query_scales, key_scales, shifts)
    whole = norms.norm(dim=2, keepdim=True)
    return (torch.minimum(found.sqrt(), whole) + _FLOOR * whole / norms.shape[1]) * largest


def _int8(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    # 126, since a 16-bit quotient may round up.
    scales = (torch.linalg.vector_norm(x, torch.inf, axes, keepdim=True) / 126).clamp(min=torch.finfo(x.dtype).tiny)
    return (x / scales).round_().to(torch.int8), scales.squeeze(axes).float()


def probabilities(scores: Tensor, share: float) -> Tensor:
    """Returns probabilities that are proportional to the scores, capped at 1, with the mean `share` in each head."""
    flat = scores.flatten(1)
    flat = flat / (flat.amax(1, keepdim=True) + _TINY) + _TINY
    # With the n highest capped, the factor is what is left of the share over the sum of the rest. The largest is right.
    capped = torch.arange(flat.shape[1] - 1, -1, -1, device=flat.device)
    factor = ((share * flat.shape[1] - capped) / flat.sort(1).values.cumsum(1)).amax(1, keepdim=True)
    return (factor * flat).clamp(max=1).view_as(scores)


def variance(scores: Tensor, share: float) -> Tensor:
    """Returns the variance of the drawn sum, if each block's part had the norm of its score."""
    return (scores.square() * (1 / probabilities(scores, share) - 1)).sum()


def draw(probabilities: Tensor, offsets: Tensor) -> Tensor:
    """Returns 1 / p for the blocks that are drawn and 0 for the others, so that each weight's mean is 1.

    This is systematic sampling along each row, from its offset in [0, 1): a row gets the expected number of blocks.
    """
    passed = (probabilities.cumsum(2) + offsets[:, None]).floor()
    is_drawn = passed.diff(dim=2, prepend=torch.zeros_like(passed[:, :, :1])) > 0
    return torch.where(is_drawn | (probabilities == 1), 1 / probabilities, 0)
