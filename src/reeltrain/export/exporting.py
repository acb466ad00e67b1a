"""The `export` command's work."""

import logging
from pathlib import Path

import torch

from reeltrain.adapters.formats import usual_format
from reeltrain.errors import ReeltrainError
from reeltrain.export.folder import transformer_weights, write_pipeline
from reeltrain.export.lora import file_metadata, write_lora
from reeltrain.files import atomic_file
from reeltrain.model.precision import DTYPES
from reeltrain.runs.folder import EXPERTS, RunFolder, lora_file
from reeltrain.runs.trained import TrainedModel
from reeltrain.weights.writing import write_tensors

logger = logging.getLogger(__name__)


def export_model(
    model: TrainedModel, out: Path, format_name: str | None, precision: str, lora_strength: float
) -> list[Path]:
    """Return what was written: two files for a model of which both experts were trained."""
    is_lora, dtype = bool(model.recipe.lora.rank), DTYPES[precision]
    format_name = format_name or (
        usual_format(model.recipe.lora.kind) if is_lora else "original" if out.suffix == ".safetensors" else "model"
    )
    model.require_strength(lora_strength)
    if out.is_file() and any(RunFolder(folder).exists for folder in out.absolute().parents[1:3]):
        raise ReeltrainError(f"--out: {out} belongs to a run. Name another file.")
    if own := [name for name in ("references", "shots") if name in model.recipe.conditioning.active]:
        logger.warning("This model was trained with %s, which other tools do not give it in the same way.", own[0])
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
            f"--out: the {format_name} format is one file. Give {out} a name that ends in .safetensors."
        )
    files = {out: model}
    if model.other:
        pair = zip(EXPERTS, (model, model.other), strict=True)
        files = {out.with_name(f"{out.stem}_{lora_file(expert)}"): part for expert, part in pair}
    for file, part in files.items():
        _write_file(part, file, format_name, dtype, lora_strength)
    return list(files)


def _write_file(model: TrainedModel, out: Path, format_name: str, dtype: torch.dtype, lora_strength: float) -> None:
    if format_name != "original":
        write_lora(model, out, format_name, dtype, lora_strength)
        return
    weights = transformer_weights(model, lora_strength).renamed(model.family.original_name)
    with atomic_file(out) as partial:
        write_tensors(partial, {name: weights[name].to(dtype, copy=True) for name in weights}, file_metadata(model))
