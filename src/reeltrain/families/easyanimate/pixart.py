"""`Transformer3DModel` of V1 to V3: PixArt on each frame, with a motion module in every block."""

from typing import Any, Literal, NamedTuple, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.core.batch import Batch
from reeltrain.families.config import NetworkConfig
from reeltrain.model.attention import key_bias
from reeltrain.model.layers import (
    OverStockLayers,
    add_gated,
    attend_in_groups,
    depending_on,
    fp32_norm,
    modulated,
    patchify,
    unpatchify,
)
from reeltrain.model.precision import autocast
from reeltrain.model.products import project_qkv


class Backbone(NetworkConfig, frozen=True):
    """The original's config keys that affect the output. A `Literal` marks a key's only supported value."""

    num_layers: PositiveInt = 28
    num_attention_heads: PositiveInt = 16
    attention_head_dim: PositiveInt = 72
    in_channels: PositiveInt = 4
    out_channels: PositiveInt = 8
    patch_size: PositiveInt = 2
    enable_clip_in_inpaint: bool = True
    activation_fn: Literal["gelu-approximate"] = "gelu-approximate"
    after_norm: Literal[False] = False
    resize_inpaint_mask_directly: Literal[False] = False

    @property
    def width(self) -> int:
        return self.num_attention_heads * self.attention_head_dim

    @property
    def patch(self) -> tuple[int, int, int]:
        return 1, self.patch_size, self.patch_size


class Motion(NetworkConfig, frozen=True, extra="forbid"):
    num_attention_heads: PositiveInt = 8
    attention_block_types: tuple[Literal["Temporal_Self", "Global_Self"], ...] = ("Temporal_Self", "Temporal_Self")
    temporal_position_encoding_max_len: PositiveInt = 4096
    block_size: PositiveInt = 1
    num_transformer_block: Literal[1] = 1
    temporal_position_encoding: Literal[True] = True
    temporal_attention_dim_div: Literal[1] = 1
    remove_time_embedding_in_photo: Literal[False] = False


MOTION_GROUPS = 32
_FROM_V3 = {"num_attention_heads": 16}
YAML_OPTIONS: dict[int, dict[str, Any]] = {
    1: {"motion_module_type": "VanillaGrid", "motion_module_kwargs": {"block_size": 2}},
    2: {"enable_uvit": True, "motion_module_kwargs": {}},
    3: {
        "enable_uvit": True,
        "basic_block_type": "global_motionmodule",
        "motion_module_kwargs_even": _FROM_V3,
        "motion_module_kwargs_odd": _FROM_V3 | {"attention_block_types": ["Temporal_Self", "Global_Self"]},
    },
}


class PixArtConfig(Backbone, frozen=True):
    caption_channels: PositiveInt = 4096
    sample_size: PositiveInt = 64
    basic_block_type: Literal["motionmodule", "global_motionmodule"] = "motionmodule"
    motion_module_type: Literal["Vanilla", "VanillaGrid"] = "Vanilla"
    motion_module_kwargs: Motion | None = None
    motion_module_kwargs_even: Motion | None = None
    motion_module_kwargs_odd: Motion | None = None
    enable_uvit: bool = False
    n_query: PositiveInt = 8
    norm_eps: PositiveFloat = 1e-6
    transformer_type: Literal["Transformer3DModel"] = Field(default="Transformer3DModel", exclude=True)
    norm_type: Literal["ada_norm_single"] = "ada_norm_single"
    attention_bias: Literal[True] = True
    norm_elementwise_affine: Literal[False] = False
    qk_norm: Literal[False] = False
    patch_3d: Literal[False] = False
    fake_3d: Literal[False] = False
    casual_3d: Literal[False] = False
    time_position_encoding_before_transformer: Literal[False] = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.sample_size == 128:
            raise ValueError("sample_size 128 is PixArt's 1024-pixel model, whose size conditions no version has")
        if any(self.width % count for count in (MOTION_GROUPS, *(self.motion(n).num_attention_heads for n in (0, 1)))):
            raise ValueError(f"the width, {self.width}, must divide into {MOTION_GROUPS} groups and the motion heads")
        return self

    def motion(self, block: int) -> Motion:
        by_parity = self.motion_module_kwargs_odd if block % 2 else self.motion_module_kwargs_even
        return (self.motion_module_kwargs if self.basic_block_type == "motionmodule" else by_parity) or Motion()

    def window(self, block: int) -> int:
        return self.motion(block).block_size if self.motion_module_type == "VanillaGrid" else 1


# The original places its long skip connections for 28 blocks, whatever the depth.
_FIRST_SKIP, _LAST_SKIP = 15, 27


def frame_table(rows: int, width: int) -> Any:
    """Returns a frozen position table. It is a parameter, not a buffer, so that it is cast, swapped and sharded."""
    return nn.ParameterDict({"pe": nn.Parameter(torch.empty(1, rows, width), requires_grad=False)})


def embed_patches(layer: Any, noisy: Tensor, batch: Batch) -> Tensor:
    """Returns tokens [B, T, N, D]. Without "inpaint_latents", an inpainting model gets zeros: text to video."""
    cells = torch.cat([noisy, batch.inputs["inpaint_latents"]], dim=1) if "inpaint_latents" in batch.inputs else noisy
    cells = functional.pad(cells, (0, 0, 0, 0, 0, 0, 0, layer.in_channels - cells.shape[1]))
    tokens = functional.linear(patchify(cells, (1, *layer.kernel_size)), layer.weight.flatten(1), layer.bias)
    return tokens.unflatten(1, (noisy.shape[2], -1))


def clip_image(batch: Batch, timestep: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Returns CLIP's tokens [B, L, D] and a mask [B, 1]. With no image they are zeros, so that all layers run."""
    if "clip_tokens" not in batch.inputs:
        return timestep.new_zeros(len(timestep), 1, width), torch.zeros_like(timestep, dtype=torch.bool)[:, None]
    return batch.inputs["clip_tokens"], (timestep < 1000 * batch.inputs["clip_below"])[:, None]


def _attend(layer: Any, x: Tensor, source: Tensor, bias: Tensor | None = None) -> Tensor:
    """Attends within each group of [B, groups, tokens, D]."""
    query, key, value = project_qkv(x, source, layer.to_q, layer.to_k, layer.to_v)
    return layer.to_out[0](attend_in_groups(query, key, value, layer.heads, bias))


class MotionModule(nn.Module):
    def __init__(self, width: int, config: Motion, window: int) -> None:
        from diffusers.models.attention import Attention, FeedForward

        super().__init__()
        self.kinds, self.window, heads = config.attention_block_types, window, config.num_attention_heads
        attentions = nn.ModuleList(Attention(width, heads=heads, dim_head=width // heads) for _ in self.kinds)
        for layer in attentions:
            layer.pos_encoder = frame_table(config.temporal_position_encoding_max_len, width)
        layers = {"attention_blocks": attentions, "norms": nn.ModuleList(nn.LayerNorm(width) for _ in self.kinds)}
        self.norm, self.proj_in = nn.GroupNorm(MOTION_GROUPS, width, 1e-6), nn.Linear(width, width)
        block = nn.ModuleDict(layers | {"ff": FeedForward(width), "ff_norm": nn.LayerNorm(width)})
        self.transformer_blocks: Any = nn.ModuleList([block])
        self.proj_out = nn.Linear(width, width)

    def forward(self, x: Tensor, columns: int) -> Tensor:
        """Returns the residual to add to `x` [B, T, N, D]."""
        block, norm, (count, frames, tokens, width) = self.transformer_blocks[0], self.norm, x.shape
        by_frame = x.flatten(0, 1).mT.float()
        normed = torch.group_norm(by_frame, norm.num_groups, norm.weight.float(), norm.bias.float(), norm.eps)
        # [B, T, rows of windows, rows, columns of windows, columns, D], and then window by window.
        cut = normed.mT.type_as(x).reshape(count, frames, -1, self.window, columns // self.window, self.window, width)
        windows = cut.permute(0, 2, 4, 1, 3, 5, 6)
        hidden = self.proj_in(windows.reshape(count, -1, frames, self.window**2, width))
        for kind, layer_norm, layer in zip(self.kinds, block.norms, block.attention_blocks, strict=True):
            placed = (fp32_norm(layer_norm, hidden) + layer.pos_encoder.pe[0, :frames, None]).type_as(hidden)
            groups = placed.flatten(1, 3)[:, None] if kind == "Global_Self" else placed.flatten(2, 3)
            hidden = hidden + _attend(layer, groups, groups).view_as(hidden)
        hidden = hidden + block.ff(fp32_norm(block.ff_norm, hidden).type_as(hidden))
        update = self.proj_out(hidden).view(windows.shape).permute(0, 3, 1, 4, 2, 5, 6)
        return update.reshape(count, frames, tokens, width)


class Context(NamedTuple):
    modulation: Tensor  # [B, 1, 1, 6, D], fp32
    text: Tensor  # [B, 1, L, D]
    text_bias: Tensor
    columns: int


class MotionBlock(OverStockLayers):
    def __init__(self, config: PixArtConfig, number: int) -> None:
        from diffusers.models.attention import BasicTransformerBlock

        shared = {"activation_fn", "attention_bias", "norm_type", "norm_elementwise_affine", "norm_eps"}
        settings = config.model_dump(include=shared | {"num_attention_heads", "attention_head_dim"})
        super().__init__(BasicTransformerBlock(config.width, cross_attention_dim=config.width, **settings))
        motion = MotionModule(config.width, config.motion(number), config.window(number))
        self.attn_temporal: Any = nn.ModuleDict({"temporal_transformer": motion})

    def forward(self, x: Tensor, context: Context) -> Tensor:
        shift, scale, gate, ff_shift, ff_scale, ff_gate = (self.scale_shift_table + context.modulation).unbind(3)
        normed = modulated(self.norm1, x, shift, scale)
        x = add_gated(x, _attend(self.attn1, normed, normed), gate)
        x = x + self.attn_temporal.temporal_transformer(x, context.columns)
        x = x + _attend(self.attn2, x.flatten(1, 2)[:, None], context.text, context.text_bias).view_as(x)
        return add_gated(x, self.ff(modulated(self.norm2, x, ff_shift, ff_scale)), ff_gate)


class MotionPixArt(nn.Module):
    def __init__(self, config: PixArtConfig, clip_width: int | None) -> None:
        from diffusers.models.embeddings import PixArtAlphaTextProjection
        from diffusers.models.normalization import AdaLayerNormSingle

        super().__init__()
        self.config, self.clip_width, width, side = config, clip_width, config.width, config.patch_size
        self.pos_embed: Any = nn.ModuleDict({"proj": nn.Conv2d(config.in_channels, width, side)})
        self.adaln_single = AdaLayerNormSingle(width)
        self.caption_projection = PixArtAlphaTextProjection(config.caption_channels, width)
        if clip_width:
            self.clip_projection = PixArtAlphaTextProjection(clip_width, config.n_query * width)
        self.transformer_blocks = nn.ModuleList(MotionBlock(config, number) for number in range(config.num_layers))
        self.long_connect_fc = nn.ModuleList(
            nn.Linear(width, width).requires_grad_(number < config.num_layers)
            for number in range(_FIRST_SKIP, _LAST_SKIP + 1)
            if config.enable_uvit
        )
        self.norm_out = nn.LayerNorm(width, eps=1e-6, elementwise_affine=False)
        self.scale_shift_table = nn.Parameter(torch.zeros(2, width))
        self.proj_out = nn.Linear(width, side * side * config.out_channels)

    def forward(self, noisy: Tensor, timestep: Tensor, batch: Batch) -> Tensor:
        grid = [size // patch for size, patch in zip(noisy.shape[2:], self.config.patch, strict=True)]
        x = embed_patches(self.pos_embed.proj, noisy, batch)
        x = (x + self._positions(grid[1], grid[2], x.device)).type_as(x)
        with autocast(x.device, torch.float32):
            modulation, time = self.adaln_single(timestep, batch_size=len(x), hidden_dtype=torch.float32)
        text, visible = self.caption_projection(batch.inputs["text"].type_as(x)), batch.inputs["text_mask"]
        if self.clip_width:
            tokens, seen = clip_image(batch, timestep, self.clip_width)
            text = torch.cat([text, self.clip_projection(tokens.type_as(x)).view(len(x), self.config.n_query, -1)], 1)
            visible = torch.cat([visible, seen.expand(-1, self.config.n_query)], dim=1)
        context = Context(modulation.unflatten(1, (1, 1, 6, -1)), text[:, None], key_bias(visible), grid[2])

        skips: list[Tensor] = []
        for number, block in enumerate(self.transformer_blocks):
            if skips and number >= _FIRST_SKIP:
                x = x + self.long_connect_fc[number - _FIRST_SKIP](skips.pop())
            x = block(x, context)
            if number < len(self.long_connect_fc):
                skips.append(x)
        unreached = self.long_connect_fc[max(len(self.transformer_blocks) - _FIRST_SKIP, 0) :]
        x = depending_on(x, unreached.parameters())
        shift, scale = (self.scale_shift_table + time[:, None, None, None]).unbind(3)
        return unpatchify(self.proj_out(modulated(self.norm_out, x, shift, scale)), grid, self.config.patch)

    def _positions(self, rows: int, columns: int, device: torch.device) -> Tensor:
        """[N, D]. Each axis is stretched over the configured side."""
        from diffusers.models.embeddings import get_2d_sincos_pos_embed

        side, scale = self.config.sample_size, max(self.config.sample_size // 64, 1)
        options = {"base_size": side // self.config.patch_size, "interpolation_scale": scale, "device": device}
        return get_2d_sincos_pos_embed(self.config.width, (rows, columns), output_type="pt", **options).float()
