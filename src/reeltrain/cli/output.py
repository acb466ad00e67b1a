"""Terminal messages. They go to standard error, and results to standard output."""

import io
import logging
import os
import sys
from typing import NoReturn

from reeltrain.core.progress import console

_STYLES = {logging.WARNING: "yellow", logging.ERROR: "red"}
# Captions and file names reach the terminal as text, never as escape sequences.
_CONTROLS = {code: f"\\x{code:02x}" for code in [*range(32), *range(127, 160)] if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    return text.translate(_CONTROLS)


def _rank() -> int:
    return int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0)


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"[rank {_rank()}] " if _rank() else ""
        console.print(prefix + printable(self.format(record)), style=_STYLES.get(record.levelno))


def show_messages() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a legacy console cannot show every caption
    package = logging.getLogger("reeltrain")
    package.setLevel(logging.INFO)
    package.propagate = False
    # The other ranks would repeat the main one, and have their own log files.
    others = [handler for handler in package.handlers if not isinstance(handler, _Terminal)]
    package.handlers = [*others, _Terminal(logging.ERROR if _rank() else logging.INFO)]
    if not console.is_terminal or _rank():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def end_with(message: str, exit_code: int) -> NoReturn:
    logging.getLogger("reeltrain").log(
        logging.ERROR if exit_code == 1 else logging.INFO, "%s%s", "Error: " * (exit_code == 1), message
    )
    sys.exit(exit_code)
