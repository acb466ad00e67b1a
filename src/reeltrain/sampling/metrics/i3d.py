"""Inception-v1 I3D (Carreira and Zisserman 2017, arXiv 1705.07750) for inference, and safe reading of its weights."""

import pickle
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.model.weights.reading import read_weights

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
"""The weight and bias of each convolution."""


def unit_shapes() -> dict[str, tuple[int, ...]]:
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


_LARGEST_ARCHIVE = 256 << 20  # I3D has 51 MB
_REMEDY = "Name StyleGAN-V's i3d_torchscript.pt or VideoGPT's i3d_pretrained_400.pt."


class _Port(NamedTuple):
    norm: str
    epsilon: float
    renamed: Mapping[str, str]
    """The port's names for parts of ours, where they differ."""


# StyleGAN-V's file is hassony2's port, with TensorFlow's epsilon.
_STYLEGAN_V = _Port(
    "batch3d",
    1e-3,
    {"b0": "branch_0", "b1a": "branch_1.0", "b1b": "branch_1.1", "b2a": "branch_2.0", "b2b": "branch_2.1"}
    | {"b3b": "branch_3.1", "logits": "conv3d_0c_1x1"},
)
# VideoGPT and TATS use piergiaj's port, but with torch's epsilon, on which their published scores rest.
_VIDEOGPT = _Port("bn", 1e-5, {})


def read_i3d(file: Path) -> Units:
    """Returns the convolutions, with their batch norms folded in."""
    find = _scripted(file) or {name.lower(): tensor for name, tensor in read_weights([file]).items()}.get
    port = _VIDEOGPT if find("conv3d_1a_7x7.batch3d.bias") is None else _STYLEGAN_V

    def read(name: str, shape: tuple[int, ...]) -> Tensor:
        if not isinstance(tensor := find(name), Tensor) or tensor.shape != shape:
            raise ReeltrainError(
                f"{file} is not the Kinetics-400 RGB I3D: {name} is missing or has another shape. {_REMEDY}"
            )
        return tensor.double()

    units = {}
    for unit, shape in unit_shapes().items():
        stored = ".".join(port.renamed.get(part, part) for part in unit.split("."))
        weight = read(f"{stored}.conv3d.weight", shape)
        if unit == "logits":
            bias = read(f"{stored}.conv3d.bias", shape[:1])
        else:
            mean, variance, shift, scale = (
                read(f"{stored}.{port.norm}.{name}", shape[:1])
                for name in ("running_mean", "running_var", "bias", "weight")
            )
            scale = scale * torch.rsqrt(variance + port.epsilon)
            weight, bias = weight * scale.view(-1, 1, 1, 1, 1), shift - mean * scale
        units[unit] = weight.float(), bias.float()
    return units


def _scripted(file: Path) -> Callable[[str], object] | None:
    """Returns a lookup of a TorchScript archive's tensors, or None for another kind of file. Its code is never read."""
    if not zipfile.is_zipfile(file):
        return None
    try:
        with zipfile.ZipFile(file) as archive:
            top = next((name.partition("/")[0] for name in archive.namelist() if name.endswith("/constants.pkl")), None)
            if top is None:
                return None
            if sum(record.file_size for record in archive.infolist()) > _LARGEST_ARCHIVE:
                raise pickle.UnpicklingError("it is too large")
            root = _TensorsOnly(archive, top).load()
    except Exception as error:  # a damaged pickle can raise anything
        raise ReeltrainError(f"Cannot read {file} as a TorchScript I3D: {first_line(error)}. {_REMEDY}") from error

    def find(name: str) -> object:
        found = root
        for part in name.split("."):
            found = found.get(part) if isinstance(found, dict) else None
        return found

    return find


class _TensorsOnly(pickle.Unpickler):
    """Reads only tensors. torch.load refuses TorchScript under `weights_only`, and torch.jit.load compiles its code."""

    def __init__(self, archive: zipfile.ZipFile, top: str) -> None:
        super().__init__(archive.open(f"{top}/data.pkl"))
        self._archive, self._top = archive, top
        self._storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        """Returns fresh objects only, since a pickle can set attributes on what it gets."""
        if module.partition(".")[0] == "__torch__":  # a module becomes the dictionary of its attributes
            return type("Module", (dict,), {"__setstate__": dict.update})
        if module == "torch.jit._pickle":  # type tags on lists, such as a kernel's size
            return lambda value, *_: value
        if module == "torch" and name.endswith("Storage"):
            return name
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda values, offset, size, stride, *_: (
                values if values is None else (values.as_strided(size, stride, offset))
            )
        raise pickle.UnpicklingError(f"it holds {module}.{name}, and loading that could run code")

    def persistent_load(self, pid: Any) -> Tensor | None:
        _, kind, key, *_ = pid
        if kind != "FloatStorage":  # the batch norms' counters
            return None
        if key not in self._storages:
            content = bytearray(self._archive.read(f"{self._top}/data/{key}"))
            self._storages[key] = torch.frombuffer(content, dtype=torch.float32)
        return self._storages[key]
