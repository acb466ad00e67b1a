"""Families, objectives, conditionings and losses that other packages add through entry points."""

from importlib.metadata import entry_points
from typing import Any, Literal

from reeltrain.errors import ReeltrainError, first_line, suggest

Group = Literal["families", "objectives", "conditionings", "losses"]


def plugin_names(group: Group) -> list[str]:
    """Listing them imports none, so that a broken one troubles only the recipes that name it."""
    return sorted(entry_points(group=f"reeltrain.{group}").names)


def load_plugin(group: Group, name: str, base: type) -> Any:
    """The subclass of `base` that is installed under this name."""
    entries = entry_points(group=f"reeltrain.{group}", name=name)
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
