"""Asking torch's allocators for memory in ways that waste none, on the host and on the device."""

import logging
import os
import platform
import sys
from functools import partial

import torch
from torch import Tensor

from reeltrain.core.errors import first_line
from reeltrain.model.compat import configure_allocator

logger = logging.getLogger(__name__)

_PAGE = 16 << 20


def _piece_sizes(size: int) -> list[int]:
    """torch rounds pinned memory up to a power of two, and reuses it only for the same power.

    So each piece is one, and nearly all are the same one, whatever the shape of the clip.
    """
    pages, rest = divmod(size, _PAGE)
    return [_PAGE] * pages + [1 << bit for bit in reversed(range(rest.bit_length())) if rest >> bit & 1]


def _in_memory_order(tensor: Tensor) -> Tensor:
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


def _as_bytes(tensor: Tensor) -> Tensor:
    return _in_memory_order(tensor).view(-1).view(torch.uint8)


class HostCopy:
    """A tensor's values in exactly as much host memory as they need. Pinned copies wait only for their stream."""

    def __init__(self, tensor: Tensor, *, pinned: bool) -> None:
        if not _in_memory_order(tensor).is_contiguous():  # it has gaps or overlaps
            tensor = tensor.clone()
        self._pinned, self._sizes = pinned, _piece_sizes(tensor.nbytes)
        self.empty = partial(
            torch.empty_strided, tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
        )
        self.pieces = [
            torch.empty(len(piece), dtype=torch.uint8, device="cpu", pin_memory=pinned).copy_(piece, pinned)
            for piece in _as_bytes(tensor).split(self._sizes)
        ]

    def write_to(self, tensor: Tensor) -> Tensor:
        """It must have the original's layout."""
        for own, piece in zip(_as_bytes(tensor).split(self._sizes), self.pieces, strict=True):
            own.copy_(piece, non_blocking=self._pinned)
        return tensor

    def restored(self) -> Tensor:
        return self.write_to(self.empty())


def use_expandable_segments(device: torch.device) -> None:
    """Clips of many shapes, and blocks that come and go, would leave gaps in segments of fixed size.

    Only NVIDIA's driver for Linux has them for sure. The user's own settings are kept, and have the last word.
    """
    own = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    is_linux = sys.platform == "linux" and "microsoft" not in platform.release().lower()
    if device.type != "cuda" or torch.version.hip or not is_linux or "expandable_segments" in own or "backend" in own:
        return
    settings = f"{own.rstrip(', ')},expandable_segments".lstrip(",")
    configure_allocator(f"{settings}:True")
    try:
        torch.empty(_PAGE, dtype=torch.uint8, device=device)
    except RuntimeError as error:  # as on a virtual GPU
        logger.info("Going without expandable_segments, which this device refuses (%s).", first_line(error))
        configure_allocator(f"{settings}:False")
