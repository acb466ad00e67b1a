"""The requests that change a dataset's clips, and those that undo and redo them."""

from collections.abc import Iterator
from contextlib import contextmanager

from flask import Blueprint

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import digest_of
from reeltrain.core.progress import count_of
from reeltrain.data.media.source import Box
from reeltrain.prepare.analysis import Analysis
from reeltrain.prepare.editor import Change, Editor, changing
from reeltrain.prepare.manifest import DELETED, MANIFEST, Row
from reeltrain.prepare.proposing import rescore
from reeltrain.results.report.page import clipped
from reeltrain.ui import manifests
from reeltrain.ui.manifests import edited, key_of, requested_dataset, timecode, title_of
from reeltrain.ui.request import Reply, confirm, int_param, param

routes = Blueprint("changes", __name__)

_GONE = "is no longer in the manifest. Load the page again."


@contextmanager
def _requested_row() -> Iterator[tuple[Editor, Row]]:
    with changing(requested_dataset()) as editor:
        if not (places := manifests.places_of(editor.rows, [param("key")])):
            raise ReeltrainError(f"This clip {_GONE}")
        yield editor, editor.rows[places[0]]


def _save(editor: Editor, title: str, row: Row, new: Row) -> None:
    if new is not row:
        editor.apply(Change(title, {row.number: new}))


def _analysis(row: Row) -> Analysis:
    if not (analysis := manifests.locate(requested_dataset(), row).analysis):
        raise ReeltrainError(f"prepare has not read {title_of(row)}, so its size is unknown. Prepare again.")
    return analysis


def _with_range(row: Row, start: int, end: int, analysis: Analysis) -> Row:
    if max(start, end) > analysis.info.frames:
        raise ReeltrainError(f"{title_of(row)} ends at {timecode(analysis.times()[-1])}. Give an earlier time.")
    if start >= end:
        raise ReeltrainError("A clip must start before it ends. Move its other end first.")
    if (new := edited(row, frames=(start, end))) is not row:
        rescore(new, analysis)
    return new


@routes.post("/clip/caption")
def caption() -> Reply:
    with _requested_row() as (editor, row):
        if param("base") != digest_of(row.caption) and manifests.storable(param("caption")) != row.caption:
            confirm(
                f"Replace this caption with yours? It has changed meanwhile, to:\n\n{clipped(row.caption)}", "Replace"
            )
        new = manifests.with_caption(row, param("caption"))
        _save(editor, f"Edited a caption of {title_of(row)}", row, new)
    return {"note": "Saved", "base": digest_of(new.caption)}


@routes.post("/clip/trim")
def trim() -> Reply:
    with _requested_row() as (editor, row):
        analysis = _analysis(row)
        start, end = int_param("start", row.start_frame), int_param("end", row.end(analysis.info))
        _save(editor, f"Trimmed {title_of(row)}", row, _with_range(row, start, end, analysis))
    return {}


@routes.post("/clip/split")
def split() -> Reply:
    """Makes frame `at` the first of a new clip, with the same caption and crop."""
    with _requested_row() as (editor, row):
        analysis, at = _analysis(row), int_param("at")
        if not row.start_frame < at < (end := row.end(analysis.info)):
            raise ReeltrainError("Move the playhead into the clip, to where the second part should begin.")
        first, second = _with_range(row, row.start_frame, at, analysis), _with_range(row, at, end, analysis)
        second.number, second.origin = editor.new_number(), None
        title = f"Split {title_of(row)} at {timecode(analysis.times()[at])}"
        editor.apply(Change(title, {row.number: first, second.number: second}, {second.number: row.number}))
    return {}


@routes.post("/clip/join")
def join() -> Reply:
    """Extends a clip to the end of its file's next one, which goes."""
    with _requested_row() as (editor, row):
        if not (other := manifests.next_in_file(editor.rows, row)):
            raise ReeltrainError(f"This is the last clip of {title_of(row)}. Only clips of one file can be joined.")
        analysis = _analysis(row)
        end = max(row.end(analysis.info), other.end(analysis.info))
        new = edited(_with_range(row, row.start_frame, end, analysis), left_out=other.left_out and row.left_out)
        if other.caption and (not row.caption or row.caption_by == "trigger") and other.caption_by != "trigger":
            new = edited(new, caption=other.caption).copy(caption_by=other.caption_by)
        rows = {row.number: new, other.number: other.copy(hidden=DELETED)}
        editor.apply(Change(f"Joined two clips of {title_of(row)}", rows))
    return {}


@routes.post("/clip/crop")
def crop() -> Reply:
    with _requested_row() as (editor, row):
        info, box = _analysis(row).info, Box(*map(int_param, Box._fields))
        if not (box.width and box.height and box.fits(info)):
            raise ReeltrainError(f"The crop must lie inside the frame of {info.width} \u00d7 {info.height} pixels.")
        is_whole = (box.width, box.height) == (info.width, info.height)
        title = f"{'Removed the crop of' if is_whole else 'Cropped'} {title_of(row)}"
        _save(editor, title, row, edited(row, crop=None if is_whole else box))
    return {}


def _chosen(rows: list[Row]) -> list[Row]:
    """Returns the rows that `keys` names, or without any, all that the filter lists."""
    if not (keys := param("keys").split()):
        return [rows[place] for place in manifests.matching(rows, param("show"), param("find"))]
    if len(places := manifests.places_of(rows, keys)) < len(set(keys)):
        raise ReeltrainError(f"A selected clip {_GONE}")
    return [rows[place] for place in places]


@routes.post("/dataset/bulk")
def bulk() -> Reply:
    how, old, new = param("how"), param("old"), param("new")
    is_caption = how not in ("drop", "restore")
    if how not in manifests.CHANGES or bool(old) != (how == "replace") or (new and not is_caption):
        raise ReeltrainError("Fill in the old text only to replace it, and the new text only to change captions.")
    with changing(requested_dataset()) as editor:
        rows = _chosen(editor.rows)
        pairs = [(row, after) for row in rows if (after := manifests.changed(row, how, old, new)) is not row]
        if not pairs:
            broken = how == "restore" and next(filter(manifests.is_unreadable, rows), None)
            why = f" {title_of(broken)} cannot be read. Replace the file, and prepare again." if broken else ""
            raise ReeltrainError(f"That changes no clip.{why}")
        if is_caption or not param("keys"):
            first, second = (clipped(row.caption) or "(no caption)" for row in pairs[0])
            example = f" The first caption,\n\n{first}\n\nbecomes\n\n{second}" * is_caption
            confirm(f"{manifests.CHANGES[how]}: change {count_of(len(pairs), 'clip')}?{example}", "Change")
        what = count_of(len(pairs), "clip") if pairs[1:] else title_of(pairs[0][0])
        title = {"drop": f"Dropped {what}", "restore": f"Restored {what}"}.get(how)
        title = title or f"Edited {count_of(len(pairs), 'caption')}"
        editor.apply(Change(title, {row.number: row for _, row in pairs}))
    return {"note": f"{title}."}


@routes.post("/dataset/<any(undo, redo):way>")
def undo_or_redo(way: str) -> Reply:
    """The reply names the `clip` that changed, if it is one."""
    with changing(requested_dataset()) as editor:
        if not (title := editor.last_title(undone=way == "redo")):
            raise ReeltrainError(f"There is nothing to {way}.")
        change, spared = editor.reversal(undone=way == "redo")
        if spared:
            rest = f"{way.title()} it for the other {len(change.rows):,}?" if change.rows else "Skip this step?"
            confirm(
                f'{rest} Since "{title}", prepare or an edit of {MANIFEST} has changed {count_of(spared, "clip")} '
                "of it, which will stay as they are.",
                way.title() if change.rows else "Skip",
            )
        editor.apply(change)
    shown = [row for row in change.rows.values() if row and not row.hidden]
    return {"clip": key_of(shown[0])} if len({row.path for row in shown}) == 1 and len(shown) <= 2 else {}


@routes.post("/dataset/merge")
def merge() -> Reply:
    with changing(requested_dataset()):  # which brings the manifest up to date
        return {}
