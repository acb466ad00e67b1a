"""The commands that the page starts. Each job has a folder and a process, and both outlive the server.

The process is `python -m reeltrain.ui.jobs JOB [READABLE...]`. It waits for the device, then runs the ordinary command.
The queue is the set of live jobs, ordered by name.
"""

import json
import logging
import os
import re
import runpy
import secrets
import shlex
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import file_digest, read_json, require_version, write_json
from reeltrain.core.status import STOP, Status, announcing, phase, read_status
from reeltrain.ui.workspace import Outside, Workspace, cache_by_stat, listing

VERSION = 1
SPEC, LOG, RESULT, SKIP_QUEUE = "job.json", "logs/output.log", "result.json", "START"
_WARNINGS = "logs/warnings.log"
WAITING = "Waiting for the device"
_ID = re.compile(r"\d{19}-[0-9a-f]{4}")
_MAKE_FOLDERS = {"train", "prepare"}
_START_SECONDS = 60
_TAIL_BYTES = 1 << 16


@dataclass(frozen=True)
class Job:
    folder: Path
    words: list[str]
    subject: str
    """The run, dataset, recipe or result that the job works on, relative to the workspace."""
    uses_device: bool
    about: dict[str, str]
    status: Status

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def kind(self) -> str:
        return self.words[0]

    @property
    def is_live(self) -> bool:
        return self.status.is_live

    @property
    def paths(self) -> list[str]:
        """The paths that must not be deleted while the job is live."""
        return [self.subject, *(self.about[role] for role in ("raw", "recipe", "run", "data") if role in self.about)]

    @property
    def is_waiting(self) -> bool:
        return self.is_live and any(each.title == WAITING for each in self.status.phases)

    @property
    def state(self) -> str:
        if self.is_live:
            return "Stopping" if (self.folder / STOP).exists() else "Queued" if self.is_waiting else "Running"
        return (self.status.outcome or "stopped").title()

    @property
    def error(self) -> str:
        """The failed command's error message, or the last line of its traceback."""
        if self.status.outcome != "failed":
            return ""
        *before, last = re.split(r"^Error: ", tail(self.folder / LOG), flags=re.MULTILINE)
        return self.status.message or (last if before else last.strip().rpartition("\n")[2]).strip()

    @property
    def was_killed(self) -> bool:
        return not self.is_live and self.status.outcome is None

    @property
    def warnings(self) -> list[str]:
        return _lines_of(self.folder / _WARNINGS) if (self.folder / _WARNINGS).exists() else []

    def result(self) -> dict[str, Any]:
        """Returns the command's `--json` output, or {} until it is complete."""
        try:
            return json.loads((self.folder / RESULT).read_bytes())
        except (FileNotFoundError, ValueError):
            return {}

    def kill(self) -> None:
        try:
            process = psutil.Process(self.status.pid)
            if str(self.folder) not in process.cmdline():
                raise psutil.NoSuchProcess(self.status.pid)
            for each in [*process.children(recursive=True), process]:
                each.kill()
        except psutil.Error:
            raise ReeltrainError("Its process has ended, or is on another machine. End it there.") from None


@cache_by_stat(100)
def _lines_of(file: Path) -> list[str]:
    return list(dict.fromkeys(filter(None, file.read_text(encoding="utf-8", errors="replace").split("\n"))))


def command_line(words: list[str]) -> str:
    return (subprocess.list2cmdline if os.name == "nt" else shlex.join)(["reeltrain", *words])


def tail(file: Path, lines: int = 200) -> str:
    try:
        with open(file, "rb") as stream:
            stream.seek(max(stream.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            return "\n".join(stream.read().decode(errors="replace").splitlines()[-lines:])
    except FileNotFoundError:
        return ""


_ended: dict[Path, Job] = {}


def all_jobs(workspace: Workspace) -> list[Job]:
    """Returns the jobs, newest first."""
    home = workspace.internal("jobs")
    names = [name for name in listing(home).folders if _ID.fullmatch(name)] if home.is_dir() else []
    return [job for name in reversed(names) if (job := _ended.get(home / name) or _read(workspace, home / name))]


def _read(workspace: Workspace, folder: Path) -> Job | None:
    """Returns None until the job's process has written a status."""
    if (status := read_status(workspace.tree(folder))) is None:
        return None
    spec = read_json(folder / SPEC)
    require_version(folder / SPEC, spec.get("version"), VERSION)
    job = Job(folder, spec["words"], spec["subject"], spec["uses_device"], spec["about"], status)
    if not status.is_live:
        _ended[folder] = job
    return job


def newest(jobs: list[Job], kind: str, subject: str) -> Job | None:
    return next((job for job in jobs if (job.kind, job.subject) == (kind, subject)), None)


def start(workspace: Workspace, words: list[str], subject: Path, *, uses_device: bool = False, **about: str) -> Job:
    """Starts a command, and returns once its process has joined the queue."""
    if any("\0" in word for word in words):
        raise ReeltrainError("A command cannot take a zero byte. Type the text again.")
    home, name = workspace.internal("jobs"), workspace.name(subject)
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(workspace.internal("jobs", "start.lock")):
        jobs = all_jobs(workspace)
        if (earlier := newest(jobs, words[0], name)) and earlier.is_live:
            raise ReeltrainError(f"`{words[0]}` is already at work on {name}. Wait for it, or stop it.")
        for other in (job for job in jobs if job.is_live and {job.kind, words[0]} <= _MAKE_FOLDERS):
            if (workspace.root / other.subject).is_relative_to(subject):  # its folder may not exist yet
                raise ReeltrainError(
                    f"`{other.kind}` is about to write {other.subject}. Name a folder other than {name}."
                )
        place = max([time.time_ns(), *(int(job.id[:19]) + 1 for job in jobs[:1])])  # the clock may be set back
        folder = home / f"{place:019d}-{secrets.token_hex(2)}"
        (folder / LOG).parent.mkdir(parents=True)
        spec = {"version": VERSION, "words": words, "subject": name, "uses_device": uses_device, "about": about}
        write_json(folder / SPEC, spec)
        process = _spawn(workspace, folder, keeps_result="--json" in words[-1:])
        deadline = time.monotonic() + _START_SECONDS
        while (job := _read(workspace, folder)) is None:
            if (process.poll() is not None and read_status(folder) is None) or time.monotonic() > deadline:
                process.kill()
                raise ReeltrainError(f"{command_line(words)} did not start. {tail(folder / LOG, 3)}")
            time.sleep(0.02)
    return job


def _spawn(workspace: Workspace, folder: Path, *, keeps_result: bool) -> "subprocess.Popen[bytes]":
    # -P keeps the workspace off the import path. Its own session lets the job survive Ctrl-C and a hang-up.
    command = [sys.executable, "-P", "-u", "-m", "reeltrain.ui.jobs", str(folder), *map(str, workspace.readable)]
    flags = sum(getattr(subprocess, name, 0) for name in ("CREATE_NO_WINDOW", "CREATE_NEW_PROCESS_GROUP"))
    with open(folder / LOG, "ab") as log, open(folder / (RESULT if keeps_result else LOG), "ab") as out:
        try:
            process = subprocess.Popen(
                command,
                cwd=workspace.root,
                env=os.environ | {"PYTHONIOENCODING": "utf-8"},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=log,
                start_new_session=True,
                creationflags=flags,
            )
        except OSError as error:
            raise ReeltrainError(f"Cannot start {sys.executable}: {error.strerror}.") from error
    threading.Thread(target=process.wait, daemon=True).start()
    return process


_POLL_SECONDS = 1.0


def _job_ahead(workspace: Workspace, folder: Path) -> str | None:
    """Names the job or run that has the device or gets it first, including runs from a shell."""
    for job in reversed(all_jobs(workspace)):
        has_jumped = job.id != folder.name and (job.folder / SKIP_QUEUE).exists()
        if job.uses_device and job.is_live and (job.id < folder.name or has_jumped):
            return f"{job.kind} {job.subject}"
    for run in workspace.contents().runs:
        with suppress(Outside):  # the page does not show it either
            if (status := read_status(workspace.tree(run))) and status.is_live:
                return f"train {workspace.name(run)}"
    return None


def _wait_for_turn(workspace: Workspace, folder: Path) -> None:
    while not (folder / SKIP_QUEUE).exists() and (ahead := _job_ahead(workspace, folder)):
        with phase(WAITING) as waiting:
            waiting.detail = f"after {ahead}"
            while not (folder / SKIP_QUEUE).exists() and _job_ahead(workspace, folder) == ahead:
                time.sleep(_POLL_SECONDS)


def main(folder: Path, readable: list[str]) -> None:
    spec, workspace = read_json(folder / SPEC), Workspace(Path.cwd(), tuple(map(Path, readable)))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # the STOP file raises SIGTERM
    with announcing(folder):
        if spec["uses_device"]:
            _wait_for_turn(workspace, folder)
        if (recipe := spec["about"].get("recipe")) and file_digest(recipe) != spec["about"]["digest"]:
            raise ReeltrainError(f"{recipe} has changed since this was started. Start it again.")
        warnings = logging.FileHandler(folder / _WARNINGS, encoding="utf-8", errors="backslashreplace", delay=True)
        warnings.addFilter(lambda record: record.levelno == logging.WARNING)
        logging.getLogger("reeltrain").addHandler(warnings)
        sys.argv = ["reeltrain", *spec["words"]]
        runpy.run_module("reeltrain", run_name="__main__")


if __name__ == "__main__":
    with suppress(KeyboardInterrupt, ReeltrainError):  # the status file records it
        main(Path(sys.argv[1]), sys.argv[2:])
