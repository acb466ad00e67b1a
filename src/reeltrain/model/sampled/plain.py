"""Attention's backward pass on weighted blocks in plain PyTorch: for CPUs, and the reference for `kernels.py`."""

from typing import NamedTuple

import torch
from torch import Tensor

_BLOCKS_AT_ONCE = 128  # their tensors stay in a CPU's cache


class Blocks(NamedTuple):
    """Attention's inputs, cut into blocks of tokens: [heads, blocks, block, head size], or without the last axis."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    gradients: Tensor
    """The gradient of attention's output."""
    levels: Tensor
    """Each key's bias, and minus infinity for padding."""
    sums: Tensor
    """Each query's log-sum-exp, and infinity for padding."""
    deltas: Tensor
    """Each query's output times its gradient."""
    mean_key: Tensor  # [heads, head size]
    scale: float


def peaks(queries: Tensor, keys: Tensor, query_scales: Tensor, key_scales: Tensor, shifts: Tensor) -> Tensor:
    """Returns, for each pair of blocks, the sum over its queries of exp(largest logit + shift)².

    `queries` and `keys` are int8, with a scale for each query and for each block of keys.
    """
    heads, count, block = shifts.shape
    found = shifts.new_empty(heads, count, count)
    for head in range(heads):
        columns = keys[head].flatten(0, 1).float()
        for row in range(count):
            largest = (columns @ queries[head, row].float().T).view(count, block, block).amax(1)  # [blocks, queries]
            logits = largest * key_scales[head, :, None] * query_scales[head, row] + shifts[head, row]
            found[head, row] = (2 * logits).exp().sum(1)
    return found


def gradients(blocks: Blocks, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of the queries, keys and values, to which each block adds its part times its weight.

    `weights` is [heads, query blocks, key blocks]. With all ones, the result is exact.
    """
    count, scale = weights.shape[1], blocks.scale
    queries, keys, values, outer, levels, sums, deltas = (part.flatten(0, 1) for part in blocks[:7])
    found = [torch.zeros_like(queries, dtype=sums.dtype) for _ in range(3)]
    for drawn in weights.nonzero().split(_BLOCKS_AT_ONCE):
        head, row, column = drawn.T
        weight, row, column = weights[head, row, column], head * count + row, head * count + column
        query, gradient = (part.index_select(0, row).type_as(sums) for part in (queries, outer))
        key, value = (part.index_select(0, column).type_as(sums) for part in (keys, values))
        shift = (weight.log()[:, None] - sums[row])[:, :, None] + levels[column][:, None]
        shares = shift.baddbmm_(query, key.mT, alpha=scale).exp_()
        logit_gradients = (gradient @ value.mT).sub_(deltas[row][:, :, None]).mul_(shares)
        # A query's logit gradients sum to zero, so the mean key adds nothing but variance.
        found[0].index_add_(0, row, logit_gradients @ key.sub_(blocks.mean_key[head][:, None]), alpha=scale)
        found[1].index_add_(0, column, logit_gradients.mT @ query, alpha=scale)
        found[2].index_add_(0, column, shares.mT @ gradient)
    for_queries, for_keys, for_values = (part.type_as(queries).view_as(blocks.queries) for part in found)
    return for_queries, for_keys, for_values
