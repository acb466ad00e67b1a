"""From a recipe's `data` section to the items that are trained, held out and skipped."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

from reeltrain import rng
from reeltrain.cache.folder import CacheFolder
from reeltrain.cache.memo import Memo
from reeltrain.data.cleaning import clean_caption
from reeltrain.data.clips import Cutter, Item
from reeltrain.data.config import DataConfig, DatasetConfig
from reeltrain.data.examples import example_of
from reeltrain.data.manifests.detect import read_dataset
from reeltrain.data.records import Listing, Record, Skip
from reeltrain.data.scan import Finding, scan
from reeltrain.errors import ReeltrainError
from reeltrain.files import digest_of
from reeltrain.interfaces.example import Example
from reeltrain.interfaces.geometry import Geometry, Shape
from reeltrain.interfaces.team import ALONE, Team
from reeltrain.media.read import DECODER_VERSION


@dataclass
class Dataset:
    cutter: Cutter
    items: list[Item] = field(default_factory=list)
    held_out: list[Item] = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    layouts: list[str] = field(default_factory=list)

    @property
    def epoch_size(self) -> int:
        return sum(item.repeats for item in self.items)

    def example(self, item: Item, variant: int) -> Example:
        return example_of(self.cutter, item, variant)

    def buckets(self, variants: int) -> Counter[Shape]:
        """How many clips have each shape, counting every variant of every item."""
        return Counter(self.cutter.clip(item, variant).shape for item in self.items for variant in range(variants))

    def require_items(self) -> None:
        if not self.items:
            reasons = "".join(f"\n  {skip.path}: {skip.reason}" for skip in self.skipped[:5])
            raise ReeltrainError(
                f"data.path: no usable clip in {self.cutter.config.path}, and {len(self.skipped)} skipped.{reasons}\n"
                "It should hold videos or images, each with a .txt caption of the same name. "
                "`reeltrain check` lists every file."
            )


def scan_memo(cache: CacheFolder, dataset: DatasetConfig) -> Memo:
    return Memo(cache.memos / digest_of(str(dataset.require_path()), DECODER_VERSION))


def load_dataset(
    config: DataConfig, geometry: Geometry, conditions: Collection[str], cache: CacheFolder, team: Team = ALONE
) -> Dataset:
    """`conditions` names the active conditionings, which decide what a record must have."""
    dataset = Dataset(Cutter(config, geometry))
    listings = [_read(part) for part in config.datasets]
    if config.limit is not None:
        dataset.notes += _apply_limit(listings, config.limit, config.seed)
    for part, listing in zip(config.datasets, listings, strict=True):
        dataset.layouts.append(listing.layout)
        dataset.skipped += listing.skipped
        dataset.notes += listing.notes
        findings = scan(listing.records, scan_memo(cache, part), trust_manifest=part.trust_manifest, team=team)
        for record in listing.records:
            for outcome in _items_of(record, findings[record.source], part, dataset.cutter, conditions):
                if isinstance(outcome, Item):
                    dataset.items.append(outcome)
                else:
                    dataset.skipped.append(Skip(str(record.source), outcome))
    if config.held_out and dataset.items:
        _hold_out(dataset, config)
    return dataset


def _read(dataset: DatasetConfig) -> Listing:
    columns = {str(role): name for role, name in dataset.columns.items()}
    return read_dataset(
        dataset.require_path(), root=dataset.root, layout=dataset.layout, columns=columns, encoding=dataset.encoding
    )


def _apply_limit(listings: list[Listing], limit: int, seed: int) -> list[str]:
    total = sum(len(listing.records) for listing in listings)
    if total <= limit:
        return []
    kept = iter(rng.generator(seed, "limit").permutation(total) < limit)
    for listing in listings:
        listing.records = [record for record in listing.records if next(kept)]
    return [f"data.limit keeps {limit:,} of {total:,} records."]


def _items_of(
    record: Record, finding: Finding, part: DatasetConfig, cutter: Cutter, conditions: Collection[str]
) -> Iterator[Item | str]:
    """The record's items, or the reason why it has none."""
    if isinstance(finding, str):
        yield finding
        return
    captions = _captions(record, part.trigger, cutter.config.clean_captions)
    repeats = part.repeats * (part.video_repeats if finding.info.frames > 1 else 1)
    item = Item(record, finding.info, finding.digest, captions, repeats)
    if reason := _lack(item, conditions) or _length_problem(item, cutter):
        yield reason
        return
    yield item
    yield from (replace(item, tile=tile) for tile in range(1, cutter.tiles(item)))


def _captions(record: Record, trigger: str, clean: bool) -> tuple[str, ...]:
    captions = record.captions or ((record.label,) if record.label else ())
    if clean:
        captions = tuple(map(clean_caption, captions))
    if not trigger:
        return captions
    has_trigger = re.compile(rf"(?<!\w){re.escape(trigger)}(?!\w)").search
    return tuple(text if has_trigger(text) else f"{trigger}, {text}".removesuffix(", ") for text in captions or ("",))


def _lack(item: Item, conditions: Collection[str]) -> str | None:
    if "text" in conditions and not item.captions:
        return "it has no caption. Add a .txt file of the same name or fill its manifest row, or set data.trigger."
    if "label" in conditions and item.record.label is None:
        return "it has no class. Put it in a folder named after its class, or give its manifest a label column."
    return None


def _length_problem(item: Item, cutter: Cutter) -> str | None:
    config, info = cutter.config, item.info
    if item.length < 1:
        return f"its range starts at frame {item.record.start_frame}, but ends at {item.end}. Correct the manifest."
    if info.frames == 1:
        return None
    available = cutter.available(item)
    needed = max(config.min_frames, cutter.frames if config.short_clips == "skip" else 1)
    if available >= needed:
        return None
    rate = f" at {info.fps:.5g} fps" if info.fps else ""
    remedy = "Lower data.min_frames" if available < config.min_frames else "Set data.short_clips=shorten or stretch"
    return f"its {item.length} frames{rate} become {available} at the model's rate, and {needed} are needed. {remedy}."


def _hold_out(dataset: Dataset, config: DataConfig) -> None:
    """Split by content, so that all windows and all copies of one video fall on one side."""
    videos = sorted(
        {item.digest for item in dataset.items}, key=lambda digest: rng.uniform(config.seed, digest, "split")
    )
    if len(videos) < 2:
        raise ReeltrainError("data.held_out needs at least two different videos. Add more, or set it to 0.")
    held = set(videos[: min(max(round(config.held_out * len(videos)), 1), len(videos) - 1)])
    dataset.held_out = [item for item in dataset.items if item.digest in held]
    dataset.items = [item for item in dataset.items if item.digest not in held]
