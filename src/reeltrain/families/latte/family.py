"""Class-conditional and unconditional Latte."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from reeltrain.core.batch import Batch
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.families.family import Family
from reeltrain.families.latte.loading import CLASS_NAME, SIZES, is_latte, read_architecture
from reeltrain.families.latte.network import LatteNetwork, timestep_of
from reeltrain.families.source import ModelSource
from reeltrain.model.weights.reading import Weights

_VAE = "stabilityai/sd-vae-ft-mse"
_TEXT_KEYS = ("text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2", "text_length", "text_encoder_precision")
_CONDITION_LAYERS = ("t_embedder.", "y_embedder.")


class Latte(Family):
    name = "latte"
    sizes = tuple(SIZES)
    takes: ClassVar[Mapping[str, str]] = {"label": "Latte with classes", "stills": "Latte"}

    def __init__(self, source: ModelSource) -> None:
        super().__init__(source)
        if unusable := [key for key in _TEXT_KEYS if key in source.config.model_dump(exclude_defaults=True)]:
            raise ReeltrainError(f"model.{unusable[0]}: {source.config.name} takes no text. Remove the key.")
        self.autoencoder = source.autoencoder(_VAE)
        self.architecture = architecture = read_architecture(source, self.autoencoder.channels)
        self.require_match("vae", self.autoencoder.channels, architecture.in_channels)
        self.network_config = {"_class_name": CLASS_NAME, **asdict(architecture)}
        self.output_channels = architecture.out_channels
        self.classes = architecture.num_classes
        self.conditions = frozenset({"label", "stills"} if self.classes else {"stills"})
        self.presets = {  # which blocks are temporal depends on the depth
            "projections": ["attn", "mlp.fc1", "mlp.fc2"],
            "attention": ["attn"],
            "temporal": [f"blocks.{index}" for index in range(1, architecture.depth, 2)],
        }
        stride = self.autoencoder.stride
        self.geometry = Geometry(
            self.autoencoder.channels,
            stride,
            Shape(1, architecture.patch_size, architecture.patch_size),
            max_frames=(architecture.num_frames - 1) * stride.frames + 1,
            fixed_size=(architecture.input_size * stride.height, architecture.input_size * stride.width),
        )

    @classmethod
    def recognises(cls, source: ModelSource) -> bool:
        return is_latte(source)

    def defaults(self) -> dict[str, Any]:
        # The original also mirrors clips, which is left to the recipe: it would spoil a class such as "moving left".
        defaults: dict[str, Any] = {
            "data": {"frames": self.geometry.max_frames, "stride": 3, "window": "random"},
            "objective": {"kind": "ddpm", "prediction": "noise", "learned_variance": self.architecture.learn_sigma},
            "optimizer": {"weight_decay": 0.0},
            "sampling": {"steps": 250, "guidance": 7.0 if self.classes else 1.0},
        }
        if not self.has_weights:
            defaults |= {"train": {"batch_size": 32, "steps": 100_000}, "ema": {"decay": 0.9999}}
        return defaults

    def build(self) -> nn.Module:
        return LatteNetwork(self.architecture)

    def blocks(self, network: Any) -> list[nn.Module]:
        return list(network.blocks)

    def predict(self, network: nn.Module, noisy: Tensor, time: Tensor, batch: Batch) -> Tensor:
        return network(noisy, timestep_of(time), batch)

    def pretrained_weights(self) -> Weights:
        stored = super().pretrained_weights()
        if not self.source.config.partial:
            return stored
        # A warm start pads a weight that is too small with zeros, but a position table must be computed anew.
        lengths = {"pos_embed": self.architecture.grid_side**2, "temp_embed": self.architecture.num_frames}
        outgrown = {name for name, length in lengths.items() if stored.shapes.get(name, ())[1:2] != (length,)}
        return stored.renamed(lambda name: None if name in outgrown else name)

    def initial_weight(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
        # As in DiT, every block starts as the identity, and the output at zero.
        if name.endswith("bias") or "adaLN_modulation" in name or name.startswith("final_layer."):
            return torch.zeros(shape)
        if name.startswith(_CONDITION_LAYERS):
            return torch.from_numpy(rng.standard_normal(shape, dtype=np.float32)) * 0.02
        xavier_bound = math.sqrt(6 / (shape[0] + math.prod(shape[1:])))
        return (torch.from_numpy(rng.random(shape, dtype=np.float32)) * 2 - 1) * xavier_bound

    def keeps_fp32(self, name: str) -> bool:
        return name.startswith(_CONDITION_LAYERS)
