"""Inspects the items' masks: how each is to be read, and where it is empty."""

from collections.abc import Sequence
from dataclasses import replace

from reeltrain.core.progress import progress
from reeltrain.core.threads import prefetch
from reeltrain.data.cache.folder import Memo
from reeltrain.data.clips import ClipSampler, Item, Picture, same_moments
from reeltrain.data.media.masks import Mask, inspect_mask
from reeltrain.data.media.source import MediaError, Source
from reeltrain.data.records import Skip, Unusable

_WORKERS = 8


def with_masks_read(items: Sequence[Item], clip_sampler: ClipSampler, memo: Memo) -> tuple[list[Item], list[Skip]]:
    """Gives each mask its kind, and skips the items whose mask marks nothing, since they would teach nothing."""
    parts = (part for item in items for part in item.shots or (item,))
    files = {file.source: file for part in parts for role, file in part.paired if role == "mask"}
    if not files:
        return list(items), []
    masks, kept, skipped = _inspected(files, memo), [], []
    for item in items:
        try:
            _require_marks(item, clip_sampler, masks)
            kept.append(_with_kind(item, masks))
        except Unusable as reason:
            skipped.append(Skip(str(item.record.source), str(reason)))
    return kept, list(dict.fromkeys(skipped))


def _inspected(files: dict[Source, Picture], memo: Memo) -> dict[Source, Mask | str]:
    known = {source: memo.get(f"mask {source}", [file.stamp or 0]) for source, file in files.items()}
    masks: dict[Source, Mask | str] = {source: Mask(*facts) for source, facts in known.items() if facts}
    unknown = [file for source, file in files.items() if source not in masks]
    with progress("Reading masks", len(unknown)) as advance:
        for file, mask in zip(unknown, prefetch(_inspect, unknown, _WORKERS), strict=True):
            masks[file.source] = mask
            if isinstance(mask, Mask):
                memo.put(f"mask {file.source}", [file.stamp or 0], list(mask))
            advance()
    return masks


def _inspect(file: Picture) -> Mask | str:
    try:
        return inspect_mask(file.source, file.info)
    except MediaError as error:
        return error.reason


def _require_marks(item: Item, clip_sampler: ClipSampler, masks: dict[Source, Mask | str]) -> None:
    reasons = []
    for part in item.shots or (item,):
        if (file := dict(part.paired).get("mask")) is None:
            continue
        if isinstance(mask := masks[file.source], str):
            raise Unusable(f"its mask {file.source} cannot be used: {mask}")
        if mask.is_blank(0, file.info.frames - 1):
            reasons.append(f"its mask {file.source} is empty")
        elif mask.blank:
            first, end = clip_sampler.frames_used(part)
            if mask.is_blank(*same_moments([first, end - 1], part, file)):
                reasons.append(f"its mask {file.source} is empty in frames {first} to {end}, which are left out")
    if len(reasons) == len(item.shots or (item,)):
        raise Unusable(f"{reasons[0]}. Paint it white where the clip is to be learned, or remove the mask.")


def _with_kind(item: Item, masks: dict[Source, Mask | str]) -> Item:
    paired = tuple(
        (role, file._replace(kind=mask.kind))
        if role == "mask" and isinstance(mask := masks.get(file.source), Mask)
        else (role, file)
        for role, file in item.paired
    )
    return replace(item, paired=paired, shots=tuple(_with_kind(shot, masks) for shot in item.shots))
