"""Turning signals, and a run's STOP file, into a request to save and stop."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.status import STOP, stop_asked
from reeltrain.parallel.world import World

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGBREAK")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_TIME_LIMIT = "train.max_minutes"
_FILE = f"a {STOP} file"
_REPEAT_AFTER_SECONDS = 1.0  # torchrun forwards the Ctrl-C that the terminal has already sent to every rank


class Stopped(ReeltrainError):
    """The run was told to stop, and has saved. The same call resumes it."""

    def __init__(self, cause: str, when: str) -> None:
        super().__init__(f"Stopped by {cause} {when}, with nothing lost. The same command resumes.")
        planned = cause in (_TIME_LIMIT, "SIGUSR1")
        self.exit_code = 0 if planned else 128 + signal.Signals["SIGTERM" if cause == _FILE else cause]


class _Interrupted(BaseException):
    """Passes every `except Exception`, like KeyboardInterrupt."""


class StopRequest:
    def __init__(self, max_minutes: float | None) -> None:
        self._deadline = None if max_minutes is None else time.monotonic() + 60 * max_minutes
        self._signal: str | None = None
        self._signalled_at = 0.0
        self._deferring = False

    @property
    def cause(self) -> str | None:
        is_late = self._deadline and time.monotonic() >= self._deadline
        return self._signal or (_FILE if stop_asked.is_set() else _TIME_LIMIT if is_late else None)

    def agreed_cause(self, world: World) -> str | None:
        """Returns why any rank must stop. It is a collective."""
        return next(filter(None, world.gather(self.cause)), None)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Handle signals. Outside `deferring`, as when caching or loading weights, a signal stops the work at once."""
        if threading.current_thread() is not threading.main_thread():  # only that thread may set handlers
            yield
            return
        is_nohup = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        heeded = [number for number in _SIGNALS if not (is_nohup and number.name == "SIGHUP")]
        earlier = {number: signal.signal(number, self._on_signal) for number in heeded}
        try:
            yield
        except _Interrupted:
            raise Stopped(str(self._signal), "before the next step") from None
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """While there is something to save, a signal only sets `cause`."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._signal is None:
            self._signal = _FILE if stop_asked.is_set() else signal.Signals(number).name
            self._signalled_at = time.monotonic()
            if not self._deferring:
                raise KeyboardInterrupt if number == signal.SIGINT else _Interrupted
        elif number == signal.SIGINT and time.monotonic() - self._signalled_at > _REPEAT_AFTER_SECONDS:
            raise KeyboardInterrupt
