"""Turning signals into a request to save and stop."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from reeltrain.errors import ReeltrainError

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGBREAK") if hasattr(signal, name)]
_TIME_LIMIT = "train.max_minutes"
_REPEAT_AFTER_SECONDS = 1.0  # torchrun forwards the Ctrl-C that the terminal has already sent to every rank


class Stopped(ReeltrainError):
    """The run was told to stop, and has saved. The same call resumes it."""

    def __init__(self, message: str, cause: str) -> None:
        super().__init__(message)
        planned = cause in (_TIME_LIMIT, "SIGUSR1")
        self.exit_code = 0 if planned else 128 + signal.Signals[cause]


class StopRequest:
    def __init__(self, max_minutes: float | None) -> None:
        self._deadline = None if max_minutes is None else time.monotonic() + 60 * max_minutes
        self._signal: str | None = None
        self._signalled_at = 0.0

    @property
    def cause(self) -> str | None:
        return self._signal or (_TIME_LIMIT if self._deadline and time.monotonic() >= self._deadline else None)

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():  # only that thread may set handlers
            yield
            return
        earlier = {number: signal.signal(number, self._on_signal) for number in _SIGNALS}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._signal is None:
            self._signal, self._signalled_at = signal.Signals(number).name, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._signalled_at > _REPEAT_AFTER_SECONDS:
            raise KeyboardInterrupt
