"""Turns a catalog's rows into a `Part` without making each item: rows that are alike are judged once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from reeltrain.core.files import digest_of
from reeltrain.data.clips import Item
from reeltrain.data.items import ItemMaker
from reeltrain.data.media.sound import damaged_at
from reeltrain.data.media.source import Box, MediaInfo, Source
from reeltrain.data.records import Record, Skip, Unusable
from reeltrain.data.scan import Media
from reeltrain.data.shards.catalog import Catalog, lengths
from reeltrain.data.shards.index import AUDIBLE, CROP, DAMAGED
from reeltrain.data.sound import is_heard
from reeltrain.data.table import Part, Text

_MOST_LISTED_SKIPS = 5000
_MOST_REMEMBERED = 200_000
_TIMING = ("frames", "fps", "start", "end", "has_caption", "has_label", "sound")
_SIZE = ("width", "height", *CROP)
_ANY = Source("")


@dataclass
class IndexedRows:
    catalog: Catalog
    maker: ItemMaker
    hears: bool
    """Whether the run trains on sound."""
    ends: np.ndarray = field(init=False)
    identity: str | None = field(init=False)

    def __post_init__(self) -> None:
        self.ends, part = self.catalog.ends, self.maker.dataset
        keys = part.model_dump(include={"trigger", "prior", "repeats", "video_repeats", "frames", "resolution"})
        self.identity = digest_of([index.content for index in self.catalog.indexes], sorted(keys.items()))

    def item(self, row: int, tile: int) -> Item:
        record, media, sound = self.catalog.row(row)
        item = self.maker.items_of(record, {record.source: media})[tile]
        is_audible = self.hears and item.length > 1 and not isinstance(sound, str) and sound.is_audible
        return replace(item, has_sound=True, tracks=sound.tracks) if is_audible else item  # type: ignore[union-attr]

    def texts(self, column: Text, rows: np.ndarray) -> Iterator[str | None]:
        return self.catalog.texts(column, rows)


def _by_distinct(columns: Sequence[np.ndarray], judge: Callable[..., Any], known: dict[Any, Any]) -> np.ndarray:
    """Returns `judge(*cells)` of each row, and calls it only for cells that are not `known` yet."""
    import pyarrow

    codes = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        if len((own := pyarrow.array(column).dictionary_encode()).dictionary) > 1:
            joined = pyarrow.array(codes * len(own.dictionary) + own.indices.to_numpy())
            codes = joined.dictionary_encode().indices.to_numpy().astype(np.int64)
    firsts = np.unique(codes, return_index=True)[1]
    distinct = zip(*(column[firsts].tolist() for column in columns), strict=True)
    return np.array([known[key] if key in known else known.setdefault(key, judge(*key)) for key in distinct])[codes]


class _Judge:
    """Asks the `ItemMaker` and the `ClipSampler` about stand-ins for rows."""

    def __init__(self, source: IndexedRows) -> None:
        self._maker, self._hears, self._sampler = source.maker, source.hears, source.maker.clip_sampler
        self._usable: Item | None = None
        config = self._sampler.config
        self.needs_size = bool(config.max_clip_pixels)
        varies = config.random_aspect or any(
            isinstance(each, dict) for each in (config.resolutions, config.image_resolution)
        )
        skips_some = config.short_clips == "skip" and 0 < config.skip_share < 1
        self.needs_digest = skips_some or bool(self.needs_size and varies and config.window == "auto")
        """Whether a clip's own draws decide how many items it gives."""

    def timing(self, *cells: Any) -> tuple[int, int, int, int]:
        """Returns a row's number of items, their repeats and frames, and whether they have sound and it is heard."""
        frames, fps, start, end, has_caption, has_label, sound, width, height, *crop, digest = cells
        box, label = Box(*crop) if crop[2] else None, "0" if has_label else None
        record = Record(_ANY, ("a",) * has_caption, label, start, end or None, crop=box)
        media = Media(MediaInfo(width or 64, height or 64, frames, fps or None), digest or "", 0)
        try:
            items = self._maker.items_of(record, {_ANY: media})
        except Unusable:
            return 0, 0, 0, 0
        item = self._usable = items[0]
        has_sound = self._hears and item.length > 1 and sound == AUDIBLE
        if self._hears and item.length > 1 and sound == DAMAGED:
            return 0, 0, 0, 0
        heard = has_sound and is_heard(self._sampler, replace(item, has_sound=True), self._sampler.clip(item, 0))
        return len(items), item.repeats, self._sampler.shape(item, 0).frames, has_sound + heard

    def size(self, width: int, height: int, is_still: bool) -> tuple[int, int]:
        assert self._usable
        item = replace(self._usable, record=Record(_ANY), digest="", info=MediaInfo(width, height, 2 - is_still, None))
        return self._sampler.shape(item, 0)[1:]


def part_of(source: IndexedRows) -> Part:
    """Returns the items, and adds the first of the skipped rows to the catalog's listing."""
    catalog, judge = source.catalog, _Judge(source)
    timings, sizes, kinds = dict[Any, Any](), dict[Any, Any](), dict[Any, int]()
    empty = np.zeros(0, np.uint32)
    columns, unusable, unusable_count = ([empty], [empty], [empty]), list[int](), 0
    for rows, cells in catalog.batches([*_TIMING, *_SIZE, *["digest"] * judge.needs_digest]):
        if len(timings) > _MOST_REMEMBERED:
            timings.clear()
        matters = judge.needs_size | (cells["crop_width"] > 0)
        key = [*(cells[name] for name in _TIMING), *(cells[name] * matters for name in _SIZE)]
        timing = _by_distinct([*key, cells.get("digest", 0 * rows)], judge.timing, timings)
        is_usable = timing[:, 0] > 0
        unusable += rows[~is_usable][: _MOST_LISTED_SKIPS - len(unusable)].tolist()
        unusable_count += int((~is_usable).sum())
        if not is_usable.any():
            continue
        rows, (counts, *facts) = rows[is_usable], timing[is_usable].T
        sides = [np.where(cells[f"crop_{side}"], cells[f"crop_{side}"], cells[side])[is_usable] for side in _SIZE[:2]]
        is_still = (lengths(cells) == 1)[is_usable]
        size = _by_distinct([*sides, is_still], judge.size, sizes).T
        kind = _by_distinct([is_still, *facts, *size, cells["fps"][is_usable] > 0], lambda *_: len(kinds), kinds)
        tiles = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        for column, values in zip(columns, (rows.repeat(counts), tiles, kind.repeat(counts)), strict=True):
            column.append(values.astype(np.uint32))
    is_still, repeats = (np.array([key[at] for key in kinds], kind) for at, kind in enumerate((bool, np.int64)))
    catalog.listing.skipped += [_skip(source, row) for row in unusable]
    if unusable_count > len(unusable):
        path = source.maker.dataset.path
        catalog.listing.notes.append(
            f"{unusable_count:,} clips of {path} are skipped, and {len(unusable):,} are listed."
        )
    places, tiles, kind = map(np.concatenate, columns)
    return Part(source, places, tiles, kind, repeats, is_still)


def _skip(source: IndexedRows, row: int) -> Skip:
    record, media, sound = source.catalog.row(row)
    try:
        source.maker.items_of(record, {record.source: media})
    except Unusable as reason:
        return Skip(str(record.source), str(reason))
    return Skip(str(record.source), sound if isinstance(sound, str) else damaged_at(sound.damage[0]))
