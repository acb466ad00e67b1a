"""JSON values read one at a time, so that an array of a million rows is never in memory at once."""

import json
import re
from typing import Any, TextIO

from reeltrain.data.manifests.limits import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    is_too_deep,
    nested_too_deep,
    row_too_long,
)
from reeltrain.data.manifests.rows import NumberText
from reeltrain.errors import ReeltrainError

_CHUNK_CHARACTERS = 1 << 20
_SPACE = re.compile(r"[\s\ufeff]*")
# pandas writes a missing value as NaN; people put real line breaks inside strings.
_DECODER = json.JSONDecoder(
    parse_float=NumberText, parse_constant=lambda word: None if word == "NaN" else NumberText(word), strict=False
)


def decode_value(text: str, start: int, file: str, line: int) -> tuple[Any, int]:
    """The value at `start`, and where it ends. Raises ValueError if there is none."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise nested_too_deep(file, line) from None
    if text.count("[", start, end) + text.count("{", start, end) > MAX_NESTING and is_too_deep(value):
        raise nested_too_deep(file, line)
    return value, end


def syntax_fault(error: ValueError) -> str:
    cause = error.msg.removesuffix(" at").lower() if isinstance(error, json.JSONDecodeError) else "a number is too long"
    return (
        f"this is not valid JSON ({cause}). Look for a missing or extra comma, quote or bracket, "
        "a comment, or a backslash that is not doubled"
    )


class JsonCursor:
    def __init__(self, stream: TextIO, file: str) -> None:
        self.line = 1
        self._stream = stream
        self._file = file
        self._text = ""
        self._position = 0

    def peek(self) -> str:
        """The next character that is not a space; empty at the end."""
        while True:
            space = _SPACE.match(self._text, self._position)
            assert space is not None
            self._move_to(space.end())
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._position += found
        return found

    def value(self, limit: int = MAX_ROW_CHARACTERS) -> Any:
        self.peek()
        while True:
            try:
                value, end = decode_value(self._text, self._position, self._file, self.line)
            except ValueError as error:
                at = error.pos if isinstance(error, json.JSONDecodeError) else self._position
                may_be_cut = at > len(self._text) - 16 or str(error).startswith("Unterminated")
                if may_be_cut and len(self._text) - self._position > limit:
                    raise row_too_long(self._file, self.line, limit) from None
                if may_be_cut and self._read_more():
                    continue
                self._move_to(at)
                raise self.error(syntax_fault(error)) from error
            if end - self._position > limit:
                raise row_too_long(self._file, self.line, limit)
            self._move_to(end)
            return value

    def error(self, fault: str) -> ReeltrainError:
        nearby = self._text[max(0, self._position - 30) : self._position + 10]
        return ReeltrainError(f"{self._file}, line {self.line}, near {nearby!r}: {fault}.")

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        # Doubling keeps the repeated attempts at one long value linear in all.
        more = self._stream.read(max(_CHUNK_CHARACTERS, len(self._text) - self._position))
        if more:
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)
