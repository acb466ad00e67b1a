"""Finding the transformer, of which Wan 2.2 A14B has two: one for high noise and one for low."""

import re
from typing import NamedTuple

from reeltrain.core.errors import ReeltrainError, log_once
from reeltrain.families.source import ModelSource
from reeltrain.families.wan.loading import may_be_expert
from reeltrain.model.adapters.header import expert_in_names, without_expert
from reeltrain.model.weights.location import Location, locate

FOLDERS = {None: "transformer", "high": "transformer", "low": "transformer_2"}

_OTHER = {"high": "low", "low": "high"}
_WITH_NOISE = re.compile(r"(high|low)(?=[_-]?noise)", re.IGNORECASE)
_HINTS = re.compile(r"a14b|wan[\W_]?2[\W_]?2", re.IGNORECASE)


class Transformer(NamedTuple):
    expert: str | None
    """None in a model with one transformer."""
    weights: Location | None
    stock: Location | None
    """The weights inside `model.name`, which `model.transformer` may replace."""


def chosen_transformer(source: ModelSource) -> Transformer:
    config, given, root = source.config, source.transformer(), source.root
    named = _named_expert(source, given) or _named_expert(source, root)
    asked = None if config.expert == "both" else config.expert  # each is then opened in its turn
    is_one_of_two = named or _holds_experts(source) or config.other_transformer or (asked and given and given.is_file)
    expert = (asked or named or "high") if is_one_of_two else None
    if named and named != expert:
        log_once(f"{given} is taken as the {expert}-noise expert, as model.expert says, though its name says {named}.")
    if not (expert or _is_stored(source)) and given and _HINTS.search(given.path.name) and may_be_expert(given):
        log_once(f"{given} is taken as a whole model. If it is one of Wan 2.2's two experts, set model.expert.")
    if named and not config.expert and not _WITH_NOISE.search(f"{given and given.path.name} {root and root.path.name}"):
        config.expert = expert  # type: ignore[assignment]  # in a stored run, null means that such names do not count
    stock = root and _inside(root, expert)
    if config.transformer:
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
    log_once(f"{no_partner(own.weights, expert)} Otherwise {released} is downloaded for sampling.")
    try:
        found = locate(released, f"The {expert}-noise expert")
    except ReeltrainError as error:
        raise ReeltrainError(f"{no_partner(own.weights, expert)} Sampling needs it. {error}") from error
    return Transformer(expert, found, found)


def local_other(source: ModelSource, own: Transformer) -> Transformer | None:
    """Finds the other expert: the recipe's, else the one in the same model, else the file near this one."""
    expert, root = _OTHER[own.expert or "high"], source.root
    found: Location | None
    if source.config.other_transformer:
        found = _inside(locate(source.config.other_transformer, "model.other_transformer"), expert)
    elif not (root and _holds_experts(source) and (found := _inside(root, expert)) != root):
        found = _partner(source, own.weights) or _partner(source, own.stock)
    return Transformer(expert, found, found) if found else None


def files_of(source: ModelSource, expert: str) -> dict[str, str]:
    """Returns the keys of `model` that name the other expert's file, rewritten to name `expert`'s."""
    config, own, keys = source.config, chosen_transformer(source), {}
    if config.other_transformer and own.expert != expert:
        key = "transformer" if config.transformer or not (source.root and source.root.is_file) else "name"
        return {key: config.other_transformer, "other_transformer": str(own.weights)}
    for key, location in (("name", source.root), ("transformer", source.transformer())):
        if getattr(config, key) and _named_expert(source, location) == _OTHER[expert]:
            if (partner := _partner(source, location)) is None:
                raise ReeltrainError(f"model.expert is both. {no_partner(location, expert)}")
            keys[key] = str(partner)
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


def _named_expert(source: ModelSource, location: Location | None) -> str | None:
    """Returns the expert in the file's or folder's name, by the rule for LoRAs. The weights themselves do not tell."""
    if location is None or not (location.is_file or location.path.name.endswith("_noise_model")):
        return None
    match = _WITH_NOISE.search(location.path.name)
    if _is_stored(source):
        return match[1].lower() if match else None
    named = expert_in_names(location.path, {})
    return named if named and (match or may_be_expert(location)) else None


def _is_stored(source: ModelSource) -> bool:
    """Whether this is a stored run with a null `model.expert`."""
    return source.config.expert is None and "expert" in source.config.model_fields_set


def _partner(source: ModelSource, own: Location | None) -> Location | None:
    """Returns the file whose name, and perhaps folder, differ from this one's only in the expert."""
    if own is None or (expert := _named_expert(source, own)) is None:
        return None
    if own.repo:
        return Location(own.root, re.sub(f"(?i)(?<![a-z]){expert}", _swapped, own.inside), own.repo)
    depth = 2 if expert_in_names(own.path.parent / "file", {}) else 1
    folder = own.path.parents[depth - 1]
    wanted = without_expert(own.path.name)
    nearby = [*own.path.parent.iterdir(), *sorted(folder.glob("*/" * (depth - 1) + "*"))]
    found = (path for path in nearby if without_expert(path.name) == wanted)
    return next((Location(path) for path in found if expert_in_names(path, {}) == _OTHER[expert]), None)


def no_partner(own: Location | None, expert: str) -> str:
    return f"The {expert}-noise expert that goes with {own} was not found. Name it with model.other_transformer."


def _swapped(match: re.Match[str]) -> str:
    other = _OTHER[match[0].lower()]
    return other.upper() if match[0].isupper() else other.title() if match[0].istitle() else other
