"""Train video diffusion transformers. The names in `__all__` are the public API; all else may change."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reeltrain.core.batch import Batch
    from reeltrain.core.conditioning import Conditioning
    from reeltrain.core.encoder import Encoder, EncodeRequest
    from reeltrain.core.errors import ReeltrainError
    from reeltrain.core.example import Example
    from reeltrain.core.geometry import Geometry, Shape
    from reeltrain.core.loss import Loss, Pass
    from reeltrain.core.objective import Draw, Objective
    from reeltrain.core.section import MayChange, Section
    from reeltrain.encoders.vae import DiffusersVae
    from reeltrain.families.family import Family
    from reeltrain.families.stock import DiffusersFamily
    from reeltrain.methods.method import Method, Phase
    from reeltrain.recipe.schema import Recipe
    from reeltrain.sampling.pipeline import load
    from reeltrain.training.contract import check_contract
    from reeltrain.training.trainer import train

__all__ = [
    "Batch",
    "Conditioning",
    "DiffusersFamily",
    "DiffusersVae",
    "Draw",
    "EncodeRequest",
    "Encoder",
    "Example",
    "Family",
    "Geometry",
    "Loss",
    "MayChange",
    "Method",
    "Objective",
    "Pass",
    "Phase",
    "Recipe",
    "ReeltrainError",
    "Section",
    "Shape",
    "check_contract",
    "load",
    "train",
]

# Imported on first use, so that the command line answers without waiting for torch.
_HOMES = {
    "Batch": "core.batch",
    "Conditioning": "core.conditioning",
    "DiffusersFamily": "families.stock",
    "DiffusersVae": "encoders.vae",
    "Draw": "core.objective",
    "EncodeRequest": "core.encoder",
    "Encoder": "core.encoder",
    "Example": "core.example",
    "Family": "families.family",
    "Geometry": "core.geometry",
    "Loss": "core.loss",
    "MayChange": "core.section",
    "Method": "methods.method",
    "Objective": "core.objective",
    "Phase": "methods.method",
    "Pass": "core.loss",
    "Recipe": "recipe.schema",
    "ReeltrainError": "core.errors",
    "Section": "core.section",
    "Shape": "core.geometry",
    "check_contract": "training.contract",
    "load": "sampling.pipeline",
    "train": "training.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'reeltrain' has no attribute {name!r}")
    return getattr(import_module(f"reeltrain.{_HOMES[name]}"), name)
