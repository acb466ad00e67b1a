"""Reads one dataset of a recipe into its records, or into a catalog of its shards."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from reeltrain.conditioning.config import ConditioningConfig
from reeltrain.core.errors import ReeltrainError, is_url
from reeltrain.data import remote
from reeltrain.data.cache.folder import CacheFolder, Memo
from reeltrain.data.config import DataConfig, DatasetConfig
from reeltrain.data.manifests.detect import require_records
from reeltrain.data.manifests.elsewhere import read_anywhere
from reeltrain.data.manifests.loose_files import label_by_folder
from reeltrain.data.manifests.rows import Options
from reeltrain.data.media.source import Source
from reeltrain.data.paired import REJECTED, ROLES, folders
from reeltrain.data.records import Listing
from reeltrain.data.scan import Finding, dataset_memo, scan
from reeltrain.data.selection import filter_listing
from reeltrain.data.shards.catalog import Catalog
from reeltrain.data.shards.finding import Shards, location, look_at, options_of
from reeltrain.data.shards.index import SUFFIX, Index
from reeltrain.data.shards.indexing import Indexer
from reeltrain.parallel.world import World

COLUMNS = "columns"
"""Among the `paired_roles`, it keeps the manifest's other columns."""


@dataclass
class Found:
    """A dataset's rows: the `listing`'s records, or those of its `catalog`."""

    listing: Listing
    catalog: Catalog | None = None
    findings: dict[Source, Finding] = field(default_factory=dict)
    """What the indexes say of the records' files."""
    is_sharded: bool = False

    @property
    def rows(self) -> Listing | Catalog:
        return self.listing if self.catalog is None else self.catalog


def scan_memo(cache: CacheFolder, dataset: DatasetConfig) -> Memo:
    return dataset_memo(cache, dataset.require_path())


def index_shards(
    shards: Shards, part: DatasetConfig, options: Options, cache: CacheFolder, world: World
) -> list[Index]:
    try:
        return Indexer(cache.base / "indexes", options, part.trust_manifest).index_all(shards.files, world)
    except OSError as error:
        raise cache.unwritable(error) from error


def store_indexes(part: DatasetConfig, config: DataConfig, cache: CacheFolder, world: World) -> list[Index]:
    """Indexes the shards, and puts each index beside its shard, unless that one is there already."""
    if remote.is_web(str(part.path)) or str(part.path).startswith("hf://"):
        raise ReeltrainError(f"{part.path} cannot be written to. Index a copy, and upload the {SUFFIX} files with it.")
    options = options_of(part, config.reader_version)
    if (shards := look_at(part, options)[1]) is None:
        raise ReeltrainError(f"{part.path} is not read as shards, and needs no index. Name .tar or .parquet shards.")
    indexes = index_shards(shards, part, options, cache, world)

    def store(index: Index) -> None:
        try:
            if remote.read_small(beside := index.shard.path + SUFFIX) != index.file.read_bytes():
                remote.write_file(index.file, beside)
        except OSError as error:
            raise ReeltrainError(f"Cannot write {beside}: {error.strerror}. Check the folder's permissions.") from error

    world.together(lambda: remote.concurrently(store, indexes[world.rank :: world.size]))
    return indexes


def read_part(
    part: DatasetConfig,
    config: DataConfig,
    conditioning: ConditioningConfig,
    roles: Collection[str],
    cache: CacheFolder,
    world: World,
) -> Found:
    """Every rank calls this. `data.filter` is applied."""
    path = location(part.require_path())
    options = options_of(part, config.reader_version, other_columns=COLUMNS in roles or bool(part.filter))
    files, shards = look_at(part, options)
    is_plain = not (is_url(path) or remote.is_pattern(path))
    if shards and is_plain and shards.listing.layout == "tar" and config.shuffle_shards is None:
        shards = None  # as runs read it before there were indexes
    if shards:
        indexes = index_shards(shards, part, options, cache, world)
        catalog = Catalog(indexes, shards.listing, window=config.shuffle_shards or 1, with_cells=COLUMNS in roles)
        require_records(path, catalog.listing, len(catalog))
        if part.filter:
            catalog.filter(part)
        if config.shuffle_shards and not _needs_records(catalog, part, conditioning, roles):
            return Found(catalog.listing, catalog, is_sharded=True)
        found = _as_records(catalog, part, options)
    else:
        found = Found(read_anywhere(path, files, options, cache.base / "copies"))
    _leave_out_paired(found.listing, part, conditioning)
    if part.filter and not shards:
        measure = partial(scan, memo=scan_memo(cache, part), trust_manifest=part.trust_manifest, world=world)
        filter_listing(found.listing, part, measure, keeps_columns=COLUMNS in roles)
    return found


def _needs_records(
    catalog: Catalog, part: DatasetConfig, conditioning: ConditioningConfig, roles: Collection[str]
) -> bool:
    """Whether an item depends on other files than its clip, which the index does not describe."""
    extras = {role for index in catalog.indexes for role in index.extras} | set(folders(part))
    by_folder = part.layout == "classes" or (part.layout == "auto" and catalog.may_be_classes)
    references = conditioning.references
    has_references = references and (references.folder or references.required or extras - {*ROLES, "shots"})
    return bool(
        REJECTED in roles
        or by_folder
        or has_references
        or extras & set(roles)
        or (conditioning.shots and "shots" in extras)
    )


def _as_records(catalog: Catalog, part: DatasetConfig, options: Options) -> Found:
    found = Found(catalog.listing, is_sharded=True)
    for record, media, _ in catalog.rows():
        found.listing.records.append(record)
        found.findings[record.source] = media
    if catalog.indexes[0].shard.path != location(part.require_path()):
        label_by_folder(found.listing, part.folder, options, has_frames=False)
    return found


def _leave_out_paired(listing: Listing, part: DatasetConfig, conditioning: ConditioningConfig) -> None:
    """Masks and references among the clips are not clips."""
    others = list(folders(part).values())
    if conditioning.references and (folder := conditioning.references.folder):
        if not folder.is_dir():
            raise ReeltrainError(f"conditioning.references.folder: {folder} is not a folder. Name one that is.")
        others.append(folder)
    for folder in others:
        if not Path(part.require_path()).is_relative_to(folder):
            inside = os.path.join(folder, "")
            listing.records = [record for record in listing.records if not record.source.path.startswith(inside)]
            listing.skipped = [skip for skip in listing.skipped if not skip.path.startswith(inside)]
