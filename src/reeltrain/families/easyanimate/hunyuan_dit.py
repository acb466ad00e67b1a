"""`HunyuanTransformer3DModel` of V4: diffusers' HunyuanDiT over whole clips, with attention to CLIP's tokens."""

import inspect
import math
from typing import Any, Literal, NamedTuple

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.core.batch import Batch
from reeltrain.families.easyanimate.pixart import Backbone, clip_image, embed_patches, frame_table
from reeltrain.model.attention import attention
from reeltrain.model.layers import OverStockLayers, fp32_norm, modulated, unpatchify
from reeltrain.model.precision import autocast
from reeltrain.model.products import project_qkv
from reeltrain.model.rotary import Rotary, RotaryCache, grid_positions, rotary_tables, rotate

TABLE_FRAMES = 512
_BOX = 32


class HunyuanConfig(Backbone, frozen=True):
    num_layers: PositiveInt = 40
    attention_head_dim: PositiveInt = Field(default=88, multiple_of=4)
    mlp_ratio: PositiveFloat = 4.3637
    cross_attention_dim: PositiveInt = 1024
    cross_attention_dim_t5: PositiveInt = Field(default=2048, multiple_of=8)
    pooled_projection_dim: PositiveInt = 1024
    projection_dim: PositiveInt = 1024
    text_len: PositiveInt = 77
    text_len_t5: PositiveInt = 256
    n_query: Literal[1, 4, 16, 64, 256] = 16
    rotate_first_block: bool = True
    """Whether the first block applies RoPE, as the original's release code does and its later trainer does not."""
    transformer_type: Literal["HunyuanTransformer3DModel"] = Field(default="HunyuanTransformer3DModel", exclude=True)
    basic_block_type: Literal["basic"] = "basic"
    time_position_encoding: Literal[True] = True
    time_position_encoding_type: Literal["2d_rope"] = "2d_rope"


def frame_rotary(frames: int, rows: int, columns: int, head_size: int, device: torch.device) -> Rotary:
    """Returns 2D RoPE for every frame alike: columns, then rows, fitted and centred in a fixed box."""

    def axis(count: int) -> Tensor:
        length = round(_BOX / max(rows, columns) * count)
        return round((_BOX - length) / 2) + torch.arange(count, device=device) * length / count

    positions = grid_positions([axis(rows), axis(columns)]).flip(2).repeat(1, frames, 1)
    return rotary_tables(positions, [head_size // 2] * 2)


def _normed(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    return fp32_norm(norm, x).type_as(x)


def _attend(layer: Any, x: Tensor, source: Tensor, rotary: Rotary | None) -> Tensor:
    """Queries are rotated in cross-attention too."""
    parts = project_qkv(x, source, layer.to_q, layer.to_k, layer.to_v)
    query, key, value = (part.unflatten(2, (layer.heads, -1)) for part in parts)
    query, key = _normed(layer.norm_q, query), _normed(layer.norm_k, key)
    if rotary is not None:
        query, key = rotate(query, rotary), key if layer.is_cross_attention else rotate(key, rotary)
    return layer.to_out[0](attention(query, key, value, kind="cross" if layer.is_cross_attention else "self"))


class Context(NamedTuple):
    condition: Tensor  # [B, 1, D], after its activation
    text: Tensor
    clip: Tensor | None
    rotary: Rotary
    frames: int


class HunyuanBlock(OverStockLayers):
    def __init__(self, stock: Any, config: HunyuanConfig, *, has_clip: bool, rotates: bool) -> None:
        from diffusers.models.attention import Attention

        super().__init__(stock)
        width, heads = config.width, config.num_attention_heads
        self.rotates, self.t_embed = rotates, frame_table(TABLE_FRAMES, width)
        if has_clip:
            options = {"heads": heads, "dim_head": width // heads, "qk_norm": "layer_norm", "eps": 1e-6, "bias": True}
            self.norm_clip, self.norm_clip_out = nn.LayerNorm(width, 1e-6), nn.LayerNorm(width, 1e-6)
            self.attn_clip = Attention(width, config.cross_attention_dim, **options)
            # The original passes the width as this norm's epsilon, and the released weights were trained so.
            gate = {"norm": nn.LayerNorm(width, eps=width), "proj": nn.Linear(width, 2 * width)}
            self.gate_clip: Any = nn.ModuleDict(gate)

    def forward(self, x: Tensor, context: Context, skip: Tensor | None) -> Tensor:
        if skip is not None:
            x = self.skip_linear(_normed(self.skip_norm, torch.cat([x, skip], dim=2)))
        if context.frames > 1:
            table = self.t_embed.pe[:, : context.frames, None]
            x = (x.unflatten(1, (context.frames, -1)) + table).flatten(1, 2).type_as(x)
        normed = (fp32_norm(self.norm1.norm, x) + self.norm1.linear(context.condition)).type_as(x)
        x = x + _attend(self.attn1, normed, normed, context.rotary if self.rotates else None)
        x = x + _attend(self.attn2, _normed(self.norm2, x), context.text, context.rotary)
        if context.clip is not None:
            read = _attend(self.attn_clip, _normed(self.norm_clip, x), context.clip, context.rotary)
            values, gates = self.gate_clip.proj(_normed(self.gate_clip.norm, read)).chunk(2, dim=2)
            x = x + _normed(self.norm_clip_out, values * functional.gelu(gates))
        return x + self.ff(_normed(self.norm3, x))


class Resampler(nn.Module):
    """Pools CLIP's grid of patches by attention from a grid of learned queries."""

    def __init__(self, config: HunyuanConfig) -> None:
        super().__init__()
        width, self.heads = config.cross_attention_dim, config.num_attention_heads
        self.query = nn.Parameter(torch.empty(config.n_query, width))
        self.pos_embed = nn.Parameter(torch.empty(config.n_query, width), requires_grad=False)
        same_width = config.projection_dim == width
        self.kv_proj = nn.Identity() if same_width else nn.Linear(config.projection_dim, width, bias=False)
        self.ln_q, self.ln_kv = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = nn.MultiheadAttention(width, self.heads)
        # Bare weights get no adapter, and the original's LoRA has none here.
        self.attn.add_module("out_proj", nn.ParameterDict(dict(self.attn.out_proj.named_parameters())))

    def forward(self, tokens: Tensor) -> Tensor:
        layer, values = self.attn, fp32_norm(self.ln_kv, self.kv_proj(tokens))
        square = self.pos_embed.float().T.unflatten(1, (math.isqrt(len(self.query)), -1))[None]
        table = functional.interpolate(square, math.isqrt(tokens.shape[1]), mode="bicubic")[0].flatten(1).T
        queries = (fp32_norm(self.ln_q, self.query) + self.pos_embed).expand(len(tokens), -1, -1)
        weights = zip(layer.in_proj_weight.chunk(3), layer.in_proj_bias.chunk(3), strict=True)
        parts = (
            functional.linear(source, *own).unflatten(2, (self.heads, -1))
            for source, own in zip((queries, values + table, values), weights, strict=True)
        )
        return functional.linear(attention(*parts), layer.out_proj.weight, layer.out_proj.bias)


class VideoHunyuan(OverStockLayers):
    def __init__(self, config: HunyuanConfig, *, has_clip: bool) -> None:
        from diffusers import HunyuanDiT2DModel

        shared = set(inspect.signature(HunyuanDiT2DModel.__init__).parameters)
        stock = HunyuanDiT2DModel(hidden_size=config.width, **config.model_dump(include=shared))
        super().__init__(stock)
        self.config, self.has_clip, self.rotary_cache = config, has_clip, RotaryCache()
        self.blocks = nn.ModuleList(
            HunyuanBlock(block, config, has_clip=has_clip, rotates=number > 0 or config.rotate_first_block)
            for number, block in enumerate(stock.blocks)
        )
        self.proj_out = nn.Linear(config.width, config.patch_size**2 * config.out_channels)
        if has_clip:
            self.clip_projection = Resampler(config)
            self.clip_padding = nn.Parameter(torch.empty(config.n_query, config.cross_attention_dim))

    def forward(self, noisy: Tensor, timestep: Tensor, batch: Batch) -> Tensor:
        config = self.config
        frames, rows, columns = grid = [size // n for size, n in zip(noisy.shape[2:], config.patch, strict=True)]
        x = embed_patches(self.pos_embed.proj, noisy, batch).flatten(1, 2)
        bert, bert_kept = _text(batch, "text", config.text_len)
        t5, t5_kept = _text(batch, "text_2" if "text_2" in batch.inputs else "text", config.text_len_t5)
        kept = torch.cat([bert_kept, t5_kept], dim=1)[..., None]
        text = torch.cat([bert, self.text_embedder(t5).float()], dim=1).where(kept, self.text_embedding_padding.float())
        clip = None
        if self.has_clip:
            tokens, seen = clip_image(batch, timestep, config.projection_dim)
            clip = self.clip_projection(tokens).type_as(x).where(seen[..., None], self.clip_padding.type_as(x))
        with autocast(x.device, torch.float32):
            condition = functional.silu(self._condition(timestep, t5, batch.inputs["image_sizes"]))[:, None]
        rotary = self.rotary_cache.get(
            grid, x.device, lambda: frame_rotary(frames, rows, columns, config.attention_head_dim, x.device)
        )
        context, count = Context(condition, text.type_as(x), clip, rotary, frames), len(self.blocks)

        skips: list[Tensor] = []
        for number, block in enumerate(self.blocks):
            x = block(x, context, skips.pop() if number > count // 2 else None)
            if count - 1 - number > count // 2:
                skips.append(x)
        scale, shift = self.norm_out.linear(condition).chunk(2, dim=2)
        return unpatchify(self.proj_out(modulated(self.norm_out.norm, x, shift, scale)), grid, config.patch)

    def _condition(self, timestep: Tensor, t5: Tensor, sizes: Tensor) -> Tensor:
        """Embeds time, pooled text and sizes. diffusers' pooler never calls its layers, which would bypass adapters."""
        layers, pooler = self.time_extra_emb, self.time_extra_emb.pooler
        tokens = torch.cat([t5.mean(1, keepdim=True), t5], dim=1) + pooler.positional_embedding
        parts = pooler.q_proj(tokens[:, :1]), pooler.k_proj(tokens), pooler.v_proj(tokens)
        pooled = pooler.c_proj(attention(*(part.unflatten(2, (pooler.num_heads, -1)) for part in parts))[:, 0])
        style = layers.style_embedder.weight.expand(len(t5), -1)
        extra = torch.cat([pooled, layers.size_proj(sizes.flatten()).view(len(t5), -1), style], dim=1)
        return layers.timestep_embedder(layers.time_proj(timestep)) + layers.extra_embedder(extra)


def _text(batch: Batch, name: str, length: int) -> tuple[Tensor, Tensor]:
    """Returns text padded to the network's fixed length, and a mask of the caption's tokens."""
    text, kept = batch.inputs[name].float(), batch.inputs.get(f"{name}_kept", batch.inputs[f"{name}_mask"])
    missing = length - text.shape[1]
    return functional.pad(text, (0, 0, 0, missing)), functional.pad(kept, (0, missing))
