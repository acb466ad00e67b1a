"""The time of a step, from the work that a trace counted and the rates that were measured on an H100."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from reeltrain.model.sampled.backward import ASSUMED_SHARE, cost
from reeltrain.planning.gpus import Target
from reeltrain.planning.memory import Estimator, MemoryPlan
from reeltrain.recipe.wiring import frozen_format

UTILISATION = 0.45
"""The share of peak FLOPs that is assumed for a device other than a GPU, and for comparing memory settings."""

# Shares of the peak FLOPs. Attention's backward pass counts as two forward passes, and computes two and a half.
_ATTENTION_FORWARD, _ATTENTION_BACKWARD, _PRODUCTS = 0.59, 0.41, 0.66
_STREAMING = 0.68  # of the VRAM's bandwidth
LAUNCH_SECONDS = 27e-6  # of the host, for each eager operator with its share of Python and autograd
_KERNEL_SECONDS = 5e-6  # of the device, however little a kernel does
_FUSED_BYTES, _FUSED_LAUNCHES = 0.47, 0.75  # what compiling leaves of each
_SLICED_LAUNCHES = 1.33  # kernels for each traced operator, on the strided parts of a tensor
_EIGHT_BITS = {"fp8": (1.7, 0.45), "int8": (1.1, 2.2)}
"""The speed of a format's products, and the bytes that its conversions add as a share of those streamed anyway."""
# Compiling takes a minute or two and saves a tenth or more, so it pays off after this long at peak speed.
_COMPILE_FROM_SECONDS = 10 * 60


class StepTime(NamedTuple):
    """Seconds, by what takes them."""

    attention_forward: float
    attention_backward: float
    products: float
    elementwise: float
    launches: float
    """The host's time, beside the kernels."""
    copies: float
    """The bus's time, beside both."""

    @property
    def total(self) -> float:
        # The device waits for the host among small kernels, and the host for the device among large ones.
        kernels = self.attention_forward + self.attention_backward + self.products + self.elementwise
        return max(math.hypot(kernels, self.launches), self.copies)


def compiling_pays(flops: float, peak: float, kind: str) -> bool:
    """Whether a rank that has these FLOPs ahead of it gains by compiling."""
    return flops / peak > _COMPILE_FROM_SECONDS and kind != "mps"


def step_time(
    estimator: Estimator,
    memory_plan: MemoryPlan,
    target: Target,
    dtype: torch.dtype,
    clips: Mapping[int, float],
    graph_tokens: int,
) -> StepTime:
    """Returns the time of the busiest rank, which has so many `clips` of each number of tokens."""
    each = [_time_of(estimator, memory_plan, target, dtype, *bucket, graph_tokens) for bucket in clips.items()]
    return StepTime(*map(sum, zip(*each, strict=True)))


def _time_of(
    estimator: Estimator,
    memory_plan: MemoryPlan,
    target: Target,
    dtype: torch.dtype,
    tokens: int,
    count: float,
    graph_tokens: int,
) -> StepTime:
    recipe, trace, redone = estimator.recipe, estimator.trace, estimator.recomputed(memory_plan)
    ratio, share, peak = tokens / trace.flops.tokens, count / recipe.parallel.sequence, target.flops(dtype)
    whole = sum(block.attention_flops for block in trace.blocks)
    backward = 2 * whole * trace.backward_passes * ratio**2 * share / peak
    forward = (trace.flops.attention + redone.attention) * ratio**2 * share / peak - backward
    products = (trace.flops.linear + redone.linear) * ratio * share / peak
    if recipe.train.attention_gradient == "sampled":
        own = sum(block.self_attention_flops for block in trace.blocks) / (whole or 1)
        relative = cost(recipe.train.attention_share or ASSUMED_SHARE, tokens, target.kind)
        backward *= 1 - own + own * (relative if recipe.train.attention_share else min(relative, 1))
    if target.kind != "cuda":
        return StepTime(forward / UTILISATION, backward / UTILISATION, products / UTILISATION, 0, 0, 0)

    together = min(max(memory_plan.micro_batch_tokens // tokens, 1), estimator.samples_per_rank)
    passes, is_replayed = count / together, together * tokens <= graph_tokens
    work, slices = estimator.work(memory_plan), math.ceil(tokens / (memory_plan.slice_tokens or tokens))
    traced_slices = math.ceil(trace.flops.tokens / (memory_plan.slice_tokens or trace.flops.tokens))
    streamed, launches = work.streamed * ratio * share, work.launches * passes * slices / traced_slices
    launches *= _SLICED_LAUNCHES if memory_plan.slice_tokens else 1
    if estimator.compiled:
        streamed, launches = _FUSED_BYTES * streamed, _FUSED_LAUNCHES * launches
    if recipe.train.matmul != "auto":
        speed, converted = _EIGHT_BITS[recipe.train.matmul]
        products, streamed = products / speed, streamed * (1 + converted)
    elif frozen_format(recipe):  # each slice dequantises each layer to run it, to run it again, and for its gradient
        streamed += 3 * slices * passes * sum(estimator.weight_sizes.frozen_block_bytes(None))
    bandwidth, bus = target.bandwidths(dtype)
    swapped = estimator.copied_bytes(memory_plan._replace(recompute="none"))
    copied = swapped * passes + (estimator.copied_bytes(memory_plan) - swapped) * ratio * count
    return StepTime(
        forward / _ATTENTION_FORWARD,
        backward / _ATTENTION_BACKWARD,
        products / _PRODUCTS,
        math.hypot(streamed / (_STREAMING * bandwidth), launches * _KERNEL_SECONDS),
        0 if is_replayed else launches * LAUNCH_SECONDS,
        copied / bus,
    )
