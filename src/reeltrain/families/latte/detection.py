"""Reading the class-conditional network's architecture from a size, a config, or the shapes of its weights."""

import math
import re
from collections.abc import Mapping
from typing import Any

from reeltrain.errors import ReeltrainError
from reeltrain.families.latte.architecture import HEADS_BY_WIDTH, SIZES, Architecture
from reeltrain.families.source import ModelSource
from reeltrain.weights.reading import read_weights

CLASS_NAME = "Latte"

Shapes = Mapping[str, tuple[int, ...]]

_TELLING_WEIGHTS = {"x_embedder.proj.weight", "temp_embed", "pos_embed"}
_TELLING_ARGUMENTS = {"input_size", "hidden_size", "depth", "num_frames"}
_UNCONDITIONAL, _CLASS_CONDITIONAL = 1, 2  # the original's `extras`
_BLOCK = re.compile(r"blocks\.(\d+)\.")


def is_latte(source: ModelSource) -> bool:
    config = source.transformer_config()
    return _is_latte_config(config) if config else _file_shapes(source).keys() >= _TELLING_WEIGHTS


def read_architecture(source: ModelSource, latent_channels: int) -> Architecture:
    """Each outranks the one before: a built-in size, a config, a single file's shapes, `model.config`."""
    known: dict[str, Any] = {**SIZES[source.size], "in_channels": latent_channels} if source.size else {}
    if _is_latte_config(config := source.transformer_config()):
        known |= _from_config(config, source)
    if (shapes := _file_shapes(source)).keys() >= _TELLING_WEIGHTS:
        found = _from_shapes(shapes, source)
        if found["hidden_size"] != known.get("hidden_size"):
            found["num_heads"] = _heads(found["hidden_size"], source)
        known |= found
    if source.config.from_scratch:
        known["in_channels"] = latent_channels
    return Architecture(**source.network_config(known, Architecture))


def _is_latte_config(config: Mapping[str, Any]) -> bool:
    """The original has no config file, so its constructor's arguments stand in for one."""
    return config["_class_name"] == CLASS_NAME if "_class_name" in config else config.keys() >= _TELLING_ARGUMENTS


def _file_shapes(source: ModelSource) -> Shapes:
    if source.config.partial:  # the architecture is that of model.name, whatever goes on to fill it
        return read_weights(source.root.weight_files()).shapes if source.root and source.root.is_file else {}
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
