"""The peak of tensor memory, as torch's profiler sees the allocator."""

from contextlib import contextmanager
from itertools import accumulate
from types import SimpleNamespace

import torch


@contextmanager
def tensor_memory(device=None):
    """Yields an object whose `peak` is, afterwards, the most bytes that were held of those allocated in the block."""
    result = SimpleNamespace(peak=None)
    if device is not None and device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield result
        result.peak = torch.cuda.max_memory_allocated() - before
        return
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        yield result
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    result.peak = max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
