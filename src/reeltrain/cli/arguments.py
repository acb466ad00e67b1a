"""The arguments that every command with a recipe takes."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from reeltrain.core.errors import URL_REMEDY, ReeltrainError, is_url
from reeltrain.core.plugins import import_named_classes

if TYPE_CHECKING:
    from reeltrain.recipe.schema import Recipe

RecipeArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="RECIPE.yaml|KEY=VALUE", help="A recipe, and settings that override it.", show_default=False
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="KEY=VALUE", help="Settings that override the recipe.", show_default=False),
]
ModelOption = Annotated[str | None, typer.Option(help="A hub id, a folder, a checkpoint file or a built-in size.")]
DataOption = Annotated[str | None, typer.Option(help="A folder of clips, a manifest or shards, as a path or a URL.")]
EmaOption = Annotated[
    bool | None,
    typer.Option("--ema/--no-ema", help="Averaged or raw weights. The default is the average, if there is one."),
]

_OVERRIDE = re.compile(r"[\w.-]+=")


def read_recipe(arguments: list[str] | None, *, data_may_be_first: bool = False, **flags: str | None) -> "Recipe":
    """Returns a command's recipe: its file, then the flags, then `key=value` arguments."""
    from reeltrain.core.mistakes import fields_of
    from reeltrain.core.nearest import meant_keys
    from reeltrain.recipe.parsing import parse_override
    from reeltrain.recipe.schema import Recipe
    from reeltrain.recipe.shipped import shipped_recipe
    from reeltrain.recipe.trees import merge, nest
    from reeltrain.runs.folder import RunFolder

    overrides = [text for text in arguments or () if _OVERRIDE.match(text) and not os.path.exists(text)]
    files = [text for text in arguments or () if text not in overrides]
    if unknown := next((text for text in files if text.startswith("--")), None):
        name = unknown.lstrip("-").partition("=")[0].replace("-", "_")
        meant = " or ".join(f"{key}=..." for key in meant_keys(name, dict(fields_of(Recipe))))
        example = f", such as {meant}" if meant else ". --help lists the options."
        raise ReeltrainError(f"{unknown} is not an option. Write a setting as key=value{example}")
    if len(files) > 1:
        raise ReeltrainError(
            f"Cannot use {files[1]!r}. Give one recipe, and write settings as key=value with no spaces."
        )
    if files and is_url(files[0]) and (not data_may_be_first or files[0].endswith((".yaml", ".yml"))):
        raise ReeltrainError(f"Cannot use {files[0]}: {URL_REMEDY}.")
    is_recipe = files and (Path(files[0]).suffix.lower() in (".yaml", ".yml") or shipped_recipe(Path(files[0])))
    if files and data_may_be_first and not is_recipe:
        if flags.get("data"):
            raise ReeltrainError(f"The data is named twice, as {files[0]} and by --data. Give one of the two.")
        flags["data"] = files.pop()
    keys = {"model": "model.name", "data": "data.path", "out": "out"}
    flagged = nest({keys[flag]: value for flag, value in flags.items() if value is not None})
    names_model = flags.get("model") or any("model.name=" in text for text in overrides)
    typed = merge(flagged, *map(parse_override, overrides))
    stored = _stored(Path(files[0]), typed) if files else {}
    if not (files or names_model) and (out := flags.get("out")) and RunFolder(Path(out)).is_run:
        stored = _stored(Path(out), typed)
    recipe = Recipe.from_dict(merge(stored, typed))
    # A run folder may be someone else's, so its recipe causes no import unless the file itself is named.
    names_file = files and Path(files[0]).is_file()
    import_named_classes(merge(stored, typed) if names_file else typed, Path(files[0]).parent if names_file else None)
    return recipe


def _stored(path: Path, typed: dict[str, Any]) -> dict[str, Any]:
    """Reads a recipe file, or a run folder's, whose paths follow that folder."""
    from reeltrain.recipe.parsing import read_yaml
    from reeltrain.recipe.shipped import find_recipe
    from reeltrain.runs.folder import RECIPE, RunFolder
    from reeltrain.runs.moving import relocated

    run = RunFolder(path.parent if path.name == RECIPE else path)
    if not run.is_run:
        return read_yaml(find_recipe(path))
    if run.is_pair and not run.recipe.exists():  # older runs have only each network's recipe
        return run.pair_recipe(relocated(read_yaml((high := run.networks["high"]).recipe), high.path, typed))
    return relocated(read_yaml(run.recipe), run.path, typed) | {"out": str(run.path)}
