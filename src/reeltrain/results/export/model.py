"""Exporting a model as a LoRA, a single checkpoint file or a diffusers folder, and writing a run's `final/`."""

import json
import logging
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import atomic_file, atomic_folder, write_json
from reeltrain.data.latents.identity import has_weights
from reeltrain.families.loras import LORA_FILE, expert_file, frozen_loras, start_file
from reeltrain.families.source import NOTES_FILE, NOTES_VERSION
from reeltrain.model.adapters import header
from reeltrain.model.adapters.formats import FORMATS, to_tensors, usual_format
from reeltrain.model.adapters.fusing import fused_weights
from reeltrain.model.adapters.reading import LoraFile
from reeltrain.model.adapters.updates import Difference, combined
from reeltrain.model.names import TRANSFORMER
from reeltrain.model.precision import DTYPES
from reeltrain.model.weights.reading import Weights
from reeltrain.model.weights.writing import write_tensors
from reeltrain.recipe.overwriting import require_replaceable
from reeltrain.recipe.trees import Tree
from reeltrain.recipe.wiring import build_scheduler
from reeltrain.results.export.fused import for_tool, is_fused
from reeltrain.results.export.settings import comfyui_settings
from reeltrain.results.trained import TrainedModel, require_strength
from reeltrain.runs.folder import EXPERTS

logger = logging.getLogger(__name__)


VERSION = 1


def write_lora(
    model: TrainedModel,
    file: Path,
    format_name: str | None = None,
    dtype: torch.dtype = torch.float32,
    strength: float = 1.0,
    *,
    fuse: bool = True,
) -> None:
    """Writes the LoRAs as one file. The default format is diffusers' if that can hold them, else ComfyUI's."""
    if not model.has_lora:
        raise ReeltrainError(
            f"{format_name} is a format for LoRAs, and this model has none. Use --format model or original."
        )
    if other := next((lora for lora in model.added if model.family.encoder_layers(LoraFile(lora.file))), None):
        raise ReeltrainError(
            f"{other.file} also adapts the text connectors, which a converted LoRA would lose. Use it as it is, or "
            "merge it with --format model or original."
        )
    bare = cache(model.without_adapters)  # of a run's adapters, only DoRA needs the base model

    def base(name: str) -> Tensor:
        denoiser, weights = bare()
        return denoiser.base_reader(name, weights)().float()

    changes = model.changes(lambda: bare()[0], strength)
    updates = {name: combined(partial(base, name), parts) for name, parts in changes.items()}
    family, chosen = model.family, format_name or usual_format(updates)
    if not format_name and is_fused(chosen, family, updates) and not is_fused("kohya", family, updates):
        chosen = "kohya"  # which keeps a LoKr as it is
    updates, rename, in_tool = (
        for_tool(chosen, family, updates, base) if fuse else (updates, family.original_name, base)
    )
    full_rank = [name for name, u in updates.items() if isinstance(u, Difference) and u.values.ndim == 2]
    tensors, metadata = to_tensors(updates, chosen, rename, in_tool)
    if full_rank:
        logger.warning(
            "%d layers have no low-rank form, and are written as differences of their full size.", len(full_rank)
        )
    metadata |= model.family.lora_header(model.recipe.conditioning)
    if frozen := frozen_loras(model.family):
        metadata[header.FROZEN_KEY] = json.dumps([f"{lora.file.name}:{lora.strength:g}" for lora in frozen])
    with atomic_file(file) as unfinished:
        stored = {key: tensor.to(dtype, copy=True) for key, tensor in tensors.items()}
        write_tensors(unfinished, stored, file_metadata(model) | metadata)


def file_metadata(model: TrainedModel) -> dict[str, str]:
    metadata = {
        header.VERSION_KEY: str(VERSION),
        "reeltrain.family": model.family.name,
        header.BASE_MODEL_KEY: base_name(model),
        "reeltrain.step": None if model.step is None else str(model.step),
        header.EXPERT_KEY: model.family.expert,
        header.SAMPLING_KEY: json.dumps(schedule) if (schedule := model.schedule) else None,
        **dict.fromkeys(header.TRIGGER_KEYS, _triggers(model)),
    }
    return {key: value for key, value in metadata.items() if value}


def explain_schedule(model: TrainedModel) -> None:
    if not ((schedule := model.schedule) and (sigmas := schedule["sigmas"])):
        return
    logger.info("%s", comfyui_settings(schedule))
    if model.family.expert:
        high = sum(level >= model.family.expert_boundary for level in sigmas)
        logger.info("The high-noise model takes %d of those steps, and the low-noise model the rest.", high)


def _triggers(model: TrainedModel) -> str:
    files = [lora.file for lora in model.added]
    if model.weights is None and (start := model.recipe.lora.init_from):
        files.insert(0, start_file(start, model.family))
    words = [part.trigger for part in model.recipe.data.datasets]
    words += [data.get("trigger", "") for data in model.earlier_data] + [LoraFile(file).trigger for file in files]
    return ", ".join(dict.fromkeys(word for text in filter(None, words) for word in text.split(", ")))


def base_name(model: TrainedModel) -> str:
    """Returns the base model's name. A local one loses its parent folders, since files get shared."""
    name = model.recipe.model.transformer or model.recipe.model.name
    return Path(name).name if Path(name).is_absolute() else name


def transformer_weights(model: TrainedModel, lora_strength: float = 1.0) -> Weights:
    """Returns the transformer's weights. Any LoRA is merged in as each tensor is read."""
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
    with atomic_folder(folder) as unfinished:
        if model.other:  # diffusers and ComfyUI both read this format, and the pair is mostly used in ComfyUI
            for expert, part in zip(EXPERTS, (model, model.other), strict=True):
                write_lora(part, unfinished / expert_file(expert), "comfyui")
        else:
            write_lora(model, unfinished / LORA_FILE)
        base = {"base": model.recipe.model.model_dump(mode="json")}
        write_json(
            unfinished / NOTES_FILE, _notes(model) | base | {"base_digests": [p.base_digest for p in model.networks]}
        )


def write_pipeline(
    model: TrainedModel, folder: Path, dtype: torch.dtype = torch.float32, lora_strength: float = 1.0
) -> None:
    """Writes the whole model as a diffusers folder, with any LoRA merged in."""
    family, weights = model.family_at(lora_strength), transformer_weights(model, lora_strength)
    scheduler = build_scheduler(model.recipe, family)
    with atomic_folder(folder) as unfinished:
        index: dict[str, Any] = {"_class_name": family.pipeline_class, "_diffusers_version": version("diffusers")}
        index |= family.save_network(unfinished, weights, dtype)
        other = model.other or model.stock_expert()
        if other and (other.weights or other.has_lora or frozen_loras(other.family)):
            index |= other.family.save_network(unfinished, transformer_weights(other, lora_strength), dtype)
        elif other:
            index |= other.family.save_unchanged(unfinished, dtype)
        for encoder in family.encoders:
            if not (is_here := has_weights(encoder)):  # a run on stored latents needs none
                logger.warning("%s gets no %s encoder, since the model lacks its weights.", folder, encoder.role)
            entries = encoder.save(unfinished) if is_here else {}
            index |= entries
            if not entries:
                index["_class_name"] = None  # no stock pipeline can load this encoder
        family.save_index(unfinished, index, scheduler)
        write_json(unfinished / NOTES_FILE, _notes(model))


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
        "class": recipe["model"]["class"],
        "base_model": base_name(model),
        "step": model.step,
        "precision": recipe["train"]["precision"],
        "text_length": text_encoder and text_encoder.length,
        "conventions": recipe["model"]["conventions"],
        "options": recipe["model"]["options"],
        "defaults": defaults | {"data": {key: recipe["data"][key] for key in _DATA_KEYS}},
    }


def export_model(
    model: TrainedModel, out: Path, format_name: str | None, precision: str, lora_strength: float
) -> list[Path]:
    """Runs `export`, and returns the paths written: two files if both experts were trained or have LoRAs."""
    has_lora, dtype = any(part.has_lora for part in model.networks), DTYPES[precision]
    is_full_run = any(part.weights and not part.recipe.lora.rank for part in model.networks)
    # A LoRA file omits what a full fine-tune has learned, so such a run gets one only on request.
    is_lora = has_lora and (not is_full_run or format_name in FORMATS)
    if not is_lora:
        format_name = format_name or ("original" if out.suffix == ".safetensors" else "model")
    require_strength(lora_strength, has_lora=has_lora)
    explain_schedule(model)
    if special := [name for name in ("references", "shots") if name in model.recipe.conditioning.active]:
        logger.warning("This model was trained with %s, which other tools do not give it in the same way.", special[0])
    if format_name == "model" or (format_name == "diffusers" and not is_lora):
        if out.suffix == ".safetensors":
            raise ReeltrainError("--out: a whole model is a folder. Name one, or use --format original for one file.")
        if out.exists() and (out.is_file() or any(out.iterdir())):
            raise ReeltrainError(
                f"--out: {out} already exists, and a model folder would replace it. Name a new folder."
            )
        write_pipeline(model, out, dtype, lora_strength)
        return [out]
    if out.suffix != ".safetensors":
        raise ReeltrainError(
            f"--out: the {format_name or 'LoRA'} format is one file. Give {out} a name that ends in .safetensors, or "
            "use --format model."
        )
    parts = [part for part in model.networks if part.has_lora or (part.weights and format_name == "original")] or [
        model
    ]
    files = {out.with_name(f"{out.stem}_{expert_file(str(part.family.expert))}"): part for part in parts}
    files = files if len(files) > 1 else {out: parts[0]}
    for file in files:
        require_replaceable("--out", file, model.inputs())
    for file, part in files.items():
        _write_file(part, file, format_name, dtype, lora_strength)
    return list(files)


def _write_file(
    model: TrainedModel, out: Path, format_name: str | None, dtype: torch.dtype, lora_strength: float
) -> None:
    if format_name != "original":
        write_lora(model, out, format_name, dtype, lora_strength)
        if frozen := frozen_loras(model.family):
            is_dora = LoraFile(out).implied_settings()["kind"] == "dora"
            how = (
                "A DoRA needs that merged into the model first, as model.loras does"
                if is_dora
                else "Load them together"
            )
            logger.warning(
                "%s goes on top of %s, and does not include that. %s, or use --format model.",
                *(out, " and ".join(map(str, frozen)), how),
            )
        if model.weights and not model.recipe.lora.rank:
            logger.warning(
                "%s holds only the LoRAs, and not what the run has learned. Use --format model for all.", out
            )
        return
    weights, place = transformer_weights(model, lora_strength), model.family.placement
    weights = fused_weights(weights, place) if place else weights.renamed(model.family.original_name)
    weights, metadata = model.family_at(lora_strength).original_file(weights)
    with atomic_file(out) as unfinished:
        tensors = {name: weights[name].to(dtype, copy=True) for name in weights}
        write_tensors(unfinished, tensors | model.family.fp32_in_original(weights), file_metadata(model) | metadata)
