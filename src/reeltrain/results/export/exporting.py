"""The `export` command's work."""

import logging
from pathlib import Path

import torch

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import atomic_file
from reeltrain.families.loras import expert_file, frozen_loras
from reeltrain.model.adapters.formats import FORMATS
from reeltrain.model.adapters.fusing import fused_weights
from reeltrain.model.precision import DTYPES
from reeltrain.model.weights.writing import write_tensors
from reeltrain.results.export.folder import transformer_weights, write_pipeline
from reeltrain.results.export.lora import file_metadata, write_lora
from reeltrain.results.trained import TrainedModel
from reeltrain.runs.folder import RunFolder

logger = logging.getLogger(__name__)


def export_model(
    model: TrainedModel, out: Path, format_name: str | None, precision: str, lora_strength: float
) -> list[Path]:
    """Return what was written: two files where both experts were trained, or have LoRAs."""
    has_lora, dtype = any(part.has_lora for part in model.experts), DTYPES[precision]
    is_full_run = any(part.weights and not part.recipe.lora.rank for part in model.experts)
    # A LoRA file leaves out what a full run has learned, so that gets one only if it is asked for.
    is_lora = has_lora and (not is_full_run or format_name in FORMATS)
    if not is_lora:
        format_name = format_name or ("original" if out.suffix == ".safetensors" else "model")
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
            f"--out: the {format_name or 'LoRA'} format is one file. Give {out} a name that ends in .safetensors, or "
            "use --format model."
        )
    parts = [part for part in model.experts if part.has_lora or (part.weights and format_name == "original")] or [model]
    files = {out.with_name(f"{out.stem}_{expert_file(str(part.family.expert))}"): part for part in parts}
    files = files if len(files) > 1 else {out: parts[0]}
    sources = {lora.file.resolve() for part in parts for lora in (*part.added, *part.recipe.model.loras)}
    if taken := next((file for file in files if file.resolve() in sources), None):
        raise ReeltrainError(f"--out: {taken} is one of the LoRAs that are read. Name another file.")
    for file, part in files.items():
        _write_file(part, file, format_name, dtype, lora_strength)
    return list(files)


def _write_file(
    model: TrainedModel, out: Path, format_name: str | None, dtype: torch.dtype, lora_strength: float
) -> None:
    if format_name != "original":
        write_lora(model, out, format_name, dtype, lora_strength)
        if frozen := frozen_loras(model.family):
            logger.warning(
                "%s goes on top of %s, and does not include that. Load them together, or use --format model.",
                *(out, " and ".join(map(str, frozen))),
            )
        if model.weights and not model.recipe.lora.rank:
            logger.warning(
                "%s holds only the LoRAs, and not what the run has learned. Use --format model for all.", out
            )
        return
    weights, place = transformer_weights(model, lora_strength), model.family.placement
    weights = fused_weights(weights, place) if place else weights.renamed(model.family.original_name)
    with atomic_file(out) as partial:
        write_tensors(partial, {name: weights[name].to(dtype, copy=True) for name in weights}, file_metadata(model))
