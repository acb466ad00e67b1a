"""What a recipe says about reading a dataset."""

from collections.abc import Mapping
from dataclasses import dataclass

from reeltrain.textfile import require_encoding


@dataclass(frozen=True, slots=True)
class Options:
    root: str | None
    layout: str
    columns: Mapping[str, str]
    encoding: str | None

    def __post_init__(self) -> None:
        if self.encoding is not None:
            require_encoding(self.encoding)
