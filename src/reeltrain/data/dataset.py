"""Loads a recipe's `data` section into the items that are trained, held out and skipped."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from reeltrain.conditioning.config import ConditioningConfig
from reeltrain.core import rng
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.example import Example
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.data.cache.folder import CacheFolder, Memo
from reeltrain.data.clips import ClipSampler, Item, Size
from reeltrain.data.config import DataConfig, DatasetConfig
from reeltrain.data.examples import as_pair, cut_example, example_of, reference_views, stills_from_clip
from reeltrain.data.history import History, Places, recognise_moved
from reeltrain.data.items import ItemMaker, unfilled_placeholders
from reeltrain.data.listing import COLUMNS, Found, read_part, scan_memo
from reeltrain.data.masks import with_masks_read
from reeltrain.data.notes import paired_notes, prepared_notes, repeated_frames, unread_columns
from reeltrain.data.order import ItemOrder, ShardOrder
from reeltrain.data.paired import REJECTED, PairedFiles
from reeltrain.data.prepared import Prepared, group_copies, read_prepared
from reeltrain.data.records import Listing, Skip, Unusable, collector_paused
from reeltrain.data.scan import recall_failures, scan
from reeltrain.data.selection import apply_limit
from reeltrain.data.shards.columns import IndexedRows, part_of
from reeltrain.data.skips import skips_in_brief
from reeltrain.data.sound import SOUND, is_heard, listen, sound_notes, with_sound
from reeltrain.data.table import Items, Part, Pool
from reeltrain.parallel.world import ALONE, World

__all__ = ["COLUMNS", "Dataset", "frames_wanted", "load_dataset", "scan_memo"]

_LONGEST_SHUFFLE = 100_000_000  # it is held in memory


@dataclass
class Dataset:
    clip_sampler: ClipSampler
    conditioning: ConditioningConfig
    items: Items = field(default_factory=Items)
    held_out: Sequence[Item] = field(default_factory=list)
    pool: Pool = field(default_factory=lambda: Pool(Items()))
    skipped: list[Skip] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    layouts: list[str] = field(default_factory=list)
    takes_sound: bool = False
    whole: Items = field(default_factory=Items)
    """The items before `split`, and `groups` what it was told of copies."""
    groups: Mapping[str, str] = field(default_factory=dict)

    def is_heard(self, item: Item) -> bool:
        return item.has_sound and is_heard(self.clip_sampler, item, self.clip_sampler.clip(item, 0))

    @property
    def epoch_size(self) -> int:
        return self.items.epoch_size

    @property
    def sample(self) -> list[Item]:
        """Items that stand for the trained ones, the held-out ones and the pool."""
        return [*self.items.sample, *self.held_out, *self.pool.stills.sample]

    @property
    def labels(self) -> set[str]:
        held_out = (item.record.label for item in self.held_out)
        return set(filter(None, {*self.items.texts("label"), *self.pool.stills.texts("label"), *held_out}))

    @property
    def window(self) -> int | None:
        """How many shards are shuffled together. None if all items are."""
        shards = self.clip_sampler.config.shuffle_shards
        return shards if shards and any(len(part.blocks) > shards for part in self.items.parts) else None

    def order(self, batch_size: int, seed: int, after: int = 0) -> ItemOrder:
        if self.window:
            return ShardOrder(self.items, self.window, batch_size, seed, after)
        return ItemOrder(self.items.by_kind(lambda part: part.repeats), batch_size, seed, after)

    @property
    def useful_variants(self) -> int:
        if self.conditioning.control_video and not any(item.references for item in self.items.sample):
            return self.clip_sampler.useful_variants
        return max(self.clip_sampler.useful_variants, self.conditioning.useful_variants)

    def example(self, item: Item, variant: int, turn: int = 0) -> Example:
        """Returns a variant of the item. `turn` counts the run's samples, and selects stills from the pool."""
        example = example_of(self.clip_sampler, item, variant)
        size, references, stills = example.shape[1:], self.conditioning.references, self.conditioning.stills
        if references:
            example = replace(example, references=reference_views(item, variant, references.views, size))
        if stills and stills.source == "clip":
            example = replace(example, stills=stills_from_clip(self.clip_sampler, item, variant, stills.count))
        elif stills:
            numbers = range(turn * stills.count, (turn + 1) * stills.count)
            example = replace(example, stills=tuple(self._pooled(number, size) for number in numbers))
        example = as_pair(example)
        return with_sound(example, self.clip_sampler, item, variant) if self.takes_sound else example

    def every_example(self, variants: int) -> Iterator[Example]:
        """Yields examples that cover every input of a run with this many variants."""
        sizes = set()
        for items, count in ((self.items, variants), (self.held_out, 1)):
            for example in (self.example(item, variant) for item in items for variant in range(count)):
                sizes.add(example.shape[1:])
                yield example
        for size in sorted(sizes):
            for number in range(len(self.pool) * self.clip_sampler.useful_variants):
                yield self.pool_example(number, size)

    def pool_example(self, number: int, size: Size) -> Example:
        return Example(Shape(1, *size), stills=(self._pooled(number, size),))

    def buckets(self, variants: int) -> Counter[Shape]:
        """Counts the clips of each shape, over all variants. Of large indexed data, random shapes are estimated."""
        counts = Counter[Shape]()
        for item, weight in zip(self.items.sample, self.items.weights, strict=True):
            for variant in range(variants):
                counts[self.clip_sampler.shape(item, variant)] += weight
        return counts

    def _pooled(self, number: int, size: Size) -> Example:
        visit, index = divmod(number, len(self.pool))
        still = self.pool[index]
        return cut_example(still, self.clip_sampler.clip(still, visit % self.clip_sampler.useful_variants, size))

    def split(self, history: History, groups: Mapping[str, str], left_out: Collection[str] | None) -> None:
        """Takes from the items those that are `left_out` or held out, and the pool. `groups` joins copies."""
        config, conditioning = self.clip_sampler.config, self.conditioning
        self.whole, self.groups = self.items, groups
        if left_out:
            out = {groups.get(digest, digest) for digest in left_out}
            self.items = self.items.where(~self.items.holding(out | {own for own in groups if groups[own] in out}))
        self.notes += _of_sample(repeated_frames(self.clip_sampler, self.items.sample), self.items)
        if conditioning.stills and conditioning.stills.source == "pool" and self.items:
            _pool_stills(self, config.seed)
        window, parts = self.window, filter(len, self.items.parts)
        shuffled = max(own.epoch_size * window / max(len(own.blocks), window) for own in parts) if window else 0
        if (shuffled or self.epoch_size) + len(self.pool) > _LONGEST_SHUFFLE:
            raise ReeltrainError(
                f"data.repeats makes an epoch of {self.epoch_size + len(self.pool):,} samples, and at most "
                f"{_LONGEST_SHUFFLE:,} are taken. Lower it: repeats only weigh datasets against each other, and "
                "train.steps sets the length."
            )
        for name in () if conditioning.control_video else ("shots", "references"):  # there, references are the default
            if name in conditioning.active and self.items and not any(getattr(own, name) for own in self.items.sample):
                self.notes.append(f"conditioning.{name} is on, but no item has {name}. Give some, or remove the key.")
        if config.held_out and self.items and left_out is None:
            _hold_out(self, config, history.held_out, groups)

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
    read_prompts: Callable[[DatasetConfig], Found | None] = lambda _: None,
) -> Dataset:
    """Lists, scans and splits the data. `paired_roles` are the kinds of paired file that the run reads.

    In a run with stages, `cuts` is `frames_wanted` of all stages, and `left_out` has the digests of the videos
    that the last stage holds out. `read_prompts` reads a dataset that is a file of prompts.
    """
    dataset = Dataset(ClipSampler(config, geometry), conditioning, takes_sound=SOUND in paired_roles)
    history, hears = history or History(), dataset.takes_sound and config.audio
    everything = [
        read_prompts(part) or read_part(part, config, conditioning, paired_roles, cache, world)
        for part in config.datasets
    ]
    prepared = [read_prepared(part.path) if config.use_prepared else Prepared() for part in config.datasets]
    pairings = [
        PairedFiles(part, paired_roles, _every_clip(found.listing, own) if config.pair_by_path else None)
        for part, found, own in zip(config.datasets, everything, prepared, strict=True)
    ]
    dataset.notes += apply_limit([found.rows for found in everything], config.limit, config.seed)
    for part, found, own, pairing in zip(config.datasets, everything, prepared, pairings, strict=True):
        listing, maker = found.listing, ItemMaker(part, dataset.clip_sampler, conditioning, pairing, own.trigger)
        if found.catalog is None:
            memo, cut = scan_memo(cache, part), cuts or frames_wanted(config)
            made = _listed_part(found, maker, memo, history, cut, paired_roles, world)
        else:
            made = part_of(IndexedRows(found.catalog, maker, hears))
        items = Items([made])
        records = listing.records or [item.record for item in items.sample if not item.tile]
        dataset.items = Items([*dataset.items.parts, made])
        dataset.layouts.append(listing.layout)
        dataset.skipped += listing.skipped
        dataset.notes += listing.notes + unread_columns(records, conditioning)
        dataset.notes += _of_sample(unfilled_placeholders(records, config), items)
        if part.trust_manifest and not found.is_sharded and not any(record.declared for record in records):
            dataset.notes.append(
                f"data.trust_manifest has no effect on {part.path}: no manifest row gives size, length and rate."
            )
        dataset.notes += prepared_notes(part, own, items.sample) + paired_notes(
            part, records, items.sample, paired_roles
        )
    if hears:
        dataset.notes += _of_sample(sound_notes(dataset.clip_sampler, dataset.items.sample), dataset.items)
    dataset.split(history, group_copies(pair for own in prepared for pair in own.copies), left_out)
    return dataset


def _listed_part(
    found: Found, maker: ItemMaker, memo: Memo, history: History, cut: str, roles: Collection[str], world: World
) -> Part:
    """Scans the records and makes their items. What is skipped is added to the listing."""
    listing, part, config = found.listing, maker.dataset, maker.clip_sampler.config
    files, places, items = list(maker.files_of(listing.records)), Places(config), list[Item]()
    unknown = [file for file in files if file.source not in found.findings] if found.findings else files
    findings = scan(unknown, memo, trust_manifest=part.trust_manifest, world=world)
    findings |= found.findings
    known = [file for file in files if not history.is_exact or places.of(str(file.source)) in history.left_out]
    recall_failures(known, findings, memo, cut)
    if part.trust_manifest and history.files:
        recognise_moved(findings, history, places, memo)
    for record in listing.records:
        try:
            own = maker.items_of(record, findings)
            if REJECTED in roles and REJECTED not in dict(own[0].paired):
                raise Unusable("it has no rejected clip. Fill its `rejected` column, or set data.rejected_folder.")
            if history.left_out and places.of(str(record.source)) in history.left_out:
                raise Unusable("this run has skipped it so far. Add data.allow_changes=true to train on it too.")
            items += own
        except Unusable as reason:
            listing.skipped.append(Skip(str(record.source), str(reason)))
    if "mask" in roles and config.reader_version > 1:
        items, empty = with_masks_read(items, maker.clip_sampler, memo)
        listing.skipped += empty
    if SOUND in roles and config.audio:
        items, unreadable = listen(items, memo, maker.clip_sampler)
        listing.skipped += unreadable
    numbers: dict[str, int] = {}
    paths = (item.record.source.path for item in items if found.is_sharded)
    return Part.of(items, [numbers.setdefault(path, len(numbers)) for path in paths])


def _of_sample(notes: list[str], items: Items) -> list[str]:
    return notes if len(items.sample) == len(items) else [f"In a sample of the data, {note}" for note in notes]


def _every_clip(listing: Listing, prepared: Prepared) -> Iterator[str]:
    yield from (str(record.source) for record in listing.records)
    yield from (skip.path for skip in listing.skipped)
    yield from prepared.files


def _pool_stills(dataset: Dataset, seed: int) -> None:
    is_still = dataset.items.by_kind(lambda part: part.is_still)
    dataset.pool, dataset.items = Pool(dataset.items.where(is_still), seed), dataset.items.where(~is_still)
    if not (dataset.pool and dataset.items):
        raise ReeltrainError(
            f"conditioning.stills needs videos and a pool of images, and the data has {len(dataset.items)} and "
            f"{len(dataset.pool)}. Add the others with data.more, or set conditioning.stills.source=clip."
        )


def _hold_out(dataset: Dataset, config: DataConfig, earlier: frozenset[str], groups: Mapping[str, str]) -> None:
    """Splits by content, so that all windows and copies of a video, and files that share a shot, fall on one side.

    A resumed run keeps the `earlier` split and trains on anything new, so that its curve stays comparable.
    """
    items = dataset.items
    learned = np.repeat([not (len(part) and part.item(0).is_prior) for part in items.parts], [*map(len, items.parts)])
    candidates = items.where(learned)
    draws, keys = np.empty(len(candidates)), np.empty(len(candidates), np.int64)
    for place, digest in enumerate(candidates.texts("digest")):
        draws[place], keys[place] = rng.uniform(config.seed, groups.get(digest, digest), "split"), hash(digest)
    videos, order = len(np.unique(keys)), np.unique(draws)
    held = set(earlier.intersection(candidates.texts("digest")) if earlier else ())
    if not 0 < len(held) < videos:
        if len(order) < 2:
            apart = " that share no shot" * (videos > 1)
            raise ReeltrainError(f"data.held_out needs at least two different videos{apart}. Add more, or set it to 0.")
        held, wanted = set(), min(max(round(config.held_out * videos), 1), videos - 1)
        # Only a group of copies can be too large to take, so the later groups are never reached.
        is_early, members = draws <= order[: wanted + len(groups)][-1], defaultdict(set)
        for draw, digest in sorted(
            zip(draws[is_early].tolist(), candidates.where(is_early).texts("digest"), strict=True)
        ):
            members[draw].add(digest)
        for group in members.values():
            held |= group if len(held) + len(group) <= wanted else set()
        held = held or min(members.values(), key=len)
    is_held = items.holding(held)
    dataset.held_out, dataset.items = list(items.where(is_held & learned)), items.where(~is_held)
