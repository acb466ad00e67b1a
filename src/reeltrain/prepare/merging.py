"""Brings a dataset's rows up to date with its footage and its settings, and marks the duplicates among them."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache

from reeltrain.data.media.source import Source
from reeltrain.data.records import Listing, Record
from reeltrain.prepare.analysis import Analysis
from reeltrain.prepare.duplicates import Stretch, find_duplicates
from reeltrain.prepare.following import follow_footage
from reeltrain.prepare.history import Revision
from reeltrain.prepare.manifest import MANIFEST, Row
from reeltrain.prepare.proposing import proposed_rows, unreadable_row
from reeltrain.prepare.state import State

logger = logging.getLogger(__name__)


def update_rows(
    revision: Revision,
    listing: Listing,
    digests: Mapping[str, str | None],
    findings: Mapping[Source, Analysis | str],
    state: State,
) -> None:
    """Updates the revision. `findings` has each listed file's analysis, or why it is unreadable."""
    revision.set_trigger(state.settings.trigger)
    places = {row.number: at for at, row in enumerate(revision.shown)}
    were_kept = {row.number for row in revision.rows if not row.verdict}
    rows, left_behind = follow_footage(revision.rows, digests, state.key_of)
    edited = [row for row in rows if (row.edited or row.is_dropped) and not row.verdict]
    for path in left_behind:
        logger.warning(
            "%s is gone, or holds other footage now. Your edits to its rows come back with the old file.", path
        )
    for row in rows:
        if not (row.footage or row.hidden or row.left_out) and digests.get(state.key_of(row), "") is None:
            logger.warning("%s has a row for %s, which does not exist. Correct or delete it.", MANIFEST, row.path)
    records: dict[str, list[Record]] = defaultdict(list)
    for record in listing.records:
        if record.source in findings and (name := state.path_of(record.source)):
            records[name].append(record)
    files: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in rows:
        files[state.key_of(row), row.footage].append(row)
    proposed: list[Row] = []
    listed = {state.key_of(row) for row in rows if row.footage and not row.hidden}
    for path, own in records.items():
        found, file = findings[own[0].source], (path, digests.get(path) or "")
        if isinstance(found, Analysis):
            files[file] = proposed_rows(path, own, found, files[file], state, labels=listing.layout != "classes")
            proposed += files[file]
        elif file[1] or path not in listed:  # rows outlive a file that cannot be opened for now
            files[file] = unreadable_row(*file, found, files[file])
    order = {path: at for at, path in enumerate(dict.fromkeys(path for path, _ in files))}
    in_order = sorted(files, key=lambda file: order[file[0]])
    rows = [row for file in in_order for row in sorted(files[file], key=lambda row: row.start_frame)]
    for row in rows:
        if not (row.caption or "caption" in row.edited or row.origin == (0, None)):  # as in files of another folder
            row.caption, row.caption_by = revision.trigger, "trigger" * bool(revision.trigger)
    copies = _Copies(state)
    judged = [row for row in proposed if not (row.verdict or row.hidden or "frames" in row.edited)]
    copies.mark(judged, rows, were_kept)
    copies.pass_on_edits(edited, [row for row in judged if not row.verdict and row.number not in were_kept])
    if all(row.hidden or row.number in places for row in rows):
        rows.sort(
            key=lambda row: places.get(row.number, -1)
        )  # the order is part of a run's data, and may be the user's
    revision.rows = rows


class _Copies:
    def __init__(self, state: State) -> None:
        self._state = state
        self._analysis = cache(lambda digest: state.analysis_of(Row("", footage=digest)) if digest else None)

    def _stretch(self, row: Row) -> Stretch | None:
        """Returns the frames that were proposed for the row, since a copy has those that the user trimmed too."""
        start, end = row.origin or row.frames
        if not (analysis := self._analysis(row.footage)) or start >= min(end or start + 1, analysis.info.frames):
            return None
        end = min(end or analysis.info.frames, analysis.info.frames)
        return Stretch(analysis, start, end, f"{row.footage} {row.path}")

    def _found(self, known: list[Row], rows: list[Row], *, among_known: bool) -> Iterator[tuple[Row, Row]]:
        """Yields each of `rows` that is a copy of an earlier or a `known` row, with that row."""
        known = [row for row in known if self._stretch(row)]
        every = known + rows
        stretches = list(filter(None, map(self._stretch, every)))
        for place, original in find_duplicates(stretches, len(known) if among_known else None).items():
            row, other = every[place], every[original]
            if row.footage != other.footage:
                self._state.copies.add((min(row.footage, other.footage), max(row.footage, other.footage)))
            if place >= len(known):
                yield row, other

    def _reason(self, original: Row) -> str:
        is_video = original.end_frame != 1
        where = original.path.rpartition("/")[2] + f" from frame {original.start_frame}" * is_video
        return f"duplicate of {where}" + ", which you left out" * original.is_dropped

    def mark(self, judged: list[Row], rows: list[Row], were_kept: set[int]) -> None:
        """Leaves out the duplicates among `judged`. The user's own ranges and other folders' rows come before them."""

        def priority(row: Row) -> tuple[float, ...]:
            """Prefers a copy that the user cropped, then the longest, a captioned one, the largest and the sharpest."""
            analysis = self._analysis(row.footage)
            area = size.width * size.height if (size := row.crop or (analysis and analysis.info)) else 0
            length, blur = round(2 * float(row.others.get("seconds", 0))), round(float(row.others.get("blur", 0)))
            is_new = row.number not in were_kept
            lacks_caption = row.caption_by != "file" and (is_new or row.caption_by != "user")
            return "crop" not in row.edited, -length, lacks_caption, -area, blur, is_new, len(row.path)

        own = set(map(id, judged))
        others = [row for row in rows if id(row) not in own and not (row.hidden or row.left_out)]
        for row, original in self._found(others, sorted(judged, key=priority), among_known=False):
            row.verdict = self._reason(original)
            row.left_out = row.left_out if "left_out" in row.edited else row.verdict

    def pass_on_edits(self, edited: list[Row], new: list[Row]) -> None:
        """Gives each newly kept copy of an `edited` row its caption and added columns, or drops it like that row."""
        for row, original in self._found(edited, new, among_known=True) if edited and new else ():
            cells = {
                name: cell for name, cell in original.edits().items() if name not in ("frames", "crop", "left_out")
            }
            cells |= {"left_out": self._reason(original)} if original.is_dropped else {}
            row.edit({name: cell for name, cell in cells.items() if name not in row.edited})
