"""Finding the transformer, of which Wan 2.2 A14B has two: one for high noise and one for low."""

import re
from typing import NamedTuple

from reeltrain.core.errors import ReeltrainError
from reeltrain.families.source import ModelSource
from reeltrain.model.weights.location import Location, locate

FOLDERS = {None: "transformer", "high": "transformer", "low": "transformer_2"}

_OTHER = {"high": "low", "low": "high"}
_NAMED = re.compile(r"(high|low)(?=[_-]?noise)", re.IGNORECASE)


class Transformer(NamedTuple):
    expert: str | None
    """None in a model with one transformer."""
    weights: Location | None
    stock: Location | None
    """The weights inside `model.name`, which `model.transformer` may replace."""


def chosen_transformer(source: ModelSource) -> Transformer:
    given, root = source.transformer(), source.root
    named = _named_expert(given) or _named_expert(root)
    asked = None if source.config.expert == "both" else source.config.expert  # each is then opened in its turn
    if named and asked not in (None, named):
        raise ReeltrainError(
            f"model.expert is {source.config.expert}, but the name of {given if _named_expert(given) else root} says "
            f"that it is the {named}-noise expert. Remove the key, or name the other expert's weights."
        )
    expert = named or ((asked or "high") if _holds_experts(source) else None)
    stock = root and _inside(root, expert)
    if source.config.transformer:
        given = source.transformer(FOLDERS[expert])
        return Transformer(expert, given and _inside(given, expert), stock)
    if _holds_experts(source) and stock == root:
        raise ReeltrainError(f"{root} lacks its {expert}-noise expert. Download it, or set model.expert to the other.")
    return Transformer(expert, stock, stock)


def other_transformer(source: ModelSource, own: Transformer, *, image_to_video: bool) -> Transformer:
    """Returns the other expert: `local_other`, or else the released one."""
    if other := local_other(source, own):
        return other
    expert = _OTHER[own.expert or "high"]
    released = f"Wan-AI/Wan2.2-{'I2V' if image_to_video else 'T2V'}-A14B-Diffusers/{FOLDERS[expert]}"
    found = locate(released, f"The {expert}-noise expert")
    return Transformer(expert, found, found)


def local_other(source: ModelSource, own: Transformer) -> Transformer | None:
    """Finds the other expert in the same model, or else in the file beside this one."""
    expert = _OTHER[own.expert or "high"]
    if source.root and _holds_experts(source) and (found := _inside(source.root, expert)) != source.root:
        return Transformer(expert, found, found)
    for location in (own.weights, own.stock):
        if location and _named_expert(location):
            sibling = location.parent.child(_NAMED.sub(_swapped, location.path.name))
            if sibling.repo or sibling.path.exists():
                return Transformer(expert, sibling, sibling)
    return None


def files_of(source: ModelSource, expert: str) -> dict[str, str]:
    """Returns the keys of `model` that name the other expert's file, rewritten to name `expert`'s."""
    keys = {}
    for key, location in (("name", source.root), ("transformer", source.transformer())):
        if (name := getattr(source.config, key)) and location and _named_expert(location) == _OTHER[expert]:
            folder, own, _ = name.rpartition(location.path.name)
            keys[key] = folder + _NAMED.sub(_swapped, own)
    return keys


def boundary(source: ModelSource, *, image_to_video: bool) -> float:
    """The time at which one expert hands over to the other. The original release has it only in its code."""
    return source.index.get("boundary_ratio") or (0.9 if image_to_video else 0.875)


def _holds_experts(source: ModelSource) -> bool:
    in_release = source.root is not None and any(source.root.has(f"{expert}_noise_model") for expert in _OTHER)
    # A model that no pipeline runs is exported without an index.
    exported = source.root is not None and bool(source.notes) and not source.index and source.root.has(FOLDERS["low"])
    return in_release or exported or bool(source.index.get("boundary_ratio"))


def _inside(location: Location, expert: str | None) -> Location:
    folders = (FOLDERS[expert], f"{expert}_noise_model")
    return next((location.child(folder) for folder in folders if location.has(folder)), location)


def _named_expert(location: Location | None) -> str | None:
    """Returns the expert in the file's or folder's name. The weights themselves do not tell."""
    if location is None or not (location.is_file or location.path.name.endswith("_noise_model")):
        return None
    match = _NAMED.search(location.path.name)
    return match[1].lower() if match else None


def _swapped(match: re.Match[str]) -> str:
    other = _OTHER[match[1].lower()]
    return other.upper() if match[1].isupper() else other.title() if match[1].istitle() else other
