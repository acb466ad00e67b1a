"""A short forward pass over the layers of diffusers' Wan transformer.

It equals the stock one, and adds padding masks, moved positions, shots, a sequence split and cheaper text.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.core.batch import Batch
from reeltrain.model.attention import attention, key_bias, token_mask
from reeltrain.model.layers import OverStockLayers, add_gated, modulated, patchify, unpatchify
from reeltrain.model.precision import autocast, rms_norm
from reeltrain.model.products import project, project_qkv
from reeltrain.model.rotary import Rotary, RotaryCache, grid_positions, rotary_tables, rotate
from reeltrain.model.slicing import SlicedBlock, even_spans, joined_heads
from reeltrain.model.widening import Groups
from reeltrain.parallel.sequence import TokenSplit


class Context(NamedTuple):
    """A block's inputs besides the tokens."""

    modulation: Tensor  # [B, runs, 6, D] in fp32, for equal runs of tokens that share a time
    text: Tensor  # [B, L, D]
    text_bias: Tensor | None
    shots: Groups | None
    image: Tensor | None  # [B, L, D], from CLIP
    rotary: Rotary
    video_bias: Tensor | None
    split: TokenSplit | None


class WanBlock(OverStockLayers, SlicedBlock):
    def before_attention(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        layer, (shift, scale) = self.attn1, (self.scale_shift_table + context.modulation).unbind(2)[:2]
        x = modulated_by_run(self.norm1, x, shift, scale)
        parts = project(x, layer.to_q, layer.to_k, layer.to_v)
        query, key = _heads(layer, rms_norm(layer.norm_q, next(parts)), rms_norm(layer.norm_k, next(parts)))
        if context.split is None:
            query, key = rotate(query, context.rotary), rotate(key, context.rotary)
        # The value comes last, so that recomputation can stop before its product.
        return query, key, _heads(layer, next(parts))[0]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
        rotary = None if context.split is None else context.rotary  # the tables are those of all ranks' tokens
        return attention(query, key, value, rotary=rotary, bias=context.video_bias, split=context.split)

    def after_attention(self, tokens: tuple[Tensor, ...], context: Context) -> Tensor:
        gate, ffn_shift, ffn_scale, ffn_gate = (self.scale_shift_table + context.modulation).unbind(2)[2:]
        x = _gated(tokens[0], self.attn1.to_out[0](joined_heads(tokens[1:])), gate)
        x = x + self._attend_to_conditions(self.norm2(x), context)
        return _gated(x, self.ffn(modulated_by_run(self.norm3, x, ffn_shift, ffn_scale)), ffn_gate)

    def cut(self, context: Context, tokens: int, count: int) -> list[tuple[int, Context]]:
        """Returns each slice's length and context, cut between runs of tokens with one time."""
        runs, shots = context.modulation.shape[1], context.shots
        run, slices = tokens // runs if runs > 1 else 1, []
        for span in even_spans(tokens // run, count):
            own = slice(span.start * run, span.stop * run)
            part = context._replace(
                modulation=context.modulation[:, span] if runs > 1 else context.modulation,
                shots=shots and shots._replace(queries=shots.queries[:, own]),
                rotary=context.rotary.of(own),
            )
            slices.append((own.stop - own.start, part))
        return slices

    def _attend_to_conditions(self, x: Tensor, context: Context) -> Tensor:
        layer, text, image = self.attn2, context.text, context.image
        query, key, value = project_qkv(x, text, layer.to_q, layer.to_k, layer.to_v)
        query, key, value = _heads(layer, rms_norm(layer.norm_q, query), rms_norm(layer.norm_k, key), value)
        mixed = attention(query, key, value, kind="cross", bias=context.text_bias, groups=context.shots)
        if image is not None:
            key, value = project(image, layer.add_k_proj, layer.add_v_proj)
            key, value = _heads(layer, rms_norm(layer.norm_added_k, key), value)
            mixed = mixed + attention(query, key, value, kind="cross")
        return layer.to_out[0](mixed)


def modulated_by_run(norm: nn.LayerNorm, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return modulated(norm, x.unflatten(1, (shift.shape[1], -1)), shift[:, :, None], scale[:, :, None]).flatten(1, 2)


def _gated(x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
    runs = (gate.shape[1], -1)
    return add_gated(x.unflatten(1, runs), update.unflatten(1, runs), gate[:, :, None]).flatten(1, 2)


def _heads(layer: Any, *parts: Tensor) -> list[Tensor]:
    return [part.unflatten(2, (layer.heads, -1)) for part in parts]


class WanNetwork(OverStockLayers):
    def __init__(self, stock: Any, text_length: int | None) -> None:
        """The text is padded to `text_length`, as released models need. With None, the padding is masked."""
        super().__init__(stock)
        del self.rope
        self.blocks = nn.ModuleList(WanBlock(block) for block in stock.blocks)
        self.patch = tuple(stock.config.patch_size)
        self.text_length = text_length
        side = 2 * (stock.config.attention_head_dim // 6)
        self.rotary_channels = (stock.config.attention_head_dim - 2 * side, side, side)
        self.rotary_cache = RotaryCache()

    def forward(self, noisy: Tensor, timestep: Tensor, batch: Batch) -> Tensor:
        frames = noisy.shape[2]
        if "condition_latents" in batch.inputs:
            noisy = torch.cat([noisy, _padded(batch.inputs["condition_latents"], 2, frames)], dim=1)
        noisy = _padded(noisy, 2, frames + -frames % self.patch[0])
        grid = tuple(size // patch for size, patch in zip(noisy.shape[2:], self.patch, strict=True))
        tokens = patchify(noisy, self.patch)  # [B, N, C x patch]
        split = TokenSplit(batch.sequence_group, tokens.shape[1])
        numbers = torch.arange(tokens.shape[1], device=tokens.device)
        frame_of_token = split.scatter(numbers[None])[0] // (grid[1] * grid[2])
        offsets = batch.inputs.get("frame_offsets")
        positions = partial(_positions, grid, offsets, noisy.device)
        x = self.embed(split.scatter(tokens), frame_of_token, lambda: split.scatter(positions()))

        def tables() -> Rotary:
            return rotary_tables(positions(), self.rotary_channels)

        rotary = self.rotary_cache.get(grid, x.device, tables) if offsets is None else tables()

        times = timestep[:, None]
        if batch.given is not None:  # clean frames are at time zero
            run = math.gcd(grid[1] * grid[2], x.shape[1])
            times = torch.where(batch.given[:, 0, :, 0, 0], 0.0, times)[:, frame_of_token[::run]]
        embedder = self.condition_embedder
        with autocast(x.device, torch.float32):
            time = embedder.time_embedder(embedder.timesteps_proj(times.flatten())).unflatten(0, times.shape)
            modulation = embedder.time_proj(functional.silu(time)).unflatten(2, (6, -1))
        text, text_bias, shots = self._text(batch, grid[0], frame_of_token)
        context = Context(
            modulation,
            embedder.text_embedder(text.type_as(x)),
            text_bias,
            shots,
            self._image(batch.inputs["image_tokens"].type_as(x)) if "image_tokens" in batch.inputs else None,
            rotary,
            None if batch.real is None else key_bias(token_mask(batch.real, self.patch)),
            None if split.group is None else split,
        )
        x = self.run_blocks(x, context, batch, split)

        shift, scale = (self.scale_shift_table + time[:, :, None]).unbind(2)
        x = modulated_by_run(self.norm_out, x, shift, scale)
        return unpatchify(split.gather(self.project(x)), grid, self.patch)[:, :, :frames]

    def embed(self, patches: Tensor, frame_of_token: Tensor, positions: Callable[[], Tensor]) -> Tensor:
        return functional.linear(patches, self.patch_embedding.weight.flatten(1), self.patch_embedding.bias)

    def project(self, x: Tensor) -> Tensor:
        return self.proj_out(x)

    def run_blocks(self, x: Tensor, context: Context, batch: Batch, split: TokenSplit) -> Tensor:
        for block in self.blocks:
            x = block(x, context)
        return x

    def _text(self, batch: Batch, frames: int, frame_of_token: Tensor) -> tuple[Tensor, Tensor | None, Groups | None]:
        """Returns the text tokens, the attention bias of each, and the shots that they and the queries belong to.

        Wan attends to its text padded with zeros, unmasked, so the padding cannot simply be dropped. But n equal keys
        act exactly like one key whose logit is raised by log n, so one token per shot stands for all of its padding.
        A GPU takes the padding as it is: there the keys cost less than the wider heads that carry a bias.
        """
        text, visible, shots = batch.inputs["text"], batch.inputs["text_mask"], None
        if text.is_cuda and self.text_length and "frame_shot" not in batch.inputs:
            return _padded(text * visible[:, :, None], 1, self.text_length), None, None
        bias, counts = key_bias(visible), visible.sum(1, keepdim=True)
        if "frame_shot" in batch.inputs:
            frame_shot = _padded(batch.inputs["frame_shot"], 1, frames)
            text_shot = _padded(batch.inputs["text_shot"], 1, text.shape[1])
            # There are at most as many shots as frames. To count them, the host would have to wait for the device.
            numbers = torch.arange(frames, device=text.device).expand(len(text), -1)
            counts = (visible[:, None] & (text_shot[:, None] == numbers[:, :, None])).sum(2)
            of_keys = text_shot if self.text_length is None else torch.cat([text_shot, numbers], dim=1)
            shots = Groups(frame_shot[:, frame_of_token], of_keys)
        if self.text_length is None:
            return text, bias, shots
        bias = torch.cat([bias, (self.text_length - counts).log()[:, None, None]], dim=3)
        return _padded(text, 1, bias.shape[3]), bias, shots

    def _image(self, tokens: Tensor) -> Tensor:
        embedder = self.condition_embedder.image_embedder
        # With a position table, the stock layer takes the first and the last image as two rows of the batch.
        return embedder(tokens if embedder.pos_embed is None else tokens.unflatten(1, (2, -1)).flatten(0, 1))


def _padded(x: Tensor, axis: int, length: int) -> Tensor:
    missing = length - x.shape[axis]
    return functional.pad(x, (0, 0) * (x.ndim - 1 - axis) + (0, missing)) if missing else x


def _positions(grid: tuple[int, ...], frame_offsets: Tensor | None, device: torch.device) -> Tensor:
    positions = grid_positions([torch.arange(size, device=device) for size in grid])
    if frame_offsets is None:
        return positions
    return (positions.unflatten(1, (grid[0], -1)) + _padded(frame_offsets, 1, grid[0])[:, :, None]).flatten(1, 2)
