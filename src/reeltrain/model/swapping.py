"""Keeping the frozen weights of some blocks in host memory, and bringing each in just before it is needed."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from reeltrain.model.compat import tensors_in


def spread(count: int, total: int) -> list[int]:
    """Which blocks are swapped. The others lie between them, and give each copy time to finish."""
    return [number * total // count for number in range(count)]


def frozen_weights(block: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in block.parameters() if not weight.requires_grad]


def _as_bytes(weight: Tensor) -> Tensor:
    """Writing through `data` leaves autograd's version counter alone."""
    return weight.data.reshape(-1).view(torch.uint8)


def _powers_of_two(size: int) -> list[int]:
    """Parts that add up to `size`. Pinned memory comes in powers of two, so one piece could waste half of it."""
    return [1 << bit for bit in reversed(range(size.bit_length())) if size >> bit & 1]


class _Guest:
    """One block's frozen weights. Evicting frees their storage, so the views that autograd has saved stay valid."""

    def __init__(self, block: nn.Module, device: torch.device, stream: torch.Stream | None) -> None:
        self._device, self._stream = device, stream
        self._arrival: torch.Event | None = None
        self.resident = False
        self._storages: list[tuple[torch.UntypedStorage, int]] = []
        self._pairs: list[tuple[Tensor, Tensor]] = []
        for weight in frozen_weights(block):
            sizes, host = _powers_of_two(weight.nbytes), _as_bytes(weight)
            weight.data = torch.empty(weight.shape, dtype=weight.dtype, device=device)
            for own, piece in zip(_as_bytes(weight).split(sizes), host.split(sizes), strict=True):
                self._pairs.append((own, piece.pin_memory() if device.type == "cuda" else piece))
            self._storages.append((weight.untyped_storage(), weight.nbytes))
            weight.untyped_storage().resize_(0)

    def fetch(self) -> None:
        if self.resident:
            return
        self.resident = True
        for storage, size in self._storages:
            storage.resize_(size)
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
            for storage, _ in self._storages:
                storage.resize_(0)

    def _copy(self) -> None:
        for own, host in self._pairs:
            own.copy_(host, non_blocking=self._stream is not None)


class BlockSwap:
    """At most two swapped blocks are on the device. Trained weights never move, so no update can be lost."""

    def __init__(self, blocks: Sequence[nn.Module], swapped: Sequence[int], device: torch.device) -> None:
        """`blocks` are in running order. The frozen weights of the `swapped` ones must be on the host."""
        stream = torch.Stream(device) if device.type == "cuda" else None
        self._guests = {number: _Guest(blocks[number], device, stream) for number in swapped}
        for number, block in enumerate(blocks):
            block.register_forward_pre_hook(partial(self._enter, number, 1))
            block.register_forward_hook(partial(self._watch_for_backward, number), with_kwargs=True)

    def _enter(self, number: int, direction: int, *_: Any) -> None:
        ahead = [other for other in list(self._guests)[::direction] if (other - number) * direction >= 0][:2]
        if ahead and ahead[0] != number:
            del ahead[1:]
        for other, guest in self._guests.items():
            if other not in ahead:
                guest.evict()
        for other in ahead:
            self._guests[other].fetch()
        if number in self._guests:
            self._guests[number].wait()

    def _watch_for_backward(self, number: int, block: nn.Module, inputs: Any, keywords: Any, outputs: Any) -> None:
        # Autograd runs later nodes first, so when an output's gradient is ready, the next block has finished.
        passed_on = {id(value) for value in tensors_in([inputs, keywords])}
        for output in tensors_in(outputs):
            if output.requires_grad and id(output) not in passed_on:
                output.register_hook(partial(self._enter, number, -1))
