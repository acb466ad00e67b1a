"""Inception-v1 I3D (Carreira and Zisserman 2017, arXiv 1705.07750), for inference, with its batch norms folded in."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

CLASSES = 400
SIDE = 224
FEWEST_FRAMES = 9  # time is halved three times, and the last pool takes two steps

# The widths of a block's units: 1x1; 1x1 and 3x3; 1x1 and 3x3; 1x1 after a pool.
_BRANCHES = ("b0", "b1a", "b1b", "b2a", "b2b", "b3b")
_BLOCKS = {
    "mixed_3b": (64, 96, 128, 16, 32, 32),
    "mixed_3c": (128, 128, 192, 32, 96, 64),
    "mixed_4b": (192, 96, 208, 16, 48, 64),
    "mixed_4c": (160, 112, 224, 24, 64, 64),
    "mixed_4d": (128, 128, 256, 24, 64, 64),
    "mixed_4e": (112, 144, 288, 32, 64, 64),
    "mixed_4f": (256, 160, 320, 32, 128, 128),
    "mixed_5b": (256, 160, 320, 32, 128, 128),
    "mixed_5c": (384, 192, 384, 48, 128, 128),
}
_POOL_BEFORE = {"mixed_3b": (1, 3, 3), "mixed_4b": (3, 3, 3), "mixed_5b": (2, 2, 2)}

Units = Mapping[str, tuple[Tensor, Tensor]]
"""Each convolution's weight and bias."""


def unit_shapes() -> dict[str, tuple[int, ...]]:
    """The shape of each convolution's weight."""
    units: dict[str, tuple[int, ...]] = {
        "conv3d_1a_7x7": (64, 3, 7),
        "conv3d_2b_1x1": (64, 64, 1),
        "conv3d_2c_3x3": (192, 64, 3),
    }
    width = 192
    for block, outputs in _BLOCKS.items():
        inputs = (width, width, outputs[1], width, outputs[3], width)
        for branch, *shape in zip(_BRANCHES, outputs, inputs, (1, 1, 3, 1, 3, 1), strict=True):
            units[f"{block}.{branch}"] = tuple(shape)
        width = outputs[0] + outputs[2] + outputs[4] + outputs[5]
    units["logits"] = (CLASSES, width, 1)
    return {name: (outputs, inputs, side, side, side) for name, (outputs, inputs, side) in units.items()}


class I3D(nn.Module):
    def __init__(self, units: Units) -> None:
        super().__init__()
        self.first = _Conv(*units["conv3d_1a_7x7"], stride=2)
        self.stem = nn.Sequential(_Conv(*units["conv3d_2b_1x1"]), _Conv(*units["conv3d_2c_3x3"]))
        self.blocks = nn.ModuleDict({name: _Block(units, name) for name in _BLOCKS})
        self.logits = _Conv(*units["logits"], relu=False)

    def forward(self, video: Tensor) -> Tensor:
        """[B, 3, T, 224, 224] in [-1, 1] to the logits [B, 400], averaged over time."""
        hidden = self.first(video.contiguous(memory_format=torch.channels_last_3d))
        hidden = self.stem(_halved(hidden, (1, 3, 3)))
        for name, block in self.blocks.items():
            hidden = block(_halved(hidden, _POOL_BEFORE[name]) if name in _POOL_BEFORE else hidden)
        steps = hidden.mean((3, 4), keepdim=True)
        return self.logits((steps[:, :, 1:] + steps[:, :, :-1]) / 2).mean((2, 3, 4))


class _Conv(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, *, stride: int = 1, relu: bool = True) -> None:
        super().__init__()
        self.register_buffer("weight", weight.contiguous(memory_format=torch.channels_last_3d))
        self.register_buffer("bias", bias)
        self.stride, self.relu = stride, relu

    def forward(self, hidden: Tensor) -> Tensor:
        if self.weight.shape[-1] == 1:  # on a CPU, torch's own 1x1x1 convolution copies the input twice
            hidden = functional.linear(hidden.movedim(1, -1), self.weight.flatten(1), self.bias).movedim(-1, 1)
        else:
            totals = [_same_padding(size, self.weight.shape[-1], self.stride) for size in hidden.shape[2:]]
            if any(total % 2 for total in totals):
                hidden = functional.pad(hidden, [cells for total in reversed(totals) for cells in (0, total % 2)])
            hidden = functional.conv3d(hidden, self.weight, self.bias, self.stride, [total // 2 for total in totals])
            hidden = hidden.contiguous(memory_format=torch.channels_last_3d)
        return hidden.relu_() if self.relu else hidden


class _Block(nn.Module):
    def __init__(self, units: Units, name: str) -> None:
        super().__init__()
        self.b0, self.b1a, self.b1b, self.b2a, self.b2b, self.b3b = (
            _Conv(*units[f"{name}.{branch}"]) for branch in _BRANCHES
        )

    def forward(self, hidden: Tensor) -> Tensor:
        wide, narrow = self.b1b(self.b1a(hidden)), self.b2b(self.b2a(hidden))
        return torch.cat([self.b0(hidden), wide, narrow, self.b3b(_largest_neighbour(hidden))], dim=1)


def _same_padding(size: int, kernel: int, stride: int) -> int:
    """TensorFlow's padding of one axis. An odd cell goes at the end."""
    return max(kernel - (size % stride or stride), 0)


def _halved(hidden: Tensor, kernel: tuple[int, int, int]) -> Tensor:
    strides = [min(side, 2) for side in kernel]
    padding = [_same_padding(*axis) // 2 for axis in zip(hidden.shape[2:], kernel, strides, strict=True)]
    return functional.max_pool3d(hidden, kernel, strides, padding, ceil_mode=True)


def _largest_neighbour(hidden: Tensor) -> Tensor:
    """A 3x3x3 max pool of stride 1, one axis at a time, which on a CPU is several times quicker than torch's."""
    for axis in (2, 3, 4):
        pooled, length = hidden.clone(), hidden.shape[axis] - 1
        pooled.narrow(axis, 0, length).clamp_min_(hidden.narrow(axis, 1, length))
        pooled.narrow(axis, 1, length).clamp_min_(hidden.narrow(axis, 0, length))
        hidden = pooled
    return hidden
