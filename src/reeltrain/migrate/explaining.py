"""What becomes of each flag of another trainer: `reeltrain import --explain TRAINER`."""

import textwrap
from collections.abc import Iterator
from itertools import groupby

from reeltrain.core.errors import ReeltrainError, suggest
from reeltrain.migrate.flags import Flag, FlagStatus, ForeignScript
from reeltrain.migrate.trainers import TRAINERS

_HEADINGS = {
    FlagStatus.MAPPED: "Carried over, to these recipe keys",
    FlagStatus.AUTOMATIC: "Not needed, since reeltrain does it automatically",
    FlagStatus.LACKING: "Left out, since reeltrain has no counterpart",
    FlagStatus.IDLE: "Left out, since they did nothing in the original",
    FlagStatus.REFUSED: "Refused, since the training would be of another kind without them",
}


def trainer_named(name: str) -> ForeignScript:
    """Takes a title in any case, its unambiguous start, or a longer form such as DiffSynth-Studio."""
    typed, titles = _plain(name), [trainer.title for trainer in TRAINERS]
    found = [each for each in TRAINERS if _plain(each.title).startswith(typed) or typed.startswith(_plain(each.title))]
    if len(found) != 1:
        raise ReeltrainError(f"--explain: {name!r} is no trainer.{suggest(name, titles)} Give {', '.join(titles)}.")
    return found[0]


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def explanation(trainer: ForeignScript, width: int) -> str:
    lines = []
    for table in (trainer, *trainer.parts):
        lines += [table.title, "=" * len(table.title), ""]
        for status, heading in _HEADINGS.items():
            if flags := [flag for flag in table.flags if flag.status is status]:
                lines += [f"{heading}:", *_entries(flags, width), ""]
    return "\n".join(lines)


def _entries(flags: list[Flag], width: int) -> Iterator[str]:
    def wrapped(text: str, indent: int) -> list[str]:
        lines = textwrap.wrap(text, max(width - indent, 20), break_on_hyphens=False, break_long_words=False)
        return [" " * indent + line for line in lines]

    for (keys, text), alike in groupby(flags, lambda flag: (flag.keys, flag.text)):
        names = ", ".join(flag.name for flag in alike)
        yield from wrapped(f"{names} -> {', '.join(keys)}" if keys else names, 2)
        yield from wrapped(text, 6)
