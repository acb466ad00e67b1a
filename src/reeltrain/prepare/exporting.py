"""Exports the kept rows as clips with caption files, for tools that read no ranges or crops."""

import logging
import os
import re
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.core.files import digest_of, read_json, recover, require_version, write_json, write_text
from reeltrain.core.progress import count_of, progress
from reeltrain.core.textfile import read_text
from reeltrain.data.manifests.rows import as_captions
from reeltrain.data.media import read
from reeltrain.data.media.sound import has_sound, read_sound
from reeltrain.data.media.source import Box, MediaError, Source
from reeltrain.data.media.write import Sound, stream_mp4, write_video
from reeltrain.data.prepared import STATE
from reeltrain.prepare.analysis import Analysis
from reeltrain.prepare.instructions import with_trigger
from reeltrain.prepare.manifest import Row
from reeltrain.prepare.watching import CannotStore

logger = logging.getLogger(__name__)

VERSION = 2
CLIP_LIST = ".reeltrain-clips.json"
"""Records the clips and captions that were written. No other file in the folder is changed."""
_SOUND_RATE = 48_000


@dataclass
class _Written:
    caption: str
    footage: str = ""
    """The content hash of its original. Version 1 stored none, and wrote no sound."""
    datasets: list[str] = field(default_factory=list)
    """The datasets that list the clip, by their paths from the folder. The first one's caption is written."""


@dataclass
class Export:
    folder: Path
    dataset: Path
    trigger: str
    present: Collection[str | None]
    """The content hashes of the footage that exists now. Only a clip that could be written again is ever deleted."""

    def run(
        self,
        rows: list[tuple[Row, Source, Analysis | None]],
        rank: int,
        ranks: int,
        gather: Callable[[Any], list[Any]],
        failed: Callable[[object, ReeltrainError], None],
    ) -> None:
        named = [(_name(row, source, found), (row, source, found)) for row, source, found in rows if found]
        kept = {name: each for name, each in named if not each[0].left_out}
        written = read_clip_list(self.folder)
        if rank == 0:
            self.folder.mkdir(parents=True, exist_ok=True)
            recover(self.folder)

        def is_due(name: str) -> bool:
            return not (self.folder / name).exists() or (
                name in written and self._lacks_sound(written[name], *kept[name])
            )

        missing = gather(list(filter(is_due, kept)) if rank == 0 else None)[0][rank::ranks]
        with progress("Writing clips", len(missing)) as advance:
            for name in filter(kept.__contains__, missing):
                try:
                    _write_clip(self.folder / name, *kept[name])
                except ReeltrainError as error:
                    cause = None if isinstance(error, MediaError) else error.__cause__
                    failed(self.folder / name, CannotStore(cause) if isinstance(cause, OSError) else error)
                advance()
        gather(None)
        if rank == 0:
            for name, (*_, found) in named:
                if (name in kept and (self.folder / name).exists()) or name in written:
                    entry = written.setdefault(name, _Written(""))
                    entry.footage = found.folder.name
                    entry.datasets = entry.datasets or [self._owner]
            captions = {name: "".join(as_captions(row.caption)[:1]) for name, (row, *_) in kept.items()}
            self._follow(written, {name: with_trigger(text, self.trigger) for name, text in captions.items()})
            clips = {name: asdict(entry) for name, entry in written.items()}
            write_json(self.folder / CLIP_LIST, {"version": VERSION, "clips": clips})

    @property
    def _owner(self) -> str:
        is_near = self.dataset.anchor == self.folder.anchor
        return Path(os.path.relpath(self.dataset, self.folder) if is_near else self.dataset).as_posix()

    def _lacks_sound(self, entry: _Written, row: Row, source: Source, analysis: Analysis) -> bool:
        try:
            return not entry.footage and analysis.folder.name in self.present and has_sound(source, analysis.info)
        except MediaError:
            return False

    def _follow(self, written: dict[str, _Written], captions: dict[str, str]) -> None:
        """Writes caption files and removes dropped clips. A caption that the user edited stays, with its clip."""
        owner, last_copies = self._owner, []
        for name, entry in list(written.items()):
            if name in captions:  # a dataset that has moved leaves its old path behind
                others = [each for each in entry.datasets if Path(os.path.normpath(self.folder / each), STATE).is_dir()]
                entry.datasets = list(dict.fromkeys([*others, owner]))
            if owner not in entry.datasets:
                continue
            clip, file = self.folder / name, (self.folder / name).with_suffix(".txt")
            text = read_text(file).strip() if file.exists() else None
            is_edited = text not in (None, entry.caption, captions.get(name))
            if name in captions:
                if entry.datasets[0] == owner and not is_edited and clip.exists():
                    entry.caption = captions[name]
                    if entry.caption != (text or ""):
                        write_text(file, entry.caption)
            elif entry.datasets[1:]:
                entry.datasets.remove(owner)
            elif entry.footage not in self.present and clip.exists():
                last_copies.append(name)
            elif not is_edited:
                clip.unlink(missing_ok=True)
                file.unlink(missing_ok=True)
                del written[name]
        if last_copies:
            logger.warning(
                "%s keeps %s whose original is gone, such as %s. Delete any that you do not want.",
                self.folder,
                count_of(len(last_copies), "clip"),
                last_copies[0],
            )


def read_clip_list(folder: Path) -> dict[str, _Written]:
    if not (file := folder / CLIP_LIST).exists():
        return {}
    stored = read_json(file)
    require_version(file, stored.get("version"), VERSION)
    try:
        if stored["version"] == 1:
            return {Path(name).name: _Written(caption) for name, caption in stored["captions"].items()}
        return {Path(name).name: _Written(**entry) for name, entry in stored["clips"].items()}
    except (AttributeError, KeyError, TypeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise ReeltrainError(f"{file} is damaged: {cause}. Delete it: the clips beside it then stay.") from error


def _name(row: Row, source: Source, analysis: Analysis) -> str:
    """Returns a file name with a hash of the source, range and crop, so that a changed clip is written again."""
    stem = re.sub(r"[^\w-]+", "_", Path(str(source)).stem)[:60]
    tag = digest_of(analysis.folder.name, row.start_frame, row.end_frame, row.crop)[:6]
    return f"{stem}-{tag}.png" if analysis.info.frames == 1 else f"{stem}-{row.start_frame:06d}-{tag}.mp4"


def _write_clip(file: Path, row: Row, source: Source, analysis: Analysis) -> None:
    info = analysis.info
    row.require_inside(source, info)
    crop, end = row.crop or Box(0, 0, info.width, info.height), row.end(info)
    if info.frames == 1:
        write_video(file, read.read_frames(source, info, [0], (crop.height, crop.width), crop), 1)
        return
    crop = crop._replace(width=max(crop.width // 2 * 2, 1), height=max(crop.height // 2 * 2, 1))  # as H.264 needs
    times = analysis.times()
    moments = np.arange(times[row.start_frame], times[end] - 0.5 / analysis.fps, 1 / analysis.fps)
    numbers = (times.searchsorted(moments + 1e-3, side="right") - 1).clip(max=end - 1).tolist() or [row.start_frame]
    sound = None
    try:
        if has_sound(source, info):
            start, seconds = float(times[row.start_frame]), len(numbers) / analysis.fps
            sound = Sound(read_sound(source, start, seconds, _SOUND_RATE), _SOUND_RATE)
    except MediaError as error:
        logger.warning("%s gets no sound from %s: %s.", file, source, error.reason.partition(". ")[0])
    stream_mp4(file, read.each_frame(source, info, numbers, (crop.height, crop.width), crop), analysis.fps, sound)
