"""Laying a user's keys over defaults, or a stage's over its recipe."""

from pathlib import Path
from typing import Any

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.section import Section
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.trees import Tree, flatten, merge, nest

# Giving one key of a group drops the defaults of the others.
_RIVALS = (
    ("train.steps", "train.epochs"),
    ("data.fps", "data.stride"),
    ("data.resolution", "data.resolutions", "data.max_pixels"),
)


def overlaid(defaults: Tree, given: Tree) -> Tree:
    flat_defaults, flat_given = flatten(defaults), flatten(given)
    for group in _RIVALS:
        if any(flat_given.get(key) is not None for key in group):
            flat_defaults |= dict.fromkeys(group)
    return merge(nest(flat_defaults), given)


def overlay(defaults: Tree, given: Tree) -> Recipe:
    recipe, flat_given = Recipe.from_dict(overlaid(defaults, given)), flatten(given)
    for name, section in recipe:
        if isinstance(section, Section):
            _drop_inapplicable(name, section, flat_given)
    make_paths_absolute(recipe)
    return recipe


def _drop_inapplicable(name: str, section: Section, given: Tree) -> None:
    """A default that does not apply is reset. A user's own key that does not apply is a mistake."""
    for key, (deciding, allowed) in section.only_with.items():
        neutral = type(section).model_fields[key].default
        if getattr(section, deciding) in allowed or getattr(section, key) == neutral:
            continue
        if f"{name}.{key}" in given:
            raise ReeltrainError(
                f"{name}.{key} has no effect with {name}.{deciding}={getattr(section, deciding)}. "
                f"Remove it, or set {name}.{deciding} to {' or '.join(map(str, allowed))}."
            )
        setattr(section, key, neutral)


def make_paths_absolute(section: Section) -> None:
    def absolute(value: Any) -> Any:
        if isinstance(value, Section):
            make_paths_absolute(value)
        if isinstance(value, list):
            return [absolute(entry) for entry in value]
        return value.absolute() if isinstance(value, Path) else value

    for name, value in section:
        if (changed := absolute(value)) != value:
            setattr(section, name, changed)
