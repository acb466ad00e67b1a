"""Exports the kept rows as clips with caption files, for tools that read no ranges or crops."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import digest_of, read_json, recover, require_version, write_json, write_text
from reeltrain.core.progress import progress
from reeltrain.core.textfile import read_text
from reeltrain.data.manifests.rows import as_captions
from reeltrain.data.media import read
from reeltrain.data.media.source import Box, MediaError, Source
from reeltrain.data.media.write import stream_mp4, write_video
from reeltrain.prepare.analysis import Analysis
from reeltrain.prepare.manifest import Row
from reeltrain.prepare.watching import CannotStore

VERSION = 1
_LIST = ".reeltrain-clips.json"
"""Records the clips and captions that were written. No other file in the folder is changed."""


def export_clips(
    folder: Path,
    rows: list[tuple[Row, Source, Analysis | None]],
    rank: int,
    ranks: int,
    gather: Callable[[Any], list[Any]],
    failed: Callable[[object, ReeltrainError], None],
) -> None:
    kept = {
        _name(row, source, found): (row, source, found) for row, source, found in rows if found and not row.left_out
    }
    if rank == 0:
        folder.mkdir(parents=True, exist_ok=True)
        recover(folder)
    missing = gather([name for name in kept if not (folder / name).exists()])[0][rank::ranks]
    with progress("Writing clips", len(missing)) as advance:
        for name in filter(kept.__contains__, missing):
            try:
                _write_clip(folder / name, *kept[name])
            except ReeltrainError as error:
                cause = None if isinstance(error, MediaError) else error.__cause__
                failed(folder / name, CannotStore(cause) if isinstance(cause, OSError) else error)
            advance()
    gather(None)
    if rank == 0:
        _write_captions(folder, {name: "".join(as_captions(row.caption)[:1]) for name, (row, *_) in kept.items()})


def _name(row: Row, source: Source, analysis: Analysis) -> str:
    """Returns a file name with a hash of the source, range and crop, so that a changed clip is written again."""
    stem = re.sub(r"[^\w-]+", "_", Path(str(source)).stem)[:60]
    tag = digest_of(analysis.folder.name, row.start_frame, row.end_frame, row.crop)[:6]
    return f"{stem}-{tag}.png" if analysis.info.frames == 1 else f"{stem}-{row.start_frame:06d}-{tag}.mp4"


def _write_clip(file: Path, row: Row, source: Source, analysis: Analysis) -> None:
    info = analysis.info
    crop, end = row.crop or Box(0, 0, info.width, info.height), row.end(info)
    if row.start_frame >= end:
        raise MediaError(source, "Its range lies outside the file. Correct the manifest.")
    if info.frames == 1:
        write_video(file, read.read_frames(source, info, [0], (crop.height, crop.width), crop), 1)
        return
    crop = crop._replace(width=max(crop.width // 2 * 2, 1), height=max(crop.height // 2 * 2, 1))  # as H.264 needs
    times = analysis.times()
    moments = np.arange(times[row.start_frame], times[end] - 0.5 / analysis.fps, 1 / analysis.fps)
    numbers = (times.searchsorted(moments + 1e-3, side="right") - 1).clip(max=end - 1).tolist() or [row.start_frame]
    stream_mp4(file, read.each_frame(source, info, numbers, (crop.height, crop.width), crop), analysis.fps)


def _write_captions(folder: Path, captions: dict[str, str]) -> None:
    """Writes caption files and removes dropped clips. A caption that the user edited stays, with its clip."""
    index = folder / _LIST
    stored: dict[str, Any] = read_json(index) if index.exists() else {"version": VERSION, "captions": {}}
    require_version(index, stored.get("version"), VERSION)
    written = {Path(name).name: caption for name, caption in stored["captions"].items()}
    for name in written | captions:
        clip, file = folder / name, (folder / name).with_suffix(".txt")
        text = read_text(file).strip() if file.exists() else None
        if text not in (None, written.get(name), captions.get(name)):
            continue
        if name not in captions:
            clip.unlink(missing_ok=True)
            file.unlink(missing_ok=True)
            del written[name]
        elif clip.exists():
            written[name] = captions[name]
            if captions[name] != (text or ""):
                write_text(file, captions[name])
    write_json(index, {"version": VERSION, "captions": written})
