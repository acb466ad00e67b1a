"""Confining the commands that the page starts to its folder: a recipe's paths, and the files that a dataset names."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.section import Section
from reeltrain.data.cache.config import default_folder
from reeltrain.data.config import DatasetConfig
from reeltrain.data.manifests.detect import read_dataset
from reeltrain.data.media.source import Source
from reeltrain.data.records import Record
from reeltrain.families.config import COMPONENTS
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.trees import Tree, merge
from reeltrain.ui.workspace import Outside, Workspace

_WRITTEN = ("out", "cache.dir", "tracking.dir")


def confine_recipe(workspace: Workspace, values: Tree, *, deeply: bool = True) -> Recipe:
    """Refuses a recipe with a path outside the workspace. `deeply` also checks links and each manifest's files."""
    recipe = Recipe.from_dict(values)
    staged = [Recipe.from_dict({"data": merge(values.get("data", {}), stage.data)}) for stage in recipe.stages]
    score = recipe.validation.score
    names = {f"model.{role}": getattr(recipe.model, role) for role in COMPONENTS}
    names |= {"validation.score.features": score and score.features}
    paths = [(key, Path(name)) for key, name in names.items() if name and is_path(workspace, name)]
    for key, path in [*paths, *(pair for each in (recipe, *staged) for pair in _paths(each, ""))]:
        if (key, path) in (("cache.dir", default_folder().expanduser()), ("cache.dir", default_folder().absolute())):
            continue
        try:
            (workspace.tree if deeply else workspace.path)(path, reading=key not in _WRITTEN)
        except Outside as error:
            raise Outside(f"{key}: {error}") from None
    for each in (recipe, *staged) if deeply else ():
        for part in each.data.datasets:
            confine_dataset(workspace, part, "data.path: ")
    return recipe


def is_path(workspace: Workspace, name: str) -> bool:
    return os.path.isabs(name := os.path.expanduser(name)) or os.path.lexists(workspace.root / name)


def _paths(value: Any, key: str) -> Iterator[tuple[str, Path]]:
    if isinstance(value, Path):
        yield key, value
    elif isinstance(value, Section):
        for name, inner in value:
            yield from _paths(inner, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _paths(inner, key)


def confine_dataset(workspace: Workspace, data: DatasetConfig, where: str = "") -> None:
    if data.path is None:
        return
    records = []
    with suppress(ReeltrainError):  # the command then fails in the same way, and says why
        records = read_dataset(
            workspace.root / data.path,
            root=data.root and workspace.root / data.root,
            layout=data.layout,
            columns={str(role): name for role, name in data.columns.items()},
            encoding=data.encoding,
        ).records
    try:
        for path in set(_files_in(records)):
            workspace.path(path, reading=True)
    except Outside as error:
        raise Outside(f"{where}{error}") from None


def _files_in(value: Any) -> Iterator[str]:
    """Yields a record's file, and the files of its masks, references and shots."""
    if isinstance(value, Source):
        yield value.path
    elif isinstance(value, Record):
        yield value.source.path
        yield from _files_in(value.extras)
    elif isinstance(value, str) and os.path.isabs(value) and os.path.lexists(value):
        yield value
    elif isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _files_in(inner)
