"""The rows of a prepared dataset: reading, filtering, editing and previewing them."""

import csv
import io
import json
import re
import threading
from collections.abc import Callable
from dataclasses import astuple
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import atomic_file, digest_of
from reeltrain.core.progress import count_of
from reeltrain.data.clips import Window
from reeltrain.data.manifests.delimited import delimited_rows
from reeltrain.data.manifests.rows import RowError, as_captions
from reeltrain.data.media import read
from reeltrain.data.media.source import MediaInfo, Source
from reeltrain.data.media.write import stream_mp4
from reeltrain.data.prepared import STATE
from reeltrain.prepare.manifest import MANIFEST, Row, read_rows
from reeltrain.prepare.state import State
from reeltrain.ui.workspace import Workspace, cache_by_stat

FILTERS: dict[str, tuple[str, Callable[[Row], bool]]] = {
    "": ("All", lambda row: True),
    "kept": ("Kept", lambda row: not row.left_out),
    "out": ("Left out", lambda row: bool(row.left_out)),
    "bare": ("No caption", lambda row: not (row.left_out or row.caption)),
}
_CONTROLS = re.compile(r"[\0-\x08\x0b-\x1f\x7f]")
DROPPED = "dropped on the page"
CHANGES = {
    "replace": "Replace text",
    "before": "Add to the start",
    "after": "Add to the end",
    "set": "Set the whole caption",
    "drop": "Drop the clips",
    "restore": "Restore the clips",
}


@cache_by_stat(4)
def rows_of(manifest: Path) -> list[Row]:
    """Returns the cached rows, which callers must not change."""
    return read_rows(manifest.parent)


@cache_by_stat(1000)
def summary(manifest: Path) -> str:
    kept, out, bare = (sum(map(FILTERS[key][1], rows_of(manifest))) for key in ("kept", "out", "bare"))
    return count_of(kept, "clip") + f", {out:,} left out" * bool(out) + f", {bare:,} without a caption" * bool(bare)


def matching(rows: list[Row], show: str, text: str) -> list[int]:
    if show not in FILTERS:
        raise ReeltrainError(f"show cannot be {show!r:.40}. Choose from the list.")
    text, is_shown = text.casefold(), FILTERS[show][1]
    return [
        place
        for place, row in enumerate(rows)
        if is_shown(row) and (not text or text in f"{title_of(row)}\n{row.caption}\n{row.left_out}".casefold())
    ]


def title_of(row: Row) -> str:
    return row.path.rpartition("/")[2]


def is_unreadable(row: Row) -> bool:
    return row.left_out.startswith("unreadable:")


def key_of(row: Row, place: int) -> str:
    return f"{place}-{_identities(row)[0]}"


def _identities(row: Row) -> list[str]:
    """By its number, since `prepare` may give its path to other footage. A manifest may have no numbers yet."""
    return [digest_of(name, *row.frames)[:16] for name in (row.number, row.path) if name]


def find(rows: list[Row], key: str) -> Row:
    """Returns the row with this key, even if `prepare` or an editor has moved it since the page was drawn."""
    place, _, identity = key.partition("-")
    likely = rows[int(place) : int(place) + 1] if place.isdecimal() and len(place) < 12 else []
    if found := next((row for part in (likely, rows) for row in part if identity in _identities(row)), None):
        return found
    raise ReeltrainError("This clip is no longer in the manifest. Load the page again.")


def _captions(row: Row, text: str) -> list[str]:
    try:
        return list(as_captions(text))
    except RowError as error:
        raise ReeltrainError(f"{row.path}: {error}.") from None


def storable(caption: str) -> str:
    """Returns the caption without control characters, and on one line if a manifest could not hold its line breaks."""
    caption = _CONTROLS.sub(" ", caption).strip()
    if "\n" not in caption:
        return caption
    csv.writer(written := io.StringIO(newline=None)).writerows([("path", "caption", "by"), ("a.mp4", caption, "user")])
    written.seek(0)
    read_back = [list(cells) for _, _, cells, _ in delimited_rows(written, MANIFEST, {}, [])]
    return caption if read_back == [["a.mp4", caption, "user"]] else " ".join(caption.split())


def set_caption(row: Row, caption: str) -> None:
    _captions(row, caption := storable(caption))
    if caption != row.caption:
        row.caption, row.caption_by = caption, "user" * bool(caption)


def change(row: Row, how: str, old: str, new: str) -> None:
    """Applies one of `CHANGES`. To drop a row, `new` may give the reason."""
    if how in ("drop", "restore"):
        if not is_unreadable(row):
            row.left_out = (row.left_out or storable(new) or DROPPED) if how == "drop" else ""
        return
    captions = _captions(row, row.caption) or [""]
    edits = {
        "replace": lambda caption: caption.replace(old, new) if old else caption,
        "before": lambda caption: _joined(new, caption),
        "after": lambda caption: _joined(caption, new),
    }
    edited = [new] if how == "set" else list(map(edits[how], captions))
    if edited != captions:
        set_caption(row, edited[0] if len(edited) == 1 else json.dumps(edited, ensure_ascii=False))


def _joined(first: str, second: str) -> str:
    first, second = first.strip(), second.strip()
    if not (first and second):
        return (first or second).strip(", ")
    return first + second if second[0] in ",.;:" else f"{first} {second}"


_SIDE = 512
_MOST_FRAMES = 1000
_USUAL_FPS = 16
_decoding = threading.Semaphore(4)

Cut = dict[str, Any]
"""An item's `cut` in the output of `check --json`."""


class Footage(NamedTuple):
    source: Source
    info: MediaInfo | None
    """None for a file that `prepare` could not read, or has not seen."""


@cache_by_stat(2)
def _state(file: Path) -> State:
    return State(file.parents[1])


def locate(workspace: Workspace, dataset: Path, row: Row) -> Footage:
    file = workspace.path(dataset / STATE / "state.json")
    state = _state(file) if file.exists() else State(dataset)
    source = state.source_of(row.path)
    workspace.tree(source.path, reading=True)
    analysis = state.analysis_of(row)
    return Footage(source, analysis.info if analysis else None)


def preview(workspace: Workspace, dataset: Path, row: Row, cut: Cut | None, *, moving: bool) -> Path:
    """Returns a cached JPEG or MP4, cut by training's code. Without a `cut` it shows the row's range and crop."""
    source, info = locate(workspace, dataset, row)
    name = digest_of(astuple(source), read.signature(source), row.start_frame, row.end_frame, row.crop, cut)
    file = workspace.internal("previews", f"{name}.{'mp4' if moving else 'jpg'}")
    with _decoding:
        if not file.exists():
            info = info or read.probe(source)
            _write(file, source, info, row, cut or _whole(info, row))
    return file


def _whole(info: MediaInfo, row: Row) -> Cut:
    end, size = min(row.end_frame or info.frames, info.frames), row.crop or info
    if row.start_frame >= end:
        raise ReeltrainError(f"{row.path} has {info.frames} frames, and none from {row.start_frame}. Edit {MANIFEST}.")
    window = Window(row.start_frame, end, 1, 0, min(end - row.start_frame, _MOST_FRAMES), by_time=True)
    shape = {"height": size.height, "width": size.width}
    scaled = size.height, size.width
    return {"shape": shape, "window": window._asdict(), "scaled": scaled, "corner": (0, 0), "flipped": False}


def _write(file: Path, source: Source, info: MediaInfo, row: Row, cut: Cut) -> None:
    window, shape = Window(**cut["window"]), (cut["shape"]["height"], cut["shape"]["width"])
    scale = min(_SIDE / max(shape), 1)
    height, width, *scaled = (max(int(side * scale), 1) for side in (*shape, *cut["scaled"]))
    top, left = (int(place * scale) for place in cut["corner"])
    indices = window.indices(source, info)[: None if file.suffix == ".mp4" else 1]
    frames = (
        frame[top : top + height, left : left + width][:, :: -1 if cut["flipped"] else 1]
        for frame in read.each_frame(source, info, indices, (scaled[0], scaled[1]), row.crop)
    )
    if file.suffix == ".mp4":
        stream_mp4(file, frames, info.fps / window.step if info.fps else _USUAL_FPS)
        return
    [frame] = frames
    with atomic_file(file, durable=False) as partial:
        Image.fromarray(frame).save(partial, quality=85)
