"""What all manifest formats share: rows, cell parsing, paths and size limits."""

import ast
import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TextIO, TypeAlias

from reeltrain.core.errors import ReeltrainError, is_url
from reeltrain.core.textfile import require_encoding
from reeltrain.data.media.source import MEDIA_SUFFIXES, Source

Row: TypeAlias = tuple[int, tuple[str, ...], Sequence[Any], str | None]
"""(line, column names, values, fault or None). A plain tuple, since a manifest may have millions."""


class RowError(Exception):
    """A fault that skips one row. The message gives the cause and the remedy."""


class NumberText(str):
    """A JSON number as it was typed, so that the caption 1e5 does not become 100000.0."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Options:
    root: str | None
    layout: str
    columns: Mapping[str, str]
    encoding: str | None
    other_columns: bool = False
    """Whether records keep the cells that reeltrain itself does not read. A million rows of them take gigabytes."""
    reader_version: int = 2
    """1 takes no columns from a clip's own `.json` file, and takes a caption as it stands, as stored runs did."""

    def __post_init__(self) -> None:
        if self.encoding is not None:
            require_encoding(self.encoding)

    def bases(self, file: str) -> list[str]:
        """Returns the folders to try for a path in `file`. Other trainers use the working directory."""
        return [base for base in (self.root, os.path.dirname(file), os.getcwd()) if base]


PREPARED_STATE = ".prepare"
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
    number = 0
    while line := stream.readline(MAX_ROW_CHARACTERS + 2):
        number += 1
        line = line.removesuffix("\n")
        if len(line) > MAX_ROW_CHARACTERS:
            raise row_too_long(file, number)
        # Files joined end to end carry a byte-order mark at each seam.
        yield number, line.removeprefix("\ufeff")


_DRIVE = re.compile(r"[a-zA-Z]:/")
# Nearly every path in a large manifest is like this, and needs no repair.
_PLAIN_RELATIVE = re.compile(r"(?:\w[\w.-]{0,200}+/){0,16}+\w[\w.-]{0,200}+")
_INSIDE_TAR = re.compile(r"\.t(?:ar(?:\.gz|\.bz2|\.xz)?|gz)(?=[/\\])", re.IGNORECASE)


def suffix_of(name: str) -> str:
    """Returns the lower-case suffix with its dot, or ""."""
    dot = name.rfind(".")
    return name[dot:].lower() if dot >= 0 else ""


def names_media(text: str) -> bool:
    return suffix_of(text.strip().strip("\"'")) in MEDIA_SUFFIXES


class Locator:
    """Makes a manifest's paths absolute without touching the files that they name."""

    def __init__(self, base: str) -> None:
        self._prefix = os.path.join(base, "")
        self._is_folder: dict[str, bool] = {}
        self._by_stem: dict[str, dict[str, list[str]]] = {}

    def path(self, written: str) -> str:
        if _PLAIN_RELATIVE.fullmatch(written):
            return self._prefix + written.replace("/", os.sep)
        text = written.strip().replace("\\", "/")
        if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
            text = text[1:-1]
        if len(text) > MAX_PATH_CHARACTERS:
            raise RowError(f"the path is longer than the limit of {MAX_PATH_CHARACTERS} characters. Check the columns")
        if "\0" in text or "\n" in text:
            raise RowError(f"the path {text[:80]!r} holds a control character. Correct the path")
        if ":" in text:
            if is_url(text) and text.split("/")[:3] == self._prefix.split("/")[:3]:
                return text  # made from a relative path, of a dataset in the same store
            if is_url(text):
                raise RowError(f"{text} is a URL. Download the file and give its path")
            if _DRIVE.match(text):
                if os.name != "nt":
                    raise RowError(
                        f"{written} is on a Windows drive. Write it relative to the manifest, or to data.root"
                    )
                return os.path.normpath(text)
        if text.startswith("~/"):
            return os.path.normpath(os.path.expanduser(text))
        return os.path.abspath(text) if text.startswith("/") else os.path.normpath(self._prefix + text)

    def source(self, written: str) -> Source:
        path = self.path(written)
        if ".t" not in path and ".T" not in path:
            return Source(path)
        for match in _INSIDE_TAR.finditer(path):
            archive = path[: match.end()]
            # An unpacked archive often keeps its name.
            if archive not in self._is_folder:
                self._is_folder[archive] = os.path.isdir(archive)
            if not self._is_folder[archive]:
                return Source(archive, path[match.end() + 1 :].replace("\\", "/"))
        return Source(path)

    def completed(self, source: Source) -> Source:
        """Adds the suffix to a path that lacks it, as in kohya's metadata."""
        folder, stem = os.path.split(source.path)
        if folder not in self._by_stem:
            self._by_stem[folder] = _media_by_stem(folder)
        names = self._by_stem[folder].get(stem, [stem])
        if len(names) > 1:
            raise RowError(f"{stem} could be {' or '.join(sorted(names))}. Write the name with its ending")
        return Source(os.path.join(folder, names[0]), source.member)


def _media_by_stem(folder: str) -> dict[str, list[str]]:
    try:
        names = set(os.listdir(folder))
    except (OSError, ValueError):
        return {}  # the scan reports the files that are said to lie there
    found: dict[str, list[str]] = {}
    for name in names:
        stem, dot, ending = name.rpartition(".")
        if dot + ending.lower() in MEDIA_SUFFIXES and stem not in names:
            found.setdefault(stem, []).append(name)
    return found


def find_path(written: str, bases: list[str]) -> str:
    """Resolves a path against the first of `bases` under which it exists."""
    candidates = list(dict.fromkeys(Locator(base).path(written) for base in bases))
    for candidate in candidates:
        if os.path.exists(candidate):
            return candidate
    raise RowError(f"there is no {' and no '.join(candidates)}. Correct the path, or set data.root")


_NO_NUMBER = frozenset({"", "-", "na", "n/a", "#n/a", "nan", "none", "null"})
_QUOTED = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
_LIST_OF_TEXTS = re.compile(rf"\[\s*(?:{_QUOTED}(?:\s*,\s*{_QUOTED})*+\s*)?\]")
_WHOLE = re.compile(r"\+?(\d{1,15})(?:[.,]0{1,2}|[.,]0{4,})?")
_GROUPED = re.compile(r"\d{1,3}(?:[\s',.]\d{3}){1,4}")
_THOUSAND_OR_DECIMAL = re.compile(r"\d{1,3}[.,]000")
_DECIMAL = re.compile(r"(\d{1,15}(?:\.\d*|,\d+)?(?:[eE][+-]?\d{1,2})?)(?:/([1-9]\d{0,14}))?")


def as_text(value: Any, role: str) -> str:
    """Returns a single value as stripped text, or "" if it is absent."""
    if isinstance(value, str):
        return value.strip()
    if value is None or value != value:
        return ""
    if isinstance(value, (list, dict, bytes)):
        raise RowError(f"the {role} is not text. Write it as a string, or set data.columns to another column")
    return str(value).lower() if isinstance(value, bool) else str(value)


_SPREADSHEET_ERRORS = re.compile(
    r"#(?:NAME|NOM|NOME|NAAM|\xbfNOMBRE|\u0418\u041c\u042f)\?|#(?:VALUE|REF|DIV/0|NUM|NULL|SPILL|CALC|ERROR|WERT|BEZUG)!"
    r"|#N/A|Err:5\d\d"
)


def is_spreadsheet_error(text: str) -> bool:
    """Whether a cell holds what a spreadsheet leaves of text that it took for a formula."""
    return _SPREADSHEET_ERRORS.fullmatch(text) is not None


def as_list(value: Any) -> list[Any]:
    """Returns a cell's values, also from a list that pandas wrote as text."""
    if isinstance(value, str) and "[" in value[:4] and _LIST_OF_TEXTS.fullmatch(value.strip()):
        return as_structure(value.replace("\xa0", " "), "list")
    return value if isinstance(value, list) else [value]


def as_captions(value: Any) -> tuple[str, ...]:
    if type(value) is str and value.isascii() and len(value) <= MAX_CAPTION_CHARACTERS and "[" not in value[:4]:
        text = value.strip()
        return (text,) if text else ()
    # No-break spaces come with text pasted from the web, and a tokenizer may not take them for spaces.
    texts = (as_text(item, "caption").replace("\xa0", " ") for item in as_list(value))
    return tuple(checked_caption(text) for text in texts if text)


def checked_caption(text: str) -> str:
    if len(text) > MAX_CAPTION_CHARACTERS:
        raise RowError(f"the caption is longer than the limit of {MAX_CAPTION_CHARACTERS:,} characters. Shorten it")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RowError("the caption holds half of a \\u escape pair, such as a cut-off emoji. Remove it") from error
    return text


def as_frame(value: Any, role: str) -> int | None:
    text = as_text(value, role)
    if text.lower() in _NO_NUMBER or (role == "end_frame" and text in ("-1", "-1.0")):
        return None
    if whole := _WHOLE.fullmatch(text):
        return int(whole[1])
    if _THOUSAND_OR_DECIMAL.fullmatch(text):
        raise RowError(f"{role} is {text}, which may be a decimal or thousands. Write it as plain digits")
    if _GROUPED.fullmatch(text) and "." not in text:
        return int(re.sub(r"\D", "", text))
    raise RowError(f"{role} is {text[:40]!r}, not a frame number. Write a whole number, counted from 0")


def as_positive(value: Any) -> float | None:
    """Parses a positive number. Anything else gives None, and the file is scanned instead."""
    if isinstance(value, str):
        if len(value) < 16 and value.isdecimal():
            return int(value) or None
        match = _DECIMAL.fullmatch(value.strip())
        return (float(match[1].replace(",", ".")) / int(match[2] or 1) or None) if match else None
    return value if type(value) in (int, float) and 0 < value < 1e15 else None


def as_structure(value: Any, role: str) -> Any:
    """Parses nested lists and objects, also from JSON or Python text in a cell."""
    if isinstance(value, str):
        value = _parse(value.strip(), role) if value.strip() else None
    if is_too_deep(value):
        raise RowError(f"the {role} cell is nested deeper than the limit of {MAX_NESTING} levels. Flatten it")
    return _with_numbers(value)


def _parse(text: str, role: str) -> Any:
    try:
        try:
            return json.loads(text)
        except json.JSONDecodeError:
            # A backslash in a Windows path is an "invalid escape", which Python keeps but warns of.
            with warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise RowError(
            f"the {role} cell is not JSON of at most {MAX_NESTING} levels: {text[:40]!r}. Correct the cell"
        ) from error


def _with_numbers(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_with_numbers(item) for item in value]
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    return float(value) if isinstance(value, NumberText) else value
