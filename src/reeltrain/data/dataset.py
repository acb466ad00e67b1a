"""Loads a recipe's `data` section into the items that are trained, held out and skipped."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

from reeltrain.conditioning.config import ConditioningConfig
from reeltrain.core import rng
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.example import Example
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.data.cache.folder import CacheFolder, Memo
from reeltrain.data.clips import ClipSampler, Item, Size
from reeltrain.data.config import DataConfig, DatasetConfig
from reeltrain.data.examples import cut_example, example_of, reference_views, stills_from_clip
from reeltrain.data.history import History, Places, recognise_moved
from reeltrain.data.items import ItemMaker, unfilled_placeholders
from reeltrain.data.manifests.detect import read_dataset
from reeltrain.data.masks import with_masks_read
from reeltrain.data.paired import ROLES, PairedFiles, folders
from reeltrain.data.prepared import Prepared, group_copies, read_prepared
from reeltrain.data.records import Listing, Skip, Unusable, collector_paused
from reeltrain.data.scan import dataset_memo, recall_failures, scan
from reeltrain.data.skips import skips_in_brief
from reeltrain.data.sound import SOUND, is_heard, listen, sound_notes, with_sound
from reeltrain.parallel.world import ALONE, World

COLUMNS = "columns"
"""Among the `paired_roles`, it keeps the manifest's other columns."""
_LONGEST_EPOCH = 100_000_000  # its shuffled order is held in memory
_CONDITION_COLUMNS = {"references": "references", "facedetect_v1": "references", "shots": "shots"}


@dataclass
class Dataset:
    clip_sampler: ClipSampler
    conditioning: ConditioningConfig
    items: list[Item] = field(default_factory=list)
    held_out: list[Item] = field(default_factory=list)
    pool: list[Item] = field(default_factory=list)
    """The stills for joint training, each listed once per repeat."""
    skipped: list[Skip] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    layouts: list[str] = field(default_factory=list)
    takes_sound: bool = False

    def is_heard(self, item: Item) -> bool:
        return item.has_sound and is_heard(self.clip_sampler, item, self.clip_sampler.clip(item, 0))

    @property
    def epoch_size(self) -> int:
        return sum(item.repeats for item in self.items)

    @property
    def useful_variants(self) -> int:
        if self.conditioning.control_video and not any(item.references for item in self.items):
            return self.clip_sampler.useful_variants
        return max(self.clip_sampler.useful_variants, self.conditioning.useful_variants)

    def example(self, item: Item, variant: int, turn: int = 0) -> Example:
        """Returns a variant of the item. `turn` counts the run's samples, and selects stills from the pool."""
        example = example_of(self.clip_sampler, item, variant)
        if self.takes_sound:
            example = with_sound(example, self.clip_sampler, item, variant)
        size, references, stills = example.shape[1:], self.conditioning.references, self.conditioning.stills
        if references:
            example = replace(example, references=reference_views(item, variant, references.views, size))
        if stills and stills.source == "clip":
            example = replace(example, stills=stills_from_clip(self.clip_sampler, item, variant, stills.count))
        elif stills:
            numbers = range(turn * stills.count, (turn + 1) * stills.count)
            example = replace(example, stills=tuple(self._pooled(number, size) for number in numbers))
        return example

    def every_example(self, variants: int) -> Iterator[Example]:
        """Yields examples that cover every input of a run with this many variants."""
        sizes = set()
        for items, count in ((self.items, variants), (self.held_out, 1)):
            for example in (self.example(item, variant) for item in items for variant in range(count)):
                sizes.add(example.shape[1:])
                yield example
        for size in sorted(sizes):
            for number in range(len(self.pool) * self.clip_sampler.useful_variants):
                yield Example(Shape(1, *size), stills=(self._pooled(number, size),))

    def buckets(self, variants: int) -> Counter[Shape]:
        """Counts the clips of each shape, over all variants."""
        return Counter(self.clip_sampler.shape(item, variant) for item in self.items for variant in range(variants))

    def _pooled(self, number: int, size: Size) -> Example:
        visit, index = divmod(number, len(self.pool))
        still = self.pool[index]
        return cut_example(still, self.clip_sampler.clip(still, visit % self.clip_sampler.useful_variants, size))

    def require_items(self) -> None:
        if not self.items:
            raise ReeltrainError(
                f"data.path: no usable clip in {self.clip_sampler.config.path}, and {len(self.skipped)} skipped."
                f"{skips_in_brief(self.skipped)}\n`reeltrain check` lists every file."
            )


def frames_wanted(*configs: DataConfig) -> str:
    """Serialises the keys that decide which frames are read, for every stage of a run."""
    return "".join(
        config.model_dump_json(include={"frames", "fps", "stride", "speed", "window", "short_clips", "reader_version"})
        + "".join(f"{part.frames} " for part in config.more if part.frames)
        for config in configs
    )


def scan_memo(cache: CacheFolder, dataset: DatasetConfig) -> Memo:
    return dataset_memo(cache, dataset.require_path())


@collector_paused()
def load_dataset(
    config: DataConfig,
    geometry: Geometry,
    conditioning: ConditioningConfig,
    cache: CacheFolder,
    world: World = ALONE,
    paired_roles: Collection[str] = (),
    history: History | None = None,
    cuts: str | None = None,
    left_out: Collection[str] | None = None,
) -> Dataset:
    """Lists, scans and splits the data. `paired_roles` are the kinds of paired file that the run reads.

    In a run with stages, `cuts` is `frames_wanted` of all stages, and `left_out` has the digests of the videos
    that the last stage holds out.
    """
    dataset = Dataset(ClipSampler(config, geometry), conditioning, takes_sound=SOUND in paired_roles)
    places, history = Places(config), history or History()
    listings = [_read(part, config, conditioning, COLUMNS in paired_roles) for part in config.datasets]
    prepared = [read_prepared(part.path) if config.use_prepared else Prepared() for part in config.datasets]
    groups = group_copies(pair for own in prepared for pair in own.copies)
    pairings = [
        PairedFiles(part, paired_roles, _every_clip(listing, own) if config.pair_by_path else None)
        for part, listing, own in zip(config.datasets, listings, prepared, strict=True)
    ]
    if config.limit is not None:
        dataset.notes += _apply_limit(listings, config.limit, config.seed)
    for part, listing, own, pairing in zip(config.datasets, listings, prepared, pairings, strict=True):
        dataset.layouts.append(listing.layout)
        dataset.skipped += listing.skipped
        dataset.notes += listing.notes + _unread_columns(listing, conditioning)
        dataset.notes += unfilled_placeholders(listing.records, config)
        if part.trust_manifest and not any(record.declared for record in listing.records):
            dataset.notes.append(
                f"data.trust_manifest has no effect on {part.path}: no manifest row gives size, length and rate."
            )
        maker = ItemMaker(part, dataset.clip_sampler, conditioning, pairing, own.trigger)
        first = len(dataset.items)
        files, memo = list(maker.files_of(listing.records)), scan_memo(cache, part)
        findings = scan(files, memo, trust_manifest=part.trust_manifest, world=world)
        known = [file for file in files if not history.is_exact or places.of(str(file.source)) in history.left_out]
        recall_failures(known, findings, memo, cuts or frames_wanted(config))
        if part.trust_manifest and history.files:
            recognise_moved(findings, history, places, memo)
        for record in listing.records:
            try:
                items = maker.items_of(record, findings)
                if history.left_out and places.of(str(record.source)) in history.left_out:
                    raise Unusable("this run has skipped it so far. Add data.allow_changes=true to train on it too.")
                dataset.items += items
            except Unusable as reason:
                dataset.skipped.append(Skip(str(record.source), str(reason)))
        if "mask" in paired_roles and config.reader_version > 1:
            dataset.items[first:], empty = with_masks_read(dataset.items[first:], dataset.clip_sampler, memo)
            dataset.skipped += empty
        if dataset.takes_sound and config.audio:
            dataset.items[first:], unreadable = listen(dataset.items[first:], memo, dataset.clip_sampler)
            dataset.skipped += unreadable
        dataset.notes += _prepared_notes(part, own, dataset.items[first:])
        dataset.notes += _paired_notes(part, listing, dataset.items[first:], paired_roles)
    if dataset.takes_sound and config.audio:
        dataset.notes += sound_notes(dataset.clip_sampler, dataset.items)
    if left_out:
        out = {groups.get(digest, digest) for digest in left_out}
        dataset.items = [item for item in dataset.items if groups.get(item.digest, item.digest) not in out]
    dataset.notes += _repeated_frames(dataset.clip_sampler, dataset.items)
    if dataset.epoch_size > _LONGEST_EPOCH:
        raise ReeltrainError(
            f"data.repeats makes an epoch of {dataset.epoch_size:,} samples, and at most {_LONGEST_EPOCH:,} are taken. "
            "Lower it: repeats only weigh datasets against each other, and train.steps sets the length."
        )
    if conditioning.stills and conditioning.stills.source == "pool" and dataset.items:
        _pool_stills(dataset, config.seed)
    for name in () if conditioning.control_video else ("shots", "references"):  # there, references are on by default
        if name in conditioning.active and dataset.items and not any(getattr(item, name) for item in dataset.items):
            dataset.notes.append(f"conditioning.{name} is on, but no item has {name}. Give some, or remove the key.")
    if config.held_out and dataset.items and left_out is None:
        _hold_out(dataset, config, history.held_out, groups)
    return dataset


def _read(dataset: DatasetConfig, config: DataConfig, conditioning: ConditioningConfig, other_columns: bool) -> Listing:
    columns = {str(role): name for role, name in dataset.columns.items()}
    listing = read_dataset(
        dataset.require_path(),
        root=dataset.root,
        layout=dataset.layout,
        columns=columns,
        encoding=dataset.encoding,
        other_columns=other_columns,
        reader_version=config.reader_version,
    )
    others = list(folders(dataset).values())
    if conditioning.references and (folder := conditioning.references.folder):
        if not folder.is_dir():
            raise ReeltrainError(f"conditioning.references.folder: {folder} is not a folder. Name one that is.")
        others.append(folder)
    for folder in others:
        if not dataset.require_path().is_relative_to(folder):  # masks and references among the clips are not clips
            inside = os.path.join(folder, "")
            listing.records = [record for record in listing.records if not record.source.path.startswith(inside)]
            listing.skipped = [skip for skip in listing.skipped if not skip.path.startswith(inside)]
    return listing


def _every_clip(listing: Listing, prepared: Prepared) -> Iterator[str]:
    yield from (str(record.source) for record in listing.records)
    yield from (skip.path for skip in listing.skipped)
    yield from prepared.files


def _prepared_notes(part: DatasetConfig, prepared: Prepared, items: list[Item]) -> list[str]:
    notes = []
    if prepared.trigger and part.trigger not in ("", prepared.trigger):
        notes.append(f"data.trigger={part.trigger} takes the place of {prepared.trigger}, the word of {part.path}.")
    for item in items if prepared.files and not part.trust_manifest else ():
        if prepared.files.get(str(item.record.source), item.digest) != item.digest:
            return [
                *notes,
                f"{item.record.source} holds other footage than when {part.path} was prepared, so its ranges and "
                "captions are wrong. Run `reeltrain prepare` again, which gives each file its own rows.",
            ]
    return notes


def _paired_notes(part: DatasetConfig, listing: Listing, items: list[Item], roles: Collection[str]) -> list[str]:
    notes = []
    for role in ROLES:
        if role not in folders(part) and not any(role in record.extras for record in listing.records if record.extras):
            continue
        if role not in roles:
            why = "data.mask_outside is 1" if role == "mask" else "no conditioning of this recipe reads them"
            notes.append(f"The {role}s of {part.path} are not used: {why}.")
        elif bare := [item for item in items if not any(role in dict(each.paired) for each in item.shots or (item,))]:
            notes.append(
                f"{len(bare):,} of {len(items):,} items of {part.path} have no {role}, and train without one, such as "
                f"{bare[0].record.source.name}."
            )
    return notes


def _repeated_frames(clip_sampler: ClipSampler, items: list[Item]) -> list[str]:
    if (fps := clip_sampler.config.fps) is None:
        return []
    clips = [part for item in items if not item.tile for part in item.shots or (item,) if part.length > 1]
    slow = [clip for clip in clips if (clip.info.fps or fps) < fps and clip_sampler.available(clip) > clip.length]
    if not slow:
        return []
    slowest = min(slow, key=lambda clip: clip.info.fps or fps)
    return [
        f"{len(slow):,} of {len(clips):,} clips repeat frames to reach {fps:g} fps, which teaches stutter. The slowest "
        f"is {slowest.record.source.name}, at {slowest.info.fps:.4g} fps. Remove the slow ones, or lower data.fps."
    ]


def _unread_columns(listing: Listing, conditioning: ConditioningConfig) -> list[str]:
    columns = {column for record in listing.records if record.extras for column in record.extras}
    return [
        f"The manifest's {column} column is not used. Set conditioning.{condition}=true to train with it."
        for column, condition in _CONDITION_COLUMNS.items()
        if column in columns and condition not in conditioning.active
    ]


def _apply_limit(listings: list[Listing], limit: int, seed: int) -> list[str]:
    total = sum(len(listing.records) for listing in listings)
    if total <= limit:
        return []
    kept = iter(rng.generator(seed, "limit").permutation(total) < limit)
    for listing in listings:
        listing.records = [record for record in listing.records if next(kept)]
    return [f"data.limit keeps {limit:,} of {total:,} records."]


def _pool_stills(dataset: Dataset, seed: int) -> None:
    stills = [item for item in dataset.items if item.length == 1 for _ in range(item.repeats)]
    dataset.pool = [stills[index] for index in rng.generator(seed, "pool").permutation(len(stills))]
    dataset.items = [item for item in dataset.items if item.length > 1]
    if not (dataset.pool and dataset.items):
        raise ReeltrainError(
            f"conditioning.stills needs videos and a pool of images, and the data has {len(dataset.items)} and "
            f"{len(stills)}. Add the others with data.more, or set conditioning.stills.source=clip."
        )


def _hold_out(dataset: Dataset, config: DataConfig, earlier: frozenset[str], groups: dict[str, str]) -> None:
    """Splits by content, so that all windows and copies of a video, and files that share a shot, fall on one side.

    A resumed run keeps the `earlier` split and trains on anything new, so that its curve stays comparable.
    """
    videos, members = {item.digest for item in dataset.items if not item.is_prior}, defaultdict(set)
    for digest in videos:
        members[groups.get(digest, digest)].add(digest)
    held = set(earlier & videos)
    if not 0 < len(held) < len(videos):
        if len(members) < 2:
            apart = " that share no shot" * (len(videos) > 1)
            raise ReeltrainError(f"data.held_out needs at least two different videos{apart}. Add more, or set it to 0.")
        order = sorted(members, key=lambda group: rng.uniform(config.seed, group, "split"))
        held, wanted = set(), min(max(round(config.held_out * len(videos)), 1), len(videos) - 1)
        for group in order:
            held |= members[group] if len(held) + len(members[group]) <= wanted else set()
        held = held or min((members[group] for group in order), key=len)
    dataset.held_out = [item for item in dataset.items if item.digest in held and not item.is_prior]
    dataset.items = [item for item in dataset.items if item.digest not in held]
