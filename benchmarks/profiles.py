"""A step's kernels by group, from torch's profiler. It imports only torch, so that a peer may use it."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

GROUPS = BACKWARD, FORWARD, PRODUCTS, COPIES, REST = (
    "attention backward",
    "attention forward",
    "products",
    "copies",
    "all else",
)
_ATTENTION = "(?=.*(sdpa|fmha|flash|attention))"
_PATTERNS = (
    (REST, "triton_(poi|red|per|for)_"),  # Inductor names a kernel after operators that it may only feed
    (BACKWARD, _ATTENTION + ".*(bprop|bwd|backward|cutlassb)"),
    (BACKWARD, ".*(dot_do_o|convert_dq)|(query|key)_gradients|largest_logits"),  # cuDNN's helpers; the sampled pass
    (FORWARD, _ATTENTION),
    (PRODUCTS, r".*(gemm|nvjet|cutlass|cublas|xmma|splitk)|aten::(mm|bmm|addmm_?|_scaled_mm|_int_mm)$"),
    (COPIES, "memcpy|aten::copy_"),
)


def group_of(kernel: str) -> str:
    return next((group for group, pattern in _PATTERNS if re.match(pattern, kernel.lower())), REST)


def start_profile(device: torch.device) -> Callable[[], dict[str, Any]]:
    """Returns a function that ends the profile, and gives its launches and each group's seconds."""
    kind = "CUDA" if device.type == "cuda" else "CPU"
    profiler = profile(activities=[getattr(ProfilerActivity, kind)])
    profiler.start()

    def finish() -> dict[str, Any]:
        profiler.stop()
        seconds, launches = Counter[str](), 0
        if kind == "CUDA":  # the raw events, since summing a 14B's takes a minute
            events = (each for each in profiler.profiler.kineto_results.events() if each.device_type().name == kind)
            kernels = [(each.name(), each.duration_ns() / 1e9) for each in events if not each.is_user_annotation()]
        else:
            kernels = [(each.name, each.self_cpu_time_total / 1e6) for each in profiler.events()]
        for name, spent in kernels:
            seconds[group_of(name)] += spent
            launches += 1
        return {"groups": seconds, "launches": launches}

    return finish
