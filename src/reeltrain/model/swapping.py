"""Keeping the frozen weights of some blocks in host memory, and bringing each in just before it is needed."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from reeltrain.model.allocating import HostCopy
from reeltrain.model.compat import tensors_in


def spread(count: int, total: int) -> list[int]:
    """Which blocks are swapped. The others lie between them, and give each copy time to finish."""
    return [number * total // count for number in range(count)]


def frozen_weights(block: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in block.parameters() if not weight.requires_grad]


class _Guest:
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
    """At most two swapped blocks are on the device. Trained weights never move, so no update can be lost."""

    def __init__(self, blocks: Sequence[nn.Module], device: torch.device) -> None:
        """`blocks` are in running order."""
        self._blocks, self._device = blocks, device
        self._stream = torch.Stream(device) if device.type == "cuda" else None
        self._guests: dict[int, _Guest] = {}
        for number, block in enumerate(blocks):
            block.register_forward_pre_hook(partial(self._enter, number, 1))
            block.register_forward_hook(partial(self._watch_for_backward, number), with_kwargs=True)

    def grow_to(self, count: int) -> None:
        """Between passes. The first call takes the blocks that `spread` names, and a later one adds to them."""
        staying = [number for number in range(len(self._blocks)) if number not in self._guests]
        for number in (staying[place] for place in spread(count - len(self._guests), len(staying))):
            self._guests[number] = _Guest(self._blocks[number], self._device, self._stream)
        self._guests = dict(sorted(self._guests.items()))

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
