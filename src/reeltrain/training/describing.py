"""Records a run's recipe and data in its folder, so that a resume can say what has changed."""

import json
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from reeltrain.core.errors import ReeltrainError, is_url
from reeltrain.core.files import atomic_file, digest_of
from reeltrain.core.geometry import Shape
from reeltrain.core.threads import prefetch
from reeltrain.data.cache.folder import CacheFolder, claim
from reeltrain.data.clips import Item
from reeltrain.data.config import DataConfig
from reeltrain.data.dataset import Dataset, scan_memo
from reeltrain.data.history import Earlier, History, Places, sample_digest
from reeltrain.data.remote import base_of
from reeltrain.data.shards.columns import IndexedRows
from reeltrain.data.table import Items
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.stages import stage_recipes, stage_trees
from reeltrain.runs.checkpoint import Checkpoint
from reeltrain.runs.folder import RunFolder
from reeltrain.runs.samples import retitle
from reeltrain.training.data import TrainingData

logger = logging.getLogger(__name__)

_FIRST_ITEMS = 20


def _facts(item: Item) -> tuple[Any, ...]:
    cut = item.record.start_frame, item.end, item.tile, item.repeats
    references = [[view.key for view in views] for views in item.references]
    conditions = [digest_of(references, [_facts(shot) for shot in item.shots])] if references or item.shots else []
    if paired := [(role, file.digest) for part in item.shots or (item,) for role, file in part.paired]:
        conditions.append(digest_of(paired))
    conditions += ["prior"] * item.is_prior
    if item.record.crop:
        conditions.append(f"cropped to {tuple(item.record.crop)}")
    if item.frames or item.resolution:
        conditions.append(f"{item.frames} frames at {item.resolution}")
    return item.digest, *cut, *conditions, item.record.label, item.captions


def fingerprint(datasets: Sequence[Dataset]) -> str:
    """Hash of the items' content and order. Paths are left out, so that the data may move."""
    digest = xxhash.xxh3_128()
    for number, dataset in enumerate(datasets):
        digest.update(b"next stage" * bool(number))
        is_listed = not any(part.source.identity for part in dataset.pool.stills.parts)
        for part in dataset.items.parts if is_listed else dataset.items.parts + dataset.pool.stills.parts:
            if part.source.identity:
                digest.update(part.source.identity.encode())
                for column in (part.rows, part.tiles):
                    digest.update(np.ascontiguousarray(column, "<u4").data)
            for item in () if part.source.identity else Items([part]):
                digest.update(ascii(_facts(item)).encode())
            digest.update(str(part.blocks.tolist()).encode() if dataset.window else b"")
        for item in dataset.pool if is_listed else ():
            digest.update(ascii(_facts(item)).encode())
    return digest.hexdigest()


def held_out_fingerprint(dataset: Dataset) -> str:
    """Hash of the validation set."""
    examples = (dataset.example(item, 0) for item in dataset.held_out)
    parts = [part for example in examples for part in example.parts]
    facts = [
        (part.clip and part.clip.key, part.captions, part.label, [p.key for p in part.paired.values()])
        for part in parts
    ]
    return digest_of(facts, any(part.paired for part in parts) and dataset.clip_sampler.config.mask_outside)


def _rows(dataset: Dataset) -> Iterator[dict[str, Any]]:
    """Yields a row for each item. Large indexed data has one for each shard, and for its first items."""
    config = dataset.clip_sampler.config
    root, places, items = f"{base_of(str(config.path))}{os.sep}", Places(config), list[Item]()
    shards = []
    for part in dataset.items.parts + dataset.pool.stills.parts:
        is_whole = len(part.sample[0]) == len(part)
        items += part.sample[0][: None if is_whole else _FIRST_ITEMS]
        shards += part.source.catalog.indexes if isinstance(part.source, IndexedRows) and not is_whole else []
    if not shards:
        items = [
            *dataset.items.sample,
            *(dataset.pool if len(dataset.pool.stills.sample) == len(dataset.pool.stills) else ()),
        ]
    for item in items:
        content, *cut, label, captions = _facts(item)
        path = str(item.record.source)
        row = {"path": path.removeprefix(root), "content": content, "cut": cut, "label": label}
        yield row | {"captions": list(captions), "place": places.of(path)}
    for path, index in {index.shard.path: index for index in shards}.items():
        row = {"path": path.removeprefix(root), "content": index.content, "cut": [index.rows], "label": None}
        yield row | {"captions": [], "place": places.of(path)}


def write_inventory(
    folder: RunFolder, dataset: Dataset, buckets: Counter[Shape], cache: CacheFolder, *, items_changed: bool
) -> None:
    config = dataset.clip_sampler.config
    share = len(dataset.items) / buckets.total()  # items per variant
    rows = ({**shape._asdict(), "clips": max(round(count * share), 1)} for shape, count in buckets.most_common())
    _write_lines(folder.buckets, rows)
    if items_changed or not folder.items.exists():
        _write_lines(folder.items, _rows(dataset))
    places = Places(config)
    skips = ({"path": skip.path, "reason": skip.reason, "place": places.of(skip.path)} for skip in dataset.skipped)
    _write_lines(folder.skipped, skips)
    trusting = next((part for part in config.datasets if part.trust_manifest), None)
    if trusting and (items_changed or not folder.trusted.exists()):
        memo = scan_memo(cache, trusting)
        files = {
            item.record.source: item.digest
            for item in dataset.sample
            if item.record.declared and not is_url(item.record.source.path)
        }
        samples = prefetch(partial(sample_digest, memo=memo), files, config.workers)
        rows = (
            {"place": places.of(str(source)), "path": str(source), "content": digest, "sample": sample}
            for (source, digest), sample in zip(files.items(), samples, strict=True)
        )
        _write_lines(folder.trusted, rows)


def _stored_stages(folder: RunFolder, checkpoint: Checkpoint) -> list[tuple[RunFolder, DataConfig]]:
    configs = [DataConfig.model_validate(tree["data"]) for tree in stage_trees(checkpoint.index["recipe"])]
    return list(zip(folder.of_stages(len(configs)), configs, strict=True))


def read_histories(folder: RunFolder, checkpoint: Checkpoint, recipe: Recipe) -> list[History]:
    """Returns each stage's data history, for resuming with `recipe`."""
    stages = zip(_stored_stages(folder, checkpoint), stage_recipes(recipe), strict=True)
    return [_history(own, checkpoint, earlier, now.data) for (own, earlier), now in stages]


def _history(folder: RunFolder, checkpoint: Checkpoint, earlier: DataConfig, config: DataConfig) -> History:
    files, left_out = {}, set()
    if any(part.trust_manifest for part in config.datasets):
        rows = _stored_rows(folder.trusted if folder.trusted.exists() else folder.items, earlier)
        files = {row["place"]: Earlier(row["path"], row["content"], row.get("sample")) for row in rows}
    if not config.allow_changes and (left_out := {row["place"] for row in _stored_rows(folder.skipped, earlier)}):
        left_out -= {row["place"] for row in _stored_rows(folder.items, earlier)}  # a file can have several rows
    same_split = (earlier.held_out, earlier.seed) == (config.held_out, config.seed)
    held_out = checkpoint.index["run"].get("held_out", ()) if same_split else ()
    return History(files, frozenset(left_out), frozenset(held_out), not config.allow_changes)


def _stored_rows(file: Path, config: DataConfig) -> Iterator[dict[str, Any]]:
    """Yields the rows with full paths, and with `place`, which older runs lack."""
    places = Places(config)
    for row in map(json.loads, file.read_text(encoding="utf-8").splitlines() if file.exists() else ()):
        path = row["path"] if is_url(row["path"]) else os.path.join(base_of(str(config.path or "")), row["path"])
        yield {"place": row.get("place") or places.of(path)} | row | {"path": path}


def _write_lines(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with atomic_file(path) as unfinished, open(unfinished, "w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def describe_changes(folder: RunFolder, checkpoint: Checkpoint, datasets: Sequence[Dataset]) -> list[str]:
    stages = enumerate(zip(_stored_stages(folder, checkpoint), datasets, strict=True), start=1)
    lines = [
        f"stage {number}: {line}" if len(datasets) > 1 else line
        for number, (stored, dataset) in stages
        for line in _changes(*stored, dataset)
    ]
    return lines or ["the items differ from those at the checkpoint, or are in another order"]


def _changes(folder: RunFolder, earlier: DataConfig, dataset: Dataset) -> list[str]:
    if not folder.items.exists():
        return [f"the items differ ({folder.items.name}, which would say how, is gone)"]
    old = _by_path(_stored_rows(folder.items, earlier))
    new = _by_path(_rows(dataset))
    kinds = {
        "added": [path for path in new if path not in old],
        "removed or skipped": [path for path in old if path not in new],
        "edited, in content, caption, range or crop": [path for path in new if path in old and old[path] != new[path]],
    }
    return [
        f"{len(paths)} {kind}: {', '.join(paths[:5])}{', ...' * (len(paths) > 5)}"
        for kind, paths in kinds.items()
        if paths
    ]


def _by_path(rows: Iterable[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[row["place"].removeprefix("0:")].append({key: row[key] for key in row.keys() - {"path", "place"}})
    return grouped


def describe_run(folder: RunFolder, data: TrainingData, resumed: Checkpoint | None, identity: dict[str, Any]) -> None:
    """Prepare the folder for the first step. Outdated files are set aside, not deleted."""
    recipe, step = data.recipe, resumed.step if resumed else 0
    earlier = resumed.index["run"]["identity"] if resumed else {}
    for later in folder.steps():
        if later > step:
            folder.set_aside(later)
    if step < data.last_step:
        for run in {folder, folder.shown_in}:
            run.withdraw_final()
    scored = "held_out" if "held_out" in earlier else "data"  # older runs lack held_out
    if resumed and earlier[scored] != identity[scored]:
        folder.restart_held_out(step)
    if data.scored:
        folder.restart_scores_unless(data.scored.protocol, step)
    _write_recipe_and_items(folder, data, items_changed=earlier.get("data") != identity["data"])
    titles = [request.title for request in data.validation]
    retitle(folder, titles, step, is_trained_at_start=bool(recipe.train.start_from or recipe.lora.init_from))
    claim(data.source.cache.folder, folder.path, "run", data.source.cache.needed)
    if resumed:
        logger.info("Resuming from step %d of %d, in %s.", step, data.last_step, folder.path)


def remake_if_moved(folder: RunFolder, data: TrainingData) -> None:
    """Recreate a run folder that was moved or deleted during the run."""
    if folder.recipe.exists():
        return
    logger.warning("%s has been moved or deleted. The run goes on in a new folder of that name.", folder.path)
    try:
        if folder.shown_in is not folder:
            folder.shown_in.mark_as_pair()
        folder.mark()
        _write_recipe_and_items(folder, data, items_changed=True)
    except (OSError, ReeltrainError) as error:
        logger.error("It cannot be made yet: %s", error)


def _write_recipe_and_items(folder: RunFolder, data: TrainingData, *, items_changed: bool) -> None:
    folder.write_recipe(data.recipe.to_dict())
    for own, stage in zip(folder.of_stages(len(data.stages)), data.stages, strict=True):
        write_inventory(own, stage.dataset, stage.buckets, data.source.cache.folder, items_changed=items_changed)
