"""The code blocks of the README and the docs."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page].read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    return [code for name, code in found if name == language]


def commands(page):
    """What follows `reeltrain` in each shell command, whatever launches it."""
    code = "".join(block for language in ("sh", "bash", "") for block in blocks(page, language)).replace("\\\n", " ")
    lines = [
        shlex.split(re.split(r" [|>]", line)[0], comments=True) for line in code.splitlines() if "reeltrain " in line
    ]
    return [words[words.index("reeltrain") + 1 :] for words in lines if "reeltrain" in words[:-1]]
