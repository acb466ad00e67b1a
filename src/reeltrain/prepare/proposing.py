"""Proposes the manifest's rows: cuts shots into clips, scores them, and marks those to leave out."""

import json
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from reeltrain.data.manifests.columns import PAIRED_ROLES
from reeltrain.data.media.source import Box, Source
from reeltrain.data.records import Record
from reeltrain.prepare.analysis import Analysis, Shot
from reeltrain.prepare.duplicates import Stretch, find_duplicates
from reeltrain.prepare.instructions import with_trigger
from reeltrain.prepare.manifest import Row, read_rows
from reeltrain.prepare.state import Proposal, Settings, State

_STILL = 0.001
"""A frame is static if less than this share of it changes."""
_FROZEN = 0.75


@dataclass
class Clip:
    record: Record
    analysis: Analysis
    start: int
    end: int
    crop: Box | None
    scores: dict[str, float]
    left_out: str = ""

    @property
    def is_still(self) -> bool:
        return self.analysis.info.frames == 1


def choose_clips(record: Record, analysis: Analysis, settings: Settings) -> Iterator[Clip]:
    times = analysis.times()
    for shot in analysis.shots:
        start, last = max(shot.start, record.start_frame), min(shot.end, record.end_frame or shot.end)
        first = start
        while start < last:
            # The first frame that is shown at or after that time, so that the model's last frame is inside.
            timed_end = int(times.searchsorted(times[start] + settings.seconds - 1e-6))
            end = start + settings.frames if settings.frames else timed_end
            end = last if shot.is_blank else min(max(end, start + 1), last)
            yield _scored(record, analysis, shot._replace(start=start, end=end), start > first, times, settings)
            start = end


def _scored(
    record: Record, analysis: Analysis, part: Shot, is_rest: bool, times: np.ndarray, settings: Settings
) -> Clip:
    start, end = part.start, part.end
    frames, seconds = analysis.frames(start, min(end, start + 10_000)), float(times[end] - times[start])
    clip = Clip(record, analysis, start, end, record.crop or part.crop, {})
    if not clip.is_still:
        clip.scores = {"start_second": round(float(times[start]), 2), "seconds": round(seconds, 2)}
        clip.scores["motion"] = round(100 * min(float(frames["motion"].mean()), 1), 1)
    clip.scores["brightness"] = round(float(frames["luma"].mean()))
    if blurs := analysis.blur[bisect_left(analysis.blur, (start,)) : bisect_left(analysis.blur, (end,))]:
        clip.scores["blur"] = round(median(blur for _, blur in blurs), 1)
    is_whole = end - start == settings.frames or seconds >= settings.seconds - 1e-6
    if part.is_blank:
        clip.left_out = "black" if clip.scores["brightness"] < 128 else "white"
    elif not clip.is_still and not is_whole and seconds < settings.min_seconds - 1e-6:
        clip.left_out = "too short: the rest of a long shot" if is_rest else "too short"
    elif not clip.is_still and np.mean(frames["motion"] < _STILL) > _FROZEN:
        clip.left_out = "frozen"
    elif clip.scores.get("blur", 0) > settings.max_blur:
        clip.left_out = "blurred"
    return clip


def proposals_for(
    records: Sequence[Record], findings: Mapping[Source, Analysis | str], state: State, *, labels: bool
) -> dict[str, Proposal]:
    """Returns the proposals by path. `findings` has each file's analysis, or why it is unreadable."""
    proposals: dict[str, Proposal] = {}
    clips: list[tuple[str, Clip]] = []
    for record in records:
        found, path = findings.get(record.source), state.path_of(record.source)
        if path and isinstance(found, str):
            proposals[path] = Proposal("", [Row(path, left_out=f"unreadable: {found}")])
        elif path and isinstance(found, Analysis):
            proposals[path] = Proposal(found.folder.name)
            clips += [(path, clip) for clip in choose_clips(record, found, state.settings)]
    _mark_duplicates([pair for pair in clips if not pair[1].left_out], _kept_elsewhere(state, proposals))
    for path, clip in clips:
        proposals[path].rows.append(_row(path, clip, state, labels=labels))
    return proposals


def _kept_elsewhere(state: State, now: Mapping[str, Proposal]) -> list[Stretch]:
    """Returns the kept rows from other raw folders."""
    paths = [path for path in state.proposals if path not in now and state.exists(path)]
    others = {path: state.analyses.get(state.proposals[path].digest) for path in paths}
    found = ((row, others.get(state.key_of(row))) for row in read_rows(state.dataset) if not row.left_out)
    return [
        Stretch(analysis, row.start_frame, row.end_frame or analysis.info.frames, row.path)
        for row, analysis in found
        if analysis and row.start_frame < row.end(analysis.info)
    ]


def _mark_duplicates(kept: list[tuple[str, Clip]], elsewhere: list[Stretch]) -> None:
    def priority(pair: tuple[str, Clip]) -> tuple[float, ...]:
        """Prefers the longest copy, then one with a caption, the largest and the sharpest."""
        path, clip = pair
        size = clip.crop or clip.analysis.info
        length, blur = round(2 * clip.scores.get("seconds", 0)), round(clip.scores.get("blur", 0))
        return -length, not clip.record.captions, -size.width * size.height, blur, len(path)

    kept = sorted(kept, key=priority)
    stretches = elsewhere + [Stretch(clip.analysis, clip.start, clip.end, path) for path, clip in kept]
    for place, original in find_duplicates(stretches).items():
        if place >= len(elsewhere):
            other = stretches[original]
            where = f" from frame {other.start}" * (other.analysis.info.frames > 1)
            kept[place - len(elsewhere)][1].left_out = f"duplicate of {other.name.rpartition('/')[2]}{where}"


def _row(path: str, clip: Clip, state: State, *, labels: bool) -> Row:
    record, trigger = clip.record, state.settings.trigger
    captions = [with_trigger(caption, trigger) for caption in record.captions] or [trigger]
    caption = captions[0] if len(captions) == 1 else json.dumps(captions, ensure_ascii=False)
    author = "file" if record.captions else "trigger" * bool(trigger)
    others = {name: f"{score:.10g}" for name, score in clip.scores.items()}
    others |= {role: state.path_of(file) or file for role in PAIRED_ROLES if (file := (record.extras or {}).get(role))}
    others |= {"label": record.label} if record.label and labels else {}
    return Row(path, clip.start, clip.end, clip.left_out, caption, author, clip.crop, others)
