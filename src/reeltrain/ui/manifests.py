"""A prepared dataset's rows: reading them quickly, choosing some, and editing them as a spreadsheet would."""

import json
from collections.abc import Callable
from pathlib import Path

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import digest_of
from reeltrain.core.progress import count_of
from reeltrain.data.manifests.rows import RowError, as_captions
from reeltrain.prepare.manifest import Row, read_rows
from reeltrain.ui.workspace import while_unchanged

SHOWN: dict[str, tuple[str, Callable[[Row], bool]]] = {
    "": ("All", lambda row: True),
    "kept": ("Kept", lambda row: not row.left_out),
    "out": ("Left out", lambda row: bool(row.left_out)),
    "bare": ("No caption", lambda row: not (row.left_out or row.caption)),
}
DROPPED = "dropped on the page"
CHANGES = {
    "replace": "Replace text",
    "before": "Add to the start",
    "after": "Add to the end",
    "set": "Set the whole caption",
    "drop": "Drop the clips",
    "restore": "Restore the clips",
}


@while_unchanged(4)
def rows_of(manifest: Path) -> list[Row]:
    """They are shared, and so not for changing."""
    return read_rows(manifest.parent)


@while_unchanged(1000)
def summary(manifest: Path) -> str:
    kept, out, bare = (sum(map(SHOWN[key][1], rows_of(manifest))) for key in ("kept", "out", "bare"))
    return count_of(kept, "clip") + f", {out:,} left out" * bool(out) + f", {bare:,} without a caption" * bool(bare)


def matching(rows: list[Row], show: str, text: str) -> list[int]:
    if show not in SHOWN:
        raise ReeltrainError(f"show cannot be {show!r:.40}. Choose from the list.")
    text, is_shown = text.casefold(), SHOWN[show][1]
    return [
        place
        for place, row in enumerate(rows)
        if is_shown(row) and (not text or text in f"{row.path}\n{row.caption}\n{row.left_out}".casefold())
    ]


def key_of(row: Row, place: int) -> str:
    return f"{place}-{_identity(row)}"


def _identity(row: Row) -> str:
    return digest_of(row.path, row.start_frame, row.end_frame)[:16]


def find(rows: list[Row], key: str) -> Row:
    """Even if `prepare` or an editor has moved it since the page was drawn."""
    place, _, identity = key.partition("-")
    likely = rows[int(place) : int(place) + 1] if place.isdecimal() and len(place) < 12 else []
    if found := next((row for part in (likely, rows) for row in part if _identity(row) == identity), None):
        return found
    raise ReeltrainError("This clip is no longer in the manifest. Load the page again.")


def set_caption(row: Row, caption: str) -> None:
    try:
        as_captions(caption := caption.strip())
    except RowError as error:
        raise ReeltrainError(f"{row.path}: {error}.") from None
    if caption != row.caption:
        row.caption, row.caption_by = caption, "user" * bool(caption)


def change(row: Row, how: str, old: str, new: str) -> None:
    """One of `CHANGES`. A row with a list of captions has each changed."""
    if how in ("drop", "restore"):
        row.left_out = (row.left_out or DROPPED) if how == "drop" else ""
        return
    try:
        captions = list(as_captions(row.caption)) or [""]
    except RowError as error:
        raise ReeltrainError(f"{row.path}: {error}.") from None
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
