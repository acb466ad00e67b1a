"""The arguments that every command with a recipe takes."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from reeltrain.core.errors import URL_REMEDY, ReeltrainError, is_url
from reeltrain.core.files import EXPERTS_MARK, RUN_MARK, RUN_RECIPE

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

_OVERRIDE = re.compile(r"[\w.-]+=")


def read_recipe(arguments: list[str] | None, *, data_may_be_first: bool = False, **flags: str | None) -> "Recipe":
    """The file, then the flags, then the overrides."""
    from reeltrain.core.mistakes import fields_of, nearest_key
    from reeltrain.recipe.parsing import parse_override
    from reeltrain.recipe.schema import Recipe
    from reeltrain.recipe.trees import merge, nest

    overrides = [text for text in arguments or () if _OVERRIDE.match(text) and not os.path.exists(text)]
    files = [text for text in arguments or () if text not in overrides]
    if unknown := next((text for text in files if text.startswith("--")), None):
        key = nearest_key([unknown.lstrip("-").replace("-", "_")], [name for name, _ in fields_of(Recipe)])
        raise ReeltrainError(f"{unknown} is not an option. Write a setting as key=value, such as {key}=...")
    if len(files) > 1:
        raise ReeltrainError(
            f"Cannot use {files[1]!r}. Give one recipe, and write settings as key=value with no spaces."
        )
    if files and is_url(files[0]):
        raise ReeltrainError(f"Cannot use {files[0]}: {URL_REMEDY}.")
    if files and data_may_be_first and Path(files[0]).suffix.lower() not in (".yaml", ".yml"):
        if flags.get("data"):
            raise ReeltrainError(f"The data is named twice, as {files[0]} and by --data. Give one of the two.")
        flags["data"] = files.pop()
    keys = {"model": "model.name", "data": "data.path", "out": "out"}
    flagged = nest({keys[flag]: value for flag, value in flags.items() if value is not None})
    names_model = flags.get("model") or any("model.name=" in text for text in overrides)
    stored = _stored(Path(files[0])) if files else {}
    if not (files or names_model) and (out := flags.get("out")) and _is_run(Path(out)):
        stored = _stored(Path(out))
    recipe = Recipe.from_dict(merge(stored, flagged, *map(parse_override, overrides)))
    if not (recipe.model.loras or recipe.lora.init_from):
        return recipe

    from reeltrain.results.trained import with_saved_loras

    return with_saved_loras(recipe)


def _is_run(path: Path) -> bool:
    return (path / RUN_MARK).exists() or (path / EXPERTS_MARK).exists()


def _stored(path: Path) -> dict[str, Any]:
    """A run's folder stands for its recipe, and that recipe for the folder in which it now lies."""
    from reeltrain.recipe.parsing import read_yaml
    from reeltrain.recipe.trees import of_both_experts

    file = path / RUN_RECIPE if _is_run(path) else path
    if file.name != RUN_RECIPE or not _is_run(file.parent):
        return read_yaml(file)
    if (file.parent / EXPERTS_MARK).exists() and not file.exists():  # the first release kept only each expert's
        return of_both_experts(read_yaml(file.parent / "high" / RUN_RECIPE), file.parent)
    return read_yaml(file) | {"out": str(file.parent)}
