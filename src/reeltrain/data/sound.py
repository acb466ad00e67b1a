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
from reeltrain.data.media.sound import Soundscape, damaged_at, inspect_sound, read_sound
from reeltrain.data.media.source import MediaError, Source
from reeltrain.data.paired import REJECTED
from reeltrain.data.records import Skip
from reeltrain.data.scan import reading

SOUND = "sound"
"""The role that asks `load_dataset` for sound."""
_MAX_STRETCH = 2.0
_WORKERS = 8


def listen(items: Sequence[Item], memo: Memo, clip_sampler: ClipSampler | None = None) -> tuple[list[Item], list[Skip]]:
    """Gives the items their sound, and skips those whose sound is unreadable in the frames that are trained."""
    default_only = clip_sampler is not None and clip_sampler.config.reader_version == 1
    files = (own for item in items if not item.record.is_prompt for own in (item, _rejected_item(item)))
    found = _inspected({item.record.source: item for item in files if item.length > 1}, memo, default_only)
    heard, skipped = [], []
    for item in items:
        sound = found.get(item.record.source, Soundscape(item.record.is_prompt)) if item.length > 1 else Soundscape()
        if (twin := _rejected_item(item)) is not item and (found.get(twin.record.source), twin.info.fps) != (
            sound,
            item.info.fps,
        ):
            sound = Soundscape()  # a pair whose sounds cannot be cut alike trains the picture alone
        if isinstance(sound, str):
            skipped.append(Skip(str(item.record.source), sound))
            continue
        own = replace(item, has_sound=sound.is_audible, tracks=sound.tracks)
        if sound.damage and clip_sampler and not default_only and (reason := _damage_in(own, sound, clip_sampler)):
            skipped.append(Skip(str(item.record.source), reason))
        else:
            heard.append(own)
    return heard, list(dict.fromkeys(skipped))


def _inspected(videos: dict[Source, Item], memo: Memo, default_only: bool) -> dict[Source, Soundscape | str]:
    name = "default track" if default_only else "tracks"
    found: dict[Source, Soundscape | str] = {}
    for source, item in videos.items():
        if known := memo.get(f"{name} {source}", [item.stamp or 0]):
            found[source] = Soundscape(known[0], tuple(map(tuple, known[1])), tuple(known[2]))
    unknown = [item for source, item in videos.items() if source not in found]
    with progress("Looking for sound", len(unknown)) as advance:
        for item, sound in zip(unknown, prefetch(partial(_probe, default_only), unknown, _WORKERS), strict=True):
            found[item.record.source] = sound
            if isinstance(sound, Soundscape):
                memo.put(f"{name} {item.record.source}", [item.stamp or 0], list(sound))
            advance()
    return found


def _probe(default_only: bool, item: Item) -> Soundscape | str:
    try:
        return inspect_sound(item.record.source, item.info, default_only=default_only)
    except MediaError as error:
        return error.reason


def _damage_in(item: Item, sound: Soundscape, clip_sampler: ClipSampler) -> str | None:
    if not is_heard(clip_sampler, item, clip := clip_sampler.clip(item, 0)):
        return None
    (first, end), times = clip_sampler.frames_used(item), read.frame_times(item.record.source, item.info)
    until = times[end - 1] + (clip.window.step + 1) / (item.info.fps or 1)
    return next((damaged_at(time) for time in sound.damage if times[first] <= time < until), None)


def with_sound(example: Example, clip_sampler: ClipSampler, item: Item, variant: int) -> Example:
    """Adds the soundtrack. `fps` becomes the playback rate, so a sped-up clip gets sped-up sound."""
    example = replace(example, fps=clip_sampler.config.fps or example.fps)
    clip, fps = clip_sampler.clip(item, variant), example.fps
    if not is_heard(clip_sampler, item, clip):
        return example

    def sound(own: Item) -> Soundtrack:
        key = f"{own.digest} {tuple(clip.window)} {own.info.fps} {fps}" + f" {own.tracks}" * bool(own.tracks)
        return Soundtrack(key, partial(_load, own, clip, fps or 0))

    rejected = example.rejected and replace(example.rejected, fps=fps, sound=sound(_rejected_item(item)))
    return replace(example, sound=sound(item), rejected=rejected)


def _rejected_item(item: Item) -> Item:
    """Returns the item with its rejected clip in its own place, or itself if it has none."""
    if (file := dict(item.paired).get(REJECTED)) is None:
        return item
    record = replace(item.record, source=file.source)
    return replace(item, record=record, info=file.info, digest=file.digest, stamp=file.stamp)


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
        return torch.from_numpy(read_sound(source, float(start), float(seconds), rate, float(speed), item.tracks))


def sound_notes(clip_sampler: ClipSampler, items: Sequence[Item]) -> list[str]:
    mute = [item for item in items if not is_heard(clip_sampler, item, clip_sampler.clip(item, 0))]
    if not mute:
        return []
    videos = [item for item in mute if clip_sampler.clip(item, 0).shape.frames > 1]  # data.frames=1 takes stills
    stretched = sum(item.has_sound for item in videos)
    stills, silent = len(mute) - len(videos), len(videos) - stretched
    kinds = {"stills": stills, "silent videos": silent, "at over twice or half the speed": stretched}
    note = (
        f"{len(mute):,} of {len(items):,} items have no sound, and train the picture alone "
        f"({'; '.join(f'{kind}: {count:,}' for kind, count in kinds.items() if count)}), such as "
        f"{mute[0].record.source.name}."
    )
    return [note]
