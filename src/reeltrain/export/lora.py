"""A model's LoRA as a file."""

from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from reeltrain.adapters.formats import BASE_MODEL_KEY, to_tensors
from reeltrain.adapters.kinds import adapted_layers, learned_update
from reeltrain.errors import ReeltrainError
from reeltrain.files import atomic_file
from reeltrain.runs.trained import TrainedModel
from reeltrain.weights.writing import write_tensors

VERSION = 1


def write_lora(
    model: TrainedModel, file: Path, format_name: str, dtype: torch.dtype = torch.float32, strength: float = 1.0
) -> None:
    lora = model.recipe.lora
    if not lora.rank:
        raise ReeltrainError(
            f"{format_name} is a format for LoRAs, and this model has none. Use --format model or original."
        )
    whole = cache(model.all_weights)  # of a run's adapters, only DoRA needs the base model

    def base(layer: str) -> Tensor:
        denoiser, weights = whole()
        return denoiser.base_reader(layer, weights)().float()

    own = model.weights or whole()[1]
    updates = {layer: learned_update(own, layer, lora, strength, partial(base, layer)) for layer in adapted_layers(own)}
    tensors, header = to_tensors(updates, format_name, model.family.original_name, base)
    with atomic_file(file) as unfinished:
        stored = {key: tensor.to(dtype, copy=True) for key, tensor in tensors.items()}
        write_tensors(unfinished, stored, file_metadata(model) | header)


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
