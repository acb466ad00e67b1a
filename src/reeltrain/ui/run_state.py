"""A run's current state, curves and samples, derived from its folder and its live process."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

import yaml

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.status import STOP, Status, read_status
from reeltrain.results.report.gallery import samples_by_prompt
from reeltrain.results.report.markup import Content, Markup, tag
from reeltrain.results.report.page import RunLogs, figures, last_row, recipe_facts, tiles
from reeltrain.runs.folder import RunFolder
from reeltrain.runs.samples import Titles
from reeltrain.ui import players
from reeltrain.ui import widgets as w
from reeltrain.ui.jobs import Job, newest
from reeltrain.ui.request import int_param, param, workspace
from reeltrain.ui.workspace import cache_by_stat

T = TypeVar("T")
Reader = TypeVar("Reader")


@cache_by_stat(1000)
def _read_recipe(file: Path) -> dict[str, Any]:
    values = RunFolder(file.parent).read_recipe(getattr(yaml, "CSafeLoader", yaml.SafeLoader))  # far faster
    if not all(isinstance(values.get(key), dict) for key in ("model", "data", "lora", "train")):
        raise ReeltrainError(f"{file} is not the recipe that a run writes. Restore it from a copy.")
    return values


@dataclass(frozen=True)
class Run:
    name: str
    folder: RunFolder
    status: Status | None
    job: Job | None
    """The page's last `train` for this folder, unless a shell has started another since."""

    @classmethod
    def at(cls, path: Path, jobs: list[Job]) -> "Run":
        name = workspace.name(path)
        status, job = read_status(workspace.tree(path)), newest(jobs, "train", name)
        if job and status and not job.is_live and status.pid != job.status.pid:
            job = job if job.status.written > status.written and not status.is_live else None
        return cls(name, RunFolder(path), status, job)

    @cached_property
    def recipe(self) -> dict[str, Any]:
        return _read_recipe(self.folder.recipe) if self.folder.recipe.exists() else {}

    @property
    def live(self) -> Status | None:
        """The live status: the run's, or its job's while the run has no folder yet."""
        return next((each for each in (self.status, self.job and self.job.status) if each and each.is_live), None)

    @property
    def _last(self) -> Status | None:
        """The status of the last attempt, even if that failed before it made the run folder."""
        is_same_process = self.status and self.job and self.status.pid == self.job.status.pid
        return (
            self.job.status
            if self.job and not (is_same_process and self.job.status.outcome != "failed")
            else self.status
        )

    @cached_property
    def state(self) -> str:
        if self.status and self.status.is_live:
            is_asked = self.status.stopping or (self.folder.path / STOP).exists()
            return "Stopping" if is_asked else "Running"
        if self.job and self.job.is_live:
            return self.job.state
        if self.folder.final.exists():  # training withdraws it before its first step
            return "Finished"
        return "Failed" if self._has_failed and not self._was_refused else "Stopped"

    @property
    def _has_failed(self) -> bool:
        return bool(self._last and self._last.outcome == "failed")

    @property
    def _was_refused(self) -> bool:
        """Whether the last attempt left a saved run as it was. One that goes ahead writes the recipe."""
        recipe = self.folder.recipe
        return bool(self._last and self.saves and recipe.exists() and recipe.stat().st_mtime < self._last.began)

    @property
    def error(self) -> str:
        if self._has_failed and not self.live:
            message = self.job.error if self.job else self.status.message if self.status else ""
            return "The last start did not go ahead, and the run is as it was. " * self._was_refused + message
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
        return min(map(self.step_of, self.folder.networks.values()))

    @cached_property
    def furthest_step(self) -> int:
        """Samples of later steps are from a killed attempt."""
        return max(map(self.step_of, self.folder.networks.values()))

    @property
    def kind(self) -> str:
        return " \u00b7 ".join(recipe_facts(self.recipe)) if self.recipe else ""

    @property
    def position(self) -> str:
        steps = self.recipe.get("train", {}).get("steps")
        return f"step {self.step:,}" + (f" of {steps:,}" if steps else "") if self.recipe else ""

    @property
    def changed(self) -> float:
        moments = [each.began for each in (self.status, self.job and self.job.status) if each]
        return max(moments) if moments else self.folder.path.stat().st_mtime


def run_paths(jobs: list[Job]) -> list[Path]:
    """Returns all runs, including those with no folder yet."""
    last = {job.subject: job for job in reversed(jobs) if job.kind == "train"}
    coming = [
        workspace.root / name for name, job in last.items() if job.is_live or job.was_killed or job.state == "Failed"
    ]
    return list(dict.fromkeys([*workspace.contents().runs, *coming]))


_STEPS_IN_VIEW = 3
_PROMPTS_IN_VIEW = 6
_TAIL_BYTES = 256


@cache
def panel(make: Callable[[Path], Markup]) -> Callable[[Path], Markup]:
    return cache_by_stat(8)(make)


class GrowingLogs(Generic[Reader]):
    """Keeps a reader that takes in only new rows, and makes another when a resume has truncated a log."""

    def __init__(self, files: Sequence[Path], make: Callable[[], Reader]) -> None:
        self._files, self._make, self._lock = files, make, threading.Lock()
        self._reader, self._ends = make(), dict[Path, tuple[int, bytes]]()
        self._last: tuple[object, Any] | None = None

    def read(self, use: Callable[[Reader], T], *depends_on: object) -> T:
        """Returns `use(reader)`, which is remembered until a log or `depends_on` changes."""
        with self._lock:
            if any(_tail(file, size) != (size, tail) for file, (size, tail) in self._ends.items()):
                self._reader = self._make()
            self._ends = {file: _tail(file) for file in self._files}
            if self._last is None or self._last[0] != (self._ends, depends_on):
                self._last = (self._ends, depends_on), use(self._reader)
            return cast(T, self._last[1])


def _tail(file: Path, size: int | None = None) -> tuple[int, bytes]:
    """Returns `size`, by default the file's, and the last bytes before that offset."""
    try:
        with open(file, "rb") as stream:
            size = stream.seek(0, 2) if size is None else size
            stream.seek(max(size - _TAIL_BYTES, 0))
            return size, stream.read(min(size, _TAIL_BYTES))
    except FileNotFoundError:
        return 0, b""


@lru_cache(8)
def _logs_of(path: Path) -> GrowingLogs[RunLogs]:
    folder = RunFolder(path)
    return GrowingLogs([folder.metrics, folder.held_out, folder.scores], lambda: RunLogs(RunFolder(path)))


def _drawn(run: Run, network: str, path: Path) -> tuple[Markup, list[Markup | None]]:
    folder = RunFolder(path)

    def draw(logs: RunLogs) -> tuple[Markup, list[Markup | None]]:
        step, best = run.step_of(folder), folder.best()
        charts, suffix = logs.charts(best, step), f"-{int(network == 'low')}" * bool(network)
        return tiles(run.recipe, logs.metrics.curves, charts, best, step), figures(run.recipe, charts, suffix)

    return _logs_of(path).read(draw, folder.steps(), run.recipe)


def curves(run: Run) -> Content:
    sections = []
    for network, folder in run.folder.networks.items() if run.recipe else ():
        summary, charts = _drawn(run, network, folder.path)
        sections.append(
            w.section(f"curves{network}", folder.title or "Training", summary, tag("div", charts, class_="grid"))
        )
    return sections


def samples(run: Run) -> Content:
    """Returns a row for each prompt: the untrained model, and the latest steps."""
    folder, start = run.folder, Titles.read(run.folder).start
    if not (found := samples_by_prompt(folder, run.furthest_step)):
        return None
    steps, prompts = sorted({step for row in found.values() for step in row}), sorted(found)
    last, first = int_param("upto", steps[-1]), int_param("prompt")
    shown = dict.fromkeys([steps[0], *[step for step in steps if step <= last][-_STEPS_IN_VIEW:]])
    by_step = {"": "The latest steps"} | {str(step): f"Up to step {step:,}" for step in reversed(steps[1:])}
    starts = range(0, len(prompts), _PROMPTS_IN_VIEW)
    by_prompt = {str(at): f"Prompts {at + 1} to {min(at + _PROMPTS_IN_VIEW, len(prompts))}" for at in starts}
    choices = [
        w.select("upto", by_step, param("upto"), aria_label="Steps") if len(steps) > _STEPS_IN_VIEW + 1 else None,
        w.select("prompt", by_prompt, str(first), aria_label="Prompts") if len(by_prompt) > 1 else None,
    ]

    def strip(place: int, key: tuple[int, str]) -> Markup:
        row = found[key]
        cells = (players.cell(folder.samples / row[s], f"Step {s:,}" if s else start) for s in shown if s in row)
        return tag("div", tag("h3", key[1]), tag("div", cells, class_="strip"), class_="prompt", id=f"prompt-{place}")

    choice = tag("form", w.hidden(path=run.name), choices, action="/run", class_="row", data_auto=True)
    rows = (strip(place, key) for place, key in enumerate(prompts[first : first + _PROMPTS_IN_VIEW]))
    return players.together(rows, beside=choice if any(choices) else None)
