"""Families, objectives, conditionings and losses that other packages add through entry points."""

import sys
from functools import lru_cache
from importlib.metadata import entry_points
from typing import Any, Literal

from reeltrain.core.errors import ReeltrainError, first_line, suggest

Group = Literal["families", "objectives", "conditionings", "losses"]


@lru_cache(maxsize=1)
def _installed(*search_path: str) -> Any:
    """Listing them reads a file of every installed package, which is slow on a network drive."""
    return entry_points()


def plugin_names(group: Group) -> list[str]:
    """Listing them imports none, so that a broken one troubles only the recipes that name it."""
    return sorted(_installed(*sys.path).select(group=f"reeltrain.{group}").names)


def load_plugin(group: Group, name: str, base: type) -> Any:
    """The subclass of `base` that is installed under this name."""
    entries = _installed(*sys.path).select(group=f"reeltrain.{group}", name=name)
    if not entries:
        raise ReeltrainError(
            f"No installed package has {name} among its reeltrain.{group}.{suggest(name, plugin_names(group))} "
            "Install the plug-in that adds it."
        )
    entry = entries[name]
    plugin = f"The plug-in {name} ({entry.value}{f', of {entry.dist.name}' if entry.dist else ''})"
    try:
        found = entry.load()
    except (Exception, SystemExit) as error:
        raise ReeltrainError(
            f"{plugin} cannot be imported: {type(error).__name__}: {first_line(error)}. Repair or uninstall it."
        ) from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ReeltrainError(f"{plugin} is not a subclass of reeltrain.{base.__name__}. Repair or uninstall it.")
    return found
