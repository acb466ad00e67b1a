"""The recipe's `model` section."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, field_validator

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.section import Count, MayChange, Pluggable, Switch, as_list
from reeltrain.model.adapters.config import AppliedLora

COMPONENTS = (
    "name",
    "transformer",
    "other_transformer",
    "vae",
    "text_encoder",
    "tokenizer",
    "text_encoder_2",
    "tokenizer_2",
    "image_encoder",
    "audio_vae",
    "vocoder",
    "connectors",
)
"""The keys that may name a path."""


class ModelConfig(Pluggable):
    """The model and its components. A component is a path, a hub id, or `owner/model/subfolder`."""

    name: MayChange[str] = ""
    """A hub id, a diffusers folder, an original checkpoint, or a built-in size such as `tiny`."""
    revision: MayChange[str | None] = None
    """A branch, tag or commit of the hub model. A run records the commit that it got."""
    variant: MayChange[str | None] = None
    """The variant of the weights in a diffusers folder, such as `fp16`."""
    transformer: MayChange[str | None] = None
    """Replaces the transformer's weights."""
    other_transformer: MayChange[str | None] = None
    """The weights of Wan 2.2's other expert. The default is the model's own, or the nearby file whose name differs only
    in high and low."""
    vae: MayChange[str | None] = None
    """Replaces the VAE. `pixels` means none, and `dct` is a built-in one with nothing to download."""
    text_encoder: MayChange[str | None] = None
    """Replaces the text encoder. `words` is a built-in one with nothing to download."""
    tokenizer: MayChange[str | None] = None
    """Replaces the tokenizer. The default is the one that comes with the text encoder."""
    text_encoder_2: MayChange[str | None] = None
    """Replaces the second text encoder of a model that has two."""
    tokenizer_2: MayChange[str | None] = None
    """Replaces the second text encoder's tokenizer."""
    image_encoder: MayChange[str | None] = None
    """Replaces the image encoder of Wan 2.1 (a folder or a file), HunyuanVideo 1.5, or EasyAnimate V3 or V4."""
    audio_vae: MayChange[str | None] = None
    """Replaces the audio VAE of a model with sound."""
    vocoder: MayChange[str | None] = None
    """Replaces LTX-2's vocoder. The default is the one that comes with the audio VAE."""
    connectors: MayChange[str | None] = None
    """Replaces LTX-2's text connectors: their folder, or the file with the text projection."""
    conventions: Count = 1
    """Keeps old runs working when reeltrain corrects how it runs a model. A new run takes the latest: 2 for LTX-2 and
    HunyuanVideo 1.5, and 1 elsewhere. A stored run or an export keeps its own."""
    loras: MayChange[Annotated[list[AppliedLora], BeforeValidator(as_list)]] = Field(default=[])
    """Frozen LoRAs to train on top of, each `FILE[:STRENGTH][:EXPERT]` or `{file, strength, expert}`. On resume the
    files may move, but not change."""
    from_scratch: bool = False
    """Take the architecture and encoders of `name`, but start from random weights."""
    partial: bool = False
    """Load the weights that fit the architecture, and start the others at random. The log lists them."""
    config: dict[str, Any] = Field(default={})
    """Overrides for the transformer's own config, such as `num_layers`."""
    options: dict[str, Any] = Field(default={})
    """The keys of a plug-in's family."""
    expert: Literal["high", "low", "both"] | None = None
    """The Wan 2.2 expert to train: the one for high noise (the default), for low, or both in turn. It
    overrules the name of a file."""
    quantize: Literal["fp8", "int8", "nf4"] | None = None
    """Quantization: store the blocks' frozen linear layers in 8 or 4 bits, to save VRAM. This changes the model
    slightly."""
    text_length: Annotated[Count, Field(le=65_536)] | None = None
    """The number of text tokens that the model reads. The default is the family's."""
    text_encoder_precision: MayChange[Literal["auto", "fp32", "bf16", "int8"]] = "auto"
    """`auto` is bf16 for an encoder of over 2 GiB, and fp32 for a smaller one. `int8` stores its layers in 8 bits."""
    offload_encoders: MayChange[bool] = False
    """Keep the encoders in RAM while the transformer runs, to save VRAM. For `cache.latents=false`."""
    vae_precision: MayChange[Literal["fp32", "bf16", "fp16"]] = "fp32"
    """The number format of the VAE."""
    vae_tiling: MayChange[Switch] = "auto"
    """Run the VAE in overlapping tiles, to save VRAM. `auto` keeps to what the cache holds, and otherwise tiles only if
    a clip would not fit."""
    vae_tile_overlap: MayChange[Annotated[float, Field(ge=0, le=0.5)] | None] = None
    """The share of a tile that the next one covers in Open-Sora-Plan's VAE, rounded down to 32nds; by default 0.125."""
    vae_frames_per_pass: MayChange[Count] = 16
    """How many frames a per-frame VAE takes at once."""

    @field_validator("config", mode="after")
    @classmethod
    def _typed(cls, config: dict[str, Any]) -> dict[str, Any]:
        return {key: _typed(value) for key, value in config.items()}


class NetworkConfig(BaseModel, frozen=True):
    """The `config.json` of a network that no library has."""

    @classmethod
    def checked(cls, config: Mapping[str, Any], model: str, where: str = "model.config.") -> Self:
        try:
            return cls(**config)
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(part for part in first["loc"] if isinstance(part, str))
            subject = f"{where}{key}={first['input']}" if key else where.rstrip(".: ")
            problem = first["msg"].removeprefix("Value error, ")
            raise ReeltrainError(
                f"{subject} does not work for {model}: {problem}. Change it, or name another model."
            ) from error


def _typed(value: Any) -> Any:
    """Parses a value of `model.config`, which arrives as text and has no schema."""
    if isinstance(value, list | tuple):
        return [_typed(entry) for entry in value]
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return value
