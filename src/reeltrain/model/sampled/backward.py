"""The sampled backward pass of one clip's self-attention: order the tokens, draw the blocks, and sum their parts."""

import logging
from collections.abc import Iterator
from functools import cache
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from reeltrain.core.errors import first_line
from reeltrain.model.sampled import choice, plain
from reeltrain.model.sampled.plain import Blocks

logger = logging.getLogger(__name__)

ASSUMED_SHARE = 0.25
"""For `plan` and the trial pass, which come before the shares are measured."""
VALUES_AT_ONCE = 2**26
"""Heads are taken in groups whose queries have at most this many values, which bounds the VRAM of the copies."""
_MOST_ERROR = 0.02


class Clip(NamedTuple):
    """What the backward pass of one clip is given. The first five are contiguous [tokens, heads, head size].

    The operator also keeps its whole batch in one, with one more axis.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor
    gradient: Tensor
    sums: Tensor  # [heads, tokens]
    bias: Tensor | None  # [tokens]


def cost(share: float, tokens: int, device_kind: str) -> float:
    """Estimates the time of the sampled backward pass, where that of the exact one is 1.

    A drawn block costs more than a block of the exact pass, scoring looks at every logit, and the time to order and
    copy the tokens grows only with their number. docs/sampled-gradient.md says where the figures come from.
    """
    return 2 * share + 0.25 + 500 / tokens if device_kind == "cpu" else 1.5 * share + 0.12 + 4000 / tokens


def workspace(values: float) -> float:
    """Returns the values that the pass needs besides its result, for queries of this many values."""
    return 8 * min(values, VALUES_AT_ONCE)


def sample_gradients(clip: Clip, share: float, offsets: Tensor, backend: ModuleType, into: list[Tensor]) -> Tensor:
    """Writes the gradients of the query, key and value, and returns the blocks' scores.

    `offsets` has a random number in [0, 1) for each block of queries. All heads use them, so that a head's draw is
    the same in whichever slice or rank it runs.
    """
    scores = []
    for blocks, query_rows, key_rows in in_blocks(clip):
        scores.append(choice.scores(blocks, backend.peaks))
        found = backend.gradients(blocks, choice.draw(choice.probabilities(scores[-1], share), offsets))
        for whole, part, rows in zip(into, found, (query_rows, key_rows, key_rows), strict=True):
            whole.flatten(0, 1).index_put_((rows,), part.flatten(1, 2)[:, : rows.shape[1]])
    return torch.cat(scores)


def in_blocks(clip: Clip) -> Iterator[tuple[Blocks, Tensor, Tensor]]:
    """Yields each group of heads in blocks, with the rows that its queries and keys have in [tokens x heads, size]."""
    (tokens, heads, size), device = clip.query.shape, clip.query.device
    block = choice.block_size(tokens)
    count = -(-tokens // block)
    exact = clip.sums.dtype
    deltas = (clip.output * clip.gradient).sum(2, dtype=exact).T
    bias = clip.sums.new_zeros(tokens) if clip.bias is None else clip.bias.to(exact)

    def vectors(x: Tensor, rows: Tensor) -> Tensor:
        padded = functional.pad(rows, (0, count * block - tokens))  # with any token, which `numbers` then hides
        return x.flatten(0, 1).index_select(0, padded.flatten()).view(len(rows), count, block, size)

    def numbers(x: Tensor, padding: float) -> Tensor:
        return functional.pad(x, (0, count * block - tokens), value=padding).unflatten(1, (count, block))

    for group in torch.arange(heads).chunk(-(-clip.query.numel() // VALUES_AT_ONCE)):
        own = slice(int(group[0]), int(group[-1]) + 1)
        query, key = clip.query[:, own].transpose(0, 1), clip.key[:, own].transpose(0, 1)
        query_order, key_order = choice.similar_together(query, key, count)
        head = torch.arange(own.start, own.stop, device=device)[:, None]
        query_rows, key_rows = query_order * heads + head, key_order * heads + head
        blocks = Blocks(
            vectors(clip.query, query_rows),
            vectors(clip.key, key_rows),
            vectors(clip.value, key_rows),
            vectors(clip.gradient, query_rows),
            numbers(bias[key_order], -torch.inf),
            numbers(clip.sums[own].gather(1, query_order), torch.inf),
            numbers(deltas[own].gather(1, query_order), 0),
            key.mean(1, dtype=exact),
            size**-0.5,
        )
        yield blocks, query_rows, key_rows


@cache
def backend_for(device: torch.device, dtype: torch.dtype, head_size: int, block: int) -> ModuleType | None:
    """Returns `plain` on a CPU, and on a GPU `kernels` if they agree with it. Otherwise it warns, and returns None."""
    if device.type == "cpu":
        return plain
    try:
        from reeltrain.model.sampled import kernels

        error = disagreement(kernels, device, dtype, head_size, block)
        if error <= _MOST_ERROR:
            return kernels
        reason = f"its kernels are off by {error:.1%} here"
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # noqa: BLE001 (Triton's errors have no common class)
        reason = f"its Triton kernels do not run here ({first_line(failure)})"
    logger.warning("train.attention_gradient=sampled falls back to the exact gradient: %s.", reason)
    return None


def disagreement(kernels: ModuleType, device: torch.device, dtype: torch.dtype, head_size: int, block: int) -> float:
    """Returns the largest relative error of the kernels against `plain`, on three blocks a side with padding."""
    generator, scale = torch.Generator().manual_seed(0), head_size**-0.5
    parts = (torch.randn(4, 2, 3, block, head_size, generator=generator) + 0.3).to(dtype)
    levels, deltas = torch.randn(2, 2, 3, block, generator=generator)
    levels[:, -1, -5:] = -torch.inf
    query, key = parts[:2].float().flatten(2, 3)
    sums = (scale * query @ key.mT + levels.flatten(1)[:, None]).logsumexp(2).view_as(levels)
    sums[:, -1, -5:] = torch.inf
    weights = torch.tensor([[[1, 0, 2.5], [0, 0, 0], [4, 0, 1]], [[0, 1, 1], [1.5, 3, 1], [0, 7, 0]]])

    def results(backend: ModuleType, device: torch.device) -> list[Tensor]:
        blocks = Blocks._make([*(x.to(device) for x in (*parts, levels, sums, deltas, key.mean(1))), scale])
        found = choice.scores(blocks, backend.peaks), *backend.gradients(blocks, weights.to(device))
        return [part.float().cpu() for part in found]

    pairs = zip(results(kernels, device), results(plain, torch.device("cpu")), strict=True)
    return float(torch.stack([(found - right).norm() / right.norm() for found, right in pairs]).max())
