"""A job's process: it waits for its turn on the device, and then is the ordinary command.

python -m reeltrain.ui.runner JOB [READABLE...], in the page's folder. The queue is the jobs that are alive, by name.
"""

import runpy
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import file_digest, read_json
from reeltrain.core.status import announcing, phase, read_status
from reeltrain.ui.jobs import SKIP_QUEUE, SPEC, WAITING, all_jobs
from reeltrain.ui.workspace import Outside, Workspace

_SECONDS_BETWEEN_LOOKS = 1.0


def _ahead(workspace: Workspace, own: Path) -> str | None:
    """What has the device, or gets it first. Runs from a shell count too."""
    for job in reversed(all_jobs(workspace)):
        has_jumped = job.id != own.name and (job.folder / SKIP_QUEUE).exists()
        if job.uses_device and job.status.is_live and (job.id < own.name or has_jumped):
            return f"{job.kind} {job.subject}"
    for run in workspace.contents().runs:
        with suppress(Outside):  # the page does not show it either
            if (status := read_status(workspace.tree(run))) and status.is_live:
                return f"train {workspace.name(run)}"
    return None


def _wait_for_turn(workspace: Workspace, own: Path) -> None:
    while not (own / SKIP_QUEUE).exists() and (ahead := _ahead(workspace, own)):
        with phase(WAITING) as waiting:
            waiting.detail = f"after {ahead}"
            while not (own / SKIP_QUEUE).exists() and _ahead(workspace, own) == ahead:
                time.sleep(_SECONDS_BETWEEN_LOOKS)


def main(folder: Path, readable: list[str]) -> None:
    spec, workspace = read_json(folder / SPEC), Workspace(Path.cwd(), tuple(map(Path, readable)))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # which is how its STOP file arrives
    with announcing(folder):
        if spec["uses_device"]:
            _wait_for_turn(workspace, folder)
        if (recipe := spec["about"].get("recipe")) and file_digest(recipe) != spec["about"]["digest"]:
            raise ReeltrainError(f"{recipe} has changed since this was started. Start it again.")
        sys.argv = ["reeltrain", *spec["words"]]
        runpy.run_module("reeltrain", run_name="__main__")


if __name__ == "__main__":
    with suppress(KeyboardInterrupt, ReeltrainError):  # the status has it
        main(Path(sys.argv[1]), sys.argv[2:])
