"""Reading I3D's weights from the files that the field passes around, without running anything in them."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from reeltrain.errors import ReeltrainError
from reeltrain.metrics.i3d import Units, unit_shapes
from reeltrain.weights.reading import read_weights

_EPSILON = 1e-3


def read_i3d(file: Path) -> Units:
    tensors = {name.lower(): tensor for name, tensor in read_weights([file]).items()}
    return _folded(tensors, _EPSILON, file)


def _folded(tensors: Mapping[str, Tensor], epsilon: float, file: Path) -> Units:
    def read(name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in tensors or tensors[name].shape != shape:
            raise ReeltrainError(
                f"{file} is not the Kinetics-400 RGB I3D: {name} is missing or has another shape. "
                "Name i3d_torchscript.pt or i3d_pretrained_400.pt."
            )
        return tensors[name].double()

    units = {}
    for unit, shape in unit_shapes().items():
        weight = read(f"{unit}.conv3d.weight", shape)
        if unit == "logits":
            bias = read(f"{unit}.conv3d.bias", shape[:1])
        else:
            mean, variance, shift, scale = (
                read(f"{unit}.bn.{name}", shape[:1]) for name in ("running_mean", "running_var", "bias", "weight")
            )
            scale = scale * torch.rsqrt(variance + epsilon)
            weight, bias = weight * scale.view(-1, 1, 1, 1, 1), shift - mean * scale
        units[unit] = weight.float(), bias.float()
    return units
