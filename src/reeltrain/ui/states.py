"""Where a run stands, from its folder and its live process. Nothing is written down, so nothing can go stale."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.core.status import STOP, Status, read_status
from reeltrain.results.report.panels import last_row
from reeltrain.runs.folder import RunFolder
from reeltrain.ui.jobs import Job, newest
from reeltrain.ui.workspace import Workspace, while_unchanged

_SECTIONS = ("model", "data", "lora", "train")


@while_unchanged(1000)
def _read_recipe(file: Path) -> dict[str, Any]:
    try:
        values = yaml.load(file.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.YAMLError as error:
        raise ReeltrainError(f"{file} is not valid YAML: {first_line(error)}. Restore it from a copy.") from error
    if not (isinstance(values, dict) and all(isinstance(values.get(key), dict) for key in _SECTIONS)):
        raise ReeltrainError(f"{file} is not the recipe that a run writes. Restore it from a copy.")
    return values


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    status: Status | None
    job: Job | None
    """The page's last `train` for this folder, unless a shell has started another since."""

    @classmethod
    def at(cls, workspace: Workspace, path: Path, jobs: list[Job]) -> "Run":
        status, job = read_status(workspace.tree(path)), newest(jobs, "train", workspace.name(path))
        if job and status and not job.status.is_live and status.pid != job.status.pid:
            job = job if job.status.written > status.written and not status.is_live else None
        return cls(RunFolder(path), status, job)

    @cached_property
    def networks(self) -> dict[str, RunFolder]:
        return self.folder.networks

    @cached_property
    def recipe(self) -> dict[str, Any]:
        return _read_recipe(self.folder.recipe) if self.folder.recipe.exists() else {}

    @property
    def live(self) -> Status | None:
        """A run from the page is live before it has a folder."""
        return next((each for each in (self.status, self.job and self.job.status) if each and each.is_live), None)

    @property
    def _last(self) -> Status | None:
        """How its last attempt ended, whether or not that came as far as the folder."""
        is_own = self.status and self.job and self.status.pid == self.job.status.pid
        return self.job.status if self.job and not (is_own and self.job.status.outcome != "failed") else self.status

    @cached_property
    def state(self) -> str:
        if self.status and self.status.is_live:
            is_asked = self.status.stopping or (self.folder.path / STOP).exists()
            return "Stopping" if is_asked else "Running"
        if self.job and self.job.status.is_live:
            return self.job.state
        if self._last and self._last.outcome == "failed":
            return "Failed"
        return "Finished" if self.folder.final.exists() else "Stopped"

    @property
    def error(self) -> str:
        if self.state == "Failed":
            return self.job.error if self.job else self.status.message if self.status else ""
        if self.state == "Stopped" and self._last and self._last.outcome is None:
            kept = f"It resumes from step {max(self.saves):,}." if self.saves else "It had not saved yet."
            return f"Its process was killed, by a person, a restart or a lack of memory. {kept}"
        return ""

    @cached_property
    def saves(self) -> list[int]:
        return self.folder.saves()

    def step_of(self, network: RunFolder) -> int:
        return int(last_row(network.metrics).get("step", 0)) if network.metrics.exists() else 0

    @cached_property
    def step(self) -> int:
        return min(map(self.step_of, self.networks.values()))

    @property
    def changed(self) -> float:
        moments = [each.began for each in (self.status, self.job and self.job.status) if each]
        return max(moments) if moments else self.folder.path.stat().st_mtime


def run_paths(workspace: Workspace, jobs: list[Job]) -> list[Path]:
    """Those in the folder, and those that have none yet or never came to one."""
    last = {job.subject: job for job in reversed(jobs) if job.kind == "train"}
    coming = [workspace.root / name for name, job in last.items() if job.status.is_live or job.state == "Failed"]
    return list(dict.fromkeys([*workspace.contents().runs, *coming]))
