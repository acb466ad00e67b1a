"""The report and the previews of `reeltrain check`."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import PREVIEW_MARK, atomic_file, write_text
from reeltrain.core.progress import progress
from reeltrain.data.clips import Clip, ClipSampler, Item
from reeltrain.data.dataset import Dataset
from reeltrain.data.media.source import DEFAULT_FPS, MediaError
from reeltrain.data.media.write import contact_sheet, write_video
from reeltrain.data.records import Skip
from reeltrain.data.remote import base_of

_LONGEST_NAME_BYTES = 230
_PREVIEW_SIDE = 512
_SHEET_FRAMES = 16
_WINDOW_TEXTS = {"random": "a random window of {}", "spread": "{} evenly spread"}


def listed_items(dataset: Dataset) -> list[tuple[Item, str]]:
    """Returns the items with their splits; of large indexed data, only a sample."""
    splits = {"train": dataset.items.sample, "held_out": dataset.held_out, "pool": dataset.pool.stills.sample}
    return [(item, split) for split, items in splits.items() for item in items]


def check_report(dataset: Dataset, variants: int) -> dict[str, Any]:
    items = listed_items(dataset)
    buckets = sorted(dataset.buckets(variants).items(), key=lambda pair: (-pair[1], pair[0]))
    return {
        "items": [
            _describe(dataset.clip_sampler, item, split)
            | ({"sound": dataset.is_heard(item)} if dataset.takes_sound else {})
            for item, split in items
        ],
        "item_count": len(dataset.items) + len(dataset.held_out) + len(dataset.pool.stills),
        "skipped": [{"path": skip.path, "reason": skip.reason} for skip in dataset.skipped],
        "buckets": [{**shape._asdict(), "clips": round(count / variants, 2)} for shape, count in buckets],
        "variants": variants,
        "epoch_size": dataset.epoch_size,
        "layouts": dataset.layouts,
        "notes": list(dataset.notes),
    }


def _describe(clip_sampler: ClipSampler, item: Item, split: str) -> dict[str, Any]:
    info, clip = item.info, clip_sampler.clip(item, 0)
    return {
        "path": str(item.record.source),
        "width": item.size[1],
        "height": item.size[0],
        "frames": sum(shot.length for shot in item.shots or (item,)),
        "fps": info.fps,
        "caption": item.captions[0] if item.captions else "",
        "captions": list(item.captions),
        "label": item.record.label,
        "start_frame": item.record.start_frame,
        "end_frame": item.end,
        "crop": item.record.crop and item.record.crop._asdict(),
        "shots": [
            {
                "path": str(shot.record.source),
                "start_frame": shot.record.start_frame,
                "end_frame": shot.end,
                "captions": list(shot.captions),
            }
            for shot in item.shots
        ],
        "references": [[str(view.source) for view in views] for views in item.references],
        "paired": {role: str(file.source) for role, file in item.paired},
        "prior": item.is_prior,
        "repeats": item.repeats,
        "split": split,
        "resampled_frames": clip_sampler.available(item),
        "bucket": clip_sampler.shape(item, 0)._asdict(),
        "cut": clip._asdict() | {"shape": clip.shape._asdict(), "window": clip.window._asdict()},
        "notes": [
            *info.notes,
            *_condition_notes(clip_sampler, item),
            *([] if item.shots else _cut_notes(clip_sampler, item, clip)),
        ],
    }


def _condition_notes(clip_sampler: ClipSampler, item: Item) -> list[str]:
    notes = []
    if item.shots:
        notes.append(f"shots of {', '.join(str(clip.shape.frames) for clip in clip_sampler.shots(item, 0))} frames")
    if item.references:
        names = (", ".join(view.source.name for view in views) for views in item.references)
        notes.append(f"references: {' + '.join(names)}")
    notes += [f"{role}: {file.source.name}" + f" (read by {file.kind})" * bool(file.kind) for role, file in item.paired]
    notes += ["prior: held to the base model, not learned"] * item.is_prior
    return notes


def _cut_notes(clip_sampler: ClipSampler, item: Item, clip: Clip) -> list[str]:
    info, notes, available = item.info, [], clip_sampler.available(item)
    if available != item.length:
        rates = f" become {available}"
        if info.fps:
            rates = f" at {info.fps:.5g} fps{rates} at {info.fps / clip_sampler.step(item):.5g} fps"
        notes.append(f"{item.length} frames{rates}" + (", so some repeat" if available > item.length else ""))
    if clip_sampler.tiles(item) > 1:
        notes.append(f"window {item.tile + 1} of {clip_sampler.tiles(item)}")
    elif clip.shape.frames < available:
        which = _WINDOW_TEXTS.get(clip_sampler.config.window, "the first {}")
        notes.append(f"uses {which.format(clip.shape.frames)} of {available} frames")
    elif clip.shape.frames > available:
        notes.append(f"stretched to {clip.shape.frames} frames")
    if (enlarged := clip.scaled[0] / item.size[0]) > 1.05:
        notes.append(f"enlarged {enlarged:.1f} times")
    if (lost := 1 - clip.shape.height * clip.shape.width / (clip.scaled[0] * clip.scaled[1])) > 0.1:
        notes.append(f"{lost:.0%} is cropped away")
    if (item.record.end_frame or 0) > info.frames:
        notes.append(f"the manifest's end frame, {item.record.end_frame}, is past the last one")
    if not item.captions:
        notes.append("no caption, so a text model would skip it")
    return notes


def _preview_frames(clip_sampler: ClipSampler, item: Item) -> np.ndarray:
    """Reads the item's clip, scaled down so that 4K footage stays quick."""
    clips = clip_sampler.shots(item, 0) if item.shots else [clip_sampler.clip(item, 0)]
    shape, parts = clips[0].shape, []
    scale = min(_PREVIEW_SIDE / max(shape.height, shape.width), 1)

    def shrunk(*sides: int) -> Any:
        return tuple(max(int(side * scale), 1) for side in sides)

    for shot, clip in zip(item.shots or (item,), clips, strict=True):
        (height, width), scaled = shrunk(shape.height, shape.width), shrunk(*clip.scaled)
        top, left = (int(offset * scale) for offset in clip.corner)
        corner = min(top, scaled[0] - height), min(left, scaled[1] - width)
        small = clip._replace(shape=clip.shape._replace(height=height, width=width), scaled=scaled, corner=corner)
        parts.append(small.read(shot))
    return np.concatenate(parts)


def _write_sheet(file: Path, window: np.ndarray) -> None:
    frames = window[np.linspace(0, len(window) - 1, min(len(window), _SHEET_FRAMES)).round().astype(int)]
    with atomic_file(file, durable=False) as partial:
        Image.fromarray(contact_sheet(frames)).save(partial, "JPEG", quality=90)


def write_previews(dataset: Dataset, folder: Path) -> None:
    """Writes each item's first frame and clip as the model sees them. Undecodable items are skipped."""
    places = [Path(base_of(str(part.require_path()))).resolve() for part in dataset.clip_sampler.config.datasets]
    if any(folder.resolve().is_relative_to(place) for place in places) and not (folder / PREVIEW_MARK).exists():
        if any(folder.glob("*")):
            raise ReeltrainError(f"--preview: {folder} is part of the data. Name a new folder.")
        write_text(folder / PREVIEW_MARK, "The pictures here are no training data.\n")
    taken: Counter[str] = Counter()
    broken = set()
    items = [item for item, _ in listed_items(dataset)]
    with progress("Previewing", len(items)) as advance:
        for item in items:
            clip, source = dataset.clip_sampler.clip(item, 0), item.record.source
            # Only the last part of a name is used, so no name leads out of the folder.
            name = str(source).replace("\\", "/").rpartition("/")[2].replace(":", "_")
            name = os.fsencode(name)[-_LONGEST_NAME_BYTES:].decode(errors="replace")
            taken[name.casefold()] += 1
            tag = f"~{taken[name.casefold()]}" if taken[name.casefold()] > 1 else ""
            try:
                frame = clip._replace(window=clip.window._replace(frames=1)).read(item)
                window = _preview_frames(dataset.clip_sampler, item) if item.length > 1 or item.shots else None
            except MediaError as error:
                broken.add(id(item))
                dataset.skipped.append(Skip(str(source), error.reason))
            else:
                write_video(folder / f"{name}{tag}.png", frame, 1)
                if window is not None:
                    rate = item.info.fps / clip.window.step if item.info.fps else DEFAULT_FPS
                    write_video(folder / f"{name}{tag}.window.mp4", window, rate)
                    _write_sheet(folder / f"{name}{tag}.window.jpg", window)
            advance()
    dataset.items = dataset.items.without(broken)
    dataset.held_out = [item for item in dataset.held_out if id(item) not in broken]
