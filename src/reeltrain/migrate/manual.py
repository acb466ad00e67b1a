"""Generates the tables of docs/moving-in.md: `python -m reeltrain.migrate.manual docs/moving-in.md`."""

import sys
from itertools import groupby
from pathlib import Path

from reeltrain.migrate.flags import Flag, FlagStatus
from reeltrain.migrate.trainers import TRAINERS

MARK = "<!-- The rest is generated: python -m reeltrain.migrate.manual docs/moving-in.md -->"


def with_tables(page: str) -> str:
    lines = [page.partition(MARK)[0] + MARK]
    for trainer in (table for whole in TRAINERS for table in (whole, *whole.parts)):
        lines += ["", f"### {trainer.title}", "", "| Flag or key | Recipe key | Notes |", "|---|---|---|"]
        own = (flag for flag in trainer.flags if not (trainer.parent and flag in trainer.parent.flags))
        lines += [_row(list(alike)) for _, alike in groupby(own, lambda flag: (flag.status, flag.keys, flag.text))]
        lines += ["", f"Its other flags are {trainer.parent.title}'s."] if trainer.parent else []
    return "\n".join(lines) + "\n"


def _row(alike: list[Flag]) -> str:
    flag, names = alike[0], ", ".join(f"`{flag.name}`" for flag in alike)
    keys = ", ".join(f"`{key}`" for key in flag.keys)
    text = flag.text if flag.status is FlagStatus.MAPPED else f"It {flag.status.value}. {flag.text}".strip()
    return f"| {names} | {keys} | {text} |"


if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.write_text(with_tables(file.read_text(encoding="utf-8")), encoding="utf-8", newline="\n")
