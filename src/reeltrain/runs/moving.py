"""The paths of a stored recipe, after its run, its data or its model has moved."""

import logging
import ntpath
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reeltrain.core.errors import ReeltrainError, log_once
from reeltrain.runs.folder import RunFolder

if TYPE_CHECKING:
    from reeltrain.runs.checkpoint import Checkpoint

_WINDOWS = re.compile(r"[A-Za-z]:[\\/]|\\\\")
_WRITTEN = ("cache", "tracking")
"""The sections whose `dir` is written, and has a default."""

_Tree = dict[str, Any]


def is_absolute(value: object) -> bool:
    """Whether the value is an absolute path on any system, since a run may come from another."""
    return isinstance(value, str) and (value.startswith("/") or _WINDOWS.match(value) is not None)


def relative_to(path: str, start: str) -> str | None:
    system: Any = ntpath if _WINDOWS.match(path) else posixpath
    try:
        return system.relpath(path, start).replace(system.sep, "/") if is_absolute(start) else None
    except ValueError:  # another drive
        return None


def is_there(path: str) -> bool:
    """Also true of `RUN/best`, and of a glob or a brace range in a folder that exists."""
    real = re.split(r"[/\\](?:best$|[^/\\]*[*?{])", path)[0]
    return os.path.exists(path) or (real != path and os.path.isdir(real))


def relocated(
    stored: _Tree, folder: Path | None, given: _Tree | None = None, newer: _Tree | None = None, base: Path = Path()
) -> _Tree:
    """Returns the recipe of a run that is now in `folder`, with each path that is gone replaced by one that exists.

    That is the same key's in the run's `newer` recipe, or else the path in the same position relative to the run, or
    to a path that is `given` anew, relative to `base`. The caller lays `given` over the result.
    """
    old, new = str(stored.get("out")), os.path.abspath(folder) if folder else None
    anchors = [*([(old, new)] if new else []), *_given_anew(stored, given, base)]

    def found(key: str, path: str, latest: object) -> str:
        ways = [(relative_to(path, before), after) for before, after in anchors]
        places = [os.path.normpath(os.path.join(after, way)) for way, after in ways if way]
        is_inside = new and not (ways[0][0] or "..").startswith("..")  # then a copy of the run has its own
        first = [*places[: bool(is_inside)], path, *([str(latest)] if is_absolute(latest) else [])]
        if (place := next(filter(is_there, first + places), path)) != path:
            log_once(f"{key} has moved to {place}.", logging.INFO)
        return place

    def walk(value: Any, latest: Any, asked: Any, key: str) -> Any:
        if isinstance(value, dict) and isinstance(asked, dict | None):
            return {
                name: walk(inner, _at(latest, name), _at(asked, name), f"{key}.{name}".lstrip("."))
                for name, inner in value.items()
            }
        if isinstance(value, list) and asked is None:
            return [walk(inner, _at(latest, number), None, key) for number, inner in enumerate(value)]
        return found(key, value, latest) if is_absolute(value) and asked is None and key != "out" else value

    recipe = walk(stored, newer, given, "")
    for section in _WRITTEN:
        path = _at(recipe.get(section), "dir")
        if is_absolute(path) and not is_there(path) and (old != new or not _can_make(path)):
            del recipe[section]["dir"]
    return recipe


def relocated_recipe(checkpoint: "Checkpoint", given: _Tree | None = None) -> _Tree:
    """Returns a checkpoint's recipe. The paths of its run's last start take the place of those that are gone."""
    run = RunFolder(checkpoint.path.absolute().parent.parent)
    if not run.exists:
        return relocated(checkpoint.index["recipe"], None, given)
    return relocated(checkpoint.index["recipe"], run.path, given, relocated(_last_recipe(run), run.path, given))


def relocated_base(base: _Tree, final: Path, given: _Tree | None = None) -> _Tree:
    """Returns the `model` section of a `final/` folder, which may still lie in its run."""
    run = RunFolder(final.absolute().parent)
    out = _last_recipe(run).get("out") if run.is_run else None
    return relocated({"out": out, "model": base}, run.path if out else None, given)["model"]


def _last_recipe(run: RunFolder) -> _Tree:
    with suppress(ReeltrainError):  # a checkpoint is complete without it
        return run.read_recipe()
    return {}


def _at(tree: object, key: str | int) -> Any:
    if isinstance(tree, list) and isinstance(key, int):
        return tree[key] if key < len(tree) else None
    return tree.get(key) if isinstance(tree, dict) else None


def _given_anew(stored: object, given: object, base: Path) -> Iterator[tuple[str, str]]:
    if isinstance(stored, dict):
        for name in sorted(stored.keys() - {"out"}):
            yield from _given_anew(stored[name], _at(given, name), base)
    elif (
        is_absolute(stored)
        and isinstance(given, str)
        and is_there(path := os.path.join(base, os.path.expanduser(given)))
    ):
        yield str(stored), os.path.abspath(path)


def _can_make(path: str) -> bool:
    return os.path.isabs(path) and os.access(next(filter(os.path.exists, Path(path).parents), path), os.W_OK)
