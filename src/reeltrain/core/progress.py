"""Progress bars on a terminal, and occasional plain lines anywhere else."""

import errno
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import IO, Any, cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from reeltrain.core.status import phase

logger = logging.getLogger(__name__)


class _Stderr:
    """Standard error that drops messages, instead of raising, on a closed terminal or a full disk."""

    def __getattr__(self, name: str) -> Any:
        if name == "rich_proxied_file":
            raise AttributeError(name)
        return getattr(self._stream, name)

    @property
    def _stream(self) -> Any:
        return getattr(sys.stderr, "rich_proxied_file", sys.stderr)  # bypass Rich's proxy

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            if error.errno in (errno.EIO, errno.EPIPE):  # permanent, so silence other writers too
                os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())

    def flush(self) -> None:
        """Does nothing, since `write` flushes."""


# Markup and emoji codes are off because messages quote users' captions and paths.
console = Console(file=cast(IO[str], _Stderr()), markup=False, emoji=False, highlight=False, soft_wrap=True)

_SECONDS_BETWEEN_LINES = 15.0

Advance = Callable[..., None]


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Advance]:
    """Yield `advance(status="")`, to be called after each unit of work."""
    with phase(title, total, done) as announced, _shown(title, total, done) as show:

        def advance(status: str = "") -> None:
            announced.done, announced.detail = announced.done + 1, status
            show(status)

        yield advance


@contextmanager
def _shown(title: str, total: int, done: int) -> Iterator[Advance]:
    if not (console.is_terminal and logger.isEnabledFor(logging.INFO)) or total <= done:
        yield _line_writer(title, total, done)
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[status]}", markup=False),
    )
    # Steps can take minutes, so the estimate of time left looks far back.
    with Progress(*columns, console=console, speed_estimate_period=3600, refresh_per_second=4, transient=True) as bar:
        task = bar.add_task(title, total=total, completed=done, status="")
        yield lambda status="": bar.update(task, advance=1, status=status)


def _line_writer(title: str, total: int, first: int) -> Advance:
    started = reported = time.monotonic()
    done = first

    def advance(status: str = "") -> None:
        nonlocal done, reported
        done += 1
        now = time.monotonic()
        if now - reported >= _SECONDS_BETWEEN_LINES:
            reported = now
            left = timedelta(seconds=round((now - started) / (done - first) * (total - done)))
            logger.info("%s %d/%d, %s left%s", title, done, total, left, f", {status}" if status else "")

    return advance


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
