"""Attention within interleaved sub-grids, and the convolutions that let those exchange information."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional

from reeltrain.families.opensora.architecture import Downsampler
from reeltrain.interfaces.geometry import UNIT, Geometry, Shape


@dataclass(frozen=True)
class SubgridGeometry(Geometry):
    """Its `patch` is the block of cells that clips must be a multiple of. That holds one token of each sub-grid."""

    strides: Shape = UNIT

    def token_grid(self, shape: Shape) -> Shape:
        return Shape(*(size * stride for size, stride in zip(super().token_grid(shape), self.strides, strict=True)))


def subgrid(grid: Shape, strides: Shape) -> Shape:
    return Shape(*(size // stride for size, stride in zip(grid, strides, strict=True)))


def to_subgrids(tokens: Tensor, grid: Shape, strides: Shape) -> Tensor:
    """[B, N, D] to [B x sub-grids, N / sub-grids, D]."""
    frames, rows, columns = subgrid(grid, strides)
    cut = tokens.unflatten(1, (frames, strides.frames, rows, strides.height, columns, strides.width))
    return cut.permute(0, 2, 4, 6, 1, 3, 5, 7).flatten(4, 6).flatten(0, 3)


def from_subgrids(tokens: Tensor, grid: Shape, strides: Shape) -> Tensor:
    cut = tokens.reshape(-1, *strides, *subgrid(grid, strides), tokens.shape[-1])
    return cut.permute(0, 4, 1, 5, 2, 6, 3, 7).flatten(1, 6)


def _as_images(tokens: Tensor, grid: Shape) -> Tensor:
    """[B, N, D] to [B x T, D, H, W]."""
    return tokens.unflatten(1, grid).flatten(0, 1).movedim(-1, 1)


class LocalMixer(nn.Module):
    """Adds a depthwise convolution to the tokens, before they are dealt into sub-grids."""

    def __init__(self, width: int, downsampler: Downsampler) -> None:
        super().__init__()
        self.spans_time = downsampler.spans_time
        convolution: type[nn.Module] = nn.Conv3d if self.spans_time else nn.Conv2d
        padding = tuple(size // 2 for size in downsampler.kernel)
        self.layer = convolution(width, width, downsampler.kernel, padding=padding, groups=width)

    def forward(self, x: Tensor, grid: Shape) -> Tensor:
        cells = x.unflatten(1, grid).movedim(-1, 1) if self.spans_time else _as_images(x, grid)
        return x + self.layer(cells).movedim(1, -1).reshape(x.shape)


class ConvFeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = 2 * width
        self.project_in = nn.Linear(width, hidden)
        self.dwconv = nn.ModuleList(nn.Conv2d(hidden, hidden, k, padding=k // 2, groups=hidden) for k in (5, 3, 1))
        self.project_out = nn.Linear(hidden, width)

    def forward(self, x: Tensor, grid: Shape) -> Tensor:
        hidden = functional.gelu(self.project_in(x))
        images = _as_images(hidden, grid)
        mixed = sum((convolution(images) for convolution in self.dwconv), images)
        return self.project_out(mixed.movedim(1, -1).reshape(hidden.shape))
