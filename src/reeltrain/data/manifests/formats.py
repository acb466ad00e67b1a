"""Telling a manifest's format from its content, since some trainers allow any extension."""

import re
from collections.abc import Generator

from reeltrain.data.manifests.delimited import delimited_rows
from reeltrain.data.manifests.json_rows import json_rows
from reeltrain.data.manifests.options import Options
from reeltrain.data.manifests.parquet_rows import parquet_rows
from reeltrain.data.manifests.paths import suffix_of
from reeltrain.data.manifests.rows import Row
from reeltrain.errors import ReeltrainError
from reeltrain.textfile import open_text, unreadable

_JSON_SUFFIXES = frozenset({".json", ".jsonl", ".ndjson"})
MANIFEST_SUFFIXES = _JSON_SUFFIXES | {".csv", ".tsv", ".parquet"}
# More than a bracket, with which a title or a file name may begin too.
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[\[{"\]])')
_REMEDIES = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV UTF-8",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"version https://git-lfs": "a Git LFS pointer, not the file itself. Run git lfs pull",
}


def open_rows(file: str, options: Options, notes: list[str]) -> tuple[str, Generator[Row, None, None]]:
    """The name of the file's format, and its rows."""
    try:
        with open(file, "rb") as raw:
            start = raw.read(32)
    except OSError as error:
        raise unreadable(file, error) from error
    for signature, remedy in _REMEDIES.items():
        if start.startswith(signature):
            raise ReeltrainError(f"{file} is {remedy}.")
    if start.startswith(b"PAR1") or suffix_of(file) == ".parquet":
        return "parquet", parquet_rows(file, options.columns)
    with open_text(file, options.encoding) as stream:
        is_json = suffix_of(file) in _JSON_SUFFIXES or _JSON_START.match(stream.read(4096)) is not None
    return "json" if is_json else "table", _text_rows(file, is_json, options, notes)


def _text_rows(file: str, is_json: bool, options: Options, notes: list[str]) -> Generator[Row, None, None]:
    with open_text(file, options.encoding) as stream:
        if is_json:
            yield from json_rows(stream, file, options.columns)
        else:
            yield from delimited_rows(stream, file, options.columns, notes)
