"""Recomputation and compilation, applied to a network's repeated blocks from outside."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class BlockRunner(nn.Module):
    """Runs one block, keeping its activations or recomputing them in the backward pass."""

    def __init__(self, block: nn.Module, *, recompute: bool) -> None:
        super().__init__()
        self._block = block
        self.recompute = recompute

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.recompute and torch.is_grad_enabled():
            # Blocks draw no random numbers, so there is no generator state to keep.
            return checkpoint(self._block, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
        return self._block(*args, **kwargs)


def wrap_blocks(stacks: Sequence[nn.ModuleList], *, recompute: bool, compiled: bool) -> None:
    """Blocks of one class share their compiled code, so the cost of compiling does not grow with depth."""
    for stack in stacks:
        for index, block in enumerate(stack):
            if compiled:
                block.compile()
            stack[index] = BlockRunner(block, recompute=recompute)
