"""Confining the commands that the page starts to its folder: a recipe's paths, and the files that a dataset names."""

from pathlib import Path

from reeltrain.core.errors import ReeltrainError, is_url
from reeltrain.core.storage import has_credentials
from reeltrain.data.cache.config import default_folder
from reeltrain.data.config import DatasetConfig
from reeltrain.recipe.overwriting import WRITTEN_KEYS, data_configs, dataset_files, recipe_paths
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.trees import Tree, flatten
from reeltrain.ui.workspace import Outside, Workspace


def confine_recipe(workspace: Workspace, values: Tree, *, deeply: bool = True) -> Recipe:
    """Refuses a recipe with a path outside the workspace. `deeply` also checks links and each manifest's files."""
    recipe = Recipe.from_dict(values)
    if is_url(mirror := str(flatten(values).get("checkpoint.mirror"))) and has_credentials(mirror):
        raise ReeltrainError("checkpoint.mirror: the page would store these credentials. Put them in the environment.")
    usual: tuple[Path, ...] = default_folder().expanduser(), default_folder().absolute()
    for key, path, _ in recipe_paths(recipe, workspace.root):
        if key == "cache.dir" and path in usual:
            continue
        try:
            (workspace.tree if deeply else workspace.path)(path, reading=key not in WRITTEN_KEYS)
        except Outside as error:
            raise Outside(f"{key}: {error}") from None
    for data in data_configs(recipe) if deeply else ():
        for part in data.datasets:
            confine_dataset(workspace, part, "data.path: ")
    return recipe


def confine_dataset(workspace: Workspace, data: DatasetConfig, where: str = "") -> None:
    if url := next((path for path in (data.path, data.root) if isinstance(path, str)), None):
        raise Outside(f"{where}{url} is outside this page's folder. Train on it from the command line.")
    try:
        for path in dataset_files(data, workspace.root, in_shards=True):
            workspace.path(path, reading=True)
    except Outside as error:
        raise Outside(f"{where}{error}") from None
