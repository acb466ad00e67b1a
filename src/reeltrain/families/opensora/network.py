"""`OpenSoraT2V`, under the original's weight names, over the layers of diffusers' Allegro block.

With rotary positions and no downsampler, it equals diffusers' Allegro transformer.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.core.batch import Batch
from reeltrain.core.geometry import UNIT, Geometry, Shape
from reeltrain.families.opensora.loading import Architecture, Downsampler
from reeltrain.model.attention import attention, key_bias
from reeltrain.model.layers import OverStockLayers, add_gated, modulated, patchify, unpatchify
from reeltrain.model.precision import autocast
from reeltrain.model.products import project_qkv
from reeltrain.model.rotary import Rotary, RotaryCache, grid_positions, rotary_tables, rotate
from reeltrain.model.slicing import SlicedBlock, even_spans, joined_heads
from reeltrain.parallel.sequence import TokenSplit


def rotary_positions(architecture: Architecture, grid: Shape, device: torch.device) -> Rotary:
    """Returns 3D RoPE, in which time, row and column each rotate a third of a head."""
    axes = [torch.arange(size, device=device) / scale for size, scale in zip(grid, architecture.scales, strict=True)]
    return rotary_tables(grid_positions(axes), [architecture.attention_head_dim // 3] * 3)


def as_adjacent_pairs(head: Tensor) -> Tensor:
    """Reorders a head's channels for our RoPE: the original pairs channel j of each third with j + half."""
    return head.unflatten(-1, (3, 2, -1)).transpose(-1, -2).flatten(-3)


def absolute_positions(architecture: Architecture, grid: Shape, device: torch.device) -> Tensor:
    """Returns position embeddings [1, N, D] in fp32, with any grid stretched over the configured one."""
    time, rows, columns = (
        torch.arange(size, device=device) * (configured / size / scale)
        for size, configured, scale in zip(grid, architecture.configured_grid, architecture.scales, strict=True)
    )
    half = architecture.width // 2
    in_frame = torch.cat(torch.broadcast_tensors(_sincos(columns, half)[None], _sincos(rows, half)[:, None]), dim=-1)
    return (_sincos(time, architecture.width)[:, None, None] + in_frame).flatten(0, 2)[None]


def _sincos(positions: Tensor, channels: int) -> Tensor:
    tables = rotary_tables(positions[None, :, None], [channels])
    return torch.cat([tables.sin, tables.cos], dim=-1)[0, :, 0]


@dataclass(frozen=True)
class SubgridGeometry(Geometry):
    """Geometry with a downsampler: `patch` is a block with one token of each sub-grid, which clips must divide into."""

    strides: Shape = UNIT

    def token_grid(self, shape: Shape) -> Shape:
        return Shape(*(size * stride for size, stride in zip(super().token_grid(shape), self.strides, strict=True)))


def subgrid(grid: Shape, strides: Shape) -> Shape:
    return Shape(*(size // stride for size, stride in zip(grid, strides, strict=True)))


def to_subgrids(tokens: Tensor, grid: Shape, strides: Shape) -> Tensor:
    """Deals tokens [B, N, D] into strided sub-grids: [B x sub-grids, N / sub-grids, D]."""
    frames, rows, columns = subgrid(grid, strides)
    cut = tokens.unflatten(1, (frames, strides.frames, rows, strides.height, columns, strides.width))
    return cut.permute(0, 2, 4, 6, 1, 3, 5, 7).flatten(4, 6).flatten(0, 3)


def from_subgrids(tokens: Tensor, grid: Shape, strides: Shape) -> Tensor:
    cut = tokens.reshape(-1, *strides, *subgrid(grid, strides), tokens.shape[-1])
    return cut.permute(0, 4, 1, 5, 2, 6, 3, 7).flatten(1, 6)


def _as_images(tokens: Tensor, grid: Shape) -> Tensor:
    """Reshapes tokens [B, N, D] to frames [B x T, D, H, W]."""
    return tokens.unflatten(1, grid).flatten(0, 1).movedim(-1, 1)


class LocalMixer(nn.Module):
    """Adds a depthwise convolution to the tokens, before they are dealt into sub-grids."""

    def __init__(self, width: int, downsampler: Downsampler) -> None:
        super().__init__()
        self.spans_time = downsampler.spans_time
        convolution: type[nn.Module] = nn.Conv3d if self.spans_time else nn.Conv2d
        padding = tuple(size // 2 for size in downsampler.kernel)
        self.layer = convolution(width, width, downsampler.kernel, padding=padding, groups=width)

    def forward(self, x: Tensor, grid: Shape) -> Tensor:
        cells = x.unflatten(1, grid).movedim(-1, 1) if self.spans_time else _as_images(x, grid)
        return x + self.layer(cells).movedim(1, -1).reshape(x.shape)


class ConvFeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = 2 * width
        self.project_in = nn.Linear(width, hidden)
        self.dwconv = nn.ModuleList(nn.Conv2d(hidden, hidden, k, padding=k // 2, groups=hidden) for k in (5, 3, 1))
        self.project_out = nn.Linear(hidden, width)

    def forward(self, x: Tensor, grid: Shape) -> Tensor:
        hidden = functional.gelu(self.project_in(x))
        images = _as_images(hidden, grid)
        mixed = sum((convolution(images) for convolution in self.dwconv), images)
        return self.project_out(mixed.movedim(1, -1).reshape(hidden.shape))


class Context(NamedTuple):
    """The blocks' inputs besides the tokens. With a downsampler, `rotary` and `video_bias` are per sub-grid."""

    time: Tensor  # [B, 1, 1, D], fp32
    modulation: Tensor  # [B, 1, 6, D], fp32
    text: Tensor  # [B, L, D]
    text_bias: Tensor
    grid: Shape
    rotary: Rotary | None
    video_bias: Tensor | None
    split: TokenSplit | None


class OpenSoraBlock(OverStockLayers, SlicedBlock):
    def __init__(self, architecture: Architecture) -> None:
        from diffusers.models.transformers.transformer_allegro import AllegroTransformerBlock

        stock = AllegroTransformerBlock(
            architecture.width,
            architecture.num_attention_heads,
            architecture.attention_head_dim,
            cross_attention_dim=architecture.width,
            activation_fn=architecture.activation_fn,
            attention_bias=architecture.attention_bias,
            norm_elementwise_affine=architecture.norm_elementwise_affine,
            norm_eps=architecture.norm_eps,
        )
        super().__init__(stock)
        del self.norm3  # never used
        self.heads = architecture.num_attention_heads
        self.downsampling = architecture.downsampling
        if self.downsampling:
            self.attn1.downsampler = LocalMixer(architecture.width, self.downsampling)
            self.ff = ConvFeedForward(architecture.width)
            self.mixes_elsewhere = True

    def before_attention(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        shift, scale = (self.scale_shift_table + context.modulation).unbind(2)[:2]
        x = modulated(self.norm1, x, shift, scale)
        if self.downsampling:
            x = to_subgrids(self.attn1.downsampler(x, context.grid), context.grid, self.downsampling.strides)
        query, key, value = self._heads(self.attn1, x, x)
        if context.rotary is not None:
            query, key = as_adjacent_pairs(query), as_adjacent_pairs(key)
            if context.split is None:
                query, key = rotate(query, context.rotary), rotate(key, context.rotary)
        return query, key, value

    def attend(self, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
        rotary = None if context.split is None else context.rotary  # the tables are those of all ranks' tokens
        return attention(query, key, value, rotary=rotary, bias=context.video_bias, split=context.split)

    def after_attention(self, tokens: tuple[Tensor, ...], context: Context) -> Tensor:
        gate, ff_shift, ff_scale, ff_gate = (self.scale_shift_table + context.modulation).unbind(2)[2:]
        mixed = joined_heads(tokens[1:])
        if self.downsampling:
            mixed = from_subgrids(mixed, context.grid, self.downsampling.strides)
        x = add_gated(tokens[0], self.attn1.to_out[0](mixed), gate)

        parts = self._heads(self.attn2, x, context.text)
        x = x + self.attn2.to_out[0](attention(*parts, kind="cross", bias=context.text_bias))

        normed = modulated(self.norm2, x, ff_shift, ff_scale)
        mixed = self.ff(normed, context.grid) if self.downsampling else self.ff(normed)
        return add_gated(x, mixed, ff_gate)

    def cut(self, context: Context, tokens: int, count: int) -> list[tuple[int, Context]]:
        spans, rotary = even_spans(tokens, count), context.rotary
        return [(span.stop - span.start, context._replace(rotary=rotary and rotary.of(span))) for span in spans]

    def _heads(self, layer: Any, x: Tensor, source: Tensor) -> list[Tensor]:
        parts = project_qkv(x, source, layer.to_q, layer.to_k, layer.to_v)
        return [part.unflatten(2, (self.heads, -1)) for part in parts]


class OpenSoraNetwork(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        from diffusers.models.embeddings import PixArtAlphaTextProjection
        from diffusers.models.normalization import AdaLayerNormSingle

        super().__init__()
        self.architecture = architecture
        width, patch, downsampling = architecture.width, architecture.patch, architecture.downsampling
        # The two are the same layer, but the original stores them in different shapes.
        projection = (
            nn.Conv3d(architecture.in_channels, width, patch)
            if downsampling and downsampling.spans_time
            else nn.Conv2d(architecture.in_channels, width, architecture.patch_size)
        )
        self.pos_embed: Any = nn.ModuleDict({"proj": projection})
        self.adaln_single = AdaLayerNormSingle(width)
        self.caption_projection = PixArtAlphaTextProjection(architecture.caption_channels, width)
        self.transformer_blocks = nn.ModuleList(OpenSoraBlock(architecture) for _ in range(architecture.num_layers))
        self.norm_out = nn.LayerNorm(width, eps=1e-6, elementwise_affine=False)
        self.scale_shift_table = nn.Parameter(torch.zeros(2, width))
        self.proj_out = nn.Linear(width, patch.volume * architecture.output_channels)
        self.rotary_cache = RotaryCache()

    def forward(self, noisy: Tensor, timestep: Tensor, batch: Batch) -> Tensor:
        parts = [_clips(noisy, timestep, batch), *([_stills(noisy, timestep, batch)] if batch.stills else [])]
        streams, contexts = zip(*(self._embed(*part) for part in parts), strict=True)
        for block in self.transformer_blocks:
            streams = block(streams, contexts)
        clips, *stills = (self._output(x, context) for x, context in zip(streams, contexts, strict=True))
        if not stills:
            return clips
        return torch.cat([clips, stills[0][:, :, 0].unflatten(0, (len(clips), -1)).transpose(1, 2)], dim=2)

    def _embed(self, timestep: Tensor, part: Batch) -> tuple[Tensor, Context]:
        architecture, noisy, projection = self.architecture, part.latents, self.pos_embed.proj
        patch, strides = architecture.patch, architecture.strides
        grid = subgrid(Shape(*noisy.shape[2:]), patch)
        split = TokenSplit(part.sequence_group, grid.volume)
        x = functional.linear(split.scatter(patchify(noisy, patch)), projection.weight.flatten(1), projection.bias)
        if not architecture.use_rope:
            x = (x + split.scatter(absolute_positions(architecture, grid, x.device))).type_as(x)

        with autocast(x.device, torch.float32):
            modulation, time = self.adaln_single(timestep, batch_size=len(x), hidden_dtype=torch.float32)
        video_bias = None
        if part.real is not None:
            real_tokens = patchify(part.real, patch).any(-1, keepdim=True)
            video_bias = _bias(to_subgrids(real_tokens, grid, strides)[..., 0])
        rotary = None
        if architecture.use_rope:
            rotary = self.rotary_cache.get(
                grid, x.device, lambda: rotary_positions(architecture, subgrid(grid, strides), x.device)
            )
        return x, Context(
            time[:, None, None],
            modulation.unflatten(1, (1, 6, -1)),
            self.caption_projection(part.inputs["text"].type_as(x)),
            _bias(part.inputs["text_mask"]),
            grid,
            rotary,
            video_bias,
            None if split.group is None else split,
        )

    def _output(self, x: Tensor, context: Context) -> Tensor:
        shift, scale = (self.scale_shift_table + context.time).unbind(2)
        patches = self.proj_out(modulated(self.norm_out, x, shift, scale))
        if context.split is not None:
            patches = context.split.gather(patches)
        return unpatchify(patches, context.grid, self.architecture.patch)


def _bias(visible: Tensor) -> Tensor:
    """Returns the key bias. A still or sub-grid that is all padding sees every key, as with the original's bias."""
    return key_bias(visible | ~visible.any(1, keepdim=True))


def _clips(noisy: Tensor, timestep: Tensor, batch: Batch) -> tuple[Tensor, Batch]:
    frames = noisy.shape[2] - batch.stills
    real = None if batch.real is None else batch.real[:, :, :frames]
    return timestep, Batch(noisy[:, :, :frames], batch.inputs, real, sequence_group=batch.sequence_group)


def _stills(noisy: Tensor, timestep: Tensor, batch: Batch) -> tuple[Tensor, Batch]:
    """Makes each still a one-frame sample with its own text and its clip's time, not split across ranks."""

    def as_samples(cells: Tensor) -> Tensor:
        return cells[:, :, -batch.stills :].transpose(1, 2).flatten(0, 1)[:, :, None]

    inputs = {name: batch.inputs[f"still_{name}"].flatten(0, 1) for name in ("text", "text_mask")}
    real = None if batch.real is None else as_samples(batch.real)
    return timestep[:, None].expand(-1, batch.stills).flatten(), Batch(as_samples(noisy), inputs, real)
