# mypy: disable-error-code="untyped-decorator"
"""Triton kernels for attention's backward pass on weighted blocks. `plain.py` has the same functions in PyTorch.

One kernel sums the keys' and values' gradients over the queries, and another the queries' over the keys. That repeats
two of the five products, but needs no atomic additions, so the result is the same every time.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from reeltrain.model.sampled.plain import Blocks

_LOG2_E = tl.constexpr(math.log2(math.e))  # the kernels raise 2 to a power, which is one instruction
_MUCH_SHARED_MEMORY = 160_000  # bytes, as an A100 or H100 has
_kernel = triton.jit(do_not_specialize=["count"])  # one binary serves every length


@triton.jit
def _rows(tensor: tl.tensor, first: tl.tensor, count: tl.constexpr, width: tl.constexpr) -> tl.tensor:
    return tensor + (first + tl.arange(0, count))[:, None] * width + tl.arange(0, width)[None, :]


@_kernel
def key_gradients(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, gradients: tl.tensor, levels: tl.tensor, sums: tl.tensor,
    deltas: tl.tensor, counts: tl.tensor, partners: tl.tensor, log_weights: tl.tensor, key_out: tl.tensor,
    value_out: tl.tensor, scale: tl.tensor, count: tl.tensor, block: tl.constexpr, tile: tl.constexpr,
    step: tl.constexpr, width: tl.constexpr,
) -> None:  # fmt: skip
    head, own = tl.program_id(1).to(tl.int64), tl.program_id(0) * tile
    first_query, first_key = head * count * block, head * count * block + own
    queries, gradients = queries + first_query * width, gradients + first_query * width
    sums, deltas = sums + first_query, deltas + first_query
    key, value = tl.load(_rows(keys, first_key, tile, width)), tl.load(_rows(values, first_key, tile, width))
    level = tl.load(levels + first_key + tl.arange(0, tile))
    key_sum, value_sum = tl.zeros((tile, width), tl.float32), tl.zeros((tile, width), tl.float32)
    column, steps = head * count + own // block, block // step
    for number in range(tl.load(counts + column) * steps):
        entry = column * count + number // steps
        first = tl.load(partners + entry) * block + number % steps * step
        query, gradient = tl.load(_rows(queries, first, step, width)), tl.load(_rows(gradients, first, step, width))
        # The block's weight goes into the exponent, once for each query, and so costs nothing for each pair.
        shift = tl.load(log_weights + entry) - tl.load(sums + first + tl.arange(0, step))
        weights = tl.exp2(tl.dot(key, tl.trans(query)) * (scale * _LOG2_E) + level[:, None] + shift[None, :])
        value_sum = tl.dot(weights.to(value.dtype), gradient, value_sum)
        delta = tl.load(deltas + first + tl.arange(0, step))
        logit_gradients = weights * (tl.dot(value, tl.trans(gradient)) - delta[None, :])
        key_sum = tl.dot(logit_gradients.to(key.dtype), query, key_sum)
    tl.store(_rows(key_out, first_key, tile, width), (key_sum * scale).to(key.dtype))
    tl.store(_rows(value_out, first_key, tile, width), value_sum.to(value.dtype))


@_kernel
def query_gradients(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, gradients: tl.tensor, levels: tl.tensor, sums: tl.tensor,
    deltas: tl.tensor, counts: tl.tensor, partners: tl.tensor, log_weights: tl.tensor, mean_keys: tl.tensor,
    query_out: tl.tensor, scale: tl.tensor, count: tl.tensor, block: tl.constexpr, tile: tl.constexpr,
    step: tl.constexpr, width: tl.constexpr,
) -> None:  # fmt: skip
    head, own = tl.program_id(1).to(tl.int64), tl.program_id(0) * tile
    first_query, first_key = head * count * block + own, head * count * block
    keys, values, levels = keys + first_key * width, values + first_key * width, levels + first_key
    query = tl.load(_rows(queries, first_query, tile, width))
    gradient = tl.load(_rows(gradients, first_query, tile, width))
    total, delta = tl.load(sums + first_query + tl.arange(0, tile)), tl.load(deltas + first_query + tl.arange(0, tile))
    query_sum, row_sum = tl.zeros((tile, width), tl.float32), tl.zeros((tile,), tl.float32)
    row, steps = head * count + own // block, block // step
    for number in range(tl.load(counts + row) * steps):
        entry = row * count + number // steps
        first = tl.load(partners + entry) * block + number % steps * step
        key, value = tl.load(_rows(keys, first, step, width)), tl.load(_rows(values, first, step, width))
        shift = tl.load(log_weights + entry) + tl.load(levels + first + tl.arange(0, step))
        weights = tl.exp2(tl.dot(query, tl.trans(key)) * (scale * _LOG2_E) - total[:, None] + shift[None, :])
        logit_gradients = weights * (tl.dot(gradient, tl.trans(value)) - delta[:, None])
        rounded = logit_gradients.to(key.dtype)
        query_sum, row_sum = tl.dot(rounded, key, query_sum), row_sum + tl.sum(rounded.to(tl.float32), 1)
    query_sum -= row_sum[:, None] * tl.load(mean_keys + head * width + tl.arange(0, width))[None, :]
    tl.store(_rows(query_out, first_query, tile, width), (query_sum * scale).to(query.dtype))


@_kernel
def largest_logits(
    queries: tl.tensor, keys: tl.tensor, query_scales: tl.tensor, key_scales: tl.tensor, shifts: tl.tensor,
    out: tl.tensor, count: tl.tensor, block: tl.constexpr, width: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(1).to(tl.int64)
    row = head * count + tl.program_id(0)
    keys, key_scales = keys + head * count * block * width, key_scales + head * count
    query, own = tl.load(_rows(queries, row * block, block, width)), row * block + tl.arange(0, block)
    factor, shift = tl.load(query_scales + own) * (2 * _LOG2_E), tl.load(shifts + own) * (2 * _LOG2_E)
    for column in range(count):
        largest = tl.max(tl.dot(query, tl.trans(tl.load(_rows(keys, column * block, block, width)))), 1)
        squares = tl.exp2(largest.to(tl.float32) * factor * tl.load(key_scales + column) + shift)
        tl.store(out + row * count + column, tl.sum(squares, 0))


def peaks(queries: Tensor, keys: Tensor, query_scales: Tensor, key_scales: Tensor, shifts: Tensor) -> Tensor:
    heads, count, block = shifts.shape
    found, (queries, keys) = shifts.new_empty(heads, count, count), map(_widened, (queries, keys))
    numbers = (part.contiguous() for part in (query_scales, key_scales, shifts))
    largest_logits[count, heads](queries, keys, *numbers, found, count, block, queries.shape[3], num_stages=3)
    return found


def gradients(blocks: Blocks, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    (heads, count, block, size), device = blocks.queries.shape, weights.device
    vectors = [_widened(part) for part in blocks[:4]]
    inputs = (
        *vectors,
        *(x.contiguous() for x in (blocks.levels * _LOG2_E.value, blocks.sums * _LOG2_E.value, blocks.deltas)),
    )
    found = [torch.empty_like(vectors[0]) for _ in range(3)]
    shared = _shared_memory(device) if weights.is_cuda else 0
    sizes = tiling(block, vectors[0].shape[3], shared)
    grid = count * block // sizes["tile"], heads
    query_gradients[grid](*inputs, *_lists(weights), _widened(blocks.mean_key), found[0], blocks.scale, count, **sizes)
    key_gradients[grid](*inputs, *_lists(weights.mT), found[1], found[2], blocks.scale, count, **sizes)
    return found[0][..., :size], found[1][..., :size], found[2][..., :size]


def tiling(block: int, width: int, shared_memory: int) -> dict[str, Any]:
    """Returns the kernels' sizes. A program owns `tile` tokens, and reads the other side's `step` at a time."""
    is_roomy = shared_memory >= _MUCH_SHARED_MEMORY and width <= 128
    tile, step = (min(block, most) for most in ((128, 64) if is_roomy else (64, 32) if width <= 128 else (32, 32)))
    warps, stages = 8 if tile == 128 else 4, 3 if is_roomy else 2
    return {"block": block, "tile": tile, "step": step, "width": width, "num_warps": warps, "num_stages": stages}


def _shared_memory(device: torch.device) -> int:
    properties: Any = torch.cuda.get_device_properties(device)  # torch's stubs lack the field
    return properties.shared_memory_per_block_optin


def _lists(weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each row's number of drawn blocks, their columns, and the logarithms of their weights."""
    weights = weights.contiguous()
    is_left_out, partners = (weights == 0).to(torch.uint8).sort(dim=2, stable=True)
    return (weights.shape[2] - is_left_out.sum(2)).int(), partners.int(), weights.gather(2, partners).log2()


def _widened(x: Tensor) -> Tensor:
    """Pads the head size to a power of two, as Triton needs."""
    missing = max(triton.next_power_of_2(x.shape[-1]), 32) - x.shape[-1]
    return functional.pad(x, (0, missing)) if missing else x.contiguous()
