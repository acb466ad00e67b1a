"""OneTrainer's masks: `NAME-masklabel.png` beside `NAME.mp4` is that clip's mask, in any layout."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from reeltrain.data.manifests.rows import suffix_of
from reeltrain.data.manifests.sidecars import stem_of
from reeltrain.data.media.source import IMAGE_SUFFIXES, MASK_MARK, MEDIA_SUFFIXES, is_mask_name
from reeltrain.data.records import Listing, Skip

_NO_CLIP = (
    f"A name that ends in {MASK_MARK} marks a mask, but no video or still beside it has the rest of its name. "
    f"Name it after its clip, as in clip{MASK_MARK}.png, or remove it."
)


def attach_masks(listing: Listing, walked: Mapping[str, list[str]]) -> None:
    """Turn masks from records and skips into their clips' `mask`. `walked` holds the folders already listed."""
    paths = [str(record.source) for record in listing.records]
    reported = {path for path in _if_any_mask(paths + [skip.path for skip in listing.skipped]) if is_mask_name(path)}
    masks: dict[str, list[str]] = defaultdict(list)
    for mask in sorted({*reported, *_masks_in({path.rpartition(os.sep)[0] for path in paths}, walked)}):
        masks[_owner(mask).lower()].append(mask)
    if not masks:
        return
    listing.skipped = [skip for skip in listing.skipped if skip.path not in reported]
    kept = [(path, record) for path, record in zip(paths, listing.records, strict=True) if path not in reported]
    clips = [path for path, _ in kept] + [skip.path for skip in listing.skipped if _is_media(skip.path)]
    owners = {name for path in clips for name in _names(path)}
    listing.records = []
    for path, record in kept:
        # Letter case counts only where it tells two clips apart.
        found = [
            mask
            for name in _names(path)
            for mask in masks.get(name.lower(), ())
            if _owner(mask) == name or _owner(mask) not in owners
        ]
        if found and "mask" not in (record.extras or ()):
            # Of an image and a video, the one that is of the clip's own kind.
            mask = min(found, key=lambda mask: _is_image(mask) != _is_image(path)) if found[1:] else found[0]
            record = replace(record, extras={**(record.extras or {}), "mask": mask})
        listing.records.append(record)
    folded = set(map(str.lower, owners))
    listing.skipped += [Skip(mask, _NO_CLIP) for mask in sorted(reported) if _owner(mask).lower() not in folded]


def _masks_in(folders: set[str], walked: Mapping[str, list[str]]) -> Iterator[str]:
    for folder in folders:
        names = walked.get(folder)
        if names is None:
            with suppress(OSError, ValueError):  # the scan reports the clips that are said to lie there
                names = os.listdir(folder + os.sep)
        yield from (folder + os.sep + name for name in _if_any_mask(names or []) if is_mask_name(name))


def _if_any_mask(names: list[str]) -> list[str]:
    """One search of all names spares a dataset without masks a look at each."""
    return names if f"{MASK_MARK}." in "/".join(names).lower() else []


def _owner(mask: str) -> str:
    return stem_of(mask)[: -len(MASK_MARK)]


def _names(path: str) -> tuple[str, ...]:
    """A folder of frames has no ending to leave off."""
    return (path, stem_of(path)) if _is_media(path) else (path,)


def _is_media(path: str) -> bool:
    return suffix_of(path) in MEDIA_SUFFIXES


def _is_image(path: str) -> bool:
    return suffix_of(path) in IMAGE_SUFFIXES
