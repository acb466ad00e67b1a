"""`check`'s warnings about what `prepare` would fix: cuts, black bars, duplicates and unused footage."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from reeltrain.core import rng
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.progress import count_of
from reeltrain.data.cache.folder import CacheFolder
from reeltrain.data.clips import ClipSampler, Item
from reeltrain.data.dataset import Dataset
from reeltrain.data.media import read
from reeltrain.data.media.source import DEFAULT_FPS
from reeltrain.data.prepared import STATE
from reeltrain.prepare.analysis import Analyses, Analysis, analyse_all, worker_count
from reeltrain.prepare.duplicates import Stretch, find_duplicates

MAX_FILES = 200
"""A larger dataset is sampled."""
_THINNEST_BAR = 0.015
_WORTH_USING_SECONDS = 2.0
_TITLES = {
    "cuts": "a cut, fade or dissolve inside the training window",
    "bars": "black bars",
    "duplicate": "the same footage as another item",
    "unused": "footage that is never trained on",
}


def add_warnings(report: dict[str, Any], items: list[Item], dataset: Dataset, cache: CacheFolder) -> None:
    """Adds warnings to `check`'s report, whose entries match `items`."""
    sampler, whole = dataset.clip_sampler, [item for item in items if not (item.shots or item.record.is_prompt)]
    analyses = _analyses(whole, dataset, cache, report["notes"])
    found: dict[int, dict[str, str]] = defaultdict(dict)
    stretches: dict[int, Stretch] = {}
    originals: dict[object, Item] = {}
    for item in whole:
        first, end = sampler.frames_used(item)
        if unused := _unused(sampler, item, end - first):
            found[id(item)]["unused"] = unused
        if (original := originals.setdefault((item.digest, first, end, item.record.crop), item)) is not item:
            found[id(item)]["duplicate"] = f"the same as {original.record.source.name}"
        if analysis := analyses.get(item.digest):
            found[id(item)] |= _cuts(analysis, first, end) | _bars(analysis, item, first, end)
            if original is item and (not item.record.crop or _is_barred(analysis, item)):
                stretches[id(item)] = Stretch(analysis, first, end, str(item.record.source))
    keys, listed = list(stretches), list(stretches.values())
    for place, other in find_duplicates(listed).items():
        found[keys[place]]["duplicate"] = f"a near-duplicate of {Path(listed[other].name).name}"
    for item, entry in zip(items, report["items"], strict=True):
        entry["warnings"] = found.get(id(item), {})
        entry["notes"] += entry["warnings"].values()
    for kind, title in _TITLES.items():
        if names := [Path(entry["path"]).name for entry in report["items"] if kind in entry["warnings"]]:
            remedy = ", or set data.window=auto" if kind == "unused" else ""
            report["notes"].append(
                f"Warning: {title}, in {count_of(len(names), 'item')} such as {names[0]}. "
                f"`reeltrain prepare DATA --out dataset/` mends this{remedy}."
            )


def _analyses(items: list[Item], dataset: Dataset, cache: CacheFolder, notes: list[str]) -> dict[str, Analysis]:
    """Returns analyses from `prepare` or the cache, making missing ones. Trusted files are not opened."""
    parts = dataset.clip_sampler.config.datasets
    own = Analyses(cache.memos)
    folders = (Path(part.folder) for part in parts)
    stores = [*(Analyses(folder / STATE) for folder in folders if (folder / STATE).is_dir()), own]
    trusts = any(part.trust_manifest for part in parts)
    sources = {item.digest: item.record.source for item in items if not (trusts and item.record.declared)}
    chosen = sorted(sources, key=lambda digest: rng.uniform(0, digest, "inspected"))[:MAX_FILES]

    def stored() -> dict[str, Analysis]:
        return {digest: found for digest in chosen for store in stores if (found := store.get(digest))}

    def failed(digest: str, error: ReeltrainError) -> None:
        notes.append(f"{sources[digest]} was not searched for cuts and bars. {getattr(error, 'reason', error)}")

    known = stored()
    missing = {
        digest: (sources[digest], read.signature(sources[digest])[0]) for digest in chosen if digest not in known
    }
    analyse_all(missing, own, worker_count(), failed, pictures=False)
    if len(chosen) < len(sources):
        notes.append(f"Cuts, bars and near-duplicates were looked for in {len(chosen)} of the {len(sources):,} files.")
    return stored()


def _unused(sampler: ClipSampler, item: Item, used: int) -> str:
    rest = (item.length - used) / (item.info.fps or DEFAULT_FPS)
    is_much = sampler.config.window == "first" and rest >= _WORTH_USING_SECONDS and used < 0.75 * item.length
    return f"{1 - used / item.length:.0%} of it goes unused" if is_much else ""


def _cuts(analysis: Analysis, first: int, end: int) -> dict[str, str]:
    shots = [shot for shot in analysis.shots if shot.start < end and shot.end > first]
    places = [shot.start for shot in shots if shot.start > first + 1 or shot is not shots[0]]
    if shots and shots[-1].end < end - 1:
        places.append(shots[-1].end)
    if not places:
        return {}
    listed = ", ".join(map(str, places[:5])) + ", ..." * (len(places) > 5)
    return {"cuts": f"{'cuts or fades at frames' if places[1:] else 'a cut or fade at frame'} {listed}"}


def _bars(analysis: Analysis, item: Item, first: int, end: int) -> dict[str, str]:
    left, top, width, height = item.record.crop or (0, 0, item.info.width, item.info.height)
    for shot in analysis.shots:
        if (inner := shot.crop) and shot.start < end and shot.end > first:
            across = min(inner.left + inner.width, left + width) - max(inner.left, left)
            down = min(inner.top + inner.height, top + height) - max(inner.top, top)
            if (share := 1 - max(across, 0) * max(down, 0) / (width * height)) > _THINNEST_BAR:
                return {"bars": f"black bars fill {share:.0%} of the frame"}
    return {}


def _is_barred(analysis: Analysis, item: Item) -> bool:
    """Whether the item's crop removes only the bars, so that the analysis still applies."""
    return any(shot.crop == item.record.crop for shot in analysis.shots)
