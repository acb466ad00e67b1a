"""Stand-ins for the tensors that autograd saves, which bring them back from the host or compute them again."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from reeltrain.model.allocating import HostCopy


class Stash:
    """`make` gives a contiguous tensor when it is first read. It then stays for as long as anything refers to this."""

    def __init__(self, make: Callable[[], Tensor]) -> None:
        self._make = make

    @cached_property
    def tensor(self) -> Tensor:
        make = self._make
        del self._make  # and what it holds
        return make()


def stashes(count: int, make_all: Callable[[], Sequence[Tensor]]) -> list[Stash]:
    """For tensors that are made together, and freed one by one."""
    made: dict[int, Tensor] = {}

    def take(number: int) -> Tensor:
        if not made:
            made.update(enumerate(make_all()))
        return made.pop(number)

    return [Stash(partial(take, number)) for number in range(count)]


class _Saved:
    def __init__(self, tensor: Tensor) -> None:
        self.source: Tensor | Stash = tensor.detach()
        self.layout = tensor.shape, tensor.stride(), tensor.storage_offset()

    def read(self) -> Tensor:
        if isinstance(self.source, Tensor):
            return self.source
        (shape, strides, offset), whole = self.layout, self.source.tensor
        return whole.as_strided(shape, strides, whole.storage_offset() + offset)


@contextmanager
def stashing() -> Iterator[Callable[[Tensor, Stash], None]]:
    """Gives a function that puts a stash in the place of a contiguous tensor, in all that has been saved inside."""
    saved: list[_Saved] = []

    def pack(tensor: Tensor) -> _Saved:
        saved.append(_Saved(tensor))
        return saved[-1]

    def replace(tensor: Tensor, stash: Stash) -> None:
        for one in saved:
            if isinstance(one.source, Tensor) and _is_part(one.source, tensor):
                shape, strides, offset = one.layout
                one.source, one.layout = stash, (shape, strides, offset - tensor.storage_offset())

    try:
        with saved_tensors_hooks(pack, _Saved.read):
            yield replace
    finally:
        saved.clear()  # autograd keeps `pack`


def _is_part(part: Tensor, whole: Tensor) -> bool:
    is_inside = 0 <= part.storage_offset() - whole.storage_offset() < whole.numel()
    return part.untyped_storage() is whole.untyped_storage() and part.dtype == whole.dtype and is_inside


class _Parked:
    def __init__(self, tensor: Tensor, stream: torch.Stream | None) -> None:
        self._device, self._stream = tensor.device, stream
        self._back: Tensor | None = None
        self._arrival: torch.Event | None = None
        with self._beside():
            self._copy = HostCopy(tensor.detach(), pinned=tensor.is_cuda)

    def fetch(self) -> Tensor:
        """It may not have arrived yet."""
        if self._back is None:
            self._back = self._copy.empty()
            with self._beside():
                self._copy.write_to(self._back)
            self._arrival = None if self._stream is None else self._stream.record_event()
        return self._back

    def restored(self) -> Tensor:
        tensor = self.fetch()
        if self._arrival is not None:
            torch.accelerator.current_stream(self._device).wait_event(self._arrival)
        return tensor

    @contextmanager
    def _beside(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        self._stream.wait_stream(torch.accelerator.current_stream(self._device))
        with self._stream:
            yield


class Offloader:
    """Copies a network's activations to the host and back, block by block, on a stream beside the computation."""

    def __init__(self) -> None:
        self._stream: torch.Stream | None = None
        self._parked: list[weakref.ref[_Parked]] = []

    def begin_block(self) -> Callable[[], None]:
        """Gives a function that starts to bring back what the block before has parked."""
        earlier, self._parked = self._parked, []

        def prefetch() -> None:
            for parked in filter(None, (reference() for reference in earlier)):
                parked.fetch()

        return prefetch

    def park(self, tensor: Tensor) -> Stash:
        """The tensor must live until `end_block`."""
        if tensor.is_cuda:
            self._stream = self._stream or torch.Stream(tensor.device)
        parked = _Parked(tensor, self._stream)
        self._parked.append(weakref.ref(parked))
        return Stash(parked.restored)

    def end_block(self) -> None:
        if self._stream is not None and self._parked:
            torch.accelerator.current_stream(self._stream.device).wait_stream(self._stream)
