"""One cell's value as text, captions or a number, whichever file format it came from."""

import ast
import json
import re
import warnings
from typing import Any

from reeltrain.data.manifests.limits import MAX_CAPTION_CHARACTERS, MAX_NESTING, is_too_deep
from reeltrain.data.manifests.rows import NumberText, RowError

_NO_NUMBER = frozenset({"", "-", "na", "n/a", "#n/a", "nan", "none", "null"})
_QUOTED = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
_LIST_OF_TEXTS = re.compile(rf"\[\s*(?:{_QUOTED}(?:\s*,\s*{_QUOTED})*+\s*)?\]")
_WHOLE = re.compile(r"\+?(\d{1,15})(?:[.,]0{1,2}|[.,]0{4,})?")
_GROUPED = re.compile(r"\d{1,3}(?:[\s',.]\d{3}){1,4}")
_THOUSAND_OR_DECIMAL = re.compile(r"\d{1,3}[.,]000")
_DECIMAL = re.compile(r"(\d{1,15}(?:\.\d*|,\d+)?(?:[eE][+-]?\d{1,2})?)(?:/([1-9]\d{0,14}))?")


def as_text(value: Any, role: str) -> str:
    """A single value as it was typed, without surrounding space. Empty for an absent one."""
    if isinstance(value, str):
        return value.strip()
    if value is None or value != value:
        return ""
    if isinstance(value, (list, dict, bytes)):
        raise RowError(f"the {role} is not text. Write it as a string, or set data.columns to another column")
    return str(value).lower() if isinstance(value, bool) else str(value)


def as_list(value: Any) -> list[Any]:
    """A list, a list of quoted texts as pandas writes one into a cell, or else the one value."""
    if isinstance(value, str) and "[" in value[:4] and _LIST_OF_TEXTS.fullmatch(value.strip()):
        return as_structure(value, "list")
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
    """A frame number, or None for an empty cell."""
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
    """A size, rate or length. None for anything else, since these only spare a look at the file itself."""
    if isinstance(value, str):
        if len(value) < 16 and value.isdecimal():
            return int(value) or None
        match = _DECIMAL.fullmatch(value.strip())
        return (float(match[1].replace(",", ".")) / int(match[2] or 1) or None) if match else None
    return value if type(value) in (int, float) and 0 < value < 1e15 else None


def as_structure(value: Any, role: str) -> Any:
    """Lists and objects with real numbers in them, also from a cell that holds them as JSON or as Python prints."""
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
