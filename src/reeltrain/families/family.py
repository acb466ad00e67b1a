"""Everything that differs between model families. The loop and the sampler see nothing else of a model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from reeltrain.conditioning.config import ConditioningConfig
from reeltrain.core.batch import Batch, Prediction
from reeltrain.core.conditioning import Conditioning
from reeltrain.core.encoder import AudioEncoder, Autoencoder, Encoder, TextEncoder
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import write_json
from reeltrain.core.geometry import Geometry
from reeltrain.core.mistakes import validated
from reeltrain.core.section import Section
from reeltrain.families.source import ModelSource
from reeltrain.model.adapters.config import AppliedLora
from reeltrain.model.adapters.fusing import Place
from reeltrain.model.adapters.reading import LoraFile
from reeltrain.model.adapters.updates import Update
from reeltrain.model.blocks import block_width
from reeltrain.model.weights.location import Location
from reeltrain.model.weights.reading import Weights, read_weights
from reeltrain.model.weights.writing import write_weights


class Family(ABC):
    """One model of a family. A subclass's `__init__` reads configs only, and sets the attributes below."""

    name: ClassVar[str]
    sizes: ClassVar[Collection[str]] = ()
    """Names of built-in sizes, for training from scratch."""
    takes: ClassVar[Mapping[str, str]] = {}
    """Maps a conditioning to the family's models that take it, in words, for error messages."""
    Config: ClassVar[type[Section]] = Section
    """A plug-in's own keys, under `model.options`. `options` has their values."""
    latest_conventions: ClassVar[int] = 1
    """Raise it when the same recipe is to give another result, and keep the old one for a lower `model.conventions`."""

    presets: Mapping[str, Sequence[str]]
    """Named patterns over layer names. "projections" is LoRA's default."""

    geometry: Geometry
    autoencoder: Autoencoder
    text_encoder: TextEncoder | None = None
    image_encoder: Encoder | None = None
    audio_encoder: AudioEncoder | None = None
    """The audio VAE of a model with sound, whose `predict` reads `Batch.audio` and returns a pair."""
    trains_audio = True
    """Whether a LoRA adapts the audio layers. False when the data has no sound."""
    fixed_fps: float | None = None
    """The only frame rate at which the model's sound stays in sync."""
    network_config: dict[str, Any]
    """The network's `config.json`, with its `_class_name`."""
    pipeline_class: str | None = None
    """The diffusers pipeline that can run the model, if one can."""
    output_channels: int
    """The network's output channels: twice the latent channels if it also predicts a variance."""
    conditions: frozenset[str] = frozenset({"text"})
    """The keys of `conditioning` that this model can take."""
    required_conditions: frozenset[str] = frozenset()
    """The conditionings that the model requires, besides its text or label."""
    reads: Collection[str] = ()
    """The model-specific recipe keys that this model reads, such as `sampling.stg`."""
    placement: Place | None = None
    """Maps a weight's name to its place in ComfyUI's files, where those fuse several, such as q, k and v."""
    classes = 0
    """Rows of the label table, not counting the last one, which means no label."""
    splits_tokens = False
    """Whether `predict` supports sequence parallelism (`Batch.sequence_group`)."""
    masks_text = False
    """Whether padding a caption further, under its mask, changes nothing. CUDA graphs then need only a few lengths."""
    distilled: bool = False
    """Whether the weights are distilled to few steps or to no guidance. `defaults` then gives their own sampling."""
    time_range = (0.0, 1.0)
    """The noise levels that this network serves. `other_expert` serves the rest."""

    def __init__(self, source: ModelSource) -> None:
        self.source = source
        self.location: Location | None = source.transformer()

    @classmethod
    @abstractmethod
    def recognises(cls, source: ModelSource) -> bool:
        """Whether a model that is not a built-in size belongs to this family."""

    @abstractmethod
    def defaults(self) -> dict[str, Any]:
        """The nested recipe keys that suit this model."""

    @abstractmethod
    def build(self) -> nn.Module:
        """The network, for one device. Its weights are placed and filled afterwards, by name.

        Every weight that requires a gradient must take part in every forward pass, so that ranks can be synchronised.
        """

    @abstractmethod
    def blocks(self, network: nn.Module) -> list[nn.Module]:
        """The repeated blocks in running order: the units of gradient checkpointing, compiling, swapping and sharding.

        The first argument of each, by position or by keyword, is the tokens: a tensor, or a tuple of them.
        """

    @abstractmethod
    def predict(self, network: nn.Module, noisy: Tensor, time: Tensor, batch: Batch) -> Prediction:
        """The output for `noisy` [B, C, T, H, W] at `time` [B], both fp32, time in [0, 1]. It runs under autocast."""

    def audio_time(self, time: Tensor, heard: Tensor | None = None) -> Tensor:
        """Returns the sound's noise level when the picture's is `time` [B]. `heard` is false for a silent clip."""
        return time

    def is_audio_layer(self, name: str) -> bool:
        """Whether a LoRA that is trained without sound must leave this layer alone."""
        return "audio" in name

    @cached_property
    def options(self) -> Any:
        """The `Config`: `model.options`, over those that a trained model was saved with."""
        return validated(
            self.Config, self.source.notes.get("options", {}) | self.source.config.options, "model.options."
        )

    @cached_property
    def width(self) -> int:
        """The hidden size."""
        with torch.device("meta"):
            return block_width(self.blocks(self.build())[0])

    @property
    def has_weights(self) -> bool:
        return self.location is not None and not self.source.config.from_scratch

    @property
    def expert(self) -> str | None:
        """The network's half of a two-expert model, "high" or "low". None in other models."""
        return None if self.time_range == (0.0, 1.0) else "high" if self.time_range[1] == 1 else "low"

    @property
    def expert_boundary(self) -> float:
        """The noise level below which the low-noise expert serves. 0 in a model with one network."""
        return (self.time_range[0] or self.time_range[1]) if self.expert else 0.0

    def serves(self, time: float) -> bool:
        low, high = self.time_range
        return low <= time < high or time >= high == 1

    @property
    def encoders(self) -> list[Encoder]:
        return list(filter(None, (self.text_encoder, self.autoencoder, self.image_encoder, self.audio_encoder)))

    def conditionings(self) -> Sequence[Conditioning]:
        """Returns the conditionings that this model always needs, and that no recipe key turns on."""
        return ()

    def own_conditionings(self, config: ConditioningConfig) -> Mapping[str, Conditioning | None]:
        """Returns the conditionings that replace the standard ones, by recipe key.

        None marks a key that another of them handles. The standard `first_frame` makes the first latent frame clean.
        """
        return {}

    def for_data(self, *, has_sound: bool, references: int) -> Self:
        """Returns the family for a run's data. `references` is the most that any clip is shown with."""
        other = copy(self)
        other.trains_audio = has_sound or self.audio_encoder is None
        return other

    def with_tiling(self, tiling: bool) -> Self:
        if tiling == self.autoencoder.tiling:
            return self
        other = copy(self)
        other.autoencoder = self.autoencoder.with_tiling(tiling)
        return other

    def weight_files(self) -> list[Path]:
        return self.location.weight_files() if self.location and self.has_weights else []

    def pretrained_weights(self) -> Weights:
        """The stored weights, under the network's names."""
        return read_weights(self.weight_files())

    def initial_weight(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
        """A weight's value when training from scratch."""
        if name.endswith("bias"):
            return torch.zeros(shape)
        if len(shape) == 1:
            return torch.ones(shape)
        is_layer = name.endswith("weight")
        spread = math.sqrt(2 / (shape[0] + math.prod(shape[1:]))) if is_layer else shape[-1] ** -0.5
        return torch.from_numpy(rng.standard_normal(shape, dtype=np.float32)) * spread

    def keeps_fp32(self, name: str) -> bool:
        """Whether a frozen weight stays in fp32 when the others are stored in 16 bits."""
        return False

    def original_name(self, name: str) -> str:
        """The name of a layer or weight in the family's original code."""
        return name

    def in_own_order(self, updates: dict[str, Callable[[], Update]], file: Path) -> dict[str, Callable[[], Update]]:
        """Returns a LoRA file's updates in this network's row order, where another tool fuses weights differently."""
        return updates

    def in_order_of(self, format_name: str, updates: dict[str, Update]) -> dict[str, Update]:
        """The inverse of `in_own_order`, for the updates of fused weights that are written in this format."""
        return updates

    def fp32_in_original(self, weights: Weights) -> dict[str, Tensor]:
        """Returns what `--format original` adds to `weights`, or writes unrounded, such as constant buffers."""
        return {}

    def with_loras(self, loras: Sequence[AppliedLora]) -> Self:
        """Returns the family for a model with these LoRAs besides `model.loras`, if they act outside the network."""
        return self

    def encoder_layers(self, lora: LoraFile) -> Collection[str]:
        """Returns the layers of a LoRA file that belong to one of the family's encoders, which applies them itself."""
        return ()

    def lora_header(self, conditioning: ConditioningConfig) -> dict[str, str]:
        """Returns the metadata that the makers' tools read from a LoRA."""
        return {}

    def lora_defaults(self, lora: LoraFile) -> dict[str, Any]:
        """Returns the nested recipe keys that continue a LoRA with such metadata."""
        return {}

    def original_file(self, weights: Weights) -> tuple[Weights, dict[str, str]]:
        """Completes the weights of `--format original`, which have their original names, and returns its metadata."""
        return weights, {}

    def other_expert(self) -> "Family | None":
        return None

    def expert_keys(self, expert: str) -> dict[str, str]:
        """Returns the keys of `model` that select one expert in a run of both."""
        return {"expert": expert}

    def scheduler_config(self) -> dict[str, Any]:
        """The model's own diffusers scheduler; empty if it has none."""
        return self.source.root.child("scheduler").config("scheduler_config.json") if self.source.root else {}

    def schedule_options(self, scheduler_config: Mapping[str, Any], steps: int, tokens: int) -> dict[str, Any]:
        """Returns the other arguments of the scheduler's `set_timesteps`, for a video of this many tokens."""
        if not scheduler_config.get("use_dynamic_shifting"):
            return {}
        few, many = (scheduler_config[f"{end}_image_seq_len"] for end in ("base", "max"))
        low, high = (scheduler_config[f"{end}_shift"] for end in ("base", "max"))
        return {"mu": low + (high - low) * (tokens - few) / (many - few)}

    def save_network(self, pipeline: Path, weights: Weights, dtype: torch.dtype) -> dict[str, Any]:
        """Write the transformer into a diffusers-style folder, and return its entries of `model_index.json`."""
        write_json(pipeline / "transformer" / "config.json", self.network_config)
        write_weights(pipeline / "transformer", weights, dtype)
        return {"transformer": ["diffusers", self.network_config["_class_name"]]}

    def save_index(self, pipeline: Path, index: dict[str, Any], scheduler: Any) -> None:
        """Complete a diffusers-style folder with the scheduler, and with the index if a stock pipeline can load it."""
        scheduler.save_pretrained(pipeline / "scheduler")
        if index["_class_name"]:
            write_json(pipeline / "model_index.json", index | {"scheduler": ["diffusers", type(scheduler).__name__]})

    def save_unchanged(self, pipeline: Path, dtype: torch.dtype) -> dict[str, Any]:
        """Like `save_network`, for an expert that was not trained."""
        return self.save_network(pipeline, self.pretrained_weights(), dtype)

    def require_match(self, role: str, found: int, expected: int) -> None:
        """Refuse an encoder whose output the network cannot take."""
        if found != expected:
            raise ReeltrainError(
                f"model.{role} gives {found} channels, but the transformer of {self.source.config.name} takes "
                f"{expected}. Name a matching one, or set model.from_scratch=true."
            )
