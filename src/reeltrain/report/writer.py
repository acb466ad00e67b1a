"""Keeping a run's report fresh, at little cost to the run and no risk."""

import logging
import time
from collections.abc import Callable

from reeltrain.errors import first_line
from reeltrain.report.page import Report
from reeltrain.runs.folder import RunFolder

logger = logging.getLogger(__name__)

_SHARE_OF_RUN = 0.005
_SHORTEST_PAUSE_SECONDS = 10.0
_LONGEST_PAUSE_SECONDS = 600.0  # a write may only seem slow, because the process was suspended


class ReportWriter:
    def __init__(self, folder: RunFolder, clock: Callable[[], float] = time.monotonic) -> None:
        self._folder = folder
        self._report = Report(folder)
        self._clock = clock
        self._due = clock()
        self._failure: type[Exception] | None = None

    def write_if_due(self, step: int) -> None:
        if self._clock() >= self._due:
            self.write(step)

    def write(self, step: int, *, ended: bool = False) -> None:
        started = self._clock()
        try:
            self._report.write(step, ended=ended)
            self._failure = None
        except Exception as error:  # no fault of the report is worth a run
            if type(error) is not self._failure:
                logger.warning(
                    "Cannot write %s: %s. Training is not affected, and it will be tried again.",
                    self._folder.report,
                    first_line(error),
                    exc_info=not isinstance(error, OSError),
                )
            self._failure = type(error)
        now = self._clock()
        self._due = now + min(max((now - started) / _SHARE_OF_RUN, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
