"""The class-conditional network's settings: from a built-in size, a config, or the shapes of its weights."""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from reeltrain.core.errors import ReeltrainError
from reeltrain.families.source import ModelSource

# Blocks, width and heads.
_SCALES = {"s": (12, 384, 6), "b": (12, 768, 12), "l": (24, 1024, 16), "xl": (28, 1152, 16)}

SIZES = {
    f"latte-{scale}/{patch}": {"depth": depth, "hidden_size": width, "num_heads": heads, "patch_size": patch}
    for scale, (depth, width, heads) in _SCALES.items()
    for patch in (2, 4, 8)
}
HEADS_BY_WIDTH = {width: heads for _, width, heads in _SCALES.values()}


@dataclass(frozen=True)
class Architecture:
    """The keys of `model.config`, named as in the original."""

    input_size: int = 32
    """The side of a latent frame."""
    patch_size: int = 2
    in_channels: int = 4
    hidden_size: int = 1152
    depth: int = 28
    """Spatial and temporal blocks together."""
    num_heads: int = 16
    mlp_ratio: float = 4.0
    num_frames: int = 16
    num_classes: int = 1000
    """0 makes the network unconditional."""
    learn_sigma: bool = True
    """Whether it also predicts a variance."""

    def __post_init__(self) -> None:
        for key, value in asdict(self).items():
            if key == "learn_sigma":
                self._require(key, isinstance(value, bool), "true or false")
            elif key == "mlp_ratio":
                self._require(key, type(value) in (int, float) and 0 < value < 1000, "a positive number")
            else:
                least = 0 if key == "num_classes" else 1
                self._require(key, type(value) is int and value >= least, f"a whole number from {least}")
        self._require("depth", self.depth % 2 == 0, "an even number, since spatial and temporal blocks come in pairs")
        self._require("hidden_size", self.hidden_size % 4 == 0, "a multiple of 4")
        self._require("num_heads", self.hidden_size % self.num_heads == 0, f"a divisor of {self.hidden_size}")
        self._require("input_size", self.input_size % self.patch_size == 0, f"a multiple of {self.patch_size}")

    @property
    def out_channels(self) -> int:
        return self.in_channels * (2 if self.learn_sigma else 1)

    @property
    def mlp_size(self) -> int:
        # Rounded down as in the original; the margin is for a ratio that was worked out from a file's shapes.
        return max(int(self.hidden_size * self.mlp_ratio + 1e-6), 1)

    @property
    def grid_side(self) -> int:
        return self.input_size // self.patch_size

    def _require(self, key: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise ReeltrainError(f"model.config.{key} cannot be {getattr(self, key)!r}. Set it to {wanted}.")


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
