"""A model's LoRA as a file."""

from pathlib import Path

import torch

from reeltrain.adapters.formats import BASE_MODEL_KEY, to_tensors
from reeltrain.adapters.kinds import adapters_of
from reeltrain.errors import ReeltrainError
from reeltrain.files import atomic_file
from reeltrain.runs.trained import TrainedModel
from reeltrain.weights.writing import write_tensors

VERSION = 1


def write_lora(
    model: TrainedModel, file: Path, format_name: str, dtype: torch.dtype = torch.float32, strength: float = 1.0
) -> None:
    if not model.recipe.lora.rank:
        raise ReeltrainError(
            f"{format_name} is a format for LoRAs, and this model has none. Use --format model or original."
        )
    adapters = adapters_of(model.weights or model.skeleton(torch.float32)[1], model.recipe.lora.scale * strength)
    tensors = to_tensors(adapters, format_name, model.family.original_name)
    with atomic_file(file) as partial:
        write_tensors(
            partial, {key: tensor.to(dtype, copy=True) for key, tensor in tensors.items()}, file_metadata(model)
        )


def file_metadata(model: TrainedModel) -> dict[str, str]:
    metadata = {
        "reeltrain.version": str(VERSION),
        "reeltrain.family": model.family.name,
        BASE_MODEL_KEY: base_name(model),
    }
    return metadata if model.step is None else metadata | {"reeltrain.step": str(model.step)}


def base_name(model: TrainedModel) -> str:
    """Files get shared, so a local base is named without the folders above it."""
    name = model.recipe.model.transformer or model.recipe.model.name
    return Path(name).name if Path(name).is_absolute() else name
