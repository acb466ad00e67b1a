"""A family on the stock forward pass of a diffusers network, and the objective that its scheduler implies."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from reeltrain.core.batch import Batch
from reeltrain.core.conditioning import Conditioning
from reeltrain.core.encoder import Autoencoder, Tensors, TextEncoder
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.example import Example
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.diffusion.config import PREDICTIONS, SCHEDULES
from reeltrain.encoders.pretrained import library_class
from reeltrain.encoders.registry import TEXT_FILES
from reeltrain.encoders.text import text_width
from reeltrain.encoders.vae import DiffusersVae
from reeltrain.families.family import Family
from reeltrain.families.source import ModelSource
from reeltrain.model.adapters.fusing import split_weights
from reeltrain.model.compat import fp32_layers
from reeltrain.model.weights.location import Location
from reeltrain.model.weights.names import Renames
from reeltrain.model.weights.reading import Shapes, Weights, dequantised, read_weights

_USUAL_FPS = 24.0
FILE_PREFIX = "model.diffusion_model."
"""The prefix of weight names in a single-file checkpoint."""


class FrameRate(Conditioning):
    """Gives the network "fps" [B]: the rate of the clip as it is cut, or of the video that is asked for."""

    name = "fps"

    def __init__(self, default: float) -> None:
        self._default = default

    def apply(
        self, batch: Batch, example: Example, encoded: Mapping[str, Tensors], rng: np.random.Generator | None
    ) -> Batch:
        return batch.with_inputs(fps=torch.tensor([example.fps or self._default], dtype=torch.float32))


class DiffusersFamily(Family):
    """A subclass sets the class attributes, and writes `predict`. The rest is read from the pipeline's folder."""

    network_class: ClassVar[str]
    """The network's class name in diffusers."""
    block_lists: ClassVar[Sequence[str]] = ("transformer_blocks",)
    """The network's lists of blocks, in running order."""
    released: str
    """The hub model whose encoders go with a transformer that comes without any."""
    vae_class: ClassVar[type[DiffusersVae] | None] = None
    """The VAE's class, if `encoders.registry` lacks it."""
    text_length: ClassVar[int]
    text_sees_padding: ClassVar[bool] = False
    """Whether the pipeline runs its text encoder on padded text without a mask, which changes every token."""
    text_width_key: ClassVar[str | None] = None
    """The key of the network's config that must equal the text encoder's width."""
    recipe_defaults: ClassVar[Mapping[str, Any]] = {}
    """The model's recommended settings, as nested recipe keys."""
    linear_sigmas: ClassVar[bool] = False
    """Whether the pipeline gives its scheduler evenly spaced noise levels, from 1 down to 1 / steps."""
    original_names: ClassVar[Renames] = Renames()
    """Maps diffusers' weight names to the original ones, which ComfyUI reads."""

    text_encoder: TextEncoder

    def __init__(self, source: ModelSource) -> None:
        super().__init__(source)
        self.autoencoder, self.text_encoder = self.open_autoencoder(), self.open_text_encoder()
        channels, stored = self.autoencoder.channels, self.stored_config()
        if source.config.from_scratch:
            stored |= {"in_channels": channels, "out_channels": channels}
            stored |= {self.text_width_key: self.text_encoder.width} if self.text_width_key else {}
        config = source.network_config(stored, self._class.__init__)
        self.network_config = {"_class_name": self.network_class, **config}
        self.output_channels = config.get("out_channels") or channels
        if self.output_channels != 2 * channels:
            self.require_match("vae", channels, self.output_channels)
        if self.text_width_key:
            self.require_match("text_encoder", self.text_encoder.width, config[self.text_width_key])
        side = config.get("patch_size") or 1
        patch = Shape(config.get("patch_size_t") or 1, side, side) if isinstance(side, int) else Shape(*side)
        self.geometry = Geometry(channels, self.autoencoder.stride, patch)
        self.pipeline_class = self.pipeline_class or source.index.get("_class_name")
        if not hasattr(self, "presets"):
            parts = ("attn*", "ff*")
            self.presets = {"projections": [f"{blocks}.*.{part}" for blocks in self.block_lists for part in parts]}

    @property
    def _class(self) -> Any:
        return library_class("diffusers", self.network_class)

    def stored_config(self) -> dict[str, Any]:
        """Returns the network's config, before `model.config` overrides it."""
        return self.source.transformer_config() or self.sizes_in_file(self.source)

    @staticmethod
    def sizes_in_file(source: ModelSource) -> dict[str, Any]:
        """Returns the config entries that the tensors of a single file show. Empty if it is not of this family."""
        return {}

    def open_autoencoder(self) -> Autoencoder:
        return self.source.autoencoder(self.released, self.vae_class)

    def open_text_encoder(self) -> TextEncoder:
        """The default gives the last hidden state of a T5 or a BERT, unpadded, with its mask."""
        options = replace(self.source.text_options(self.text_length), sees_padding=self.text_sees_padding)
        return self.source.text_encoder(self.released, options)

    def language_model(
        self, model_type: str, title: str, *, required: bool = False, width: int | None = None
    ) -> Location | None:
        """Returns the text encoder's folder, whose `model_type` must match that regular expression.

        A network that is trained from scratch can read any text encoder, so another kind then gives None.
        Among ComfyUI's files, only a model of this `width` is taken unasked.
        """

        def fits(config: dict[str, Any]) -> bool:
            return bool(re.fullmatch(model_type, config.get("model_type", "")))

        location = self.source.component(
            "text_encoder", self.released, TEXT_FILES, lambda own: fits(own) and width in (None, text_width(own))
        )
        if location and fits(location.config()):
            return location
        if self.source.config.from_scratch and not required:
            return None
        raise ReeltrainError(
            f"model.text_encoder: {location or 'words'} is not {title}. Name ComfyUI's file, or the "
            f"text_encoder folder of a model in diffusers' layout, such as {self.released}."
        )

    @classmethod
    def recognises(cls, source: ModelSource) -> bool:
        return source.transformer_config().get("_class_name") == cls.network_class or bool(cls.sizes_in_file(source))

    def defaults(self) -> dict[str, Any]:
        has_variance = self.output_channels == 2 * self.geometry.channels
        scheduler = self.scheduler_config() or {"prediction_type": "flow_prediction"}
        objective = scheduler_objective(scheduler, self.source.config.name, has_variance=has_variance)
        return {**self.recipe_defaults, "objective": objective | self.recipe_defaults.get("objective", {})}

    def build(self) -> nn.Module:
        return self._class.from_config(self.network_config)

    def blocks(self, network: Any) -> list[nn.Module]:
        return [block for name in self.block_lists for block in network.get_submodule(name)]

    def conditionings(self) -> Sequence[Conditioning]:
        return [FrameRate(self.recipe_defaults.get("data", {}).get("fps") or _USUAL_FPS)]

    def pretrained_weights(self) -> Weights:
        """Accepts the original weight names too, as `export --format original` writes them."""
        return self._with_own_names(super().pretrained_weights())

    def single_file_weights(self, unused: str | None = None) -> Weights:
        """`pretrained_weights` that also reads ComfyUI's files: prefixed, in fp8, or with fused layers.

        Tensors whose names contain the regular expression `unused` are left out.
        """

        def plain(name: str) -> str | None:
            return None if unused and re.search(unused, name) else name.removeprefix(FILE_PREFIX)

        stored = dequantised(read_weights(self.weight_files()).renamed(plain), str(self.location))
        return self._with_own_names(split_weights(stored, self._shapes(), self.placement) if self.placement else stored)

    def original_name(self, name: str) -> str:
        return self.original_names(name)

    def schedule_options(self, scheduler_config: Mapping[str, Any], steps: int, tokens: int) -> dict[str, Any]:
        sigmas = {"sigmas": np.linspace(1, 1 / steps, steps)} if self.linear_sigmas else {}
        return super().schedule_options(scheduler_config, steps, tokens) | sigmas

    def _with_own_names(self, stored: Weights) -> Weights:
        own = {self.original_name(name): name for name in self._shapes()}
        return stored.renamed(lambda name: own.get(name, name))

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        with torch.device("meta"):
            return {name: tuple(weight.shape) for name, weight in self.build().state_dict().items()}

    def keeps_fp32(self, name: str) -> bool:
        return any(part in name.split(".") for part in fp32_layers(self._class))


def names_in_file(source: ModelSource) -> set[str]:
    return {name.removeprefix(FILE_PREFIX) for name in source.single_file or ()}


def shapes_in(weights: Weights | None) -> Shapes:
    return {name.removeprefix(FILE_PREFIX): shape for name, shape in weights.shapes.items()} if weights else {}


def scheduler_objective(config: Mapping[str, Any], model: str, *, has_variance: bool) -> dict[str, Any]:
    """Returns the recipe's `objective` section for a scheduler's config. Missing keys get diffusers' defaults."""
    if config.get("_class_name", "").startswith("FlowMatch") or config.get("prediction_type") == "flow_prediction":
        return {"kind": "flow", "prediction": "velocity"}
    prediction, schedule = config.get("prediction_type", "epsilon"), config.get("beta_schedule", "linear")
    for key, usable in (
        ("prediction_type", prediction in PREDICTIONS),
        ("beta_schedule", schedule in SCHEDULES),
        ("trained_betas", config.get("trained_betas") is None),
    ):
        if not usable:
            raise ReeltrainError(
                f"{model}: {key} in scheduler/scheduler_config.json describes a process that cannot be trained. "
                "Restore the model's own scheduler."
            )
    return {
        "kind": "ddpm",
        "prediction": PREDICTIONS[prediction],
        "timesteps": config.get("num_train_timesteps", 1000),
        "beta_schedule": SCHEDULES[schedule],
        "beta_range": [config.get("beta_start", 1e-4), config.get("beta_end", 0.02)],
        "zero_terminal_snr": config.get("rescale_betas_zero_snr", False),
        "learned_variance": has_variance and config.get("variance_type") == "learned_range",
    }
