"""Notes on a dataset: what is unused, missing or likely to teach the wrong thing."""

from collections.abc import Collection

from reeltrain.conditioning.config import ConditioningConfig
from reeltrain.data.clips import ClipSampler, Item
from reeltrain.data.config import DatasetConfig
from reeltrain.data.paired import REJECTED, ROLES, folders
from reeltrain.data.prepared import Prepared
from reeltrain.data.records import Record

_CONDITION_COLUMNS = {"references": "references", "facedetect_v1": "references", "shots": "shots"}
_UNREAD = {
    "mask": ("masks", "data.mask_outside is 1"),
    "control": ("controls", "no conditioning of this recipe reads them"),
    REJECTED: ("rejected clips", "they are for method.kind=dpo"),
}


def prepared_notes(part: DatasetConfig, prepared: Prepared, items: list[Item]) -> list[str]:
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


def paired_notes(part: DatasetConfig, records: list[Record], items: list[Item], roles: Collection[str]) -> list[str]:
    notes = []
    for role in ROLES:
        if role not in folders(part) and not any(role in record.extras for record in records if record.extras):
            continue
        if role not in roles:
            name, why = _UNREAD[role]
            notes.append(f"The {name} of {part.path} are not used: {why}.")
        elif bare := [item for item in items if not any(role in dict(each.paired) for each in item.shots or (item,))]:
            notes.append(
                f"{len(bare):,} of {len(items):,} items of {part.path} have no {role}, and train without one, such as "
                f"{bare[0].record.source.name}."
            )
    return notes


def repeated_frames(clip_sampler: ClipSampler, items: list[Item]) -> list[str]:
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


def unread_columns(records: list[Record], conditioning: ConditioningConfig) -> list[str]:
    columns = {column for record in records if record.extras for column in record.extras}
    return [
        f"The manifest's {column} column is not used. Set conditioning.{condition}=true to train with it."
        for column, condition in _CONDITION_COLUMNS.items()
        if column in columns and condition not in conditioning.active
    ]
