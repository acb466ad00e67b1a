"""Streams the rows of JSON and JSONL manifests."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any, TextIO

from reeltrain.core.errors import ReeltrainError
from reeltrain.data.manifests.columns import BARE_KEY, WITH_TAGS, Columns, count_known, locates_media, match_columns
from reeltrain.data.manifests.rows import (
    MAX_JSON_OBJECT_CHARACTERS,
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    NumberText,
    Row,
    is_too_deep,
    names_media,
    nested_too_deep,
    numbered_lines,
    row_too_long,
)

_CHUNK_CHARACTERS = 1 << 20
_SPACE = re.compile(r"[\s\ufeff]*")
# pandas writes a missing value as NaN; people put real line breaks inside strings.
_DECODER = json.JSONDecoder(
    parse_float=NumberText, parse_constant=lambda word: None if word == "NaN" else NumberText(word), strict=False
)


def decode_value(text: str, start: int, file: str, line: int) -> tuple[Any, int]:
    """Returns the value at `start` and where it ends, or raises ValueError."""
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
        """Returns the next non-space character, or "" at the end."""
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


def json_rows(stream: TextIO, file: str, chosen: Mapping[str, str]) -> Iterator[Row]:
    one_per_line = _has_row_per_line(stream)
    stream.seek(0)
    if one_per_line:
        yield from _line_rows(stream, file)
        return
    cursor = JsonCursor(stream, file)
    first = True
    while cursor.peek():
        line = cursor.line
        if cursor.take("["):
            yield from _array_rows(cursor)
        else:
            value = cursor.value(MAX_JSON_OBJECT_CHARACTERS if first else MAX_ROW_CHARACTERS)
            is_whole_file = first and isinstance(value, dict) and not cursor.peek()
            yield from (_row(line, item) for item in (_unwrap(value, chosen) if is_whole_file else [value]))
        cursor.take(",")
        first = False


def _has_row_per_line(stream: TextIO) -> bool:
    """Whether the file is JSONL, in which a broken line costs only its row."""
    lines = (line.strip() for line in iter(lambda: stream.readline(MAX_ROW_CHARACTERS), ""))
    filled = (line for line in lines if line)
    first = next(filled, "")
    if first.startswith("[") or first.endswith(("[", "{")):
        return False
    closed = first.endswith("}") or not first.startswith("{")
    following = list(islice(filled, 3))
    if not first.startswith("{") and following and following[0].startswith("["):  # an array, under a comment or title
        return False
    return any(line.startswith("{") and (closed or line.endswith("}")) for line in following)


def _line_rows(stream: TextIO, file: str) -> Iterator[Row]:
    for number, line in numbered_lines(stream, file):
        text, position = line.strip(), 0
        # Files joined without a final newline leave two rows on one line.
        while position < len(text):
            try:
                value, position = decode_value(text, position, file, number)
            except ValueError as error:
                yield number, (), (), syntax_fault(error)
                break
            yield _row(number, value)
            while position < len(text) and text[position] in ", \t\ufeff":
                position += 1


def _array_rows(cursor: JsonCursor) -> Iterator[Row]:
    while not cursor.take("]"):
        line = cursor.line
        yield _row(line, cursor.value())
        if not cursor.take(",") and cursor.peek() != "]":
            raise cursor.error("a comma or the closing ] is missing. Add it, or export the file again")


def _row(line: int, value: Any) -> Row:
    if isinstance(value, dict):
        if "tags" in value and "image_path" in value:
            value = _with_tags(value)
        return line, tuple(value), list(value.values()), None
    if isinstance(value, str) and names_media(value):
        return line, ("path",), [value], None
    return line, (), (), 'the row is not an object. Write it as {"path": ..., "caption": ...}'


@lru_cache(maxsize=256)
def _roles(names: tuple[str, ...]) -> Columns:
    return match_columns(names, {})


def _with_tags(entry: dict[str, Any]) -> dict[str, Any]:
    """Joins the caption and the tags, as sd-scripts does."""
    caption, tags = entry.get("caption") or "", entry.get("tags")
    has_other_caption = _roles(tuple(entry)).named("caption") not in ([], ["caption"])
    if has_other_caption or not (isinstance(caption, str) and isinstance(tags, str)):
        return entry
    return entry | {WITH_TAGS: ", ".join(filter(None, (caption.strip(), tags.strip())))}


def _unwrap(whole: dict[str, Any], chosen: Mapping[str, str]) -> list[Any]:
    """Returns the rows of a file that is one object."""
    if any(map(names_media, whole)):
        path, caption = chosen.get("path", "path"), chosen.get("caption", "caption")
        return [
            {**(_with_tags(entry) if isinstance(entry, dict) else {caption: entry}), path: key}
            for key, entry in whole.items()
        ]
    values = list(whole.values())
    is_keyed = bool(values) and all(isinstance(entry, dict) for entry in values)
    fields = {name for entry in values for name in entry} if is_keyed else set()
    if not fields.isdisjoint(("caption", "tags")) and not locates_media(match_columns(list(fields), chosen)):
        return [{**_with_tags(entry), BARE_KEY: key} for key, entry in whole.items()]
    if locates_media(columns := match_columns(list(whole), chosen)):
        paths = values[columns.positions["path"][0]] if "path" in columns.positions else None
        # pandas saves column by column unless told otherwise.
        if isinstance(paths, dict) and all(isinstance(column, dict) for column in values):
            return [{name: column.get(index) for name, column in whole.items()} for index in paths]
        if isinstance(paths, list) and all(isinstance(column, list) and len(column) == len(paths) for column in values):
            return [dict(zip(whole, cells, strict=True)) for cells in zip(*values, strict=True)]
        return [whole]
    tables = [
        table
        for table in values
        if isinstance(table, list) and table and isinstance(table[0], dict) and count_known(list(table[0]), chosen)
    ]
    if len(tables) == 1:
        return tables[0]
    return values if is_keyed else [whole]
