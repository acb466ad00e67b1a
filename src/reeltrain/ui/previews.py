"""A row of a manifest as a small picture or video, cut by the code that cuts it for training."""

import threading
from dataclasses import astuple
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import atomic_file, digest_of
from reeltrain.data.clips import Window
from reeltrain.data.media import read
from reeltrain.data.media.source import MediaInfo, Source
from reeltrain.data.media.write import stream_mp4
from reeltrain.prepare.manifest import MANIFEST, STATE, Row
from reeltrain.prepare.state import State
from reeltrain.ui.workspace import Workspace, while_unchanged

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


@while_unchanged(2)
def _state(file: Path) -> State:
    return State(file.parents[1])


def locate(workspace: Workspace, dataset: Path, row: Row) -> Footage:
    file = workspace.path(dataset / STATE / "state.json")
    state = _state(file) if file.exists() else State(dataset)
    source = state.source_of(row.path)
    workspace.tree(source.path, reading=True)
    proposal = state.proposals.get(state.key_of(row))
    analysis = state.analyses.get(proposal.digest) if proposal and proposal.digest.isalnum() else None
    return Footage(source, analysis.info if analysis else None)


def preview(workspace: Workspace, dataset: Path, row: Row, cut: Cut | None, *, moving: bool) -> Path:
    """Without a `cut`, all of the row's range and crop. It is made once."""
    source, info = locate(workspace, dataset, row)
    name = digest_of(astuple(source), read.signature(source), row.start_frame, row.end_frame, row.crop, cut)
    file = workspace.own("previews", f"{name}.{'mp4' if moving else 'jpg'}")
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
