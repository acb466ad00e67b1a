"""Bringing new proposals into a manifest that the user may have edited. The last ones tell which rows are theirs."""

import math
from collections.abc import Container
from dataclasses import replace

from reeltrain.prepare.manifest import SCORES, Row


def merge(
    current: list[Row], earlier: list[Row], proposed: list[Row], generated: Container[str], *, same_content: bool
) -> tuple[list[Row], list[Row]]:
    """Of one file: the rows for the manifest, and those to remember as proposed. `generated` has models' captions.

    A row that the user edited, added or deleted stays so, and nothing new is proposed over its frames.
    """
    old, new = ({_frames(row): row for row in rows} for rows in (earlier, proposed))
    # A row that is there already as it would be proposed was written just before a kill.
    old = {key: new[key] for row in current if (key := _frames(row)) in new} | old
    for row in current:
        if (key := _frames(row)) in new and _is_untouched(row, new[key], generated):
            old[key] = new[key]
    theirs = [row for row in current if not _is_untouched(row, old.get(_frames(row)), generated)]
    untouched = {_frames(row): row for row in current if _is_untouched(row, old.get(_frames(row)), generated)}
    edited = set(map(_frames, theirs))
    settled = [row for key, row in old.items() if key in edited or key not in untouched]
    claimed = theirs + settled
    accepted = [
        row for row in proposed if _frames(row) in untouched or not any(_overlap(row, each) for each in claimed)
    ]
    # Where a new row would cover the user's, the old ones beside theirs stay, so that no footage is lost.
    refused = [row for row in proposed if row not in accepted]
    beside = [
        old[key]
        for key in untouched
        if same_content and key not in new and any(_overlap(old[key], row) for row in refused)
    ]
    accepted = [row for row in accepted if not any(_overlap(row, each) for each in beside)] + beside
    rows = list(theirs)
    for row in accepted:
        before = untouched.get(_frames(row))
        if before and same_content and before.caption in generated and row.caption_by != "file":
            row = replace(row, caption=before.caption, caption_by=before.caption_by)
        rows.append(replace(row))
    return rows, settled + accepted


def _frames(row: Row) -> tuple[int, int | None]:
    return row.start_frame, row.end_frame


def _is_untouched(row: Row, proposal: Row | None, generated: Container[str]) -> bool:
    if proposal is None or (row.left_out, row.crop) != (proposal.left_out, proposal.crop):
        return False
    others = [{name: text for name, text in each.others.items() if name not in SCORES} for each in (row, proposal)]
    is_ours = row.caption == proposal.caption or (row.caption in generated and proposal.caption_by != "file")
    return is_ours and others[0] == others[1]


def _overlap(first: Row, second: Row) -> bool:
    return min(row.end_frame or math.inf for row in (first, second)) > max(first.start_frame, second.start_frame)
