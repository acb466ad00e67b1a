"""A process's status file, for other processes to read, and the STOP file that ends it.

A process is live while it holds a lock, which the system releases however it dies.
"""

import _thread
import json
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from reeltrain.core.errors import ReeltrainError, first_line

VERSION = 1
STOP = "STOP"
_FILE, _LOCK = "logs/status.json", "logs/status.lock"
_POLL_SECONDS = 0.5

Outcome = Literal["finished", "stopped", "failed"]


@dataclass(eq=False)
class Phase:
    title: str
    total: int = 0
    done: int = 0
    detail: str = ""
    first: int = 0
    """The value of `done` when the phase began."""
    began: float = field(default_factory=time.time)


_phases: list[Phase] = []
stop_asked = threading.Event()


@contextmanager
def phase(title: str, total: int = 0, done: int = 0) -> Iterator[Phase]:
    """Reports a phase in the status file. Phases nest, and this also works as a decorator."""
    _phases.append(entered := Phase(title, total, done, first=done))
    try:
        yield entered
    finally:
        _phases.remove(entered)


@dataclass(frozen=True)
class Status:
    is_live: bool
    pid: int
    began: float
    written: float
    phases: list[Phase]
    stopping: bool
    outcome: Outcome | None
    """How the process ended; None while it is live, or after a kill."""
    message: str


def read_status(folder: Path) -> Status | None:
    """Returns the folder's status, or None if it has none."""
    if (stored := _read(folder)) is None:
        return None
    is_live = stored["outcome"] is None and _is_held(folder / _LOCK)
    if stored["outcome"] is None and not is_live:  # it may have ended in between
        stored = _read(folder) or stored
    return Status(is_live, **stored)


def _read(folder: Path) -> dict[str, Any] | None:
    try:
        stored = json.loads((folder / _FILE).read_bytes())
        if stored["version"] > VERSION:
            return None
        known = {name: stored[name] for name in ("pid", "began", "written", "stopping", "outcome", "message")}
        return known | {"phases": [Phase(**each) for each in stored["phases"]]}
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):  # as after a power cut
        return None


def _is_held(lock: Path) -> bool:
    try:
        with FileLock(lock).acquire(timeout=0.02, poll_interval=0.005):  # another reader holds it only for a moment
            return False
    except Timeout:
        return True
    except OSError:  # a read-only copy
        return False


@contextmanager
def announcing(folder: Path) -> Iterator[None]:
    """Keeps the folder's status file current. A file named STOP there triggers the SIGTERM handler."""
    record: dict[str, Any] = {"version": VERSION, "pid": os.getpid(), "began": time.time()}
    record |= {"outcome": None, "message": ""}
    ended, in_main_thread = threading.Event(), threading.current_thread() is threading.main_thread()
    last: dict[str, Any] = {}

    def write() -> None:
        nonlocal last
        now = record | {"phases": list(map(asdict, _phases[:])), "stopping": stop_asked.is_set()}
        # A full disk or a moved folder must not end the run. The next poll tries again.
        with suppress(OSError):
            if now != last:
                (new := folder / f"{_FILE}.new").write_text(json.dumps(now | {"written": time.time()}))
                os.replace(new, folder / _FILE)
                last = now

    def watch() -> None:
        is_heeded = False
        while not ended.wait(_POLL_SECONDS):
            if not is_heeded and (is_heeded := os.path.exists(folder / STOP)):
                stop_asked.set()
                if in_main_thread:
                    _thread.interrupt_main(signal.SIGTERM)
            write()

    (folder / _FILE).parent.mkdir(parents=True, exist_ok=True)
    (folder / STOP).unlink(missing_ok=True)
    with FileLock(folder / _LOCK, thread_local=False):
        write()
        (watcher := threading.Thread(target=watch, name="status", daemon=True)).start()
        outcome: tuple[Outcome, str] = "finished", ""
        try:
            yield
        except BaseException as error:
            outcome = _outcome_of(error)
            raise
        finally:
            ended.set()
            watcher.join()
            stop_asked.clear()
            record["outcome"], record["message"] = outcome
            write()
            with suppress(OSError):
                (folder / STOP).unlink()


def _outcome_of(error: BaseException) -> tuple[Outcome, str]:
    if isinstance(error, SystemExit):
        return "finished" if not error.code else "failed" if error.code in (1, 2) else "stopped", ""
    if isinstance(error, ReeltrainError):
        return "failed" if error.exit_code == 1 else "stopped", str(error)
    return (
        ("failed", f"{type(error).__name__}: {first_line(error)}") if isinstance(error, Exception) else ("stopped", "")
    )
