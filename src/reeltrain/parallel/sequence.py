"""Splitting one clip's tokens over several ranks (Jacobs et al. 2023, "DeepSpeed Ulysses")."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup
from torch.nn import functional


@dataclass(frozen=True)
class TokenSplit:
    """A sequence of `tokens` on axis 1, split evenly over a group. With no group, every method returns its input.

    Token and head counts that do not divide are padded, and the padding is cut off before attention.
    """

    group: ProcessGroup | None
    tokens: int

    def scatter(self, whole: Tensor) -> Tensor:
        """Returns this rank's shard of a tensor that every rank holds."""
        if self.group is None:
            return whole
        return _padded(whole, 1, self.group.size()).chunk(self.group.size(), dim=1)[self.group.rank()]

    def gather(self, shard: Tensor) -> Tensor:
        """Returns the whole sequence on every rank. All ranks must then compute the same loss from it."""
        if self.group is None:
            return shard
        copies = shard.expand(self.group.size(), *shard.shape)
        return _Exchange.apply(copies, self.group).transpose(0, 1).flatten(1, 2)[:, : self.tokens]

    def to_heads(self, x: Tensor) -> Tensor:
        """Turns this rank's tokens with all heads, [B, n, heads, d], into all tokens with this rank's heads."""
        if self.group is None:
            return x
        by_rank = _padded(x, 2, self.group.size()).unflatten(2, (self.group.size(), -1)).movedim(2, 0)
        return _Exchange.apply(by_rank, self.group).transpose(0, 1).flatten(1, 2)[:, : self.tokens]

    def to_tokens(self, x: Tensor, heads: int) -> Tensor:
        """The inverse of `to_heads`."""
        if self.group is None:
            return x
        by_rank = _padded(x, 1, self.group.size()).unflatten(1, (self.group.size(), -1)).movedim(1, 0)
        return _Exchange.apply(by_rank, self.group).movedim(0, 2).flatten(2, 3)[:, :, :heads]


def _padded(x: Tensor, axis: int, multiple: int) -> Tensor:
    missing = -x.shape[axis] % multiple
    return functional.pad(x, (0, 0) * (x.ndim - 1 - axis) + (0, missing)) if missing else x


class _Exchange(torch.autograd.Function):
    """A differentiable all-to-all over the first axis."""

    @staticmethod
    def forward(ctx: Any, by_rank: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        sent = by_rank.contiguous()
        received = torch.empty_like(sent)
        distributed.all_to_all_single(received, sent, group=group)
        # Compiled by torch 2.11, a Function that returns a tensor which it wrote in place gets zero gradients.
        return received.clone() if torch.compiler.is_compiling() else received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Exchange.apply(gradient, ctx.group), None
