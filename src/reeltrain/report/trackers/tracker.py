"""What every tracker is given, and what it must do."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from reeltrain.recipe.schema import Recipe


@dataclass(frozen=True)
class TrackedRun:
    id: str
    """32 hexadecimal digits, which stay the same across resumes."""
    name: str
    recipe: Recipe
    first_step: int


class Tracker(Protocol):
    def __init__(self, run: TrackedRun, folder: Path) -> None: ...

    def log_numbers(self, step: int, numbers: Mapping[str, float]) -> None: ...

    def log_sample(self, step: int, key: str, title: str, file: Path) -> None:
        """`file` is an MP4 or a PNG."""

    def close(self) -> None: ...
