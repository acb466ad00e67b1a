"""Capturing a function's kernels once, and replaying them without Python: as CUDA graphs, or elsewhere as a record.

A replay reads and writes the memory that the capture saw, so new inputs are copied into the old ones' place.
"""

import gc
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from reeltrain.model import compat

_capturing = ContextVar("capturing", default=False)


class NotReplayable(RuntimeError):
    """The function does something that a replay would leave out or get wrong."""


def is_capturing() -> bool:
    """Whether the running code will be replayed. It must then read no cached tensor that may be freed later."""
    return _capturing.get()


def has_cuda_graphs(device: torch.device) -> bool:
    return device.type == "cuda" and torch.backends.cuda.is_built()


class Capturer:
    """Captures functions that run one at a time, and so can share their working memory."""

    def __init__(self, device: torch.device, weights: Sequence[Tensor]) -> None:
        """`weights` are those whose gradients the functions accumulate."""
        self._device, self._weights = device, weights
        self._pool = (torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)) if has_cuda_graphs(device) else None

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that replays `run`. That runs for real here too, and may not wait for the device."""
        if _is_in_a_graph(self._weights):
            gc.collect()
        if _is_in_a_graph(self._weights):
            raise NotReplayable("something holds on to an earlier pass's autograd graph")
        token = _capturing.set(True)
        try:
            return _cuda_graph(run, *self._pool) if self._pool else _record(run, self._device)
        finally:
            _capturing.reset(token)


def _is_in_a_graph(weights: Sequence[Tensor]) -> bool:
    """Whether a node that accumulates a gradient has outlived its pass. It would keep that pass's CUDA stream."""
    mark = object()
    for weight in weights:
        get_gradient_edge(weight).node.metadata["mark"] = mark  # type: ignore[index]
    return any(get_gradient_edge(weight).node.metadata.get("mark") is mark for weight in weights)  # type: ignore[attr-defined]


def _cuda_graph(run: Callable[[], None], pool: Any, stream: torch.cuda.Stream) -> Callable[[], None]:
    """Not `torch.cuda.graph`, which stays on its stream after a failure, and frees the loader's pinned memory."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # neither this stream nor the pool can use what another stream has cached
    with torch.cuda.stream(stream):
        try:
            run()  # cuBLAS makes a workspace for each stream
        finally:
            torch.cuda.synchronize()
        torch.cuda.empty_cache()
        graph.capture_begin(pool, capture_error_mode="thread_local")  # the loader's threads go on pinning memory
        try:
            with _syncs_refused():
                run()
        except BaseException:
            try:
                graph.capture_end()
            except RuntimeError:  # CUDA has given the capture up, and the first error says why
                with suppress(RuntimeError):
                    compat.stop_allocating_to(pool, stream.device)
            raise
        graph.capture_end()
    return graph.replay


@contextmanager
def _syncs_refused() -> Iterator[None]:
    """Makes torch raise before it waits for the device. CUDA's own refusal would leave the capture in a bad state."""
    earlier = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(earlier)


def _record(run: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Records the operators of `run`, with the limits of a CUDA graph. It keeps every result, and gains no speed."""
    calls: list[tuple[Any, Any, list[Tensor]]] = []
    storages: set[Any] = set()
    borrowed: list[weakref.ref[Tensor]] = []  # a graph would not keep these alive

    def note(operator: Any, arguments: Sequence[Any], options: dict[str, Any], result: Any) -> None:
        inputs, outputs = compat.tensors_in([arguments, options]), compat.tensors_in(result)
        if fault := _fault(operator, inputs, outputs, device):
            raise NotReplayable(f"{operator} {fault}")
        if operator is not torch.ops.aten.lift_fresh.default:
            borrowed.extend(weakref.ref(x) for x in inputs if x.untyped_storage() not in storages)
        storages.update(x.untyped_storage() for x in [*inputs, *outputs])
        if not (operator.is_view or torch.Tag.inplace_view in operator.tags):
            calls.append((operator, *compat.map_tensors(Tensor.detach, ((arguments, options), outputs))))

    with compat.watching_operators(note):
        run()

    @torch.no_grad()
    def replay() -> None:
        if any(tensor() is None for tensor in borrowed):
            raise NotReplayable("it reads a tensor that has since been freed")
        for operator, (arguments, options), targets in calls:
            for target, value in zip(targets, compat.tensors_in(operator(*arguments, **options)), strict=True):
                if target.untyped_storage() is not value.untyped_storage():
                    target.copy_(value)

    return replay


def _fault(operator: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor], device: torch.device) -> str | None:
    """Says what an operator does that no CUDA graph can repeat."""
    tags, is_placed = operator.tags, any(x.device.type == device.type for x in [*inputs, *outputs])
    if operator.overloadpacket in (torch.ops.aten.index, torch.ops.aten.index_put, torch.ops.aten.index_put_):
        is_sized_by_values = any(x.dtype == torch.bool for x in inputs[1:]) and inputs[-1].ndim > 0
    else:
        is_sized_by_values = torch.Tag.dynamic_output_shape in tags
    if is_placed and (is_sized_by_values or torch.Tag.data_dependent_output in tags):
        return "makes the host wait for a value"
    is_from_python = operator is torch.ops.aten.lift_fresh.default and inputs[0].ndim > 0
    if is_placed and (is_from_python or any(x.device.type != device.type and x.ndim for x in [*inputs, *outputs])):
        return "copies between the host and the device"
    if torch.Tag.nondeterministic_seeded in tags and "attention" not in str(operator):
        return "draws random numbers"
    return None
