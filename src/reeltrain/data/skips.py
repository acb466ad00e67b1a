"""Groups skipped files by cause, so that a common one cannot hide the others."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from reeltrain.data.records import Skip

_PARTICULARS = re.compile(r"(?<!\S)\S*[/\\]\S*|'[^']*'|\d+")  # paths, quoted cells and numbers
RESTORE_ROW = "To train on it, empty its left_out cell"


def is_left_out(skip: Skip) -> bool:
    """Whether the manifest leaves the row out on purpose, so that there is nothing to warn of."""
    return RESTORE_ROW in skip.reason


def by_cause(skips: Iterable[Skip]) -> list[list[Skip]]:
    """Returns the groups, the largest first."""
    groups = defaultdict(list)
    for skip in skips:
        groups[_PARTICULARS.sub("", skip.reason)].append(skip)
    return sorted(groups.values(), key=len, reverse=True)


def skip_lines(skips: Iterable[Skip], causes: int | None, each: int) -> Iterator[str]:
    """Yields up to `each` files of up to `causes` groups, and counts the rest."""
    groups = by_cause(skips)
    for group in groups[:causes]:
        if len(group) <= each:
            yield from (f"{skip.path}: {skip.reason}" for skip in group)
        else:
            yield f"{len(group):,} files for one cause, such as {group[0].path}: {group[0].reason}"
    if causes and (rest := groups[causes:]):
        yield f"{sum(map(len, rest)):,} more, for other causes. `reeltrain check --json` lists them all."


def skips_in_brief(skips: Iterable[Skip]) -> str:
    """Returns indented lines for the end of an error message."""
    return "".join(f"\n  {line}" for line in skip_lines(skips, 5, 3))
