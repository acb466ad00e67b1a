"""The record of what a run trains on, from which a resume can say what has changed."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from reeltrain.api.geometry import Shape
from reeltrain.data.clips import Item
from reeltrain.data.dataset import Dataset
from reeltrain.files import atomic_file, digest_of
from reeltrain.runs.folder import RunFolder


def _facts(item: Item) -> tuple[Any, ...]:
    cut = item.record.start_frame, item.end, item.tile, item.repeats
    references = [[view.key for view in views] for views in item.references]
    conditions = [digest_of(references, [_facts(shot) for shot in item.shots])] if references or item.shots else []
    if paired := [(role, file.digest) for part in item.shots or (item,) for role, file in part.paired]:
        conditions.append(digest_of(paired))
    conditions += ["prior"] * item.is_prior
    return item.digest, *cut, *conditions, item.record.label, item.captions


def fingerprint(dataset: Dataset) -> str:
    """Of the items' content and order, but not of their paths, so that the data may move."""
    digest = xxhash.xxh3_128()
    for item in dataset.items + dataset.pool:
        digest.update(ascii(_facts(item)).encode())
    return digest.hexdigest()


def _rows(dataset: Dataset) -> Iterator[dict[str, Any]]:
    root = f"{dataset.clip_sampler.config.path}{os.sep}"
    for item in dataset.items + dataset.pool:
        content, *cut, label, captions = _facts(item)
        path = str(item.record.source).removeprefix(root)
        yield {"path": path, "content": content, "cut": cut, "label": label, "captions": list(captions)}


def write_inventory(folder: RunFolder, dataset: Dataset, buckets: Counter[Shape], *, items_changed: bool) -> None:
    share = len(dataset.items) / buckets.total()  # each variant of an item is a part of it
    rows = ({**shape._asdict(), "clips": max(round(count * share), 1)} for shape, count in buckets.most_common())
    _write_lines(folder.buckets, rows)
    if items_changed or not folder.items.exists():
        _write_lines(folder.items, _rows(dataset))
    _write_lines(folder.skipped, ({"path": skip.path, "reason": skip.reason} for skip in dataset.skipped))


def _write_lines(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with atomic_file(path) as partial, open(partial, "w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def describe_changes(folder: RunFolder, dataset: Dataset) -> list[str]:
    if not folder.items.exists():
        return [f"the items differ ({folder.items.name}, which would say how, is gone)"]
    with open(folder.items, encoding="utf-8") as file:
        old = _by_path(map(json.loads, file))
    new = _by_path(_rows(dataset))
    kinds = {
        "added": [path for path in new if path not in old],
        "removed or skipped": [path for path in old if path not in new],
        "edited, in content, caption or range": [path for path in new if path in old and old[path] != new[path]],
    }
    lines = [
        f"{len(paths)} {kind}: {', '.join(paths[:5])}{', ...' * (len(paths) > 5)}"
        for kind, paths in kinds.items()
        if paths
    ]
    return lines or ["the items differ from those at the checkpoint, or are in another order"]


def _by_path(rows: Iterable[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[row["path"]].append(row)
    return grouped
