"""The settings of `OpenSoraT2V`, its sizes, and finding it in the folders that the original writes."""

import re
from typing import Any, ClassVar, Literal, NamedTuple, Self

from pydantic import PositiveFloat, PositiveInt, field_validator, model_validator

from reeltrain.core.geometry import UNIT, Shape
from reeltrain.families.config import NetworkConfig
from reeltrain.families.source import ModelSource
from reeltrain.model.weights.location import Location

_DOWNSAMPLER = re.compile(r"k([13579]{2})_s([1-9]{2})|k([13579]{3})_s([1-9]{3})")


class Downsampler(NamedTuple):
    kernel: tuple[int, ...]
    """Kernel sizes over (height, width), or over (time, height, width)."""
    strides: Shape

    @property
    def spans_time(self) -> bool:
        return len(self.kernel) == len(self.strides)


class Architecture(NetworkConfig, frozen=True):
    """The original's config, without the keys that do not affect the output, such as `attention_mode`."""

    class_name: ClassVar[str] = "OpenSoraT2V"

    num_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 24
    attention_head_dim: PositiveInt = 96
    cross_attention_dim: PositiveInt | None = None
    in_channels: PositiveInt = 4
    out_channels: PositiveInt | None = None
    caption_channels: PositiveInt = 4096
    patch_size: PositiveInt = 2
    sample_size: tuple[PositiveInt, PositiveInt] = (60, 80)
    sample_size_t: PositiveInt = 24
    use_rope: bool = False
    interpolation_scale_t: PositiveFloat | None = None
    interpolation_scale_h: PositiveFloat | None = None
    interpolation_scale_w: PositiveFloat | None = None
    downsampler: str | None = None
    activation_fn: Literal["gelu-approximate", "gelu", "geglu", "geglu-approximate"] = "gelu-approximate"
    attention_bias: bool = True
    norm_elementwise_affine: bool = False
    norm_eps: PositiveFloat = 1e-6
    # The original's training script never sets these otherwise, and other values would mean another network.
    patch_size_t: Literal[1] = 1
    norm_type: Literal["ada_norm_single"] = "ada_norm_single"
    attention_type: Literal["default"] = "default"
    only_cross_attention: Literal[False] = False
    double_self_attention: Literal[False] = False
    use_additional_conditions: Literal[False] | None = None

    @field_validator("downsampler")
    @classmethod
    def _well_formed(cls, value: str | None) -> str | None:
        if value is not None and not _DOWNSAMPLER.fullmatch(value):
            raise ValueError("it must give odd kernel sizes and then strides, like k33_s22 or k333_s222")
        return value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.cross_attention_dim not in (None, self.width):
            raise ValueError(f"cross_attention_dim must be {self.width}, the width that text is projected to")
        if self.use_rope and self.attention_head_dim % 6:
            raise ValueError("use_rope needs an attention_head_dim that is a multiple of 6")
        if not self.use_rope and self.width % 4:
            raise ValueError("without use_rope, num_attention_heads x attention_head_dim must be a multiple of 4")
        if self.output_channels not in (self.in_channels, 2 * self.in_channels):
            raise ValueError(f"out_channels must be {self.in_channels}, or twice that to predict a variance")
        return self

    @property
    def width(self) -> int:
        return self.num_attention_heads * self.attention_head_dim

    @property
    def output_channels(self) -> int:
        return self.out_channels or self.in_channels

    @property
    def patch(self) -> Shape:
        return Shape(self.patch_size_t, self.patch_size, self.patch_size)

    @property
    def configured_grid(self) -> Shape:
        return Shape(self.sample_size_t, *(cells // self.patch_size for cells in self.sample_size))

    @property
    def scales(self) -> tuple[float, float, float]:
        """The divisors of the positions in time, rows and columns."""
        frames, (height, width) = self.sample_size_t, self.sample_size
        return (
            self.interpolation_scale_t or ((frames - 1) // 16 + 1 if frames % 2 else frames / 16),
            self.interpolation_scale_h or height / 30,
            self.interpolation_scale_w or width / 40,
        )

    @property
    def downsampling(self) -> Downsampler | None:
        if self.downsampler is None:
            return None
        kernel, strides = (tuple(map(int, part[1:])) for part in self.downsampler.split("_"))
        return Downsampler(kernel, Shape(*(1, *strides)[-3:]))

    @property
    def strides(self) -> Shape:
        """The downsampler's strides: a token attends only to those a multiple of this away."""
        return self.downsampling.strides if self.downsampling else UNIT

    def to_config(self) -> dict[str, Any]:
        """Returns a config that the original's class can load."""
        derived = {"cross_attention_dim": self.width, "out_channels": self.output_channels}
        return {"_class_name": self.class_name, **self.model_dump(mode="json"), **derived}


UNSCALED = {f"interpolation_scale_{axis}": 1.0 for axis in "thw"}


def _size(layers: int, heads: int, head_size: int, *, rope: bool) -> dict[str, Any]:
    shape = {"num_layers": layers, "num_attention_heads": heads, "attention_head_dim": head_size}
    return {**shape, "use_rope": rope, **UNSCALED}


# The original's B size is left out: it projects text to one width and attends to another.
SIZES = {
    "opensora-s": _size(28, 16, 96, rope=True),
    "opensora-l": _size(32, 24, 96, rope=True),
    "opensora-l-absolute": _size(40, 16, 128, rope=False),
}


_FOLDERS = ("transformer", "model_ema", "model")


def weights_location(source: ModelSource) -> Location | None:
    location = source.transformer()
    return location and _inside(location)


def stored_config(source: ModelSource) -> dict[str, Any]:
    """Returns the config beside the weights, or else that of `model.name`; empty if there is none."""
    named = source.root and _inside(source.root)
    # A warm start keeps the architecture of model.name.
    places = [named] if source.config.partial else [weights_location(source), named]
    return next((config for place in places if place and (config := _folder_of(place).config())), {})


def _inside(location: Location) -> Location:
    return next((location.child(name) for name in _FOLDERS if location.has(f"{name}/config.json")), location)


def _folder_of(location: Location) -> Location:
    """Returns a model's folder, given the weights file in it, which is what the original's `--pretrained` names."""
    is_inside = location.is_file and location.path.name.startswith("diffusion_pytorch_model")
    return location.parent if is_inside else location
