"""Turns a dataset's records into items, or says why a record is unusable."""

import html
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import ftfy

from reeltrain.conditioning.config import ConditioningConfig
from reeltrain.core import rng
from reeltrain.data.clips import ClipSampler, Item
from reeltrain.data.config import DataConfig, DatasetConfig, FurtherDataset
from reeltrain.data.manifests.columns import match_columns
from reeltrain.data.manifests.rows import RowError, as_captions, as_frame
from reeltrain.data.media.source import Source
from reeltrain.data.paired import PairedFiles, matched, reference_files, references_of
from reeltrain.data.prepared import with_other_trigger
from reeltrain.data.records import Record, Unusable
from reeltrain.data.scan import Finding

_MARKUP = re.compile(r"</?[a-z][^<>]*>|<!--[^<>]*-->")
_ADDRESS = re.compile(
    r"""(?:https?://|ftp://|www\.)[!-~]+
      | (?<![a-z0-9_.+-])[a-z0-9_.+-]+@[a-z0-9-]+\.[a-z0-9.-]+
      | (?<![a-z0-9.-])[a-z0-9.-]+\.(?:com|net|org|edu|gov|io|ru)(?![a-z0-9])(?:/[!-~]*)?
      | (?<![a-z0-9])@[a-z0-9_]+
    """,
    re.VERBOSE,
)
_FILE_NAME = re.compile(r"(?<![a-z0-9_-])[a-z0-9_-]+\.(?:jpe?g|png|webp|gif|bmp|mp4|mov|avi|mkv|webm)(?![a-z0-9])")
_STRAY = re.compile(r"\\n|#\d+|[#*_~|\\^{}\[\]<>@\u2022]+|\.{2,}")
_DASH = re.compile("[\u2010-\u2015\u2212]")
_SPACE_BEFORE_MARK = re.compile(r" (?=[,.;:!?](?: |$))")
_STAND_IN = "qzxtriggerwordxzq"  # cleaning would strip the placeholder's brackets, and lower the trigger word's case


def clean_caption(text: str) -> str:
    """Lower-case `text` and strip its addresses, markup and stray symbols. Words in any script are kept."""
    # Twice, because removing one layer (an escaped tag, say) uncovers the next.
    return _clean_once(_clean_once(text))


def _clean_once(text: str) -> str:
    text = html.unescape(ftfy.fix_text(text)).lower().replace("<person>", "person")
    for noise in (_MARKUP, _ADDRESS, _FILE_NAME, _STRAY):
        text = noise.sub(" ", text)
    text = "".join(" " if _is_ornament(character) else character for character in _DASH.sub("-", text))
    return _SPACE_BEFORE_MARK.sub("", " ".join(text.split())).strip(" ,;:-")


def _is_ornament(character: str) -> bool:
    """Matches emoji and other symbols, but not the degree sign."""
    return character == "\ufe0f" or (unicodedata.category(character) in ("So", "Co") and character != "\xb0")


@dataclass(frozen=True)
class ItemMaker:
    dataset: DatasetConfig
    clip_sampler: ClipSampler
    conditioning: ConditioningConfig
    paired: PairedFiles
    own_trigger: str = ""
    """The word that `prepare` put in the captions."""
    _reference_files: dict[int, list[list[Source]]] = field(default_factory=dict)

    def files_of(self, records: list[Record]) -> Iterator[Record]:
        """Yields all that must be scanned before `items_of`: records, paired files, shots and references."""
        for record in records:
            yield record
            with suppress(Unusable):  # `items_of` says why
                yield from map(Record, self.paired.of(record).values())
            if self.conditioning.shots:
                with suppress(Unusable):
                    yield from shot_records(record)
            if references := self.conditioning.references:
                files = self._reference_files[id(record)] = reference_files(record, references)
                yield from (Record(source) for views in files for source in views)

    def items_of(self, record: Record, findings: Mapping[Source, Finding]) -> list[Item]:
        shots = shot_records(record) if self.conditioning.shots else []
        if len(shots) > 1:
            item = self._with_shots(shots, findings)
        else:
            item = self._item(shots[0] if shots else record, findings)
            _require_length(item, self.clip_sampler)
        if files := self.paired.of(record):
            item = _with_paired(item, record.source, files, findings)
        if references := self.conditioning.references:
            found = references_of(record, self._reference_files[id(record)], findings, references)
            item = replace(item, references=found)
        return [item, *(replace(item, tile=tile) for tile in range(1, self.clip_sampler.tiles(item)))]

    def _item(self, record: Record, findings: Mapping[Source, Finding]) -> Item:
        dataset, finding = self.dataset, findings[record.source]
        if isinstance(finding, str):
            raise Unusable(finding)
        captions, trigger = _captions(record, dataset, self.clip_sampler.config, self.own_trigger)
        if self.conditioning.text and not captions:
            raise Unusable(
                "it has no caption. Fill its manifest row, or with no manifest add a .txt file of the same name; "
                "or set data.trigger."
            )
        if self.conditioning.label and record.label is None:
            raise Unusable(
                "it has no class. Put it in a folder named after its class, or give its manifest a label column."
            )
        repeats = dataset.repeats * (dataset.video_repeats if finding.info.frames > 1 else 1)
        item = Item(
            record,
            finding.info,
            finding.digest,
            captions,
            repeats,
            trigger=trigger,
            is_prior=dataset.prior,
            stamp=finding.stamp,
            frames=dataset.frames if isinstance(dataset, FurtherDataset) else None,
            resolution=dataset.resolution if isinstance(dataset, FurtherDataset) else None,
        )
        if item.length < 1:
            raise Unusable(
                f"its range starts at frame {record.start_frame}, but ends at {item.end}. Correct the manifest."
            )
        crop, info = record.crop, item.info
        if crop and not crop.fits(info):
            raise Unusable(
                f"its crop reaches to x={crop.left + crop.width} and y={crop.top + crop.height}, but the frame is "
                f"{info.width} wide and {info.height} high. Correct the manifest."
            )
        return item

    def _with_shots(self, records: list[Record], findings: Mapping[Source, Finding]) -> Item:
        needed = self.clip_sampler.geometry.pixel_frames(len(records))
        if needed > (getattr(self.dataset, "frames", None) or self.clip_sampler.frames):
            raise Unusable(f"its {len(records)} shots need a latent frame each. Raise data.frames to {needed}.")
        shots = []
        for number, record in enumerate(records, start=1):
            try:
                shots.append(self._item(record, findings))
            except Unusable as error:
                raise Unusable(f"its shot {number} ({record.source}): {error}") from error
        item = replace(shots[0], shots=tuple(shots))
        _require_length(item, self.clip_sampler)
        return item


def shot_records(record: Record) -> list[Record]:
    """Returns a record per shot. A shot without a path or a caption takes the record's."""
    shots = []
    for number, shot in enumerate((record.extras or {}).get("shots", ()), start=1):
        values = list(shot.values())
        cells: dict[str, Any] = {role: values[at] for role, at in match_columns(list(map(str, shot)), {}).worst_first}
        try:
            start, end = (as_frame(cells.get(role), role) for role in ("start_frame", "end_frame"))
            captions = as_captions(cells.get("caption"))
        except RowError as error:
            raise Unusable(f"in its shot {number}, {error}.") from error
        if not shot.get("path") and start is None and end is None:
            raise Unusable(f"its shot {number} says neither which file nor which frames. Give path or start_frame.")
        if end is not None and end <= (start or 0):
            raise Unusable(f"its shot {number} ends at frame {end}, before it starts. Correct the manifest.")
        source = Source(shot["path"]) if shot.get("path") else record.source
        crop = record.crop if source == record.source else None
        shots.append(Record(source, captions or record.captions, record.label, start or 0, end, crop=crop))
    for number, (shot, following) in enumerate(pairwise(shots)):
        if shot.end_frame is None and following.source == shot.source and following.start_frame > shot.start_frame:
            shots[number] = replace(shot, end_frame=following.start_frame)
    return shots


def _with_paired(item: Item, source: Source, files: Mapping[str, Source], findings: Mapping[Source, Finding]) -> Item:
    """Attaches the paired files to the item, and to its shots that are ranges of `source`."""
    shots = tuple(_with_paired(shot, source, files, findings) for shot in item.shots)
    paired = matched(files, findings, item.info, item.end) if item.record.source == source else ()
    return replace(item, shots=shots, paired=paired)


def _captions(record: Record, dataset: DatasetConfig, config: DataConfig, own: str) -> tuple[tuple[str, ...], str]:
    """Returns the final captions and their trigger word."""
    captions, trigger = record.captions or ((record.label,) if record.label else ()), dataset.trigger
    if trigger and own:
        captions = tuple(with_other_trigger(text, own, trigger) for text in captions)
    word = (trigger or config.trigger_word) if _holds_placeholder(record, config) else ""
    if word:
        captions = tuple(text.replace(config.placeholder, _STAND_IN) for text in captions)
    if config.clean_captions:
        captions = tuple(map(clean_caption, captions))
    if trigger:
        has_it = re.compile(rf"{_STAND_IN}|(?<!\w){re.escape(trigger)}(?!\w)").search
        captions = tuple(text if has_it(text) else f"{trigger}, {text}".removesuffix(", ") for text in captions or [""])
    return (tuple(text.replace(_STAND_IN, word) for text in captions), word) if word else (captions, trigger)


def _holds_placeholder(record: Record, config: DataConfig) -> bool:
    return bool(config.placeholder) and any(config.placeholder in text for text in record.captions)


def unfilled_placeholders(records: list[Record], config: DataConfig) -> list[str]:
    holders = [] if config.trigger_word else [record for record in records if _holds_placeholder(record, config)]
    return [
        f"{config.placeholder} stays as typed in {len(holders):,} of {len(records):,} captions, such as that of "
        f"{first.source}, since there is no trigger word. Set data.trigger."
        for first in holders[:1]
    ]


def _require_length(item: Item, clip_sampler: ClipSampler) -> None:
    config, info = clip_sampler.config, item.info
    skips = config.short_clips == "skip" and rng.uniform(config.seed, item.digest, "skip") < config.skip_share
    needed = max(config.min_frames, clip_sampler.wanted(item) if skips else 1)
    if needed == 1 or (info.frames == 1 and not item.shots):
        return
    parts = item.shots or (item,)
    if (available := sum(map(clip_sampler.available, parts))) < needed:
        rate = f" at {info.fps:.5g} fps" if info.fps else ""
        remedy = "Lower data.min_frames" if available < config.min_frames else "Set data.short_clips=shorten or stretch"
        raise Unusable(
            f"its {sum(part.length for part in parts)} frames{rate} become {available} at the model's rate, and "
            f"{needed} are needed. {remedy}."
        )
