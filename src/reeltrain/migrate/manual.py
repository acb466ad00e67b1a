"""The tables of docs/moving-in.md. `python -m reeltrain.migrate.manual docs/moving-in.md` writes them anew."""

import sys
from pathlib import Path

from reeltrain.migrate.flags import Flag, FlagStatus
from reeltrain.migrate.trainers import TRAINERS

MARK = "<!-- The rest is generated: python -m reeltrain.migrate.manual docs/moving-in.md -->"


def with_tables(page: str) -> str:
    lines = [page.partition(MARK)[0] + MARK]
    for trainer in TRAINERS:
        lines += ["", f"### {trainer.title}", "", "| Flag or key | Recipe key | Notes |", "|---|---|---|"]
        lines += [_row(flag) for flag in trainer.flags if not (trainer.parent and flag in trainer.parent.flags)]
        lines += ["", f"Its other flags are {trainer.parent.title}'s."] if trainer.parent else []
    return "\n".join(lines) + "\n"


def _row(flag: Flag) -> str:
    keys = ", ".join(f"`{key}`" for key in flag.keys)
    text = flag.text if flag.status is FlagStatus.MAPPED else f"It {flag.status.value}. {flag.text}".strip()
    return f"| `{flag.name}` | {keys} | {text} |"


if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.write_text(with_tables(file.read_text(encoding="utf-8")), encoding="utf-8", newline="\n")
