"""What a recipe says about reading a dataset."""

from collections.abc import Mapping
from dataclasses import dataclass

from reeltrain.errors import ReeltrainError, suggest
from reeltrain.textfile import require_encoding

LAYOUTS = ("auto", "files", "classes", "frames")
ROLES = ("path", "caption", "label", "start_frame", "end_frame")


@dataclass(frozen=True, slots=True)
class Options:
    root: str | None
    layout: str
    columns: Mapping[str, str]
    encoding: str | None

    def __post_init__(self) -> None:
        if self.layout not in LAYOUTS:
            raise ReeltrainError(
                f"data.layout is {self.layout!r}. Use one of: {', '.join(LAYOUTS)}.{suggest(self.layout, LAYOUTS)}"
            )
        for role in self.columns:
            if role not in ROLES:
                raise ReeltrainError(
                    f"data.columns has the key {role!r}. Its keys are {', '.join(ROLES)}, "
                    f"and its values are your column names.{suggest(role, ROLES)}"
                )
        if self.encoding is not None:
            require_encoding(self.encoding)
