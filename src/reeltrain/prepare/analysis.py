"""A file's shots, black bars and per-frame measures. They depend on no setting, and are stored."""

import json
import os
import shutil
import tempfile
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import astuple, dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import atomic_file
from reeltrain.core.progress import progress
from reeltrain.core.threads import prefetch
from reeltrain.data.media import read
from reeltrain.data.media.source import DEFAULT_FPS, Box, MediaInfo, Source
from reeltrain.prepare.measures import MEASURES, bar_edges, find_crop, measure
from reeltrain.prepare.transitions import CONTEXT_SECONDS, Transition, find_transitions, merged
from reeltrain.prepare.watching import CannotStore, Thumbnails, Watcher

VERSION = 2
"""Raise it when the analysis or its format changes, so that files are analysed again."""
_FACTS, _FRAMES = "shots.json", "frames.bin"
_BLOCK = 1000
_FASTEST_FPS = 120
_SHORTEST_BLANK_SECONDS = 0.3
_MOTION_SECONDS = 0.4


_MAX_WORKERS = 16
_MEGABYTE = 10**6


class Shot(NamedTuple):
    start: int
    end: int
    crop: Box | None = None
    is_blank: bool = False
    transition: str = ""
    """Set for frames between two shots: a fade, a dissolve, a flash or a blend."""


@dataclass(frozen=True)
class Analysis:
    folder: Path
    info: MediaInfo
    shots: list[Shot]
    """The shots in order. Frames between two belong to a fade or a dissolve."""
    blur: list[tuple[int, float]]
    """(frame, blur) for the sampled frames."""
    pictures: list[int]
    """The frames that have a JPEG in the folder."""
    between: list[Shot] = field(default_factory=list)
    """The frames that are in no shot."""

    def parts(self) -> list[Shot]:
        """Returns the shots and the transitions in order, which together hold every frame."""
        return sorted(self.shots + self.between, key=lambda part: part.start)

    @property
    def fps(self) -> float:
        return self.info.fps or DEFAULT_FPS

    def frames(self, start: int = 0, end: int | None = None) -> np.ndarray:
        """The `MEASURES` of these frames."""
        count = min(end or self.info.frames, self.info.frames) - start
        return np.fromfile(self.folder / _FRAMES, MEASURES, max(count, 0), offset=start * MEASURES.itemsize)

    def times(self) -> np.ndarray:
        """Returns each frame's start time, and the last one's end."""
        if self.info.constant_rate:
            return np.arange(self.info.frames + 1) / self.fps
        starts = range(0, self.info.frames, _BLOCK)
        times = np.concatenate([self.frames(start, start + _BLOCK)["time"].copy() for start in starts])
        return np.append(times, max(self.info.frames / self.fps, times[-1]))


class Analyses:
    """A folder of analyses by content hash, so that files may be moved or renamed."""

    def __init__(self, root: Path) -> None:
        self._root = root / f"footage-v{VERSION}-{read.DECODER_VERSION}"

    def get(self, digest: str, *, or_older: bool = False) -> Analysis | None:
        """Returns the stored analysis, or None if it is missing or damaged. An older one will do to show a row."""
        older = (
            self._root.with_name(f"footage-v{number}-{read.DECODER_VERSION}") for number in range(VERSION - 1, 0, -1)
        )
        return next(filter(None, (_stored(root / digest) for root in (self._root, *(older if or_older else ())))), None)

    def make(
        self, source: Source, digest: str, *, pictures: bool = True, tick: Callable[[float], None] = lambda share: None
    ) -> Analysis:
        """Analyses `source` in one pass. `tick` is called with the share that is done."""
        folder = self._root / digest
        try:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryFile(dir=folder) as spool:
                    analysis = _analyse(source, folder, Watcher(spool, folder if pictures else None, tick))
                facts = {"info": astuple(analysis.info), "shots": analysis.shots, "blur": analysis.blur}
                with atomic_file(folder / _FACTS, durable=False) as partial:  # written last, as the mark of completion
                    partial.write_text(json.dumps(facts | {"pictures": analysis.pictures, "between": analysis.between}))
            except OSError as error:
                raise CannotStore(error) from error
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return analysis


def _stored(folder: Path) -> Analysis | None:
    try:
        facts = json.loads((folder / _FACTS).read_bytes())
        *numbers, notes = facts["info"]
        info = MediaInfo(*numbers, tuple(notes))  # type: ignore[call-arg]
        shots, between = (
            [Shot(start, end, crop and Box(*crop), *rest) for start, end, crop, *rest in parts]
            for parts in (facts["shots"], facts.get("between", ()))
        )
        is_whole = (folder / _FRAMES).stat().st_size == info.frames * MEASURES.itemsize
        blur = list(map(tuple, facts["blur"]))
        return Analysis(folder, info, shots, blur, facts["pictures"], between) if is_whole else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


class _Stopped(Exception):
    pass


def worker_count(ranks_on_host: int = 1) -> int:
    return min(max((os.cpu_count() or 1) // ranks_on_host, 1), _MAX_WORKERS)


def analyse_all(
    files: dict[str, tuple[Source, int]],
    analyses: Analyses,
    workers: int,
    failed: Callable[[str, ReeltrainError], None],
    *,
    pictures: bool = True,
) -> None:
    """Analyses `files`, which maps digests to (source, size). A failure affects only its file."""
    units = {digest: size // _MEGABYTE + 1 for digest, (_, size) in files.items()}
    stopping, counting = threading.Event(), threading.Lock()

    with progress("Finding shots (MB)", sum(units.values())) as advance:

        def analyse(digest: str) -> ReeltrainError | None:
            source, done = files[digest][0], 0

            def tick(share: float) -> None:
                nonlocal done
                if stopping.is_set():  # or Ctrl-C would wait for the end of a long file
                    raise _Stopped
                with counting:
                    while done < int(min(share, 1) * units[digest]):
                        done += 1
                        advance(os.path.basename(str(source)))

            try:
                analyses.make(source, digest, pictures=pictures, tick=tick)
            except ReeltrainError as error:
                return error
            finally:
                tick(1)
            return None

        with closing(prefetch(analyse, files, workers)) as results:
            try:
                for digest, error in zip(files, results, strict=True):
                    if error:
                        failed(digest, error)
            finally:
                stopping.set()


def _analyse(source: Source, folder: Path, watcher: Watcher) -> Analysis:
    info, thumbnails = watcher.watch(source)
    fps = info.fps or DEFAULT_FPS
    times = read.frame_times(source, info) if info.fps else np.arange(info.frames) / fps
    parts = list(_parts(thumbnails, times, fps))
    shots = _with_crops([part for part in parts if not part.transition], watcher, info)
    between = [part._replace(crop=_crop_beside(part, shots)) for part in parts if part.transition]
    with atomic_file(folder / _FRAMES, durable=False) as partial, open(partial, "wb") as file:
        for measures in _measures(thumbnails, shots, info, times):
            file.write(measures.tobytes())
    pictured = np.array(watcher.pictured)
    for shot in parts:
        if not np.any((pictured >= shot.start) & (pictured < shot.end)):
            watcher.save_picture(middle := (shot.start + shot.end) // 2, thumbnails.frame(middle))
    blur = [(sample.frame, round(sample.blur, 2)) for sample in watcher.samples if sample.blur is not None]
    return Analysis(folder, info, shots, blur, sorted(watcher.pictured), between)


def _parts(thumbnails: Thumbnails, times: np.ndarray, fps: float) -> Iterator[Shot]:
    count, context = thumbnails.count, int(CONTEXT_SECONDS * min(max(fps, 25), _FASTEST_FPS))
    found, is_blank = [], np.zeros(count, bool)
    for start in range(0, count, _BLOCK):
        first, end = max(start - context, 0), min(start + _BLOCK, count)
        last = min(end + context, count)
        transitions, blanks = find_transitions(thumbnails.read(first, last)[0], times[first:last])
        is_blank[start:end] = blanks[start - first : end - first]
        moved = (Transition(each.start + first, each.end + first, each.kind) for each in transitions)
        found += [each for each in moved if each.start < end and each.end >= start]
    for before, after in pairwise([Transition(0, 0, ""), *merged(found), Transition(count, count, "")]):
        blank = before.start + np.flatnonzero(is_blank[before.start : before.end])
        parts = [Shot(before.start, before.end, transition=before.kind)]
        if len(blank) and (len(blank) >= _SHORTEST_BLANK_SECONDS * fps or before.end - before.start == count):
            inner = Shot(int(blank[0]), int(blank[-1]) + 1, is_blank=True)
            parts = [parts[0]._replace(end=inner.start), inner, parts[0]._replace(start=inner.end)]
        yield from (part for part in [*parts, Shot(before.end, after.start)] if part.start < part.end)


def _crop_beside(part: Shot, shots: list[Shot]) -> Box | None:
    """Returns the crop of the shot before a transition, or else of the one after it, for a user who restores it."""
    at = bisect_left(shots, part.start, key=lambda shot: shot.start)
    return next((shot.crop for shot in shots[max(at - 1, 0) : at + 1] if not shot.is_blank), None)


def _with_crops(shots: list[Shot], watcher: Watcher, info: MediaInfo) -> list[Shot]:
    places = np.searchsorted([sample.frame for sample in watcher.samples], [shot[:2] for shot in shots]).tolist()
    margins = [[sample.margins for sample in watcher.samples[first:end]] for first, end in places]
    file_edges = [
        sorted({edge for own in margins if len(own) > 1 for edge in bar_edges(own, side)}) for side in range(4)
    ]
    height, width = watcher.size
    crops = (
        None if shot.is_blank else find_crop(own, file_edges, width, height)
        for shot, own in zip(shots, margins, strict=True)
    )
    return [
        shot._replace(crop=crop and crop.scaled(info.width / width, info.height / height))
        for shot, crop in zip(shots, crops, strict=True)
    ]


def _measures(thumbnails: Thumbnails, shots: list[Shot], info: MediaInfo, times: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the measures of all frames, inside each shot's crop."""
    crops = {shot.start: shot.crop for shot in shots}
    bounds = sorted({0, info.frames, *(frame for shot in shots for frame in shot[:2])})
    lag = max(round(_MOTION_SECONDS * min(info.fps or DEFAULT_FPS, _FASTEST_FPS)), 1)
    for start, end in pairwise(bounds):
        left, top, width, height = crops.get(start) or (0, 0, info.width, info.height)
        part = left / info.width, top / info.height, (left + width) / info.width, (top + height) / info.height
        for first in range(start, end, _BLOCK // 4):
            last, earlier = min(first + _BLOCK // 4, end), max(first - lag, start)
            measures = measure(*thumbnails.read(earlier, last), part, lag)[first - earlier :]
            measures["time"] = times[first:last]
            yield measures
