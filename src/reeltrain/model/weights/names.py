"""Translating weight names between libraries, from a table."""

import re
from collections.abc import Iterable
from functools import cache, cached_property

Rule = tuple[str, str]


class Renames:
    """A function from name to name, made of `(old, new)` rules that are applied one after another.

    A rule matches whole dotted parts anywhere in the name, or at its start if `old` begins with `^`. A `*` matches any
    text within one part, such as a block's number, and the stars of `new` repeat those matches in order.
    """

    def __init__(self, *rules: Rule) -> None:
        self._rules = rules
        self._renamed = cache(self._apply)

    def __call__(self, name: str) -> str:
        return self._renamed(name)

    @cached_property
    def inverse(self) -> "Renames":
        return Renames(*(("^" * old.startswith("^") + new, old.lstrip("^")) for old, new in reversed(self._rules)))

    def _apply(self, name: str) -> str:
        for old, new in self._rules:
            pattern, template = _compiled(old, new)
            name = pattern.sub(template, name)
        return name


def under(old_prefix: str, new_prefix: str, rules: Iterable[Rule]) -> list[Rule]:
    """Returns the rules with a prefix on each side, for the layers inside a block."""
    return [(f"{old_prefix}.{old}", f"{new_prefix}.{new}") for old, new in rules]


def count_blocks(names: Iterable[str], prefix: str) -> int:
    """Counts the entries of the module list that has this name, with or without a dot after it."""
    start = f"{prefix.rstrip('.')}."
    return len({name.removeprefix(start).split(".")[0] for name in names if name.startswith(start)})


@cache
def _compiled(old: str, new: str) -> tuple[re.Pattern[str], str]:
    start = "^" if old.startswith("^") else r"(?<![^.])"
    parts = re.escape(old.lstrip("^")).replace(r"\*", "([^.]*)")
    first, *others = new.split("*")
    template = first + "".join(rf"\g<{group}>{text}" for group, text in enumerate(others, start=1))
    return re.compile(rf"{start}{parts}(?![^.])"), template
