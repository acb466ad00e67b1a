"""A simple, cautious estimate of a run's memory and work, from the shapes of its layers."""

from dataclasses import dataclass

from torch import nn

from reeltrain.families.denoiser import Denoiser
from reeltrain.interfaces.encoder import Autoencoder
from reeltrain.interfaces.geometry import Shape

# A block keeps about one value per input and output of its linear layers. This covers its fp32 norms too.
_ACTIVATION_FACTOR = 1.4
_USABLE_SHARE = 0.85  # the rest is for the allocator's gaps and the kernels' workspaces
_TILING_SHARE = 0.5


def needs_tiling(autoencoder: Autoencoder, shape: Shape, memory: int) -> bool:
    return autoencoder.bytes_per_pixel * shape.height * shape.width > _TILING_SHARE * memory


@dataclass(frozen=True)
class Footprint:
    """Make it from a denoiser that is still on the meta device, with its trained weights and formats chosen."""

    frozen_bytes: int
    trained_values: int
    block_weights: int
    blocks: int
    width: int
    block_bytes_per_token: float
    value_bytes: int

    @classmethod
    def of(cls, denoiser: Denoiser) -> "Footprint":
        blocks = [block for stack in denoiser.family.blocks(denoiser.transformer) for block in stack]
        layers = [m for name, m in blocks[0].named_modules() if isinstance(m, nn.Linear) and "lora_" not in name]
        size = denoiser.dtype.itemsize
        return cls(
            frozen_bytes=sum(weight.nbytes for weight in denoiser.parameters() if not weight.requires_grad),
            trained_values=sum(weight.numel() for weight in denoiser.parameters() if weight.requires_grad),
            block_weights=sum(weight.numel() for block in blocks for weight in block.parameters()),
            blocks=len(blocks),
            width=min(layer.out_features for layer in layers),
            block_bytes_per_token=_ACTIVATION_FACTOR * size * sum(m.in_features + m.out_features for m in layers),
            value_bytes=size,
        )

    def state_bytes(self, *, ema: bool, shard: int) -> float:
        """Weights, gradients, two moments and the average."""
        return (self.frozen_bytes + self.trained_values * 4 * (5 if ema else 4)) / shard

    def bytes_per_token(self, *, recompute: bool) -> float:
        if recompute:
            return self.blocks * self.width * self.value_bytes + 1.5 * self.block_bytes_per_token
        return (self.blocks + 0.5) * self.block_bytes_per_token

    def tokens_that_fit(self, memory: int, *, recompute: bool, ema: bool, shard: int) -> int:
        room = _USABLE_SHARE * memory - self.state_bytes(ema=ema, shard=shard)
        return max(int(room / self.bytes_per_token(recompute=recompute)), 0)

    @property
    def attention_break_even(self) -> int:
        return max(self.block_weights // (2 * self.blocks * self.width), 1)

    def training_flops(self, tokens: int) -> float:
        """Forward and backward, for one sample."""
        return 6 * self.block_weights * tokens * (1 + tokens / self.attention_break_even)
