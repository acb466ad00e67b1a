"""Finding the transformer in the folders that the original writes."""

from typing import Any

from reeltrain.families.source import ModelSource
from reeltrain.weights.location import Location

_FOLDERS = ("transformer", "model_ema", "model")


def weights_location(source: ModelSource) -> Location | None:
    location = source.transformer()
    return location and _inside(location)


def stored_config(source: ModelSource) -> dict[str, Any]:
    """The config that comes with the weights, or else that of `model.name`; empty if there is none."""
    named = source.root and _inside(source.root)
    # A warm start keeps the architecture of model.name.
    places = [named] if source.config.partial else [weights_location(source), named]
    return next((config for place in places if place and (config := _folder_of(place).config())), {})


def _inside(location: Location) -> Location:
    return next((location.child(name) for name in _FOLDERS if location.has(f"{name}/config.json")), location)


def _folder_of(location: Location) -> Location:
    """The original's `--pretrained` names the file inside a model's folder."""
    is_inside = location.is_file and location.path.name.startswith("diffusion_pytorch_model")
    return location.parent if is_inside else location
