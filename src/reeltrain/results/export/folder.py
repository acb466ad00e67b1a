"""A model as a folder that diffusers, and reeltrain, can load."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import atomic_folder, write_json
from reeltrain.families.loras import LORA_FILE, expert_file, frozen_loras
from reeltrain.families.source import NOTES_FILE, NOTES_VERSION
from reeltrain.model.names import TRANSFORMER
from reeltrain.model.weights.reading import Weights
from reeltrain.recipe.schedulers import build_scheduler
from reeltrain.recipe.trees import Tree
from reeltrain.results.export.lora import base_name, write_lora
from reeltrain.results.trained import TrainedModel
from reeltrain.runs.folder import EXPERTS


def transformer_weights(model: TrainedModel, lora_strength: float = 1.0) -> Weights:
    """Under the network's names, with any LoRA merged in as each tensor is read."""
    if model.recipe.lora.text_encoder:
        raise ReeltrainError(
            "This LoRA also adapts the text encoder, which a merged model would lose. Export the LoRA."
        )
    return model.merged(lora_strength)[1].renamed(lambda name: name.removeprefix(TRANSFORMER))


_DATA_KEYS = ("frames", "fps", "stride", "resolution", "resolutions", "max_pixels")


def write_final(model: TrainedModel, folder: Path) -> None:
    if not model.recipe.lora.rank:
        write_pipeline(model, folder)
        return
    with atomic_folder(folder) as partial:
        if model.other:  # diffusers and ComfyUI both read this format, and the pair is mostly used in ComfyUI
            for expert, part in zip(EXPERTS, (model, model.other), strict=True):
                write_lora(part, partial / expert_file(expert), "comfyui")
        else:
            write_lora(model, partial / LORA_FILE)
        base = {"base": model.recipe.model.model_dump(mode="json")}
        write_json(
            partial / NOTES_FILE, _notes(model) | base | {"base_digests": [p.base_digest for p in model.experts]}
        )


def write_pipeline(
    model: TrainedModel, folder: Path, dtype: torch.dtype = torch.float32, lora_strength: float = 1.0
) -> None:
    """The whole model, with any LoRA merged in."""
    family, weights = model.family, transformer_weights(model, lora_strength)
    scheduler = build_scheduler(model.recipe, family)
    with atomic_folder(folder) as partial:
        index: dict[str, Any] = {"_class_name": family.pipeline_class, "_diffusers_version": version("diffusers")}
        index |= family.save_network(partial, weights, dtype)
        other = model.other or model.stock_expert()
        if other and (other.weights or other.has_lora or frozen_loras(other.family)):
            index |= other.family.save_network(partial, transformer_weights(other, lora_strength), dtype)
        elif other:
            index |= other.family.save_unchanged(partial, dtype)
        for encoder in family.encoders:
            entries = encoder.save(partial)
            index |= entries
            if not entries:
                index["_class_name"] = None  # no stock pipeline can load this encoder
        family.save_index(partial, index, scheduler)
        write_json(partial / NOTES_FILE, _notes(model))


def _notes(model: TrainedModel) -> Tree:
    """What diffusers' files have no place for, and a later run or sample needs."""
    recipe, text_encoder = model.recipe.to_dict(), model.family.text_encoder
    defaults = {section: recipe[section] for section in ("objective", "conditioning", "sampling")}
    if model.family.expert:  # each expert has its own
        del defaults["objective"]["time_range"]
    if references := defaults["conditioning"]["references"]:  # it belongs to the data
        references["folder"] = None
    return {
        "format": "reeltrain-model",
        "version": NOTES_VERSION,
        "family": model.family.name,
        "base_model": base_name(model),
        "step": model.step,
        "text_length": text_encoder and text_encoder.length,
        "options": recipe["model"]["options"],
        "defaults": defaults | {"data": {key: recipe["data"][key] for key in _DATA_KEYS}},
    }
