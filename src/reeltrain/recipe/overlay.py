"""Laying a user's keys over defaults, or a stage's over its recipe."""

from pathlib import Path
from typing import Any

from reeltrain.core.section import Section
from reeltrain.recipe.idle import drop_inapplicable
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.sections import with_schedule
from reeltrain.recipe.trees import Tree, flatten, merge, nest

# Giving one key of a group drops the defaults of the others.
_EXCLUSIVE = (
    ("train.steps", "train.epochs"),
    ("data.fps", "data.stride"),
    ("data.resolution", "data.resolutions", "data.max_pixels"),
)


def overlaid(defaults: Tree, given: Tree) -> Tree:
    flat_defaults, flat_given = flatten(defaults), flatten(given)
    for group in _EXCLUSIVE:
        if any(flat_given.get(key) is not None for key in group):
            flat_defaults |= dict.fromkeys(group)
    return merge(nest(flat_defaults), with_schedule(given))


def overlay(defaults: Tree, given: Tree) -> Recipe:
    recipe = Recipe.from_dict(overlaid(defaults, given))
    drop_inapplicable(recipe, flatten(given))
    make_paths_absolute(recipe)
    return recipe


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
