"""Class-conditional and unconditional Latte."""

import math
import re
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
from reeltrain.families.latte.network import Architecture, LatteNetwork
from reeltrain.families.source import ModelSource
from reeltrain.model.layers import timestep_of
from reeltrain.model.weights.reading import Shapes, Weights

# Blocks, width and heads.
_SCALES = {"s": (12, 384, 6), "b": (12, 768, 12), "l": (24, 1024, 16), "xl": (28, 1152, 16)}

SIZES = {
    f"latte-{scale}/{patch}": {"depth": depth, "hidden_size": width, "num_heads": heads, "patch_size": patch}
    for scale, (depth, width, heads) in _SCALES.items()
    for patch in (2, 4, 8)
}
HEADS_BY_WIDTH = {width: heads for _, width, heads in _SCALES.values()}


CLASS_NAME = "Latte"


_SIGNATURE_WEIGHTS = {"x_embedder.proj.weight", "temp_embed", "pos_embed"}
_SIGNATURE_KEYS = {"input_size", "hidden_size", "depth", "num_frames"}
_UNCONDITIONAL, _CLASS_CONDITIONAL = 1, 2  # the original's `extras`
_BLOCK = re.compile(r"blocks\.(\d+)\.")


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
        config = source.transformer_config()
        return _is_latte_config(config) if config else _file_shapes(source).keys() >= _SIGNATURE_WEIGHTS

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


def read_architecture(source: ModelSource, latent_channels: int) -> Architecture:
    """Merges, in rising priority: a built-in size, a config file, a single file's shapes, `model.config`."""
    known: dict[str, Any] = {**SIZES[source.size], "in_channels": latent_channels} if source.size else {}
    if _is_latte_config(config := source.transformer_config()):
        known |= _from_config(config, source)
    if (shapes := _file_shapes(source)).keys() >= _SIGNATURE_WEIGHTS:
        found = _from_shapes(shapes, source)
        if found["hidden_size"] != known.get("hidden_size"):
            found["num_heads"] = _heads(found["hidden_size"], source)
        known |= found
    if source.config.from_scratch:
        known["in_channels"] = latent_channels
    return Architecture(**source.network_config(known, Architecture))


def _is_latte_config(config: Mapping[str, Any]) -> bool:
    """Whether a config is Latte's. The original has no config file, so its constructor's arguments count as one."""
    return config["_class_name"] == CLASS_NAME if "_class_name" in config else config.keys() >= _SIGNATURE_KEYS


def _file_shapes(source: ModelSource) -> Shapes:
    if source.config.partial:  # the architecture is model.name's, whatever weights fill it
        return source.root.weights().shapes if source.root and source.root.is_file else {}
    return source.single_file.shapes if source.single_file else {}


def _from_config(config: dict[str, Any], source: ModelSource) -> dict[str, Any]:
    extras = config.get("extras", _CLASS_CONDITIONAL if "_class_name" in config else _UNCONDITIONAL)
    if extras not in (_UNCONDITIONAL, _CLASS_CONDITIONAL):
        raise ReeltrainError(
            f"{source.transformer()}: config.json has extras = {extras}, but only 1 (unconditional) and 2 (classes) "
            "can be trained. For text, name maxin-cn/Latte-1."
        )
    return config | {"num_classes": 0} if extras == _UNCONDITIONAL else config


def _from_shapes(shapes: Shapes, source: ModelSource) -> dict[str, Any]:
    try:
        width, channels, patch, _ = shapes["x_embedder.proj.weight"]
        return {
            "input_size": math.isqrt(shapes["pos_embed"][1]) * patch,
            "patch_size": patch,
            "in_channels": channels,
            "hidden_size": width,
            "depth": len({block[1] for name in shapes if (block := _BLOCK.match(name))}),
            "mlp_ratio": shapes["blocks.0.mlp.fc1.weight"][0] / width,
            "num_frames": shapes["temp_embed"][1],
            "num_classes": shapes.get("y_embedder.embedding_table.weight", (1,))[0] - 1,
            "learn_sigma": shapes["final_layer.linear.weight"][0] > channels * patch**2,
        }
    except (KeyError, IndexError, ValueError) as error:
        raise ReeltrainError(
            f"{source.transformer()} is not a whole Latte checkpoint ({error}). Name another, or give it as "
            "model.transformer of a built-in size with model.partial=true."
        ) from error


def _heads(width: int, source: ModelSource) -> int:
    heads = source.config.config.get("num_heads", HEADS_BY_WIDTH.get(width))
    if heads is None:
        raise ReeltrainError(
            f"{source.transformer()} is {width} wide, which no built-in size is, and weights do not show how many "
            "attention heads they have. Set model.config.num_heads."
        )
    return heads
