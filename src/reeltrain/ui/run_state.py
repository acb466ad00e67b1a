"""A run's current state, curves and samples, derived from its folder and its live process."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

import yaml

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.status import STOP, Status, read_status
from reeltrain.results.report.charts import figure
from reeltrain.results.report.gallery import samples_by_prompt
from reeltrain.results.report.markup import Content, Markup, tag
from reeltrain.results.report.page import RunLogs, last_row, tiles
from reeltrain.runs.folder import RunFolder
from reeltrain.runs.samples import Titles
from reeltrain.ui import widgets as w
from reeltrain.ui.jobs import Job, newest
from reeltrain.ui.request import int_param, param, workspace
from reeltrain.ui.workspace import cache_by_stat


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


_STEPS_IN_VIEW = 4
_PROMPTS_IN_VIEW = 6
_TAIL_BYTES = 256


@cache
def panel(make: Callable[[Path], Markup]) -> Callable[[Path], Markup]:
    return cache_by_stat(8)(make)


class _LiveCharts:
    """A run's tiles and charts. Reads only new log rows, unless a resume has truncated a log."""

    def __init__(self, path: Path) -> None:
        self._folder, self._lock = RunFolder(path), threading.Lock()
        self._logs, self._ends = RunLogs(self._folder), dict[Path, tuple[int, bytes]]()
        self._drawn: tuple[object, Markup, list[Markup]] | None = None

    def drawn(self, run: Run, network: str) -> tuple[Markup, list[Markup]]:
        folder = RunFolder(self._folder.path)
        with self._lock:
            if any(_tail(file, size) != (size, tail) for file, (size, tail) in self._ends.items()):
                self._logs = RunLogs(folder)
            self._ends = {file: _tail(file) for file in (folder.metrics, folder.held_out, folder.scores)}
            stamp = self._ends, folder.steps(), run.recipe
            if self._drawn is None or self._drawn[0] != stamp:
                step, best = run.step_of(folder), folder.best()
                charts = self._logs.charts(best, step)
                figures = [
                    figure(f"{key}-{int(network == 'low')}" if network else key, chart) for key, chart in charts.items()
                ]
                self._drawn = stamp, tiles(run.recipe, self._logs.metrics.curves, charts, best, step), figures
            return self._drawn[1:]


def _tail(file: Path, size: int | None = None) -> tuple[int, bytes]:
    """Returns `size`, by default the file's, and the last bytes before that offset."""
    try:
        with open(file, "rb") as stream:
            size = stream.seek(0, 2) if size is None else size
            stream.seek(max(size - _TAIL_BYTES, 0))
            return size, stream.read(min(size, _TAIL_BYTES))
    except FileNotFoundError:
        return 0, b""


_charts_of = lru_cache(8)(_LiveCharts)


def progress(run: Run) -> Content:
    if not run.recipe:
        return None
    drawn = {network: _charts_of(folder.path).drawn(run, network) for network, folder in run.folder.networks.items()}
    titles = {network: folder.title or None for network, folder in run.folder.networks.items()}
    return [
        [w.section(f"tiles{network}", titles[network], summary) for network, (summary, _) in drawn.items()],
        w.section("samples", "Samples", _samples(run)),
        [
            w.section(f"curves{network}", titles[network] or "Training", figures, layout="grid")
            for network, (_, figures) in drawn.items()
        ],
    ]


def _samples(run: Run) -> Content:
    folder, start = run.folder, Titles.read(run.folder).start
    found = samples_by_prompt(folder, max(map(run.step_of, run.folder.networks.values())))
    if not found:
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
    rows = (
        tag(
            "div",
            tag("h3", title),
            tag(
                "div",
                (w.player(folder.samples / row[s], f"Step {s:,}" if s else start) for s in shown if s in row),
                class_="strip",
            ),
            class_="card prompt",
            id=f"prompt-{place}",
        )
        for place, (title, row) in enumerate((key[1], found[key]) for key in prompts[first : first + _PROMPTS_IN_VIEW])
    )
    return [
        tag("form", w.hidden(path=run.name), choices, action="/run#samples", class_="row", data_auto=True)
        if any(choices)
        else None,
        rows,
    ]
