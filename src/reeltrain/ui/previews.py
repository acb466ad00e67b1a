"""Pictures and small videos of clips, cut by training's own code and cached in the page's folder.

An address says all that decides the pixels, so it changes with each trim or crop.
"""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import astuple
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from flask import Blueprint, Response, abort, request, send_file
from PIL import Image
from pydantic_core import from_json

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import atomic_file, digest_of
from reeltrain.data.clips import Window
from reeltrain.data.media import read
from reeltrain.data.media.content import is_folder, open_content
from reeltrain.data.media.decoder import open_decoder
from reeltrain.data.media.formats import image_format
from reeltrain.data.media.sound import read_sound
from reeltrain.data.media.source import DEFAULT_FPS, MEDIA_SUFFIXES, Box, MediaError, MediaInfo, Source
from reeltrain.data.media.tracks import Tracks, choose_tracks, list_tracks
from reeltrain.data.media.write import Sound, stream_mp4
from reeltrain.prepare.manifest import Row
from reeltrain.ui.jobs import RESULT, Job, all_jobs
from reeltrain.ui.manifests import Footage, locate, requested_dataset
from reeltrain.ui.request import int_param, param, url, workspace
from reeltrain.ui.workspace import cache_by_stat

logger = logging.getLogger(__name__)
routes = Blueprint("previews", __name__)

_SIDE, _LARGE_SIDE = 512, 960
_LARGE_HDR_SIDE = 640
"""Tone mapping takes five times as long as all else, and phones film in HDR."""
_MOST_FRAMES = 1000
_MOST_LARGE_FRAMES = 1800
"""Of a longer stretch, the large video has only every second, third or further frame."""
_KEPT_LARGE_FILES = 200
_STRIP_HEIGHT, _STRIP_ASPECT = 96, 18
_SOUND_RATE, _LONGEST_SOUND_SECONDS = 48_000, 600
_decoding = threading.Semaphore(4)
_making: WeakValueDictionary[str, Any] = WeakValueDictionary()

Item = dict[str, Any]


class CheckReport(NamedTuple):
    """The output of `check --json`, with items by file and first frame."""

    items: dict[tuple[str, int], Item]
    skipped: list[dict[str, str]]
    notes: list[str]

    def item_of(self, footage: Footage, row: Row) -> Item | None:
        """Returns None if the row was skipped, or has been trimmed or cropped since."""
        item = self.items.get((str(footage.source), row.start_frame))
        if not item or item["crop"] != (row.crop and row.crop._asdict()):
            return None
        return item if not footage.info or item["end_frame"] == row.end(footage.info) else None


@cache_by_stat(2)
def _checked(result: Path) -> CheckReport:
    try:
        report = from_json(result.read_bytes())
    except ValueError:  # it failed before it printed
        return CheckReport({}, [], [])
    items = {(item["path"], item["start_frame"]): item for item in reversed(report["items"])}
    return CheckReport(items, report["skipped"], report["notes"])


def requested_check() -> tuple[Job | None, CheckReport | None]:
    """Returns the job that the URL's `view` names, and its report once it has ended."""
    job = next((job for job in all_jobs(workspace) if job.id == param("view")), None) if param("view") else None
    return job, _checked(job.folder / RESULT) if job and job.kind == "check" and not job.is_live else None


def link(route: str, dataset: Path, row: Row, **query: object) -> str:
    """Returns the address of a row's range and crop at one of this module's routes."""
    box = row.crop._asdict() if row.crop else {}
    frames = {"start": row.start_frame, "end": row.end_frame}
    return url(route, dataset, file=row.path, **frames, **box, version=row.footage[:8], **query)


def _requested() -> tuple[Row, Footage]:
    box = Box(*map(int_param, Box._fields))
    row = Row(param("file"), int_param("start"), int_param("end") or None, crop=box if min(box[2:]) else None)
    return row, locate(requested_dataset(), row)


def _info(row: Row, footage: Footage) -> MediaInfo:
    row.require_inside(footage.source, info := footage.info or read.probe(footage.source))
    return info


def _require_viewer() -> None:
    if request.environ.get("waitress.client_disconnected", bool)():
        abort(408, "The browser has gone on to another clip.")


def _frames(
    source: Source, info: MediaInfo, indices: list[int], size: tuple[int, int], crop: Box | None = None
) -> Iterator[np.ndarray]:
    for frame in read.each_frame(source, info, indices, size, crop):
        _require_viewer()
        yield frame


def _cached(folder: str, source: Source, suffix: str, write: Callable[[Path], None], *facts: object) -> Path:
    name = digest_of(astuple(source), read.signature(source), *facts)
    file = workspace.internal(folder, name + suffix)
    with _making.setdefault(name, threading.RLock()):
        if not file.exists():
            with _decoding:
                _require_viewer()
                write(file)
    return file


def _save_picture(file: Path, pixels: np.ndarray) -> None:
    with atomic_file(file, durable=False) as partial:
        Image.fromarray(pixels).save(partial, quality=85)


def _fitted(size: MediaInfo | Box, side: int) -> tuple[int, int]:
    scale = min(side / max(size.height, size.width), 1)
    return max(round(size.height * scale), 1), max(round(size.width * scale), 1)


@routes.get("/clip")
def clip() -> Response:
    """A row's first frame, or with `moving` its frames. With a `view`, it is cut as that check says training would."""
    (row, footage), checked = _requested(), requested_check()[1]
    cut = item["cut"] if checked and (item := checked.item_of(footage, row)) else None
    side = _LARGE_SIDE if param("large") else _SIDE

    def write(file: Path) -> None:
        info = _info(row, footage)
        _write_cut(file, footage.source, info, row, cut or _whole(info, row), side)

    suffix = ".mp4" if param("moving") else ".jpg"
    return send_file(_cached("previews", footage.source, suffix, write, row.frames, row.crop, cut, side))


def _whole(info: MediaInfo, row: Row) -> Item:
    end, size = row.end(info), row.crop or info
    window = Window(row.start_frame, end, 1, 0, min(end - row.start_frame, _MOST_FRAMES), by_time=True)
    shape = {"height": size.height, "width": size.width}
    scaled = size.height, size.width
    return {"shape": shape, "window": window._asdict(), "scaled": scaled, "corner": (0, 0), "flipped": False}


def _write_cut(file: Path, source: Source, info: MediaInfo, row: Row, cut: Item, side: int) -> None:
    window, shape = Window(**cut["window"]), (cut["shape"]["height"], cut["shape"]["width"])
    scale = min(side / max(shape), 1)
    height, width, *scaled = (max(int(length * scale), 1) for length in (*shape, *cut["scaled"]))
    top, left = (int(place * scale) for place in cut["corner"])
    indices = window.indices(source, info)[: None if file.suffix == ".mp4" else 1]
    frames = (
        frame[top : top + height, left : left + width][:, :: -1 if cut["flipped"] else 1]
        for frame in _frames(source, info, indices, (scaled[0], scaled[1]), row.crop)
    )
    if file.suffix == ".mp4":
        stream_mp4(file, frames, info.fps / window.step if info.fps else DEFAULT_FPS, draft=True)
    else:
        [frame] = frames
        _save_picture(file, frame)


def sound_tracks(source: Source) -> Tracks:
    """Returns the file's audio tracks. It does not listen to them, which would take long for a film."""
    return () if is_folder(source) else _tracks(source, read.signature(source))


@lru_cache(256)
def _tracks(source: Source, version: object) -> Tracks:
    with open_content(source) as content:
        if image_format(source, content):
            return ()
        with open_decoder(source, content) as decoder:
            return choose_tracks(list_tracks(decoder.container), lambda number: True)


def _sound(source: Source, start: float, seconds: float) -> Sound | None:
    try:
        tracks, seconds = sound_tracks(source), min(seconds, _LONGEST_SOUND_SECONDS)
        return Sound(read_sound(source, start, seconds, _SOUND_RATE, tracks=tracks), _SOUND_RATE) if tracks else None
    except MediaError as error:
        logger.warning("A preview is silent. %s", error)
        return None


@routes.get("/clip/large")
def large_clip() -> Response:
    """A stretch of whole frames at their own times, with its sound. With `strip`, a row of small frames from it."""
    row, footage = _requested()
    if not (analysis := footage.analysis):
        abort(404, f"prepare has not read {row.path}. Prepare again.")

    def write(file: Path) -> None:
        info, times, strip = _info(row, footage), analysis.times(), list[np.ndarray]()
        first, end = row.start_frame, row.end(info)
        side = _LARGE_HDR_SIDE if any(note.startswith("HDR") for note in info.notes) else _LARGE_SIDE
        indices = list(range(first, end, -((first - end) // _MOST_LARGE_FRAMES)))
        size = max(round(_STRIP_HEIGHT * info.width / info.height), 1), _STRIP_HEIGHT
        count = min(max(round(_STRIP_ASPECT * info.height / info.width), 1), 64)
        middles = times[first] + (np.arange(count) + 0.5) / count * (times[end] - times[first])
        picked = (times[indices].searchsorted(middles, side="right") - 1).tolist()

        def frames() -> Iterator[np.ndarray]:
            for at, frame in enumerate(_frames(footage.source, info, indices, _fitted(info, side))):
                strip.extend(np.asarray(Image.fromarray(frame).resize(size)) for _ in range(picked.count(at)))
                yield frame
            _save_picture(file.with_suffix(".jpg"), np.concatenate(strip, axis=1))

        _drop_oldest(file.parent)
        sound = _sound(footage.source, times[first], times[end] - times[first])
        stream_mp4(file, frames(), analysis.fps, sound, draft=True, times=(times[indices] - times[first]).tolist())

    file = _cached("large-previews", footage.source, ".mp4", write, row.frames)
    return send_file(file.with_suffix(".jpg") if param("strip") else file)


def _drop_oldest(folder: Path) -> None:
    with suppress(OSError):  # another request may be doing the same, or sending the file
        for file in sorted(folder.glob("[!.]*.mp4"), key=os.path.getmtime)[:-_KEPT_LARGE_FILES]:
            file.unlink()
            file.with_suffix(".jpg").unlink()


@routes.get("/footage/picture")
def footage_picture() -> Response:
    """The first frame of a file that `prepare` may not have read."""
    path = workspace.path(param("path"), reading=True)
    if path.suffix.lower() not in MEDIA_SUFFIXES or not path.is_file():
        raise ReeltrainError(f"{param('path')} is not a video or a picture.")

    def write(file: Path) -> None:
        info = read.glance(source)
        _save_picture(file, read.read_frames(source, info, [0], _fitted(info, _SIDE))[0])

    return send_file(_cached("previews", source := Source(str(path)), ".jpg", write))
