"""Train video diffusion transformers. The names in `__all__` are the public API; all else may change."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reeltrain.api.batch import Batch
    from reeltrain.api.conditioning import Conditioning
    from reeltrain.api.encoder import Encoder, EncodeRequest
    from reeltrain.api.example import Example
    from reeltrain.api.geometry import Geometry, Shape
    from reeltrain.api.loss import Loss, Pass
    from reeltrain.api.objective import Draw, Objective
    from reeltrain.contract import check_contract
    from reeltrain.encoders.vae import DiffusersVae
    from reeltrain.errors import ReeltrainError
    from reeltrain.families.family import Family
    from reeltrain.families.stock import DiffusersFamily
    from reeltrain.recipe.schema import Recipe
    from reeltrain.sampling.model import load
    from reeltrain.section import MayChange, Section
    from reeltrain.training.run import train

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
    "Objective",
    "Pass",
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
    "Batch": "api.batch",
    "Conditioning": "api.conditioning",
    "DiffusersFamily": "families.stock",
    "DiffusersVae": "encoders.vae",
    "Draw": "api.objective",
    "EncodeRequest": "api.encoder",
    "Encoder": "api.encoder",
    "Example": "api.example",
    "Family": "families.family",
    "Geometry": "api.geometry",
    "Loss": "api.loss",
    "MayChange": "section",
    "Objective": "api.objective",
    "Pass": "api.loss",
    "Recipe": "recipe.schema",
    "ReeltrainError": "errors",
    "Section": "section",
    "Shape": "api.geometry",
    "check_contract": "contract",
    "load": "sampling.model",
    "train": "training.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'reeltrain' has no attribute {name!r}")
    return getattr(import_module(f"reeltrain.{_HOMES[name]}"), name)
