"""A model's LoRAs as one file."""

import json
import logging
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import atomic_file
from reeltrain.families.denoiser import placement_in_denoiser
from reeltrain.families.loras import frozen_loras, start_file
from reeltrain.model.adapters import header
from reeltrain.model.adapters.formats import to_tensors, usual_format
from reeltrain.model.adapters.fusing import can_be_fused, fused_updates
from reeltrain.model.adapters.reading import LoraFile
from reeltrain.model.adapters.updates import Difference, combined
from reeltrain.model.weights.writing import write_tensors
from reeltrain.results.trained import TrainedModel

logger = logging.getLogger(__name__)

VERSION = 1


def write_lora(
    model: TrainedModel,
    file: Path,
    format_name: str | None = None,
    dtype: torch.dtype = torch.float32,
    strength: float = 1.0,
) -> None:
    """The default format is diffusers' if that can hold it, else ComfyUI's, and else kohya's."""
    if not model.has_lora:
        raise ReeltrainError(
            f"{format_name} is a format for LoRAs, and this model has none. Use --format model or original."
        )
    bare = cache(model.without_adapters)  # of a run's adapters, only DoRA needs the base model

    def base(name: str) -> Tensor:
        denoiser, weights = bare()
        return denoiser.base_reader(name, weights)().float()

    changes = model.changes(lambda: bare()[0], strength)
    updates = {name: combined(partial(base, name), parts) for name, parts in changes.items()}
    whole = [name for name, u in updates.items() if isinstance(u, Difference) and u.values.ndim == 2]
    chosen, rename, own = format_name or usual_format(updates), model.family.original_name, model.family.placement
    if chosen == "comfyui" and own and (place := placement_in_denoiser(model.family)):
        if format_name or can_be_fused(updates, place):
            updates, rename = fused_updates(updates, place), lambda name: own(name).in_comfyui
        else:
            chosen = "kohya"
    tensors, said = to_tensors(updates, chosen, rename, base)
    if whole:
        logger.warning(
            "%d layers have no low-rank form, and are written as differences of their full size.", len(whole)
        )
    if frozen := frozen_loras(model.family):
        said[header.FROZEN_KEY] = json.dumps([f"{lora.file.name}:{lora.strength:g}" for lora in frozen])
    with atomic_file(file) as unfinished:
        stored = {key: tensor.to(dtype, copy=True) for key, tensor in tensors.items()}
        write_tensors(unfinished, stored, file_metadata(model) | said)


def file_metadata(model: TrainedModel) -> dict[str, str]:
    metadata = {
        header.VERSION_KEY: str(VERSION),
        "reeltrain.family": model.family.name,
        header.BASE_MODEL_KEY: base_name(model),
        "reeltrain.step": None if model.step is None else str(model.step),
        header.EXPERT_KEY: model.family.expert,
        **dict.fromkeys(header.TRIGGER_KEYS, _triggers(model)),
    }
    return {key: value for key, value in metadata.items() if value}


def _triggers(model: TrainedModel) -> str:
    files = [lora.file for lora in model.added]
    if model.weights is None and (start := model.recipe.lora.init_from):
        files.insert(0, start_file(start, model.family))
    words = [part.trigger for part in model.recipe.data.datasets] + [LoraFile(file).trigger for file in files]
    return ", ".join(dict.fromkeys(filter(None, words)))


def base_name(model: TrainedModel) -> str:
    """Files get shared, so a local base is named without the folders above it."""
    name = model.recipe.model.transformer or model.recipe.model.name
    return Path(name).name if Path(name).is_absolute() else name
