"""Finds plug-ins: a package's entry points, or a `class: module:Class` in a recipe.

Only `import_named_classes` imports a module, and only from what a user wrote. A run folder may come from anyone, so a
class that it names must be imported already.
"""

import re
import sys
from collections.abc import Mapping
from functools import lru_cache
from importlib import import_module, invalidate_caches
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, Literal

from reeltrain.core.errors import ReeltrainError, first_line, suggest

Group = Literal["families", "objectives", "conditionings", "losses", "methods"]
_SECTIONS = {"families": "model", "objectives": "objective", "methods": "method"}
_NAMED_SECTIONS = {"conditionings": "conditioning", "losses": "losses"}
CLASS_PATTERN = re.compile(r"\w+(\.\w+)*:[^\W\d]\w*")
_CODE = re.compile(rf"({CLASS_PATTERN.pattern})(:.*)?")  # a reward may have a weight


@lru_cache(maxsize=1)
def _installed(*search_path: str) -> Any:
    """Cached, since listing entry points is slow on a network drive."""
    return entry_points()


def plugin_names(group: Group) -> list[str]:
    """Lists plug-ins without importing them, so that a broken one fails only its users."""
    return sorted(_installed(*sys.path).select(group=f"reeltrain.{group}").names)


def load_plugin(group: Group, name: str, base: type, class_name: str | None = None) -> Any:
    """Returns the subclass of `base` that `class_name` gives, or that is installed as `name`."""
    if class_name:
        return _named_class(f"{_SECTIONS.get(group) or f'{_NAMED_SECTIONS[group]}.{name}'}.class", class_name, base)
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


def named_code(keys: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Returns the key and the `module:name` of each `class` and reward in these nested recipe keys."""
    sections = {name: keys.get(name) for name in _SECTIONS.values()}
    for name in _NAMED_SECTIONS.values():
        parts = keys.get(name)
        sections |= {f"{name}.{part}": own for part, own in parts.items()} if isinstance(parts, dict) else {}
    wanted = [(f"{key}.class", own.get("class")) for key, own in sections.items() if isinstance(own, dict)]
    rewards = method.get("reward") or [] if isinstance(method := keys.get("method"), dict) else []
    wanted += [("method.reward", each) for each in (rewards if isinstance(rewards, list) else [rewards])]
    return [(key, found[1]) for key, value in wanted if (found := _CODE.fullmatch(str(value).strip()))]


def import_named_classes(keys: Mapping[str, Any], folder: Path | None = None) -> None:
    """Import the code that these nested recipe keys name, also from the working directory or `folder`."""
    for key, named in named_code(keys):
        places = [str(place.absolute()) for place in (Path(), folder) if place]
        sys.path += [place for place in dict.fromkeys(places) if place not in sys.path]
        invalidate_caches()
        try:
            import_module(named.partition(":")[0])
        except (Exception, SystemExit) as error:
            raise ReeltrainError(
                f"{key}: {named} cannot be imported: {type(error).__name__}: {first_line(error)}. Repair it, or "
                "put its file in the working directory, beside the recipe or on PYTHONPATH."
            ) from error


def _named_class(key: str, named: str, base: type) -> Any:
    if not CLASS_PATTERN.fullmatch(named):
        raise ReeltrainError(f"{key} cannot be {named!r:.80}. Write it as module:Class, such as my_file:MyClass.")
    if not (isinstance(found := imported(key, named, "classes"), type) and issubclass(found, base)):
        raise ReeltrainError(f"{key}: {named} is not a subclass of reeltrain.{base.__name__}. Name one that is.")
    return found


def imported(key: str, named: str, kinds: str) -> Any:
    """Returns `module:name`, from a module that has been imported already."""
    module, _, name = named.partition(":")
    if module not in sys.modules:
        raise ReeltrainError(
            f"This run or model was trained with {key}={named}, and code is never imported on its word alone. "
            f"If you trust that module, add {key}={named} to the command."
        )
    defined = vars(sys.modules[module])  # unlike getattr, this runs none of the module's code
    if name not in defined:
        raise ReeltrainError(
            f"{key}: the module {module} has no {name}.{suggest(name, defined)} Name one of its {kinds}."
        )
    return defined[name]
