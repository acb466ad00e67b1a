"""The recipes that come with reeltrain, and their placeholder paths."""

import logging
from pathlib import Path

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.section import Section

logger = logging.getLogger(__name__)

_PACKAGE = Path(__file__).resolve().parents[1]
_FOLDERS = (_PACKAGE / "recipes", _PACKAGE.parents[1] / "recipes")  # in a wheel, and in a checkout


def shipped_recipes() -> dict[str, Path]:
    folder = next(filter(Path.is_dir, _FOLDERS), _FOLDERS[0])
    return {file.stem: file for file in sorted(folder.glob("*.yaml"))}


def shipped_recipe(path: Path) -> Path | None:
    """Returns the recipe that `NAME`, `NAME.yaml` or `recipes/NAME.yaml` stands for, unless the user has that file."""
    if path.exists() or path.parent not in (Path(), Path("recipes")):
        return None
    return shipped_recipes().get(path.name.removesuffix(".yaml"))


def find_recipe(path: Path) -> Path:
    if file := shipped_recipe(path):
        logger.info("Using the recipe that comes with reeltrain, %s.", file)
    elif not path.is_file():
        raise ReeltrainError(
            f"The recipe {path} is not a file. Give a YAML file, or --model, --data and --out, or one of: "
            f"{', '.join(shipped_recipes())}."
        )
    return file or path


def drop_placeholders(section: Section) -> None:
    """Unsets the paths under `path/to/` that were never filled in, and removes further datasets with such a path."""

    def is_placeholder(value: object) -> bool:
        return isinstance(value, Path) and value.is_relative_to("path/to") and not value.exists()

    for name, value in section:
        if is_placeholder(value):
            logger.info("%s is a placeholder, and is left out.", value)
            setattr(section, name, None)
        elif isinstance(value, list) and any(unset := [is_placeholder(getattr(each, "path", None)) for each in value]):
            setattr(section, name, [each for each, is_unset in zip(value, unset, strict=True) if not is_unset])
