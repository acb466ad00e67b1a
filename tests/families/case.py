import importlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Case(NamedTuple):
    """A small pretrained model. Each family lists its own as `CASES` in `<family>/cases.py`."""

    name: str
    save: Callable[[Path], list[str]]
    """Writes the model under a folder, and returns the overrides that train it on clips of 9 x 32 x 32."""
    brief: bool = False
    """For a model that few people train: the contract test runs only its `BRIEF` checks, unless EVERY_CHECK is set."""


def every_case():
    families = sorted(file.parent.name for file in Path(__file__).parent.glob("*/cases.py"))
    return [case for family in families for case in importlib.import_module(f"tests.families.{family}.cases").CASES]
