"""Bounds far above real use, so that a wrong or damaged file is refused before it fills memory or the stack."""

from collections.abc import Iterator
from typing import TextIO

from reeltrain.errors import ReeltrainError

MAX_ROW_CHARACTERS = 16_000_000
MAX_CAPTION_CHARACTERS = 100_000
MAX_PATH_CHARACTERS = 4096
MAX_CAPTION_FILE_BYTES = 1_000_000
MAX_JSON_OBJECT_CHARACTERS = 500_000_000
MAX_CELL_LINES = 1000
MAX_NESTING = 32


def row_too_long(file: str, line: int, limit: int = MAX_ROW_CHARACTERS) -> ReeltrainError:
    return ReeltrainError(
        f"{file}, line {line}: the row is longer than the limit of {limit:,} characters. "
        "Check that this file is a manifest, and keep bulky data in files of its own."
    )


def nested_too_deep(file: str, line: int) -> ReeltrainError:
    return ReeltrainError(
        f"{file}, line {line}: lists and objects are nested deeper than the limit of {MAX_NESTING} levels. "
        "Check that this file is a manifest, and flatten the row."
    )


def is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, (list, dict))]
        if not containers:
            return False
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return True


def numbered_lines(stream: TextIO, file: str) -> Iterator[tuple[int, str]]:
    """Each line without its end, numbered from 1."""
    number = 0
    while line := stream.readline(MAX_ROW_CHARACTERS + 2):
        number += 1
        line = line.removesuffix("\n")
        if len(line) > MAX_ROW_CHARACTERS:
            raise row_too_long(file, number)
        # Files joined end to end carry a byte-order mark at each seam.
        yield number, line.removeprefix("\ufeff")
