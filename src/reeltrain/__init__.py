"""Train video diffusion transformers. The names in `__all__` are the public API; all else may change."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reeltrain.api.batch import Batch
    from reeltrain.api.conditioning import Conditioning
    from reeltrain.api.geometry import Geometry, Shape
    from reeltrain.api.objective import Objective
    from reeltrain.errors import ReeltrainError
    from reeltrain.families.family import Family
    from reeltrain.recipe.schema import Recipe
    from reeltrain.sampling.model import load
    from reeltrain.training.run import train

__all__ = [
    "Batch",
    "Conditioning",
    "Family",
    "Geometry",
    "Objective",
    "Recipe",
    "ReeltrainError",
    "Shape",
    "load",
    "train",
]

# Imported on first use, so that the command line answers without waiting for torch.
_HOMES = {
    "Batch": "api.batch",
    "Conditioning": "api.conditioning",
    "Family": "families.family",
    "Geometry": "api.geometry",
    "Objective": "api.objective",
    "Recipe": "recipe.schema",
    "ReeltrainError": "errors",
    "Shape": "api.geometry",
    "load": "sampling.model",
    "train": "training.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'reeltrain' has no attribute {name!r}")
    return getattr(import_module(f"reeltrain.{_HOMES[name]}"), name)
