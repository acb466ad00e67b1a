"""Proposes a file's rows: cuts its shots into clips around the user's edits, scores them, and judges them."""

import json
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median

import numpy as np

from reeltrain.data.manifests.columns import PAIRED_ROLES
from reeltrain.data.records import Record
from reeltrain.prepare.analysis import Analysis, Shot
from reeltrain.prepare.edits import overlap
from reeltrain.prepare.instructions import with_trigger
from reeltrain.prepare.manifest import DELETED, MODEL_LABELLED, SCORES, Row
from reeltrain.prepare.state import Settings, State

_STILL = 0.001
"""A frame is static if less than this share of it changes."""
_FROZEN = 0.75
_SAME_CLIP = 0.8
"""A model's caption stays with a row whose range changes by less than the rest of this share."""
_CLAIMED, _UNEDITED = -1, 0


def proposed_rows(
    path: str, records: Sequence[Record], analysis: Analysis, old: list[Row], state: State, *, labels: bool
) -> list[Row]:
    """Returns a file's new rows. Each frame keeps the edits that it had in the `old` ones.

    A range that the user set or deleted stays so, and nothing is proposed over it.
    """
    shares: list[list[Row]] = [[] for _ in records]
    rows = []
    for row in old:
        ranges = [(record.start_frame, record.end_frame or analysis.info.frames) for record in records]
        frames = row.origin or row.frames
        fits = [
            (
                overlap(frames, each),
                not (records[1:] and any(other.origin == frames for other in own)),
                each[0] - each[1],
            )
            for each, own in zip(ranges, shares, strict=True)
        ]
        if max(fits)[0]:
            shares[fits.index(max(fits))].append(row)
        elif row.edited or row.hidden:
            rows.append(row)
    for record, own in zip(records, shares, strict=True):
        rows += _of_record(_common(path, record, analysis, state, labels=labels), record, analysis, own, state.settings)
    return rows


def unreadable_row(path: str, digest: str, reason: str, old: list[Row]) -> list[Row]:
    """Returns the rows of a file that does not decode. Any from when it did stay, since it may again."""
    verdict = f"unreadable: {reason}"
    for row in (row for row in old if row.origin == (0, None)):
        row.verdict, row.left_out = verdict, row.left_out if "left_out" in row.edited else verdict
    return old or [Row(path, left_out=verdict, footage=digest, origin=(0, None), verdict=verdict)]


def _common(path: str, record: Record, analysis: Analysis, state: State, *, labels: bool) -> Row:
    """Returns the cells that all rows of a record share."""
    trigger = state.settings.trigger
    captions = [with_trigger(caption, trigger) for caption in record.captions] or [trigger]
    caption = captions[0] if len(captions) == 1 else json.dumps(captions, ensure_ascii=False)
    others = {role: state.path_of(file) or file for role in PAIRED_ROLES if (file := (record.extras or {}).get(role))}
    others |= {"label": record.label} if record.label and labels else {}
    author = "file" if record.captions else "trigger" * bool(trigger)
    return Row(path, caption=caption, caption_by=author, others=others, footage=analysis.folder.name)


def _of_record(common: Row, record: Record, analysis: Analysis, old: list[Row], settings: Settings) -> Iterator[Row]:
    fixed = [row for row in old if row.hidden == DELETED or "frames" in row.edited]
    free = [row for row in old if not (row.hidden == DELETED or "frames" in row.edited)]
    for row in fixed:
        others = {name: text for name, text in row.others.items() if name in SCORES} | common.others
        new = row.copy(caption=common.caption, caption_by=common.caption_by, others=others)
        yield row if row.hidden else _with_cells(new, row, row)
    # Each frame gets a label for its edits. No clip spans two labels, so no edit spreads to other frames.
    marks, labelled, templates = np.zeros(analysis.info.frames, np.int32), {frozenset[object](): _UNEDITED}, [common]
    for row in fixed:
        for start, end in filter(None, (row.origin, row.frames * (not row.hidden))):
            marks[start:end] = _CLAIMED
    for row in sorted(free, key=lambda row: bool(row.edited)):
        label = labelled.setdefault(frozenset(row.edits().items()), len(labelled))
        templates += [row] * (label == len(templates))
        marks[row.start_frame : row.end_frame] = label
    by_start, times = defaultdict(list), analysis.times()
    for row in free:
        by_start[row.start_frame].append(row)
    for shot in analysis.parts():
        first, last = max(shot.start, record.start_frame), min(shot.end, record.end_frame or shot.end)
        changes = (first + 1 + np.flatnonzero(np.diff(marks[first:last]))).tolist()
        for begin, stop in pairwise([first, *changes, last] if first < last else []):
            if marks[begin] == _CLAIMED:
                continue
            template = templates[marks[begin]]
            is_restored = "left_out" in template.edited and not template.left_out
            for start, end in _clips(shot._replace(start=begin, end=stop), times, settings, no_rest=is_restored):
                new = common.copy(start_frame=start, end_frame=end, origin=(start, end), crop=record.crop or shot.crop)
                _judge(new, analysis, shot, start > first, times, settings)
                same = next((row for row in by_start[start] if row.end_frame == end), None)
                new.number = same.number if same else 0
                _with_cells(new, same or template, same or _nearly(new, free))
                if (
                    is_restored
                    and shot.transition
                    and 2 * (end - start) < template.end(analysis.info) - template.start_frame
                ):
                    new.left_out, new.edited = new.verdict, new.edited - {"left_out"}  # newly found, at the row's edge
                yield new


def _nearly(new: Row, old: list[Row]) -> Row | None:
    for row in old:
        if row.end_frame and new.end_frame and row.start_frame < new.end_frame and new.start_frame < row.end_frame:
            longer = max(row.end_frame - row.start_frame, new.end_frame - new.start_frame)
            if overlap(row.frames, new.frames) >= _SAME_CLIP * longer:
                return row
    return None


def _with_cells(new: Row, edited: Row, captioned: Row | None) -> Row:
    """Gives a proposal the edits of one row, and the model-labelled caption of another."""
    new.edit(edited.edits())
    if "caption" in edited.edited:
        new.caption_by = edited.caption_by
    elif captioned and captioned.caption_by.startswith(MODEL_LABELLED) and new.caption_by != "file":
        new.caption, new.caption_by = captioned.caption, captioned.caption_by
    return new


def _clips(shot: Shot, times: np.ndarray, settings: Settings, *, no_rest: bool) -> Iterator[tuple[int, int]]:
    """Splits a shot to the longest length. With `no_rest`, a rest that is too short stays with the clip before it."""
    start = shot.start
    while start < shot.end:
        # The first frame that is shown at or after that time, so that the model's last frame is inside.
        timed_end = int(times.searchsorted(times[start] + settings.seconds - 1e-6))
        end = min(max(start + settings.frames if settings.frames else timed_end, start + 1), shot.end)
        rest = times[shot.end] - times[end]
        if shot.is_blank or shot.transition or (no_rest and rest < min(settings.min_seconds, settings.seconds) - 1e-6):
            end = shot.end
        yield start, end
        start = end


def _scores(row: Row, analysis: Analysis, frames: np.ndarray, times: np.ndarray) -> dict[str, float]:
    start, end, scores = row.start_frame, row.end(analysis.info), dict[str, float]()
    if analysis.info.frames > 1:
        scores = {"start_second": round(float(times[start]), 2), "seconds": round(float(times[end] - times[start]), 2)}
        scores["motion"] = round(100 * min(float(frames["motion"].mean()), 1), 1)
    scores["brightness"] = round(float(frames["luma"].mean()))
    if blurs := analysis.blur[bisect_left(analysis.blur, (start,)) : bisect_left(analysis.blur, (end,))]:
        scores["blur"] = round(median(blur for _, blur in blurs), 1)
    return scores


def _measures(row: Row, analysis: Analysis) -> np.ndarray:
    return analysis.frames(row.start_frame, min(row.end(analysis.info), row.start_frame + 10_000))


def _as_cells(scores: dict[str, float]) -> dict[str, str]:
    return {name: f"{score:.10g}" for name, score in scores.items()}


def rescore(row: Row, analysis: Analysis) -> None:
    """Updates the scores of a row whose range has changed, since `data.filter` may read them."""
    row.others |= _as_cells(_scores(row, analysis, _measures(row, analysis), analysis.times()))


def _judge(row: Row, analysis: Analysis, shot: Shot, is_rest: bool, times: np.ndarray, settings: Settings) -> None:
    """Fills in the row's scores, and any reason to leave it out."""
    start, end, is_video = row.start_frame, row.end(analysis.info), analysis.info.frames > 1
    frames, seconds = _measures(row, analysis), float(times[end] - times[start])
    scores = _scores(row, analysis, frames, times)
    is_whole = end - start == settings.frames or seconds >= settings.seconds - 1e-6
    if shot.transition:
        row.verdict = shot.transition
    elif shot.is_blank:
        row.verdict = "black" if scores["brightness"] < 128 else "white"
    elif is_video and analysis.info.fps and end - start < 0.99 * settings.min_fps * seconds:
        row.verdict = f"too slow: {(end - start) / seconds:.2g} fps"
    elif is_video and not is_whole and seconds < settings.min_seconds - 1e-6:
        row.verdict = "too short: the rest of a long shot" if is_rest else "too short"
    elif is_video and np.mean(frames["motion"] < _STILL) > _FROZEN:
        row.verdict = "frozen"
    elif scores.get("blur", 0) > settings.max_blur:
        row.verdict = "blurred"
    row.left_out, row.others = row.verdict, _as_cells(scores) | row.others
