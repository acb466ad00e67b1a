"""The sizes of a network's weights, and a rough, cautious idea of its activations and work."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from reeltrain.core.geometry import Geometry, Shape
from reeltrain.families.denoiser import Denoiser
from reeltrain.model.blocks import block_width
from reeltrain.model.names import is_adapter
from reeltrain.model.quantised import BYTES_PER_VALUE, frozen_linear_layers
from reeltrain.model.slicing import can_slice
from reeltrain.model.swapping import frozen_weights

# A block keeps about one value per input and output of its linear layers. This covers its fp32 norms too.
_ACTIVATION_FACTOR = 1.4
_USUAL_SIDES = 20  # in widths, for a block that has no linear layers


class Flops(NamedTuple):
    """The FLOPs of one sample of `tokens`."""

    tokens: int
    linear: float
    attention: float

    def at(self, tokens: int) -> float:
        ratio = tokens / self.tokens
        return self.linear * ratio + self.attention * ratio**2

    def of(self, geometry: Geometry, clips: Mapping[Shape, float]) -> float:
        return sum(self.at(geometry.tokens(shape)) * count for shape, count in clips.items())


class BlockWeights(NamedTuple):
    values: int
    frozen_bytes: int
    quantisable_values: int


@dataclass(frozen=True)
class WeightSizes:
    """Make it from a denoiser that is still on the meta device, with its trained weights and formats chosen."""

    trained_values: int
    frozen_bytes_outside_blocks: int
    blocks: tuple[BlockWeights, ...]
    value_bytes: int
    width: int
    largest_layer: int
    rough_bytes_per_token: float
    """With nothing recomputed."""
    can_slice: bool = False

    @classmethod
    def of(cls, denoiser: Denoiser, root: nn.Module | None = None) -> "WeightSizes":
        """A `root` module that holds the denoiser is counted with it."""
        root = denoiser if root is None else root
        blocks = tuple(
            BlockWeights(
                sum(weight.numel() for weight in block.parameters()),
                sum(weight.nbytes for weight in frozen_weights(block)),
                sum(layer.weight.numel() for layer in frozen_linear_layers(block).values()),
            )
            for block in denoiser.blocks
        )
        first = denoiser.blocks[0].named_modules()
        layers = [layer for name, layer in first if isinstance(layer, nn.Linear) and not is_adapter(name)]
        width, size = block_width(denoiser.blocks[0]), denoiser.dtype.itemsize
        sides = sum(layer.in_features + layer.out_features for layer in layers) or _USUAL_SIDES * width
        return cls(
            sum(weight.numel() for weight in root.parameters() if weight.requires_grad),
            sum(weight.nbytes for weight in frozen_weights(root)) - sum(block.frozen_bytes for block in blocks),
            blocks,
            size,
            min((layer.out_features for layer in layers), default=width),
            max((layer.weight.numel() for layer in layers), default=0),
            _ACTIVATION_FACTOR * size * sides * (len(blocks) + 0.5),
            all(map(can_slice, denoiser.blocks)),
        )

    def frozen_block_bytes(self, quantize: str | None) -> list[float]:
        saved = self.value_bytes - BYTES_PER_VALUE[quantize] if quantize else 0
        return [block.frozen_bytes - saved * block.quantisable_values for block in self.blocks]

    @property
    def attention_break_even(self) -> int:
        return max(sum(block.values for block in self.blocks) // (2 * len(self.blocks) * self.width), 1)

    def rough_flops(self) -> Flops:
        """Forward and backward, as if every token attended to every other. A frozen layer makes no weight gradient."""
        linear = sum(6 * block.values - 2 * block.quantisable_values for block in self.blocks)
        return Flops(1, linear, 12 * len(self.blocks) * self.width)
