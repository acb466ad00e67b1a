"""A record's shots, each as a record of its own, and the sharing of a clip's length between them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from reeltrain.data.manifests.columns import match_columns
from reeltrain.data.manifests.rows import RowError, as_captions, as_frame
from reeltrain.data.media.source import Source
from reeltrain.data.records import Record, Unusable


def shot_records(record: Record) -> list[Record]:
    """A shot with no path is a range of the record's file, up to the next shot. One with no caption shares it."""
    shots = []
    for number, shot in enumerate((record.extras or {}).get("shots", ()), start=1):
        values = list(shot.values())
        cells: dict[str, Any] = {role: values[at] for role, at in match_columns(list(map(str, shot)), {}).worst_first}
        try:
            start, end = (as_frame(cells.get(role), role) for role in ("start_frame", "end_frame"))
            captions = as_captions(cells.get("caption"))
        except RowError as error:
            raise Unusable(f"in its shot {number}, {error}.") from error
        if not shot.get("path") and start is None and end is None:
            raise Unusable(f"its shot {number} says neither which file nor which frames. Give path or start_frame.")
        if end is not None and end <= (start or 0):
            raise Unusable(f"its shot {number} ends at frame {end}, before it starts. Correct the manifest.")
        source = Source(shot["path"]) if shot.get("path") else record.source
        crop = record.crop if source == record.source else None
        shots.append(Record(source, captions or record.captions, record.label, start or 0, end, crop=crop))
    for number, (shot, following) in enumerate(pairwise(shots)):
        if shot.end_frame is None and following.source == shot.source and following.start_frame > shot.start_frame:
            shots[number] = replace(shot, end_frame=following.start_frame)
    return shots


def share_out(total: int, wanted: Sequence[int]) -> list[int]:
    """Equal shares of `total`, except that none gets more than it wants, which leaves more for the others."""
    shares = [0] * len(wanted)
    for done, index in enumerate(sorted(range(len(wanted)), key=lambda index: (wanted[index], -index))):
        shares[index] = min(wanted[index], total // (len(wanted) - done))
        total -= shares[index]
    return shares
