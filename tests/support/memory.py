"""The peak of tensor memory, as torch's profiler sees the allocator."""

import gc
from contextlib import contextmanager
from itertools import accumulate
from types import SimpleNamespace

import torch


@contextmanager
def tensor_memory(device=None):
    """Yields an object whose `peak` is, afterwards, the most bytes held in the block's steps after the first."""
    result = SimpleNamespace(peak=None)
    if device is not None and device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield result
        result.peak = torch.cuda.max_memory_allocated() - before
        return
    gc.collect()  # or an earlier run's tensors would be freed, and subtracted, meanwhile
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        yield result
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    # Before and after the steps, files are mapped into memory, which the profiler would count as tensors.
    first, *_, last = (event.end_ns() for event in events if event.name().startswith("Optimizer.step"))
    changes = [event for event in events if event.name() == "[memory]"]
    held = zip(changes, accumulate(event.nbytes() for event in changes), strict=True)
    result.peak = max(size for event, size in held if first <= event.start_ns() <= last)
