"""Reads a manifest's rows into records. A bad row is skipped, and cannot shift captions."""

import os
import re
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import lru_cache
from typing import Any

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.core.textfile import open_text, unreadable
from reeltrain.data.manifests.columns import (
    CROP_ROLES,
    EXTRA_ROLES,
    PAIRED_ROLES,
    Columns,
    declared_info,
    locates_media,
    match_columns,
    missing_column,
    read_crop,
    read_extras,
    why_left_out,
)
from reeltrain.data.manifests.delimited import delimited_rows
from reeltrain.data.manifests.json_rows import json_rows
from reeltrain.data.manifests.rows import (
    Locator,
    Options,
    Row,
    RowError,
    as_captions,
    as_frame,
    as_text,
    is_spreadsheet_error,
    suffix_of,
)
from reeltrain.data.media.source import MEDIA_SUFFIXES, Source
from reeltrain.data.records import Listing, Record, Skip
from reeltrain.data.skips import RESTORE_ROW


def parquet_rows(file: str, options: Options) -> Generator[Row, None, None]:
    import pyarrow
    import pyarrow.parquet

    chosen = options.columns

    try:
        with pyarrow.parquet.ParquetFile(file) as table:
            names = tuple(table.schema_arrow.names)
            columns = match_columns(names, chosen)
            if not locates_media(columns):
                raise missing_column(file, 1, "path", names, chosen)
            # Only columns with a role are read: the others may hold embeddings.
            used = {names[position] for positions in columns.positions.values() for position in positions}
            number = 0
            for batch in table.iter_batches(batch_size=4096, columns=None if options.other_columns else sorted(used)):
                read, absent = batch.to_pydict(), [None] * batch.num_rows
                for values in zip(*(read.get(name, absent) for name in names), strict=True):
                    number += 1
                    yield number, names, values, None
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise ReeltrainError(
            f"{file} is not a readable Parquet file: {first_line(error)}. Download or export it again."
        ) from error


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
        return "parquet", parquet_rows(file, options)
    with open_text(file, options.encoding) as stream:
        is_json = suffix_of(file) in _JSON_SUFFIXES or _JSON_START.match(stream.read(4096)) is not None
    return "json" if is_json else "table", _text_rows(file, is_json, options, notes)


def _text_rows(file: str, is_json: bool, options: Options, notes: list[str]) -> Generator[Row, None, None]:
    with open_text(file, options.encoding) as stream:
        if is_json:
            yield from json_rows(stream, file, options.columns)
        else:
            yield from delimited_rows(stream, file, options.columns, notes, options.reader_version)


_UCF_NAME = re.compile(r"[/\\]v_([^_/\\]+)_g\d+_c\d+")
_NOT_A_CLASS = re.compile(r"train(ing)?|val(id|idation)?|test(ing)?|videos?|images?|clips?|stills?", re.IGNORECASE)


def ucf_label(path: str) -> str | None:
    """Returns the class in a UCF-101 name, such as v_Archery_g01_c01."""
    match = _UCF_NAME.search(path)
    return match[1] if match else None


def folder_label(record: Record, top: str) -> str | None:
    """Returns the name of the clip's folder, unless that is `top`."""
    if record.source.member is not None:
        return os.path.basename(os.path.dirname(record.source.member)) or None
    folder = os.path.dirname(record.source.path)
    return os.path.basename(folder) if len(folder) > len(top) else None


def look_like_classes(labels: set[str | None]) -> bool:
    return sum(label is not None and not _NOT_A_CLASS.fullmatch(label) for label in labels) > 1


def read_manifest(file: str, options: Options) -> Listing:
    notes: list[str] = []
    layout, rows = open_rows(file, options, notes)
    listing = Listing(layout, notes=notes)
    locator = Locator(options.root or os.path.dirname(file))
    # Rows of JSON may each have other keys.
    seen: dict[tuple[str, ...], Columns] = {}
    first_line = 0
    not_paths: dict[str, int] = {}
    errors: list[tuple[int, str]] = []
    with closing(rows):
        for count, (line, names, values, fault) in enumerate(rows, 1):
            first_line = first_line or line
            columns = seen.get(names) or seen.setdefault(names, match_columns(names, options.columns))
            cells = _filled_cells(columns, values)
            for role in PAIRED_ROLES:
                if role in cells and type(cells[role]) is not str:
                    not_paths.setdefault(role, line)
            source = None
            try:
                source = _source(cells, locator, fault)
                if fault:
                    raise RowError(fault)
                captions = _captions(columns, values, file, line)
                if options.reader_version > 1 and len(captions) == 1 and is_spreadsheet_error(captions[0]):
                    errors.append((line, captions[0]))
                    captions = ()
                record = _record(source, cells, captions, locator)
                listing.records.append(_with_others(record, columns, values) if options.other_columns else record)
            except RowError as error:
                row = f" (row {count})" if layout == "json" and line < count else ""
                where = str(source) if source else f"{file}:{line}"
                listing.skipped.append(Skip(where, f"{os.path.basename(file)}, line {line}{row}: {error}."))
    listing.notes += _review_columns([columns for columns in seen.values() if columns.names], file, first_line, options)
    listing.notes += [
        f"{file}, line {line}: the {role} is not a path, and is not used. Give the path of an image or a video."
        for role, line in not_paths.items()
    ]
    listing.notes += [
        f"{file}, line {line}: {text} is a spreadsheet's error, and no caption ({len(errors):,} such in all). It took "
        "text that begins with =, +, - or @ for a formula. Type the caption again, with an apostrophe in front."
        for line, text in errors[:1]
    ]
    if list(seen) == [("path",)]:
        listing.layout = "list"
        listing.records = [Record(record.source, label=ucf_label(str(record.source))) for record in listing.records]
    return listing


def _filled_cells(columns: Columns, values: Sequence[Any]) -> dict[str, Any]:
    """Maps each role to its best filled column's value."""
    return {
        role: value
        for role, position in columns.worst_first
        if (value := values[position]) is not None and (type(value) is not str or value.strip())
    }


def _source(cells: dict[str, Any], locator: Locator, fault: str | None) -> Source:
    written = cells.get("path")
    if type(written) is str:
        source = locator.source(written)
        return source if suffix_of(written) in MEDIA_SUFFIXES else locator.completed(source)
    if isinstance(written, dict):  # Hugging Face's Video and Image features
        if written.get("bytes") is not None:
            raise RowError("the media is stored inside the manifest. Export it to files, and list their paths")
        written = written.get("path")
    if written is None and "shots" in cells and not fault:
        shots = (read_extras({"shots": cells["shots"]}, locator) or {}).get("shots")
        written = shots[0].get("path") if shots else None
    if not (text := as_text(written, "path")):
        raise RowError(fault or "the row names no file. Fill in its path, or remove the row")
    return locator.source(text)


def _captions(columns: Columns, values: Sequence[Any], file: str, line: int) -> tuple[str, ...]:
    captions: tuple[str, ...] = ()
    for position in columns.positions.get("caption", ()):
        found = as_captions(values[position])
        if captions and found and found != captions:
            raise ReeltrainError(
                f"{file}, line {line}: the columns {' and '.join(map(repr, columns.named('caption')))} could each "
                "be the caption, and they differ. Set data.columns.caption to one of them, or rename the other."
            )
        captions = captions or found
    return captions


def _record(source: Source, cells: dict[str, Any], captions: tuple[str, ...], locator: Locator) -> Record:
    start = (as_frame(cells["start_frame"], "start_frame") or 0) if "start_frame" in cells else 0
    end = as_frame(cells["end_frame"], "end_frame") if "end_frame" in cells else None
    if end is not None and end <= start:
        raise RowError(f"end_frame {end} is not after start_frame {start}. Give the frame after the last one to use")
    if "left_out" in cells and (reason := why_left_out(cells["left_out"])):
        subject = f"frames {start} to {end} are" if end and end > 1 else "it is"
        raise RowError(f"{subject} left out: {reason.rstrip('.')}. {RESTORE_ROW}")
    declared = declared_info(cells, source) if "width" in cells or "resolution" in cells else None
    # Such a count is the window's length and not the file's.
    if declared and (end or start + 1) > declared.frames:
        declared = None
    label = (as_text(cells["label"], "label") or None) if "label" in cells else None
    extras = None if cells.keys().isdisjoint(EXTRA_ROLES) else read_extras(cells, locator)
    crop = None if cells.keys().isdisjoint(CROP_ROLES) else read_crop(cells)
    return Record(source, captions, label, start, end, declared, extras, crop)


def record_of_row(
    source: Source, captions: tuple[str, ...], row: dict[str, Any], locator: Locator, options: Options
) -> Record:
    """Returns the record of a clip whose file and captions are known, and whose other cells are in `row`."""
    columns, values = _matched(tuple(row), tuple(options.columns.items())), list(row.values())
    record = _record(source, _filled_cells(columns, values), captions, locator)
    return _with_others(record, columns, values) if options.other_columns else record


@lru_cache(maxsize=64)
def _matched(names: tuple[str, ...], chosen: tuple[tuple[str, str], ...]) -> Columns:
    return match_columns(names, dict(chosen))


def _with_others(record: Record, columns: Columns, values: Sequence[Any]) -> Record:
    own = {*columns.positions.get("path", ()), *columns.positions.get("caption", ())}
    cells = enumerate(zip(columns.names, values, strict=False))
    return replace(record, columns={name: value for place, (name, value) in cells if place not in own})


def _review_columns(seen: list[Columns], file: str, line: int, options: Options) -> list[str]:
    """Refuses missing columns, and returns notes on surprising choices."""
    if not seen:
        return []
    names = list(dict.fromkeys(name for columns in seen for name in columns.names))
    columns = match_columns(names, options.columns)
    for role in [*options.columns, *([] if locates_media(columns) else ["path"])]:
        if role not in columns.positions:
            raise missing_column(file, line, role, names, options.columns)
    notes = []
    if len(paths := columns.named("path")) > 1:
        notes.append(
            f"{file}: each row's media is the first that it fills of {', '.join(map(repr, paths))}. "
            "Set data.columns.path to choose."
        )
    if len(names) > 1 and columns.positions.keys().isdisjoint(("caption", "label", "shots")):
        notes.append(
            f"{file} has no caption column among {', '.join(map(repr, names[:20]))}. "
            "If one holds captions, set data.columns.caption to its name."
        )
    return notes
