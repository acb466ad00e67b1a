"""Keeps rows with their footage when files are renamed, swapped, replaced, deleted or brought back."""

from collections import defaultdict
from collections.abc import Callable, Mapping

from reeltrain.prepare.edits import spread
from reeltrain.prepare.manifest import DELETED, MISSING, Row


def follow_footage(
    rows: list[Row], digests: Mapping[str, str | None], key_of: Callable[[Row], str]
) -> tuple[list[Row], list[str]]:
    """Returns the rows with the paths that their footage has now, and the files that left edited rows behind.

    `digests` has the content hash at each path, or None where the file is gone. It lacks files that cannot be seen.
    Rows whose footage is nowhere are hidden until it is back.
    """
    files: dict[tuple[str, str, bool], list[Row]] = defaultdict(list)
    for row in rows:
        _settle_footage(row, digests.get(key_of(row)))
    waiting = {(row.footage, key_of(row)) for row in rows if row.hidden == MISSING}
    waiting -= {(row.footage, key_of(row)) for row in rows if not row.hidden}
    for row in rows:
        file = row.footage, key_of(row)
        files[*file, row.hidden == MISSING or file in waiting].append(row)
    paths, claims = defaultdict(list), defaultdict(list)
    for path, digest in digests.items():
        paths[digest].append(path)
    for (footage, path, is_waiting), own in files.items():
        claims[footage].append((path, is_waiting, own))
    result, left_behind = [], []
    for footage, groups in claims.items():
        if footage and paths[footage]:
            result += _placed(groups, paths[footage], digests)
            continue
        for path, _, own in groups:
            # A row with no hash is of a file that never opened. The user's own stays, as they may bring the file.
            is_gone = path in digests and (footage or any(row.origin for row in own))
            left_behind += [path] * bool(is_gone and any(row.edited and not row.hidden for row in own))
            for row in own if is_gone else ():
                row.hidden = row.hidden or MISSING
            result += [] if is_gone and not footage else own
    places = {id(row): at for at, row in enumerate(rows)}
    return sorted(result, key=lambda row: places.get(id(row), len(rows))), left_behind


def _settle_footage(row: Row, digest: str | None) -> None:
    """Gives a row that the user added, or pointed at another file, that file's content hash."""
    if digest and ("path" in row.edited or not (row.footage or row.origin)):
        if row.footage != digest:
            row.footage, row.origin, row.verdict = digest, None, ""
            row.edited |= set(row.cells()) - {"caption"}
        row.edited -= {"path"}


def _placed(groups: list[tuple[str, bool, list[Row]]], paths: list[str], digests: Mapping[str, object]) -> list[Row]:
    """Deals the paths of identical files to their groups of rows. A group with none gives its edits to the first."""

    def rank(group: tuple[str, bool, list[Row]]) -> tuple[object, ...]:
        path, is_waiting, own = group
        kept = sum(not (row.left_out or row.hidden == DELETED) for row in own)
        return is_waiting, -kept, all(row.verdict for row in own), path not in paths

    unseen = [group for group in groups if group[0] not in digests and not group[1]]
    seen = sorted((group for group in groups if group[0] in digests or group[1]), key=rank)
    moved = max(len(paths) - len(seen), 0)
    winners, losers = (seen + unseen[:moved])[: len(paths)], seen[len(paths) :]
    free, homeless, placed = dict.fromkeys(paths), [], []
    for path, _, own in winners:
        placed.append(own)
        if path in free:
            del free[path]
        else:
            homeless.append((path.rpartition("/")[2], own))
    for name, own in homeless:
        del free[path := min(free, key=lambda each: each.rpartition("/")[2] != name)]
        for row in own:
            row.path = path
    for row in (row for own in placed for row in own if row.hidden == MISSING):
        row.hidden = ""
    for row in (row for *_, own in losers for row in own):
        if not (row.is_dropped and row.verdict) and (row.edits() or row.is_dropped):  # tidying up a copy drops no shot
            placed[0] = spread(placed[0], row, row.edits(), delete=row.hidden == DELETED, weak=True)
    return [row for own in [*placed, *(own for *_, own in unseen[moved:])] for row in own]
