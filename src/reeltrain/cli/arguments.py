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
        metavar="[RECIPE.yaml] [KEY=VALUE]...", help="A recipe, and settings that override it.", show_default=False
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings that override the recipe.", show_default=False),
]
ModelOption = Annotated[str | None, typer.Option(help="A hub id, a folder, a checkpoint file or a built-in size.")]
DataOption = Annotated[str | None, typer.Option(help="A folder of clips, or a manifest.")]
EmaOption = Annotated[
    bool | None,
    typer.Option("--ema/--no-ema", help="Averaged or raw weights. The default is the average, if there is one."),
]

_OVERRIDE = re.compile(r"[\w.-]+=")


def read_recipe(arguments: list[str] | None, *, data_may_be_first: bool = False, **flags: str | None) -> "Recipe":
    """The file, then the flags, then the overrides."""
    from reeltrain.recipe.parsing import parse_override, read_yaml
    from reeltrain.recipe.schema import Recipe
    from reeltrain.recipe.trees import merge, nest

    overrides = [text for text in arguments or () if _OVERRIDE.match(text) and not Path(text).exists()]
    files = [text for text in arguments or () if text not in overrides]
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
    return Recipe.from_dict(merge(read_yaml(Path(files[0])) if files else {}, flagged, *map(parse_override, overrides)))
