from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from reeltrain.encoders.pretrained import component_files
from reeltrain.encoders.text import repair_text
from reeltrain.errors import ReeltrainError
from reeltrain.families.family import Family
from reeltrain.families.scratch import scratch_defaults
from reeltrain.families.source import ModelSource
from reeltrain.families.wan import names
from reeltrain.families.wan.network import WanNetwork
from reeltrain.families.wan.sizes import RELEASED, SIZES
from reeltrain.files import write_json
from reeltrain.interfaces.batch import Batch
from reeltrain.interfaces.encoder import TextEncoder
from reeltrain.interfaces.geometry import UNIT, Geometry, Shape
from reeltrain.weights.reading import Weights
from reeltrain.weights.writing import copy_files, write_weights

_CLASS_NAME = "WanTransformer3DModel"
_EXPERT_FOLDERS = {"high": "transformer", "low": "transformer_2"}
_TEXT_LENGTH = 512
_TI2V_CHANNELS = 48


class Wan(Family):
    name = "wan"
    sizes = tuple(SIZES)
    presets: ClassVar[Mapping[str, Sequence[str]]] = {
        "projections": ["blocks.*.attn1", "blocks.*.attn2", "blocks.*.ffn"],
        "attention": ["attn1", "attn2"],
    }
    pipeline_class = "WanPipeline"
    splits_tokens = True
    text_encoder: TextEncoder

    def __init__(self, source: ModelSource, expert: str | None = None) -> None:
        from diffusers import WanTransformer3DModel

        super().__init__(source)
        self._boundary: float | None = source.index.get("boundary_ratio")
        self._expert = expert or source.config.expert or "high"
        self._folder = _EXPERT_FOLDERS[self._expert] if self._boundary else "transformer"
        if self._boundary:
            self.time_range = (self._boundary, 1.0) if self._expert == "high" else (0.0, self._boundary)
            self.location = (
                source.root.child(self._folder) if expert and source.root else source.transformer(self._folder)
            )

        size = SIZES.get(source.size or "")
        self.autoencoder = source.autoencoder(size.vae if size else RELEASED)
        options = source.text_options(size.text_length if size else _TEXT_LENGTH, repair_text)
        self.text_encoder = source.text_encoder(size.text_encoder if size else RELEASED, options)

        base = size.config() if size else source.transformer_config(self._folder)
        if size or source.config.from_scratch:
            channels = self.autoencoder.channels
            base |= {"in_channels": channels, "out_channels": channels, "text_dim": self.text_encoder.width}
        if size and self.autoencoder.stride == UNIT:
            base["patch_size"] = [2, 8, 8]
        config = source.network_config(base, WanTransformer3DModel.__init__)
        self.network_config = {"_class_name": _CLASS_NAME, **config}
        self.output_channels = config["out_channels"] or config["in_channels"]
        if config["in_channels"] > self.output_channels or config["image_dim"]:
            raise ReeltrainError(f"{source.config.name} is an image-to-video model. Name a text-to-video one.")
        self.require_match("vae", self.autoencoder.channels, config["in_channels"])
        self.require_match("text_encoder", self.text_encoder.width, config["text_dim"])
        self.geometry = Geometry(
            self.autoencoder.channels,
            self.autoencoder.stride,
            Shape(*config["patch_size"]),
            any_length=self.autoencoder.stride == UNIT,
            masks_padding=True,
        )

    @classmethod
    def recognises(cls, source: ModelSource) -> bool:
        return source.transformer_config().get("_class_name") == _CLASS_NAME

    def defaults(self) -> dict[str, Any]:
        if size := SIZES.get(self.source.size or ""):
            return scratch_defaults(self, size.lr)
        is_ti2v = self.autoencoder.channels == _TI2V_CHANNELS
        return {
            "data": {"frames": 81, "fps": 24 if is_ti2v else 16, "max_pixels": 704 * 1280 if is_ti2v else 480 * 832},
            "objective": {"shift": 5.0, "time_range": list(self.time_range)},
            "sampling": {"steps": 50, "guidance": 5.0},
        }

    def build(self) -> nn.Module:
        from diffusers import WanTransformer3DModel

        return WanNetwork(WanTransformer3DModel.from_config(self.network_config), self.text_encoder.length)

    def blocks(self, network: Any) -> list[nn.ModuleList]:
        return [network.blocks]

    def predict(self, network: nn.Module, noisy: Tensor, time: Tensor, batch: Batch) -> Tensor:
        return network(noisy, time * 1000, batch)

    def pretrained_weights(self) -> Weights:
        # Some released files carry a norm that the network never had.
        return super().pretrained_weights().renamed(lambda name: None if "norm_added_q" in name else name)

    def initial_weight(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
        # As in DiT, the output and the modulation start at zero.
        if name.startswith(("proj_out", "condition_embedder.time_proj")):
            return torch.zeros(shape)
        return super().initial_weight(name, shape, rng)

    def keeps_fp32(self, name: str) -> bool:
        return any(part in name for part in ("time_embedder", "time_proj", "scale_shift_table", ".norm2."))

    def original_name(self, name: str) -> str:
        return names.to_original(name)

    def other_expert(self) -> Family | None:
        return Wan(self.source, "low" if self._expert == "high" else "high") if self._boundary else None

    def save_network(self, pipeline: Path, weights: Weights, dtype: torch.dtype) -> dict[str, Any]:
        write_json(pipeline / self._folder / "config.json", self.network_config)
        write_weights(pipeline / self._folder, weights, dtype)
        folders = [self._folder]
        if isinstance(other := self.other_expert(), Wan) and other.location:
            copy_files(component_files(other.location), pipeline / other._folder, other.location.variant)
            folders.append(other._folder)
        settings: dict[str, Any] = {
            key: self.source.index[key] for key in ("boundary_ratio", "expand_timesteps") if key in self.source.index
        }
        return {"transformer_2": [None, None], **{folder: ["diffusers", _CLASS_NAME] for folder in folders}, **settings}
