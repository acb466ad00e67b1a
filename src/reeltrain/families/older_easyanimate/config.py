"""The settings of the two transformers, under the original's keys, and what each version's YAML file adds."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from reeltrain.families.config import NetworkConfig


class Backbone(NetworkConfig, frozen=True):
    """Keys that change nothing are left out. A key with one value would mean another network with any other."""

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
    """Not a key of the original. Its release code rotates there, and its later trainer does not."""
    transformer_type: Literal["HunyuanTransformer3DModel"] = Field(default="HunyuanTransformer3DModel", exclude=True)
    basic_block_type: Literal["basic"] = "basic"
    time_position_encoding: Literal[True] = True
    time_position_encoding_type: Literal["2d_rope"] = "2d_rope"
