"""Reading I3D's weights from the files that the field passes around, without running anything in them."""

import pickle
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.model.weights.reading import read_weights
from reeltrain.sampling.metrics.i3d import Units, unit_shapes

_LARGEST_ARCHIVE = 256 << 20  # I3D has 51 MB
_REMEDY = "Name StyleGAN-V's i3d_torchscript.pt or VideoGPT's i3d_pretrained_400.pt."


class _Port(NamedTuple):
    """One of the two ports of I3D to PyTorch."""

    norm: str
    epsilon: float
    renamed: Mapping[str, str]
    """Its names for the last parts of ours, where they differ."""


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
    """Each convolution, with its batch norm folded in."""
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
        theirs = ".".join(port.renamed.get(part, part) for part in unit.split("."))
        weight = read(f"{theirs}.conv3d.weight", shape)
        if unit == "logits":
            bias = read(f"{theirs}.conv3d.bias", shape[:1])
        else:
            mean, variance, shift, scale = (
                read(f"{theirs}.{port.norm}.{name}", shape[:1])
                for name in ("running_mean", "running_var", "bias", "weight")
            )
            scale = scale * torch.rsqrt(variance + port.epsilon)
            weight, bias = weight * scale.view(-1, 1, 1, 1, 1), shift - mean * scale
        units[unit] = weight.float(), bias.float()
    return units


def _scripted(file: Path) -> Callable[[str], object] | None:
    """Finds a TorchScript archive's tensors by name; None for another kind of file. Its code is never read."""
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
    """torch.load refuses TorchScript under `weights_only`, and torch.jit.load would compile the archive's code."""

    def __init__(self, archive: zipfile.ZipFile, top: str) -> None:
        super().__init__(archive.open(f"{top}/data.pkl"))
        self._archive, self._top = archive, top
        self._storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        """Everything given out is made anew, since a pickle can set the attributes of what it gets."""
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
