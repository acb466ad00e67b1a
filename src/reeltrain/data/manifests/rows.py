"""The form in which every file format hands over its rows."""

from collections.abc import Sequence
from typing import Any, TypeAlias

Row: TypeAlias = tuple[int, tuple[str, ...], Sequence[Any], str | None]
"""The line, the column names, their values, and a fault (cause and remedy) if the row cannot be trusted.

A plain tuple, since a manifest may have millions.
"""


class RowError(Exception):
    """A fault that costs one row only. The message gives the cause and the remedy."""


class NumberText(str):
    """A JSON number as it was typed, so that the caption 1e5 does not become 100000.0."""

    __slots__ = ()
