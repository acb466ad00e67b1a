"""Chooses the rows of a dataset that `data.filter` and `data.limit` keep."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from reeltrain.core import rng
from reeltrain.core.errors import ReeltrainError
from reeltrain.data.config import DatasetConfig
from reeltrain.data.filter import MEASURED, Filter, cell_text, flat_cells
from reeltrain.data.manifests.columns import match_columns
from reeltrain.data.media.source import Source
from reeltrain.data.records import Listing, Record
from reeltrain.data.scan import Finding, Media


class Selectable(Protocol):
    def __len__(self) -> int: ...

    def keep(self, marks: np.ndarray) -> None: ...


def apply_limit(datasets: Sequence[Selectable], limit: int | None, seed: int) -> list[str]:
    sizes = list(map(len, datasets))
    if limit is None or sum(sizes) <= limit:
        return []
    kept = rng.generator(seed, "limit").permutation(sum(sizes)) < limit
    for dataset, marks in zip(datasets, np.split(kept, np.cumsum(sizes)[:-1]), strict=True):
        dataset.keep(marks)
    return [f"data.limit keeps {limit:,} of {sum(sizes):,} records."]


def keep_filtered(rows: Selectable, marks: np.ndarray, part: DatasetConfig, condition: Filter) -> str:
    """Keeps the marked rows, and returns the note that says so."""
    misspelt = "".join(
        f" Cells of {name} such as {cell!r:.40} are not read as numbers. Write them as 1234.5."
        for name, cell in condition.misspelt.items()
    )
    if not marks.any():
        raise ReeltrainError(
            f"data.filter keeps none of the {len(marks):,} rows of {part.path}. A row fails {part.filter} also where a "
            "cell is empty, or is not a number and is compared with one." + (misspelt or " Loosen it.")
        )
    rows.keep(marks)
    return f"data.filter keeps {marks.sum():,} of {len(marks):,} rows of {part.path}.{misspelt}"


def built_in_name(name: str, part: DatasetConfig) -> str:
    """A manifest's own name for its caption or path, such as `text`, stands for that column."""
    roles = match_columns([name], {str(role): own for role, own in part.columns.items()}).positions
    return next((role for role in ("caption", "path") if role in roles), name)


def filter_listing(
    listing: Listing,
    part: DatasetConfig,
    scan: Callable[[list[Record]], Mapping[Source, Finding]],
    *,
    keeps_columns: bool,
) -> None:
    """Applies `data.filter`. Files are scanned only for a measured column that their rows lack."""
    import pyarrow

    condition, records = Filter(part.filter or ""), listing.records
    known: dict[str, None] = {}
    rows = []
    for record in records:
        known |= dict.fromkeys(cells := flat_cells(record.columns))
        rows.append([cells.get(name) for name in condition.names])
    names = [name if name in known else built_in_name(name, part) for name in condition.names]
    condition.require(
        [*known, *(own for own, name in zip(condition.names, names, strict=True) if name != own)], part.path
    )
    measured = [place for place, name in enumerate(names) if name in MEASURED]
    found = scan([record for record, row in zip(records, rows, strict=True) if any(row[at] is None for at in measured)])

    def column(name: str) -> object:
        at = condition.names.index(name)
        pairs = zip(records, rows, strict=True)
        return pyarrow.array(
            [row[at] or _built_in(names[at], own, found.get(own.source)) for own, row in pairs], "string"
        )

    # A file that cannot be measured stays, so that it is reported as skipped.
    unreadable = np.array([isinstance(found.get(record.source), str) for record in records], bool)
    listing.notes.append(keep_filtered(listing, condition.keeps(column, len(records)) | unreadable, part, condition))
    if not keeps_columns:
        listing.records = [replace(record, columns=None) for record in listing.records]


def _built_in(name: str, record: Record, found: Finding | None) -> str | None:
    if name not in MEASURED or not isinstance(found, Media):
        texts = {"caption": "\n".join(record.captions), "label": record.label, "path": str(record.source)}
        return cell_text(texts.get(name))
    info, size = found.info, record.crop or found.info
    frames = min(record.end_frame or info.frames, info.frames) - record.start_frame
    return cell_text(
        dict(zip(MEASURED, (size.width, size.height, frames, info.fps, info.fps and frames / info.fps), strict=True))[
            name
        ]
    )
