"""Rows of JSON Lines, of a JSON array, and of the other shapes that scripts save a table in."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, TextIO

from reeltrain.data.manifests.columns import count_known, locates_media, match_columns
from reeltrain.data.manifests.json_values import JsonCursor, decode_value, syntax_fault
from reeltrain.data.manifests.limits import (
    MAX_JSON_OBJECT_CHARACTERS,
    MAX_ROW_CHARACTERS,
    numbered_lines,
)
from reeltrain.data.manifests.paths import names_media
from reeltrain.data.manifests.rows import Row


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
    """Whether several of the first lines each hold an object. Then a broken line costs only its own row."""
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
        return line, tuple(value), list(value.values()), None
    if isinstance(value, str) and names_media(value):
        return line, ("path",), [value], None
    return line, (), (), 'the row is not an object. Write it as {"path": ..., "caption": ...}'


def _unwrap(whole: dict[str, Any], chosen: Mapping[str, str]) -> list[Any]:
    """The rows in a file that is one object."""
    if any(map(names_media, whole)):
        path, caption = chosen.get("path", "path"), chosen.get("caption", "caption")
        return [{**(entry if isinstance(entry, dict) else {caption: entry}), path: key} for key, entry in whole.items()]
    values = list(whole.values())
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
    return values if values and all(isinstance(entry, dict) for entry in values) else [whole]
