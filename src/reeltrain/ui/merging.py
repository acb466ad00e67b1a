"""The three-way merge of a recipe's typed YAML with what the form or an editor has changed meanwhile."""

from contextlib import suppress
from difflib import SequenceMatcher
from functools import reduce
from itertools import pairwise

from reeltrain.core.errors import ReeltrainError
from reeltrain.ui.splicing import REMOVE, settings_of, with_key


def merged(original: str, typed: str, current: str) -> str | None:
    """Returns `typed` with the changes from `original` to `current`, or None if both change the same key or line."""
    if current in (original, typed):
        return typed
    with suppress(ReeltrainError):  # one of them is not valid YAML
        old, own, new = map(settings_of, (original, typed, current))
        changes = {key: new.get(key, REMOVE) for key in new | old if new.get(key, REMOVE) != old.get(key, REMOVE)}
        if any(own.get(key, REMOVE) not in (old.get(key, REMOVE), value) for key, value in changes.items()):
            return None
        ours, theirs = (
            reduce(lambda text, key: with_key(text, key, changes[key]), changes, start) for start in (typed, original)
        )
        kept = settings_of(ours)
        has_typed = all(kept.get(key) == value for key, value in own.items() if old.get(key, REMOVE) != value)
        # The lines differ if more than keys has changed, such as a comment. Keys may be added in any order.
        if sorted(theirs.splitlines()) == sorted(current.splitlines()) and has_typed:
            return ours
    return _by_lines(original, typed, current)


def _by_lines(original: str, *versions: str) -> str | None:
    old, edits = original.splitlines(), set()
    for new in map(str.splitlines, versions):
        steps = SequenceMatcher(None, old, new).get_opcodes()
        edits |= {(start, end, tuple(new[first:last])) for kind, start, end, first, last in steps if kind != "equal"}
    ordered = sorted(edits)
    if any(after[0] < before[1] for before, after in pairwise(ordered)):
        return None
    for start, end, lines in reversed(ordered):
        old[start:end] = lines
    return "".join(f"{line}\n" for line in old)
