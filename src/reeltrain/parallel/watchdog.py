"""Ending a job that hangs, with the stack of every thread of every rank."""

import faulthandler
import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 5.0  # lets the other ranks write their stacks before the launcher ends them


class Watchdog:
    """With no log file, it does nothing: one process alone has nobody to wait for."""

    def __init__(self, minutes: float, log: Path | None) -> None:
        self._seconds = 60 * minutes
        self._deadline: float | None = None
        if log is not None:
            threading.Thread(target=self._watch, args=(log,), name="reeltrain-watchdog", daemon=True).start()

    @contextmanager
    def expecting_progress(self) -> Iterator[None]:
        self._deadline = time.monotonic() + self._seconds
        try:
            yield
        finally:
            self._deadline = None

    def _watch(self, log: Path) -> None:
        while (deadline := self._deadline) is None or time.monotonic() < deadline:
            time.sleep(min(self._seconds / 10, 1.0))
        logger.error(
            "No progress for %g minutes, so the job has hung. Each rank's stack is in %s. If steps really take this "
            "long, raise parallel.timeout_minutes.",
            self._seconds / 60,
            log.parent,
        )
        with open(log, "a", encoding="utf-8") as file:
            faulthandler.dump_traceback(file)
        time.sleep(_GRACE_SECONDS)
        os._exit(1)  # the main thread is stuck where no exception can reach it
