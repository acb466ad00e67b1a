"""A file of prompts: lines of text, or a table whose columns are the keywords of `sample`."""

import difflib
import logging
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.textfile import open_text
from reeltrain.data.manifests.columns import match_columns, plain_name, read_extras
from reeltrain.data.manifests.delimited import rows_under_header
from reeltrain.data.manifests.json_rows import JsonCursor
from reeltrain.data.manifests.manifest import MANIFEST_SUFFIXES
from reeltrain.data.manifests.rows import (
    Locator,
    RowError,
    as_list,
    as_structure,
    as_text,
    checked_caption,
    numbered_lines,
)
from reeltrain.data.media.source import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from reeltrain.recipe.parsing import parse_yaml_file

logger = logging.getLogger(__name__)

MOST_VIDEOS = 100_000

_SPELLINGS = {
    "prompt": "prompts caption captions cap text prompt_en",
    "negative_prompt": "negative neg_prompt",
    "label": "class class_name class_label",
    "image": "first_frame first_image input_image image_path",
    "last_image": "last_frame end_image",
    "video": "video_path",
    "mask": "mask_path",
    "control": "control_path control_video",
    "references": "reference reference_image reference_images ref_images",
    "shots": "",
    "seed": "",
    "steps": "num_inference_steps",
    "guidance": "guidance_scale cfg cfg_scale",
    "reference_guidance": "",
    "frames": "num_frames",
    "height": "",
    "width": "",
    "fps": "",
    "lora_strength": "",
}
_KEYS = {name: key for key, others in _SPELLINGS.items() for name in (key, *others.split())}
_BARE = "(bare text)"
_FILES = ("image", "last_image", "video", "mask", "control")
_CLIP_COLUMNS = {"path", "file", "file_name", "filename", "file_path", "media_path", "chosen"}
_ENDINGS = "|".join(map(re.escape, sorted(IMAGE_SUFFIXES | VIDEO_SUFFIXES | MANIFEST_SUFFIXES)))
_NAMES_A_FILE = re.compile(rf'({_ENDINGS})([\s,;|"]|$)', re.IGNORECASE)
_PEEKED_ROWS = 20
_ABOUT_THE_CLIP = {"image", "video", "mask", "frames", "height", "width", "fps"}

# What musubi-tuner and sd-scripts write after a prompt.
_OPTIONS = {"w": "width", "h": "height", "f": "frames", "d": "seed", "s": "steps", "l": "guidance"}
_OPTIONS |= {"n": "negative_prompt", "i": "image", "cn": "control"}
_REFUSED_OPTIONS = {"fs": "Give sampling.shift=NUMBER in the command", "g": "Write classifier-free guidance as --l"}
_OPTION = re.compile(rf"\s--({'|'.join([*_OPTIONS, *_REFUSED_OPTIONS])})(?=\s|$)")


class Entry(NamedTuple):
    where: str
    """The file and line, as a prefix for messages."""
    keywords: dict[str, Any]


def holds_prompts(file: Path, encoding: str | None = None) -> bool:
    """Tells a file of prompts from a manifest of clips, by its first rows, since any one may lack a cell."""
    suffix = file.suffix.lower()
    if not (file.is_file() and (suffix == ".txt" or suffix in _READERS)):
        return False
    rows: list[dict[str, Any]] = []
    try:
        for _, row in islice(_READERS.get(suffix, _lines)(file, encoding), _PEEKED_ROWS):
            rows += [] if isinstance(row, RowError) else [row if isinstance(row, dict) else {_BARE: row}]
    except ReeltrainError:  # the reader that is chosen says what is wrong
        if not rows:
            return suffix not in (".csv", ".tsv")  # only manifests can lack a header
    names = list(dict.fromkeys(name for row in rows for name in row))
    if any(_KEYS.get(plain_name(name)) != "image" for name in match_columns(names, {}).named("path")):
        return False
    if texts := [str(row[_BARE]) for row in rows if _BARE in row]:
        return 2 * sum(bool(_NAMES_A_FILE.search(text)) for text in texts) < len(texts)
    return not rows or any(_KEYS.get(plain_name(name)) in ("prompt", "label") for name in names)


def read_prompts(
    file: Path, *, lines_are: str = "prompt", inpaints: bool = False, encoding: str | None = None
) -> list[Entry]:
    """Reads the entries. Bare text is the keyword `lines_are`, and paths are relative to the file."""
    if not file.is_file():
        raise ReeltrainError(f"--prompts: {file} is not a file. Name a text file with a prompt on each line.")
    suffix = file.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".parquet", ".toml", ".docx", ".rtf"):
        raise ReeltrainError(f"--prompts cannot read {file}. Save it as .txt, .csv, .jsonl or .yaml.")
    entries: list[Entry] = []
    is_text = suffix not in _READERS
    locator, unused = Locator(str(file.absolute().parent)), dict[str, None]()
    for place, row in _READERS.get(suffix, _lines)(file, encoding):
        where = f"{file}, {place}: "
        if len(entries) == MOST_VIDEOS:
            raise ReeltrainError(f"{file} has over {MOST_VIDEOS:,} prompts, the most for one call. Split it.")
        try:
            if isinstance(row, RowError):
                raise row
            cells = row if isinstance(row, dict) else {_BARE: row}
            cells = {lines_are if name == _BARE else name: value for name, value in cells.items() if value is not None}
            columns = _columns(cells, inpaints)
            unused |= dict.fromkeys(name for name in cells if name not in columns.values())
            if not columns.keys() & {"prompt", "label", "shots", *_FILES, "references", "seed"}:
                found = ", ".join(f"{name!r:.40}" for name in cells) or "none"
                raise RowError(f"there is no prompt among its values ({found}). Give it a `prompt` or a `label`")
            entries.append(
                Entry(where, {key: _value(key, cells[name], locator, is_text) for key, name in columns.items()})
            )
        except RowError as error:
            raise ReeltrainError(f"{where}{error}.") from None
    if not entries:
        raise ReeltrainError(f"{file} has no prompts. Write one on each line.")
    if unused:
        logger.warning("These columns of %s are not used: %.300s.", file, ", ".join(unused))
    return entries


def _columns(cells: Mapping[str, Any], inpaints: bool) -> dict[str, str]:
    """Maps each keyword to its column."""
    columns: dict[str, str] = {}
    for name, value in cells.items():
        if (key := _KEYS.get(plain_name(name))) is None:
            if near := difflib.get_close_matches(plain_name(name), _SPELLINGS, n=1, cutoff=0.75):
                raise RowError(f"{name!r:.40} is not a known column. Call it {near[0]}, or something quite different")
        else:
            if key in columns and cells[columns[key]] != value:
                raise RowError(f"{columns[key]!r} and {name!r} could each be the {key}, and they differ. Keep one")
            columns[key] = name
    # A dataset's manifest gives its captions. Its sizes are those of the footage, not what a model should make.
    if not _CLIP_COLUMNS.isdisjoint(map(plain_name, cells)) or ("video" in columns and not inpaints):
        return {key: name for key, name in columns.items() if key not in _ABOUT_THE_CLIP}
    return columns


def _value(key: str, value: Any, locator: Locator, is_line: bool) -> Any:
    if key in ("prompt", "negative_prompt"):  # the first of several captions, but a line of text is one prompt
        text = next(filter(None, (as_text(each, key) for each in ([value] if is_line else as_list(value)))), "")
        return checked_caption(text.replace("\xa0", " "))
    if key == "references":
        identities = (read_extras({key: value}, locator) or {}).get(key, [])
        is_flat = not any(isinstance(entry, list) for entry in (value if isinstance(value, list) else ()))
        return identities[0] if len(identities) == 1 and is_flat else identities
    if key == "shots" or (key == "guidance" and str(value).lstrip().startswith("[")):
        return as_structure(value, key)
    if not (text := as_text(value, key)):
        return None
    if key in _FILES:
        return locator.path(text)
    return checked_caption(text) if key == "label" else _number(key, text)


def _number(key: str, text: str) -> int | float:
    is_count = key in ("seed", "steps", "frames", "height", "width")
    if whole := re.fullmatch(r"\+?(\d{1,30})(?:[.,]0{1,2})?", text):
        return int(whole[1])
    if not is_count and re.fullmatch(r"[+-]?(?:\d*\.\d+(?:[eE][+-]?0?\d)?|\d+(?:,\d{1,2})?)", text):
        return float(text.replace(",", "."))
    raise RowError(f"the {key} is {text!r:.40}. Write it as {'plain digits' if is_count else 'a number, such as 4.5'}")


_Rows = Iterator[tuple[str, Any]]
"""Pairs of a row's location and its text, cells or error."""


def _lines(file: Path, encoding: str | None) -> _Rows:
    with open_text(file, encoding) as stream:
        for number, line in numbered_lines(stream, str(file)):
            if not line.strip() or re.match(r"\s*#+(\s|$)", line):
                continue
            text, *options = _OPTION.split(line)
            names, values = options[::2], options[1::2]
            row: dict[str, str] | RowError
            if refused := next((name for name in names if name in _REFUSED_OPTIONS), None):
                row = RowError(f"--{refused} has no meaning here. {_REFUSED_OPTIONS[refused]}, and remove it")
            elif len(set(names)) < len(names):
                row = RowError("an option is given twice. Keep one")
            else:
                row = {_BARE: text} | {_OPTIONS[name]: value for name, value in zip(names, values, strict=True)}
            yield f"line {number}", row


def _table(file: Path, encoding: str | None) -> _Rows:
    with open_text(file, encoding) as stream:
        rows = rows_under_header(stream, str(file), lambda names: sum(plain_name(name) in _KEYS for name in names))
        if rows is None:
            raise ReeltrainError(
                f"{file} has no header row. Add a first line that names the columns, such as prompt,seed. "
                "For a prompt on each line, end the file's name in .txt."
            )
        for number, names, values, fault in rows:
            cells: dict[str, str] = {}
            for name, value in zip(names, values, strict=False):
                if value.strip() and cells.setdefault(name.strip() or "(unnamed)", value) != value:
                    fault = fault or f"two columns are called {name!r}, and they differ. Keep one"
            yield f"line {number}", RowError(fault) if fault else cells


def _json(file: Path, encoding: str | None) -> _Rows:
    """Reads concatenated JSON values, each a row or a list of rows."""
    with open_text(file, encoding) as stream:
        cursor = JsonCursor(stream, str(file))
        while cursor.peek():
            if not cursor.take("["):
                line, value = cursor.line, cursor.value()
                yield from _listed(value) or [(f"line {line}", value)]
            else:
                while not cursor.take("]"):
                    yield f"line {cursor.line}", cursor.value()
                    if not cursor.take(",") and cursor.peek() != "]":
                        raise cursor.error("a comma or the closing ] is missing. Add it")
            cursor.take(",")


def _yaml(file: Path, encoding: str | None) -> _Rows:
    if (rows := _listed(parse_yaml_file(file))) is None:
        raise ReeltrainError(f"{file} is not a list. Write each prompt as `- a cat` or `- {{prompt: a cat, seed: 1}}`.")
    yield from rows


def _listed(value: Any) -> list[tuple[str, Any]] | None:
    """The rows of a list, which may stand alone under a name such as `prompts`."""
    if isinstance(value, dict) and len(value) == 1 and not value.keys() & {"shots", "references", "cap", "captions"}:
        [value] = value.values()
    return [(f"entry {number}", row) for number, row in enumerate(value, 1)] if isinstance(value, list) else None


_READERS = {".csv": _table, ".tsv": _table, ".yaml": _yaml, ".yml": _yaml}
_READERS |= dict.fromkeys((".json", ".jsonl", ".ndjson"), _json)
