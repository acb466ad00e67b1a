"""Makes the index of each shard once, shared between the ranks, unless one is cached or stored beside it."""

import logging
import os
import posixpath
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from reeltrain.core.errors import ReeltrainError, first_line, is_url
from reeltrain.core.files import atomic_file, digest_of
from reeltrain.core.progress import count_of, progress
from reeltrain.core.threads import prefetch
from reeltrain.data import remote
from reeltrain.data.manifests.columns import match_columns
from reeltrain.data.manifests.loose_files import add_tar
from reeltrain.data.manifests.manifest import record_of_row
from reeltrain.data.manifests.rows import Locator, Options, RowError, suffix_of
from reeltrain.data.manifests.sidecars import attach_masks, row_captions
from reeltrain.data.media import content, read
from reeltrain.data.media.sound import Soundscape, inspect_sound
from reeltrain.data.media.source import MEDIA_SUFFIXES, MediaError, Source, Span
from reeltrain.data.records import Listing, Record, Skip
from reeltrain.data.remote import Stored
from reeltrain.data.scan import Media
from reeltrain.data.shards.finding import media_column
from reeltrain.data.shards.index import SUFFIX, VERSION, Index, Row, open_index, reading_of, write_index
from reeltrain.parallel.world import World

logger = logging.getLogger(__name__)

_MOST_WORKERS = 16


@dataclass(frozen=True)
class Indexer:
    folder: Path
    """Where indexes are cached."""
    options: Options
    trust_manifest: bool

    def index_all(self, shards: list[Stored], world: World) -> list[Index]:
        """Every rank calls this, and gets every index."""
        if len(set(world.gather(digest_of([(os.path.basename(each.path), each.size) for each in shards])))) > 1:
            raise ReeltrainError("The ranks see different shards. Give every machine the same files at data.path.")
        found: dict[Stored, Index | str] = {}

        def look_for(some: list[Stored]) -> None:
            some = [shard for shard in some if not isinstance(found.get(shard), Index)]
            found.update(zip(some, remote.concurrently(self.stored, some), strict=True))

        def index_own() -> None:
            look_for(own := shards[world.rank :: world.size])
            for reason, count in Counter(each for each in found.values() if isinstance(each, str) and each).items():
                logger.warning("The stored index of %s is not used: %s.", count_of(count, "shard"), reason)
            if missing := [shard for shard in own if isinstance(found[shard], str)]:
                logger.info(
                    "Reading %s whole, to make the index.",
                    count_of(len(missing), "shard"),
                )
            with progress("Indexing", len(missing)) as advance:
                for shard in missing:
                    found[shard] = self.build(shard, world.ranks_on_host)
                    advance()

        world.together(index_own)
        if world.size > 1:
            world.together(lambda: look_for(shards[world.local_rank :: world.ranks_on_host]))  # once for each machine
            world.together(lambda: look_for(shards))
            self._exchange(shards, found, world)
        return [index for shard in shards if isinstance(index := found[shard], Index)]

    def _exchange(self, shards: list[Stored], found: dict[Stored, Index | str], world: World) -> None:
        """Sends the new indexes to the machines that do not share a cache with the rank that made them."""
        for number in world.any([isinstance(found[shard], str) for shard in shards]).nonzero()[0].tolist():
            shard, maker = shards[number], number % world.size
            own = found[shard]
            data = world.bytes_from(maker, own.file.read_bytes() if isinstance(own, Index) else b"")
            if isinstance(own, str):
                found[shard] = self._kept(shard, data, is_vetted=True)
        world.together(lambda: _require_all(found))

    def _cached(self, shard: Stored) -> Path:
        return self.folder / (digest_of(*shard, reading_of(self.options), self.trust_manifest, VERSION) + SUFFIX)

    def _open(self, file: Path, shard: Stored, data: bytes | None = None, *, is_vetted: bool = False) -> Index | str:
        return open_index(file, shard, self.options, data, may_trust=self.trust_manifest, is_vetted=is_vetted)

    def _kept(self, shard: Stored, data: bytes, *, is_vetted: bool = False) -> Index | str:
        if isinstance(index := self._open(self._cached(shard), shard, data, is_vetted=is_vetted), Index):
            with atomic_file(index.file) as unfinished:
                unfinished.write_bytes(data)
        return index

    def stored(self, shard: Stored) -> Index | str:
        """Returns the index from the cache or from beside the shard. Otherwise, why that one is unfit, or ""."""
        if (file := self._cached(shard)).exists() and isinstance(own := self._open(file, shard, is_vetted=True), Index):
            return own
        if not is_url(beside := shard.path + SUFFIX):
            return self._open(Path(beside), shard) if os.path.isfile(beside) else ""
        return "" if (data := remote.read_small(beside)) is None else self._kept(shard, data)

    def build(self, shard: Stored, ranks_on_host: int = 1) -> Index:
        """Reads the whole shard once, and decodes each clip to measure it."""
        workers = max(min((os.cpu_count() or 1) // ranks_on_host, _MOST_WORKERS), 1)
        with self._on_disk(shard) as local:
            listing, options = Listing(""), replace(self.options, other_columns=True)
            try:
                (_add_parquet if suffix_of(shard.path) == ".parquet" else _add_members)(listing, local, options)
            except MediaError as error:
                if isinstance(error.__cause__, OSError) and error.__cause__.errno:
                    raise  # the disk's fault, and not the shard's
                listing = Listing("", skipped=[Skip(local, error.reason)])
            rows = list(prefetch(self._measured, listing.records, workers))
            content.forget_archive(local)
        write_index(
            self._cached(shard),
            [row for row in rows if isinstance(row, Row)],
            shard,
            self.options,
            local=local,
            is_trusted=self.trust_manifest and any(record.declared for record in listing.records),
            skipped=listing.skipped + [row for row in rows if isinstance(row, Skip)],
            notes=listing.notes,
        )
        index = self._open(self._cached(shard), shard)
        assert isinstance(index, Index), index
        return index

    @contextmanager
    def _on_disk(self, shard: Stored) -> Iterator[str]:
        if not is_url(shard.path):
            yield shard.path
            if remote.stat(shard.path) != shard:
                raise remote.changed(shard)
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            remote.download(shard, copy := Path(folder, f"shard{suffix_of(shard.path)}").absolute())
            yield str(copy)

    def _measured(self, record: Record) -> Row | Skip:
        source, sound = record.source, Soundscape()
        try:
            info = record.declared if self.trust_manifest and record.declared else read.probe(source)
            digest = source.span.digest if source.span else read.content_digest(source)
        except MediaError as error:
            return Skip(str(source), error.reason)
        if source.span is None and (extent := content.member_extent(source)):
            record = replace(record, source=replace(source, span=Span(*extent, digest)))
        try:
            return Row(record, Media(info, digest, 0), inspect_sound(source, info) if info.frames > 1 else sound)
        except MediaError as error:
            return Row(record, Media(info, digest, 0), error.reason)


def _require_all(found: dict[Stored, Index | str]) -> None:
    for shard, index in found.items():
        if isinstance(index, str):
            raise ReeltrainError(
                f"Another rank's index of {shard.path} is unusable: {index}. Install one release on all"
            )


def _add_members(listing: Listing, archive: str, options: Options) -> None:
    add_tar(listing, archive, options)
    attach_masks(listing, {})


def _add_parquet(listing: Listing, file: str, options: Options) -> None:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(file) as table, open(file, "rb") as raw:
            if (column := media_column(table, options)) is None:
                raise MediaError(Source(file), "No column holds videos or images. Set data.columns.path to it.")
            leaves = [table.schema.column(place).path for place in range(table.metadata.num_columns)]
            leaf, first = next(place for place, path in enumerate(leaves) if path in (column, f"{column}.bytes")), 0
            for group in range(table.num_row_groups):
                chunk = table.metadata.row_group(group).column(leaf)
                start = raw.seek(chunk.dictionary_page_offset or chunk.data_page_offset)
                stored, at = raw.read(chunk.total_compressed_size), 0
                for number, cells in enumerate(rows := table.read_row_group(group).to_pylist()):
                    name, data = _named(cells.pop(column), column, first + number)
                    # Bytes that lie in the file as they are can be read by range, without the rest of their group.
                    found, digest = stored.find(data, at), xxhash.xxh3_128_hexdigest(data)
                    at = found + len(data) if found >= 0 else len(stored)
                    span = Span(start + found, len(data), digest) if found >= 0 else None
                    source = Source(file, name, span or Span(number, len(data), digest, (column, group)))
                    _add_row(listing, source, cells, options)
                first += len(rows)
    except (pyarrow.ArrowException, UnicodeDecodeError, OSError) as error:
        reason = f"It is not a readable Parquet file ({first_line(error)}). Download or export it again."
        raise MediaError(Source(file), reason) from error


def _named(value: Any, column: str, number: int) -> tuple[str, bytes]:
    path, data = (value.get("path"), value.get("bytes")) if isinstance(value, dict) else (None, value)
    name = posixpath.basename(str(path or "").replace("\\", "/"))
    ending = f".{column}" * (f".{column}" in MEDIA_SUFFIXES)
    return f"{number}-{name}" if name else f"{number}{ending}", data or b""


def _add_row(listing: Listing, source: Source, cells: dict[str, Any], options: Options) -> None:
    cells = {name: value for name, value in cells.items() if not _has_bytes(value)}
    try:
        if not (source.span and source.span.size):
            raise RowError("Its row holds no media. Export the dataset again, with the bytes embedded")
        if "caption" in options.columns and not match_columns(list(cells), options.columns).named("caption"):
            raise ReeltrainError(
                f"data.columns.caption is {options.columns['caption']!r}, but the shards' columns are "
                f"{', '.join(cells)}. Set it to one of them."
            )
        locator = Locator(os.path.dirname(source.path))
        listing.records.append(record_of_row(source, row_captions(cells, options), cells, locator, options))
    except RowError as error:
        listing.skipped.append(Skip(str(source), f"{error}."))


def _has_bytes(value: Any) -> bool:
    return isinstance(value, bytes) or (isinstance(value, dict) and isinstance(value.get("bytes"), bytes))
