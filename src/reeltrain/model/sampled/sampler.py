"""Self-attention as an operator whose backward pass is sampled, and the state that tells it each block's share."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.core import rng
from reeltrain.model import compat
from reeltrain.model.sampled import choice
from reeltrain.model.sampled.backward import ASSUMED_SHARE, Clip, backend_for, cost, sample_gradients
from reeltrain.model.widening import widened

SHARES = (0.04, 0.06, 0.08, 0.1, 0.12, 0.15, 0.18, 0.21, 0.25, 0.3, 0.35, 0.42, 0.5)
"""The shares that a layer can take, besides 1."""
_PROBED_SHARE = 0.12
_FEWEST_BLOCKS = 2


def can_gain(tokens: int, device_kind: str) -> bool:
    """Whether a clip is long enough for sampling to be faster at any share."""
    return cost(SHARES[0], tokens, device_kind) < 1


class _Ambient:
    """Blocks share their compiled graphs, so what differs between them reaches `attention` from here."""

    sampler: "AttentionSampler | None" = None
    ticket: Tensor | None = None
    """The running block's number, then a seed for each sample. With None, attention is torch's own."""


ambient = _Ambient()


class AttentionSampler:
    """Samples the backward pass of self-attention in each of `count` layers, on that layer's share of the blocks."""

    def __init__(self, count: int, *, always: bool = False) -> None:
        """With `always`, it samples even where the exact pass is faster."""
        self.shares: Sequence[float] = [ASSUMED_SHARE] * count
        self.always = always
        self.noise: Tensor | None = None
        """While this is set, gradients are exact. Each layer adds to its row their squared norm, and then the squared
        error that it would make at each of `SHARES`."""
        self._keys: Sequence[tuple[int | str, ...]] = ()

    @contextmanager
    def installed(self, *networks: Sequence[nn.Module]) -> Iterator[None]:
        """`networks` are lists of blocks. Layers of the same number have the same share."""
        with ExitStack() as hooks:
            for blocks in networks:
                for number, block in enumerate(blocks):
                    hooks.enter_context(block.register_forward_pre_hook(partial(self._enter, number)))
                    hooks.enter_context(block.register_forward_hook(partial(self._enter, -1)))
            ambient.sampler = self
            try:
                yield
            finally:
                ambient.sampler = ambient.ticket = None

    def begin_pass(self, keys: Sequence[tuple[int | str, ...]]) -> None:
        """Call this before a forward pass, with a generator's key for each sample. With none, the pass is exact."""
        self._keys = keys
        self._enter(-1)

    def share(self, layer: int, tokens: int, device_kind: str) -> float:
        share = self.shares[layer] if tokens >= _FEWEST_BLOCKS * choice.block_size(tokens) else 1
        return share if self.always or cost(share, tokens, device_kind) < 1 else 1

    def _enter(self, layer: int, *_: Any) -> None:
        # Layers must draw independently, or the mean would not be exact.
        seeds = [int(2**53 * rng.uniform(*key, layer, "attention blocks")) for key in self._keys]
        ambient.ticket = torch.tensor([layer, *seeds], device="cpu") if seeds else None


@torch.library.custom_op("reeltrain::self_attention", mutates_args=())
def self_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, ticket: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the exact output [B, N, heads, head size], and the log-sum-exp [B, heads, N]. `bias` is [B, 1, 1, N]."""
    size = query.shape[3]
    output, sums = compat.attention_with_sums(_for_kernel(query, key, value, bias), size**-0.5)
    return output.transpose(1, 2)[..., :size].contiguous(), sums.contiguous()


@self_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, ticket: Tensor) -> tuple[Tensor, Tensor]:
    batch, tokens, heads, _ = query.shape
    exact = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(query.shape), query.new_empty(batch, heads, tokens, dtype=exact)


@torch.library.custom_op("reeltrain::self_attention_backward", mutates_args=())
def _backward(tensors: list[Tensor], sums: Tensor, bias: Tensor | None, ticket: Tensor) -> list[Tensor]:
    """`tensors` are the query, the key, the value, the output and its gradient."""
    query, key, value, output, gradient = (tensor.contiguous() for tensor in tensors)
    clips = Clip(query, key, value, output, gradient, sums, bias)
    (layer, *seeds), (_, tokens, _, size), sampler = ticket.tolist(), query.shape, ambient.sampler
    if sampler is None or layer < 0:
        return _exact_gradients(clips)
    share = sampler.share(layer, tokens, query.device.type)
    if sampler.noise is not None:
        share = _PROBED_SHARE if can_gain(tokens, query.device.type) else 1
    if share == 1 or not (backend := backend_for(query.device, query.dtype, size, choice.block_size(tokens))):
        return _exact_gradients(clips)
    found, scores = _sampled_gradients(clips, share, seeds, backend)
    if sampler.noise is None:
        return found
    # The scores say how the error changes with the share, and one draw says how large it is.
    exact, curve = _exact_gradients(clips), torch.stack([choice.variance(scores, each) for each in SHARES])
    error = _squared_norm([drawn.sub_(right) for drawn, right in zip(found, exact, strict=True)])
    sampler.noise[layer, 0] += _squared_norm(exact)
    sampler.noise[layer, 1:] += error * (curve / curve[SHARES.index(_PROBED_SHARE)]).nan_to_num(0)
    return exact


@_backward.register_fake
def _(tensors: list[Tensor], sums: Tensor, bias: Tensor | None, ticket: Tensor) -> list[Tensor]:
    return [part.new_empty(part.shape) for part in tensors[:3]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.ticket = inputs[4]  # gradient checkpointing would put that of a later moment in a saved one's place


def _differentiate(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    query, key, value, bias, output, sums = ctx.saved_tensors
    return *_backward([query, key, value, output, gradient], sums, bias, ctx.ticket), None, None


self_attention.register_autograd(_differentiate, setup_context=_save)


def _for_kernel(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> list[Tensor]:
    parts = (query, key, value) if bias is None and query.shape[3] % 8 == 0 else widened(query, key, value, bias, None)
    return [part.contiguous().transpose(1, 2) for part in parts]


def _exact_gradients(clips: Clip) -> list[Tensor]:
    size, parts = clips.query.shape[3], _for_kernel(clips.query, clips.key, clips.value, clips.bias)
    extra = parts[0].shape[3] - size
    output, gradient = ((functional.pad(x, (0, extra)) if extra else x).transpose(1, 2) for x in clips[3:5])
    found = compat.attention_gradients(gradient, parts, output, clips.sums, size**-0.5)
    return [part.transpose(1, 2)[..., :size].contiguous() for part in found]


def _sampled_gradients(clips: Clip, share: float, seeds: list[int], backend: ModuleType) -> tuple[list[Tensor], Tensor]:
    """Returns the three gradients, and the scores of all heads' blocks."""
    (rows, tokens), device = clips.query.shape[:2], clips.query.device
    found, scores = [torch.empty_like(clips.query) for _ in range(3)], []
    for row in range(rows):
        sample, part = divmod(row, max(rows // len(seeds), 1))  # a network may cut a sample into several rows
        generator = rng.generator(seeds[sample % len(seeds)], part, tokens)
        offsets = torch.from_numpy(generator.random(-(-tokens // choice.block_size(tokens)))).float()
        bias = None if clips.bias is None else clips.bias.expand(rows, -1, -1, -1)[row].flatten()
        clip, into = Clip._make([*(each[row] for each in clips[:6]), bias]), [each[row] for each in found]
        scores.append(sample_gradients(clip, share, offsets.to(device, non_blocking=True), backend, into))
    return found, torch.cat(scores)


def _squared_norm(parts: Sequence[Tensor]) -> Tensor:
    norms = [torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float32)) for x in parts]
    return torch.stack(norms).square().sum()
