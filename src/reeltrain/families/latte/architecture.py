"""The settings of the class-conditional network, and its built-in sizes."""

from dataclasses import asdict, dataclass

from reeltrain.errors import ReeltrainError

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
