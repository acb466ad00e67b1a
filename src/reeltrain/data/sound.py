"""Finds the items that have sound, and loads the audio that goes with a clip."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from reeltrain.core.example import Example, Soundtrack
from reeltrain.core.progress import progress
from reeltrain.core.threads import prefetch
from reeltrain.data.cache.folder import Memo
from reeltrain.data.clips import Clip, ClipSampler, Item
from reeltrain.data.media import read
from reeltrain.data.media.sound import has_sound, read_sound
from reeltrain.data.media.source import MediaError
from reeltrain.data.records import Skip
from reeltrain.data.scan import reading

SOUND = "sound"
"""The role that asks `load_dataset` for sound."""
_MAX_STRETCH = 2.0
_WORKERS = 8


def listen(items: Sequence[Item], memo: Memo) -> tuple[list[Item], list[Skip]]:
    """Sets `has_sound` on the items, and skips those whose sound is unreadable."""
    videos = {item.record.source: item for item in items if item.length > 1}
    found = {source: memo.get(f"sound {source}", [item.stamp or 0]) for source, item in videos.items()}
    unknown, skipped = [videos[source] for source, known in found.items() if known is None], {}
    with progress("Looking for sound", len(unknown)) as advance:
        for item, finding in zip(unknown, prefetch(_probe, unknown, _WORKERS), strict=True):
            source = item.record.source
            if isinstance(finding, str):
                skipped[source] = Skip(str(source), finding)
            else:
                found[source] = [finding]
                memo.put(f"sound {source}", [item.stamp or 0], [finding])
            advance()
    usable = (item for item in items if item.record.source not in skipped)
    heard = [replace(item, has_sound=item.length > 1 and found[item.record.source] == [True]) for item in usable]
    return heard, list(skipped.values())


def _probe(item: Item) -> bool | str:
    try:
        return has_sound(item.record.source, item.info)
    except MediaError as error:
        return error.reason


def with_sound(example: Example, clip_sampler: ClipSampler, item: Item, variant: int) -> Example:
    """Adds the soundtrack. `fps` becomes the playback rate, so a sped-up clip gets sped-up sound."""
    example = replace(example, fps=clip_sampler.config.fps or example.fps)
    clip = clip_sampler.clip(item, variant)
    if not is_heard(clip_sampler, item, clip):
        return example
    key = f"{item.digest} {tuple(clip.window)} {item.info.fps} {example.fps}"
    return replace(example, sound=Soundtrack(key, partial(_load, item, clip, example.fps or 0)))


def is_heard(clip_sampler: ClipSampler, item: Item, clip: Clip) -> bool:
    if not (item.has_sound and item.info.fps and clip.shape.frames > 1):
        return False
    fps = clip_sampler.config.fps
    return fps is None or 1 / _MAX_STRETCH <= clip.window.step * fps / item.info.fps <= _MAX_STRETCH


def _load(item: Item, clip: Clip, fps: float, rate: int) -> Tensor:
    source, info, window = item.record.source, item.info, clip.window
    step = window.step / (info.fps or 1)  # in seconds
    with reading(item.record, info, item.digest, item.stamp):
        times = read.frame_times(source, info)
        start, seconds = times[window.first] + window.offset * step, window.frames * step
        if not (window.by_time or info.constant_rate):
            first, *_, last = times[window.indices(source, info)]
            start, seconds = first, last - first + step
        speed = min(max(seconds * fps / window.frames, 1 / _MAX_STRETCH), _MAX_STRETCH)
        return torch.from_numpy(read_sound(source, float(start), float(seconds), rate, float(speed)))


def sound_notes(clip_sampler: ClipSampler, items: Sequence[Item]) -> list[str]:
    mute = [item for item in items if not is_heard(clip_sampler, item, clip_sampler.clip(item, 0))]
    if not mute:
        return []
    stills, stretched = sum(item.length == 1 for item in mute), sum(item.has_sound for item in mute)
    silent = len(mute) - stills - stretched
    kinds = {"stills": stills, "silent videos": silent, "at over twice or half the speed": stretched}
    note = (
        f"{len(mute):,} of {len(items):,} items have no sound, and train the picture alone "
        f"({'; '.join(f'{kind}: {count:,}' for kind, count in kinds.items() if count)}), such as "
        f"{mute[0].record.source.name}."
    )
    return [note + " A LoRA leaves the audio layers alone." * (len(mute) == len(items))]
