"""The arguments that every command with a recipe takes."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from reeltrain.errors import ReeltrainError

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
DataOption = Annotated[str | None, typer.Option(help="A folder of clips, or a manifest.")]
EmaOption = Annotated[
    bool | None,
    typer.Option("--ema/--no-ema", help="Averaged or raw weights. The default is the average, if there is one."),
]

_RUN_RECIPE, _RUN_MARKER = "recipe.yaml", "reeltrain-run.json"
_OVERRIDE = re.compile(r"[\w.-]+=")


def read_recipe(arguments: list[str] | None, *, data_may_be_first: bool = False, **flags: str | None) -> "Recipe":
    """The file, then the flags, then the overrides."""
    from reeltrain.recipe.mistakes import fields_of, nearest_key
    from reeltrain.recipe.parsing import parse_override, read_yaml
    from reeltrain.recipe.schema import Recipe
    from reeltrain.recipe.trees import merge, nest

    overrides = [text for text in arguments or () if _OVERRIDE.match(text) and not Path(text).exists()]
    files = [text for text in arguments or () if text not in overrides]
    if unknown := next((text for text in files if text.startswith("--")), None):
        key = nearest_key([unknown.lstrip("-").replace("-", "_")], [name for name, _ in fields_of(Recipe)])
        raise ReeltrainError(f"{unknown} is not an option. Write a setting as key=value, such as {key}=...")
    if len(files) > 1:
        raise ReeltrainError(
            f"Cannot use {files[1]!r}. Give one recipe, and write settings as key=value with no spaces."
        )
    if files and data_may_be_first and Path(files[0]).suffix.lower() not in (".yaml", ".yml"):
        if flags.get("data"):
            raise ReeltrainError(f"The data is named twice, as {files[0]} and by --data. Give one of the two.")
        flags["data"] = files.pop()
    keys = {"model": "model.name", "data": "data.path", "out": "out"}
    flagged = nest({keys[flag]: value for flag, value in flags.items() if value is not None})
    # A run's folder stands for its recipe, and that recipe for the folder in which it now lies.
    only_out = (
        flags.get("out")
        if not (files or flags.get("model") or any("model.name=" in text for text in overrides))
        else None
    )
    file = Path(files[0] if files else only_out or "")
    file = file / _RUN_RECIPE if (files or only_out) and (file / _RUN_MARKER).exists() else file
    of_run = file.name == _RUN_RECIPE and (file.parent / _RUN_MARKER).exists()
    stored = read_yaml(file) if files or of_run else {}
    return Recipe.from_dict(
        merge(stored, {"out": str(file.parent)} if of_run else {}, flagged, *map(parse_override, overrides))
    )
