"""Saving VRAM by keeping tensors in host memory: offloaded activations, and the weights of swapped blocks."""

import logging
import os
import platform
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from reeltrain.core.errors import first_line
from reeltrain.model.compat import configure_allocator, tensors_in

logger = logging.getLogger(__name__)


_PAGE = 16 << 20


def _piece_sizes(size: int) -> list[int]:
    """Splits a byte count into powers of two, nearly all of one size.

    torch rounds pinned allocations up to a power of two, and reuses them only for the same size.
    """
    pages, rest = divmod(size, _PAGE)
    return [_PAGE] * pages + [1 << bit for bit in reversed(range(rest.bit_length())) if rest >> bit & 1]


def _in_memory_order(tensor: Tensor) -> Tensor:
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


def _as_bytes(tensor: Tensor) -> Tensor:
    return _in_memory_order(tensor).view(-1).view(torch.uint8)


class HostCopy:
    """A copy of a tensor in host memory, with no allocator padding. Pinned copies are asynchronous."""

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
        """Copies the values into `tensor`, which must have the original's layout."""
        for target, piece in zip(_as_bytes(tensor).split(self._sizes), self.pieces, strict=True):
            target.copy_(piece, non_blocking=self._pinned)
        return tensor

    def restored(self) -> Tensor:
        return self.write_to(self.empty())


class _OffloadedTensor:
    def __init__(self, tensor: Tensor, stream: torch.Stream | None) -> None:
        self._device, self._stream = tensor.device, stream
        self._on_device: Tensor | None = None
        self._arrival: torch.Event | None = None
        with self._on_copy_stream():
            self._copy = HostCopy(tensor.detach(), pinned=tensor.is_cuda)

    def fetch(self) -> Tensor:
        """Starts the copy to the device, and returns its target without waiting."""
        if self._on_device is None:
            self._on_device = self._copy.empty()
            with self._on_copy_stream():
                self._copy.write_to(self._on_device)
            self._arrival = None if self._stream is None else self._stream.record_event()
        return self._on_device

    def restored(self) -> Tensor:
        tensor = self.fetch()
        if self._arrival is not None:
            torch.accelerator.current_stream(self._device).wait_event(self._arrival)
        return tensor

    @contextmanager
    def _on_copy_stream(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        self._stream.wait_stream(torch.accelerator.current_stream(self._device))
        with self._stream:
            yield


class Offloader:
    """Copies a network's activations to the host and back, block by block, on a separate stream."""

    def __init__(self) -> None:
        self._stream: torch.Stream | None = None
        self._offloaded: list[weakref.ref[_OffloadedTensor]] = []

    def begin_block(self) -> Callable[[], None]:
        """Returns a function that prefetches the previous block's offloaded tensors."""
        earlier, self._offloaded = self._offloaded, []

        def prefetch() -> None:
            for offloaded in filter(None, (reference() for reference in earlier)):
                offloaded.fetch()

        return prefetch

    def offload(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Offloads a tensor, which must live until `end_block`. Returns a function that restores it."""
        if tensor.is_cuda:
            self._stream = self._stream or torch.Stream(tensor.device)
        offloaded = _OffloadedTensor(tensor, self._stream)
        self._offloaded.append(weakref.ref(offloaded))
        return offloaded.restored

    def end_block(self) -> None:
        if self._stream is not None and self._offloaded:
            torch.accelerator.current_stream(self._stream.device).wait_stream(self._stream)


def spread(count: int, total: int) -> list[int]:
    """Returns the blocks to swap, evenly spaced, so that each copy overlaps with the blocks between."""
    return [number * total // count for number in range(count)]


def frozen_weights(block: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in block.parameters() if not weight.requires_grad]


class _SwappedBlock:
    """One block's frozen weights. Evicting frees their storage, so the views that autograd has saved stay valid."""

    def __init__(self, block: nn.Module, device: torch.device, stream: torch.Stream | None) -> None:
        self._device, self._stream = device, stream
        self._arrival: torch.Event | None = None
        self.resident = False
        self._weights: list[tuple[Tensor, HostCopy]] = []
        for weight in frozen_weights(block):
            copy = HostCopy(weight.data, pinned=device.type == "cuda")
            if weight.device.type != device.type:
                weight.data = torch.empty_like(weight, device=device)
            # Writing through `data` leaves autograd's version counter alone.
            self._weights.append((weight.data, copy))
            weight.untyped_storage().resize_(0)

    def fetch(self) -> None:
        if self.resident:
            return
        for weight, _ in self._weights:
            weight.untyped_storage().resize_(weight.nbytes)
        self.resident = True  # only now, since the device may have run out of memory
        if self._stream is None:
            self._copy()
            return
        self._stream.wait_stream(torch.accelerator.current_stream(self._device))  # the memory may still be in use
        with self._stream:
            self._copy()
        self._arrival = self._stream.record_event()

    def wait(self) -> None:
        if self._arrival is not None:
            torch.accelerator.current_stream(self._device).wait_event(self._arrival)
            self._arrival = None

    def evict(self) -> None:
        if self.resident:
            self.wait()
            self.resident = False
            for weight, _ in self._weights:
                weight.untyped_storage().resize_(0)

    def _copy(self) -> None:
        for weight, copy in self._weights:
            copy.write_to(weight)


class BlockSwap:
    """Swaps frozen weights in just before their block runs, two blocks at most. Trained weights never move."""

    def __init__(self, blocks: Sequence[nn.Module], device: torch.device) -> None:
        """Hooks into `blocks`, which must be in execution order."""
        self._blocks, self._device = blocks, device
        self._stream = torch.Stream(device) if device.type == "cuda" else None
        self._swapped: dict[int, _SwappedBlock] = {}
        for number, block in enumerate(blocks):
            block.register_forward_pre_hook(partial(self._enter, number, 1))
            block.register_forward_hook(partial(self._watch_for_backward, number), with_kwargs=True)

    def grow_to(self, count: int) -> None:
        """Swaps more blocks, up to `count`, evenly spaced among the resident ones. Call it between passes."""
        staying = [number for number in range(len(self._blocks)) if number not in self._swapped]
        for number in (staying[place] for place in spread(count - len(self._swapped), len(staying))):
            self._swapped[number] = _SwappedBlock(self._blocks[number], self._device, self._stream)
        self._swapped = dict(sorted(self._swapped.items()))

    def _enter(self, number: int, direction: int, *_: Any) -> None:
        ahead = [other for other in list(self._swapped)[::direction] if (other - number) * direction >= 0][:2]
        if ahead and ahead[0] != number:
            del ahead[1:]
        for other, swapped in self._swapped.items():
            if other not in ahead:
                swapped.evict()
        for other in ahead:
            self._swapped[other].fetch()
        if number in self._swapped:
            self._swapped[number].wait()

    def _watch_for_backward(self, number: int, block: nn.Module, inputs: Any, keywords: Any, outputs: Any) -> None:
        # Autograd runs later nodes first, so when an output's gradient is ready, the next block has finished.
        passed_on = {id(value) for value in tensors_in([inputs, keywords])}
        for output in tensors_in(outputs):
            if output.requires_grad and id(output) not in passed_on:
                output.register_hook(partial(self._enter, number, -1))


def use_expandable_segments(device: torch.device) -> None:
    """Turns on expandable segments, since varying clip shapes and swapped blocks fragment VRAM.

    Only NVIDIA's Linux driver is sure to support them. The user's allocator settings take precedence.
    """
    existing = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    is_linux = sys.platform == "linux" and "microsoft" not in platform.release().lower()
    is_configured = "expandable_segments" in existing or "backend" in existing
    if device.type != "cuda" or torch.version.hip or not is_linux or is_configured:
        return
    settings = f"{existing.rstrip(', ')},expandable_segments".lstrip(",")
    configure_allocator(f"{settings}:True")
    try:
        torch.empty(_PAGE, dtype=torch.uint8, device=device)
    except RuntimeError as error:  # as on a virtual GPU
        logger.info("Going without expandable_segments, which this device refuses (%s).", first_line(error))
        configure_allocator(f"{settings}:False")
