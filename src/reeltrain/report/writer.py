"""Keeping a run's report fresh, at little cost to the run and no risk."""

import logging
import time

from reeltrain.report.page import Report
from reeltrain.runs.folder import RunFolder

logger = logging.getLogger(__name__)

_SHARE_OF_RUN = 0.01
_LONGEST_PAUSE_SECONDS = 600.0


class ReportWriter:
    def __init__(self, folder: RunFolder, pause_seconds: float = 30.0) -> None:
        self._folder = folder
        self._report = Report(folder)
        self._pause_seconds = pause_seconds
        self._due = 0.0
        self._failure: type[Exception] | None = None

    def write_if_due(self, step: int) -> None:
        if time.monotonic() >= self._due:
            self.write(step)

    def write(self, step: int, *, ended: bool = False) -> None:
        started = time.monotonic()
        try:
            self._report.write(step, ended=ended)
            self._failure = None
        except Exception as error:
            if type(error) is not self._failure:
                logger.exception("Cannot write %s. Training is not affected.", self._folder.report)
            self._failure = type(error)
        now = time.monotonic()
        self._due = now + max(self._pause_seconds, min((now - started) / _SHARE_OF_RUN, _LONGEST_PAUSE_SECONDS))
