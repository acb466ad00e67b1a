"""Reads CSV and TSV, however they were saved or typed.

The `csv` module lets a stray quote swallow all later rows, and drops the quotes of `"Hi" she said`.
"""

import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple, TextIO

from reeltrain.core.errors import ReeltrainError
from reeltrain.data.manifests.columns import count_known, locates_media, match_columns, missing_column, plain_name
from reeltrain.data.manifests.rows import (
    MAX_CELL_LINES,
    MAX_ROW_CHARACTERS,
    Row,
    names_media,
    numbered_lines,
    row_too_long,
)

_SEPARATORS = ",\t;|"
_HEADER_SEARCH_LINES = 100
_HEADER_CHARACTERS = 100_000
_SEPARATOR_HINT = re.compile(r'"?sep=(.)"?[,;\t]*', re.IGNORECASE)
_INSIDE_QUOTES = r'[^"]*+(?:""[^"]*+)*+'
_UP_TO_CLOSING_QUOTE = re.compile(_INSIDE_QUOTES)
_UNCLOSED = 'a quote (") opens a cell and is not closed at its end. Close it, and double any quote inside the cell'
_ONE_CELL = (
    "is one quoted cell, as when a spreadsheet that expects another separator opens the file in one column and saves "
    "it. Import the file with {!r} as its separator, or remove the outer quotes and undouble the inner ones"
)
PAIR_COLUMNS = ["path", "rejected", "caption"]
"""The header of the pairs that the web page writes."""
_FORMULA = re.compile(r"(?!-[0-9.]+$)'*[=+@-]")


def as_plain_text(cell: object) -> object:
    """Puts an apostrophe before text that a spreadsheet would run as a formula. Reading takes it off again."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _unescaped(cells: Sequence[str]) -> list[str]:
    return [text[1:] if (text := cell.lstrip())[:1] == "'" and _FORMULA.match(text) else cell for cell in cells]


class _Splitter:
    def __init__(self, separator: str) -> None:
        self.separator = separator
        mark = re.escape(separator)
        self._cell = re.compile(rf'(?: *+"({_INSIDE_QUOTES})" *|([^{mark}]*+)){mark}')

    def split(self, text: str) -> tuple[list[str], bool]:
        """Returns the cells, and whether they end early at an unclosed quote."""
        separator = self.separator
        parts = text.split('"')
        if len(parts) == 1:
            return text.split(separator), False
        # The usual row, with only its caption in quotes, is several times quicker without the pattern.
        if len(parts) == 3 and parts[0][-1:] in separator and parts[2][:1] in separator:
            return [*parts[0].split(separator)[:-1], parts[1], *parts[2].split(separator)[1:]], False
        cells: list[str] = []
        for quoted, bare in self._cell.findall(text + separator):
            if '"' in bare and bare.lstrip().startswith('"'):
                if '\\"' in bare and bare.endswith('"'):
                    bare = bare.lstrip()[1:-1].replace('\\"', '"')
                elif bare.count('"') % 2:
                    return cells, True
            cells.append(bare or quoted.replace('""', '"'))
        return cells, False


class _Header(NamedTuple):
    """A candidate for the header: one line, split at one separator."""

    line: int
    splitter: _Splitter
    names: tuple[str, ...]
    known: int
    usable: bool


def delimited_rows(
    stream: TextIO, file: str, chosen: Mapping[str, str], notes: list[str], reader_version: int = 2
) -> Iterator[Row]:
    lines = numbered_lines(stream, file)
    ahead = deque(islice(lines, _HEADER_SEARCH_LINES))
    yield from _rows(ahead, lines, file, *_take_header(ahead, file, chosen, notes), reader_version)


def rows_under_header(stream: TextIO, file: str, count_known: Callable[[list[str]], int]) -> Iterator[Row] | None:
    """Reads any table whose header is the first line with the most known names. Returns None if none has any."""
    lines = numbered_lines(stream, file)
    ahead = deque(islice(lines, _HEADER_SEARCH_LINES))
    splitters = [_Splitter(separator) for separator in _SEPARATORS]
    readings = [(number, splitter, _cells_of(line, splitter)) for number, line in ahead for splitter in splitters]
    best = max(readings, key=lambda reading: count_known(reading[2]), default=None)
    if best is None or not count_known(best[2]):
        return None
    return _rows(deque(entry for entry in ahead if entry[0] > best[0]), lines, file, best[1], tuple(best[2]))


def _rows(
    ahead: deque[tuple[int, str]],
    lines: Iterator[tuple[int, str]],
    file: str,
    splitter: _Splitter,
    names: tuple[str, ...],
    reader_version: int = 2,
) -> Iterator[Row]:
    header, width = list(names), len(names)
    # Manifests from before `row_id` escaped nothing, and the runs that began on them keep any apostrophe.
    marks = {"caption_by"} if reader_version > 1 else {"caption_by", "row_id"}
    if is_escaped := marks <= set(map(plain_name, names)) or header[:3] == PAIR_COLUMNS:
        names = tuple(_unescaped(names))
    while entry := (ahead.popleft() if ahead else next(lines, None)):
        number, line = entry
        cells, is_open = splitter.split(line)
        if is_open:
            whole = _finish_row(entry, len(cells), splitter, ahead, lines, file)
            if whole is None:
                yield number, names, cells + [""] * (width - len(cells)), _UNCLOSED
                continue
            cells = whole
        # Joined files repeat their header.
        if cells == header or not (cells[0].strip() or "".join(cells).strip()):
            continue
        fault = None
        if len(cells) > width and "".join(cells[width:]).strip():
            fault = (
                f"the row has {len(cells)} cells for {width} columns, probably from an unquoted "
                f"{splitter.separator!r} in its text. Put that text in double quotes"
            )
        elif line.startswith(("#", "//", "```")) and not any(map(names_media, cells)):
            fault = "the line is a comment, not a row. Remove it"
        elif (
            width > 1 and line.startswith('"') and not "".join(cells[1:]).strip() and _is_whole_row(cells[0], splitter)
        ):
            fault = f"the whole row {_ONE_CELL.format(splitter.separator)}"
            cells = splitter.split(cells[0])[0][:width]
        if is_escaped and "'" in "".join(cells):
            cells = _unescaped(cells)
        if len(cells) < width:
            cells += [""] * (width - len(cells))
        yield number, names, cells, fault


def _is_whole_row(cell: str, splitter: _Splitter) -> bool:
    inner = splitter.split(cell)[0]
    return len(inner) > 1 and (any(map(names_media, inner[:-1])) or ('"' in cell and names_media(inner[-1])))


def _finish_row(
    first: tuple[int, str],
    closed_cells: int,
    splitter: _Splitter,
    ahead: deque[tuple[int, str]],
    lines: Iterator[tuple[int, str]],
    file: str,
) -> list[str] | None:
    """Reads a row of several lines. For a stray quote, it puts the lines back and returns None."""
    number, text = first
    taken: list[tuple[int, str]] = []
    while len(taken) < MAX_CELL_LINES and (entry := (ahead.popleft() if ahead else next(lines, None))):
        taken.append(entry)
        line = entry[1]
        text += "\n" + line
        if len(text) > MAX_ROW_CHARACTERS:
            raise row_too_long(file, number)
        inside = _UP_TO_CLOSING_QUOTE.findall(line)[0]
        if splitter.separator in inside and any(map(names_media, inside.split(splitter.separator))):
            break  # the next clip's row, not more of this caption
        if inside != line:
            cells, is_open = splitter.split(text)
            if not is_open:
                return cells
            if len(cells) <= closed_cells:
                break
            closed_cells = len(cells)
    ahead.extendleft(reversed(taken))
    return None


def _take_header(
    head: deque[tuple[int, str]], file: str, chosen: Mapping[str, str], notes: list[str]
) -> tuple[_Splitter, tuple[str, ...]]:
    """Finds the separator and the column names, and pops the lines up to the header."""
    separators = _SEPARATORS
    if head and (hint := _SEPARATOR_HINT.fullmatch(head[0][1])):
        separators = hint[1]
        head.popleft()
    splitters = [_Splitter(separator) for separator in separators]
    headers: list[_Header] = []
    for number, line in head:
        if not line.strip():
            continue
        readings = [(splitter, _cells_of(line, splitter)) for splitter in splitters]
        if any(names_media(cell) for _, cells in readings for cell in cells):
            # Once there is a header, a file name is the first row. Before that it may be part of a title.
            if any(header.usable for header in headers):
                break
            if not any(header.known or len(header.names) > 1 for header in headers):
                return _without_header(head, number, readings, file, notes)
            continue
        for splitter, cells in reversed(readings):
            known = count_known(cells, chosen)
            usable = known > 0 and locates_media(match_columns(cells, chosen))
            headers.append(_Header(number, splitter, tuple(cells), known, usable))
    if not headers:
        raise ReeltrainError(f"{file} has no rows. Set data.path to a folder of clips, or to a manifest of them.")
    # Of equals the last wins, since titles lie above the header.
    best = max(reversed(headers), key=lambda header: (header.usable, header.known, len(header.names)))
    if not best.usable:
        best = max(headers, key=lambda header: (header.known, len(header.names)))
        for splitter in splitters if len(best.names) == 1 else ():
            if count_known(splitter.split(best.names[0])[0], chosen) > 1:
                raise ReeltrainError(f"{file}, line {best.line}: the header {_ONE_CELL.format(splitter.separator)}.")
        raise missing_column(file, best.line, "path", best.names, chosen)
    while head and head[0][0] <= best.line:
        head.popleft()
    return best.splitter, best.names


def _cells_of(line: str, splitter: _Splitter) -> list[str]:
    """Splits a line, without the empty cells that spreadsheets pad it with."""
    cells = splitter.split(line[:_HEADER_CHARACTERS])[0]
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _without_header(
    head: deque[tuple[int, str]], number: int, readings: list[tuple[_Splitter, list[str]]], file: str, notes: list[str]
) -> tuple[_Splitter, tuple[str, ...]]:
    while head[0][0] < number:
        head.popleft()
    for splitter, cells in readings:
        if len(cells) == 2 and names_media(cells[0]) and not names_media(cells[1]):
            notes.append(f"{file} has no header row, so its two columns were read as path and caption.")
            return splitter, ("path", "caption")
    line = head[0][1]
    if names_media(line) and not any(names_media(cell) for _, cells in readings for cell in cells[:-1]):
        return _Splitter("\0"), ("path",)
    raise ReeltrainError(
        f"{file}, line {number}: there is no header row, so the columns are unknown. "
        "Add a first line that names them, such as: path,caption"
    )
