"""A shard's index: a Parquet file with a row for each clip, which says where its bytes are and what they hold."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.core.files import atomic_file, digest_of, require_version
from reeltrain.data.filter import flat_cells
from reeltrain.data.manifests.rows import Options
from reeltrain.data.media.read import DECODER_VERSION
from reeltrain.data.media.sound import Soundscape
from reeltrain.data.media.source import Box, MediaInfo, Source, Span
from reeltrain.data.records import Record, Skip
from reeltrain.data.remote import Stored
from reeltrain.data.scan import Media

VERSION = 1
SUFFIX = ".index"
CELL = "cell:"
"""Marks the columns that hold the clips' own cells, as text, for `data.filter`."""
SILENT, AUDIBLE, DAMAGED = range(3)
CROP = ("crop_left", "crop_top", "crop_width", "crop_height")
_KEY = b"reeltrain"
_SHARD, _FOLDER = "<shard>", "<folder>"  # an index holds no path, so that it can be copied with its shard
_MOST_CELLS = 256
_TYPES = {
    **dict.fromkeys(("member", "digest", "label", "column", "soundscape", "extras", "cells"), "string"),
    **dict.fromkeys(("offset", "size", "group", "width", "height", "frames", "start", "end", "sound", *CROP), "int64"),
    **dict.fromkeys(("constant_rate", "has_caption", "has_label"), "bool"),
    "fps": "float64",
}
_LISTS = ("captions", "notes")
COLUMNS = (*_TYPES, *_LISTS)


class Row(NamedTuple):
    record: Record
    media: Media
    sound: Soundscape | str = Soundscape()
    """Text says why the sound is unreadable."""


class Index(NamedTuple):
    """An index on disk, and its header."""

    shard: Stored
    file: Path
    rows: int
    content: str
    """Hash of the clips and their cells, wherever they lie in the shard."""
    cells: list[str]
    extras: list[str]
    """The columns for conditionings, such as `mask`, that some clip fills."""
    has_captions: bool
    is_nested: bool
    """Whether members lie in folders, which may be classes."""
    skipped: list[Skip]
    notes: list[str]

    def read(self, columns: Sequence[str]) -> Any:
        import pyarrow.parquet

        try:
            with pyarrow.parquet.ParquetFile(self.file) as table:
                return table.read(columns, use_threads=False)
        except (pyarrow.ArrowException, OSError) as error:
            raise ReeltrainError(
                f"{self.file}, the index of {self.shard.path}, cannot be read: {first_line(error)}. Delete it, and "
                "run the command again."
            ) from error

    def row(self, cells: Mapping[str, Any]) -> Row:
        cell = (cells["column"], cells["group"]) if cells["column"] else None
        span = Span(cells["offset"], cells["size"], cells["digest"], cell) if cells["size"] else None
        extras = cells["extras"] and json.loads(_placed(cells["extras"], json.dumps(self.shard.path)[1:-1]))
        record = Record(
            Source(self.shard.path, cells["member"], span),
            tuple(cells["captions"]),
            cells["label"],
            cells["start"],
            cells["end"] or None,
            extras=extras,
            crop=Box(*(cells[name] for name in CROP)) if cells["crop_width"] else None,
            columns=json.loads(cells["cells"]) if cells.get("cells") else None,
        )
        facts = (cells[name] for name in ("width", "height", "frames"))
        info = MediaInfo(*facts, cells["fps"] or None, cells["constant_rate"], tuple(cells["notes"]))  # type: ignore[call-arg]
        sound = json.loads(cells["soundscape"]) if cells["soundscape"] else Soundscape()
        if isinstance(sound, list):
            sound = Soundscape(sound[0], tuple(map(tuple, sound[1])), tuple(sound[2]))
        return Row(record, Media(info, cells["digest"], hash(span.signature) if span else 0), sound)


def reading_of(options: Options) -> list[Any]:
    """The settings that decide what an index holds."""
    return [dict(sorted(options.columns.items())), options.encoding, options.reader_version, DECODER_VERSION]


def _portable(text: str, path: str) -> str:
    return text.replace(path, _SHARD).replace(os.path.dirname(path) + os.sep, _FOLDER + os.sep)


def _placed(text: str, path: str) -> str:
    return text.replace(_SHARD, path).replace(_FOLDER, os.path.dirname(path))


def _cells_of(row: Row, local: str) -> dict[str, Any]:
    (record, (info, digest, _), sound), span = row, row.record.source.span
    column, group = (span and span.cell) or (None, 0)
    return {
        "member": record.source.member,
        "offset": span.offset if span else 0,
        "size": span.size if span else 0,
        "column": column,
        "group": group,
        "digest": digest,
        **{name: getattr(info, name) for name in ("width", "height", "frames", "constant_rate", "notes")},
        "fps": info.fps or 0.0,
        "captions": record.captions,
        "has_caption": bool(record.captions),
        "label": record.label,
        "has_label": record.label is not None,
        "start": record.start_frame,
        "end": record.end_frame or 0,
        **dict(zip(CROP, record.crop or (0, 0, 0, 0), strict=True)),
        "sound": DAMAGED if isinstance(sound, str) or sound.damage else AUDIBLE if sound.is_audible else SILENT,
        "soundscape": None if sound == Soundscape() else json.dumps(sound),
        "extras": record.extras and _portable(json.dumps(record.extras, default=str), json.dumps(local)[1:-1]),
        "cells": json.dumps(record.columns, default=str) if record.columns else None,
    }


def write_index(
    file: Path,
    rows: Sequence[Row],
    shard: Stored,
    options: Options,
    *,
    local: str | None = None,
    is_trusted: bool = False,
    skipped: Iterable[Skip] = (),
    notes: Iterable[str] = (),
) -> None:
    """`local` is the copy of the shard that was read. `is_trusted` says that sizes and lengths were not measured."""
    import pyarrow
    import pyarrow.parquet

    local = local or shard.path
    table, own = [_cells_of(row, local) for row in rows], [flat_cells(row.record.columns) for row in rows]
    names = list(dict.fromkeys(name for cells in own for name in cells))[:_MOST_CELLS]
    types = _TYPES | dict.fromkeys(_LISTS, pyarrow.list_(pyarrow.string()))
    columns = {name: pyarrow.array([cells[name] for cells in table], kind) for name, kind in types.items()}
    columns |= {CELL + name: pyarrow.array([cells.get(name) for cells in own], "string") for name in names}
    placement = ("offset", "size", "column", "group", "notes")
    header = {
        "version": VERSION,
        "size": shard.size,
        "place": digest_of(shard.path),
        "pin": shard.pin,
        "reading": reading_of(options),
        "is_trusted": is_trusted,
        "content": digest_of([[value for name, value in cells.items() if name not in placement] for cells in table]),
        "cells": names,
        "extras": sorted({role for row in rows for role in row.record.extras or ()}),
        "has_captions": any(row.record.captions or row.record.label for row in rows),
        "is_nested": any("/" in cells["member"] for cells in table),
        "skipped": [[_portable(skip.path, local), _portable(skip.reason, local)] for skip in skipped],
        "notes": [_portable(note, local) for note in notes],
    }
    with atomic_file(file) as unfinished:
        whole = pyarrow.table(columns, metadata={_KEY: json.dumps(header)})
        pyarrow.parquet.write_table(whole, unfinished, compression="zstd", write_statistics=False)


def open_index(
    file: Path, shard: Stored, options: Options, data: bytes | None, *, may_trust: bool, is_vetted: bool
) -> Index | str:
    """Returns the index, or why it is not that of this shard as it is now. `data` is the file's content, if at hand."""
    import pyarrow.parquet

    try:
        facts = pyarrow.parquet.read_metadata(file if data is None else pyarrow.BufferReader(data))
        header = json.loads(facts.metadata[_KEY])
        require_version(Path(os.path.basename(shard.path) + SUFFIX), header["version"], VERSION)
        # A copy has another ETag or date. Its clips' digests then show whether it is the same, as they are read.
        is_replaced = not is_vetted and header["place"] == digest_of(shard.path) and header["pin"] != shard.pin
        if is_replaced or header["size"] != shard.size:
            return "its shard has changed since"
        if header["reading"] != reading_of(options):
            return "it was made with other data.columns or data.encoding, or by another release"
        if header["is_trusted"] and not may_trust:
            return "it was made with data.trust_manifest=true"
        if not {*COLUMNS, *(CELL + name for name in header["cells"])} <= {*facts.schema.to_arrow_schema().names}:
            return "it lacks columns"
        return Index(
            shard,
            file,
            facts.num_rows,
            *(header[name] for name in ("content", "cells", "extras", "has_captions", "is_nested")),
            skipped=[Skip(*(_placed(text, shard.path) for text in skip)) for skip in header["skipped"]],  # type: ignore[misc]
            notes=[_placed(note, shard.path) for note in header["notes"]],
        )
    except (pyarrow.ArrowException, OSError, LookupError, TypeError, ValueError):
        return "it is damaged, or is another program's"
