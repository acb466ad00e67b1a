"""A run's figures, curves and samples as they are now. The tiles and the charts are the report's."""

import threading
from collections import defaultdict
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path

from reeltrain.results.report.charts import figure
from reeltrain.results.report.markup import Content, Markup, tag
from reeltrain.results.report.page import RunLogs
from reeltrain.results.report.panels import tiles
from reeltrain.runs.folder import RunFolder
from reeltrain.runs.samples import Titles, samples_in
from reeltrain.ui import widgets as w
from reeltrain.ui.asking import given, given_number, here
from reeltrain.ui.states import Run
from reeltrain.ui.workspace import while_unchanged

_STEPS_IN_VIEW = 4
_PROMPTS_IN_VIEW = 6
_TAIL = 256


@cache
def panel(make: Callable[[Path], Markup]) -> Callable[[Path], Markup]:
    return while_unchanged(8)(make)


class _Curves:
    """Only new rows are read, unless a resume has cut a log back to its checkpoint."""

    def __init__(self, path: Path) -> None:
        self._folder, self._lock = RunFolder(path), threading.Lock()
        self._logs, self._ends = RunLogs(self._folder), dict[Path, tuple[int, bytes]]()
        self._drawn: tuple[object, Markup, list[Markup]] | None = None

    def drawn(self, run: Run, network: str) -> tuple[Markup, list[Markup]]:
        folder = RunFolder(self._folder.path)
        with self._lock:
            if any(_end(file, size) != (size, tail) for file, (size, tail) in self._ends.items()):
                self._logs = RunLogs(folder)
            self._ends = {file: _end(file) for file in (folder.metrics, folder.held_out, folder.scores)}
            stamp = self._ends, folder.steps(), run.recipe
            if self._drawn is None or self._drawn[0] != stamp:
                step, best = run.step_of(folder), folder.best()
                charts = self._logs.charts(best, step)
                figures = [
                    figure(f"{key}-{int(network == 'low')}" if network else key, chart) for key, chart in charts.items()
                ]
                self._drawn = stamp, tiles(run.recipe, self._logs.metrics.curves, charts, best, step), figures
            return self._drawn[1:]


def _end(file: Path, size: int | None = None) -> tuple[int, bytes]:
    """A length, and the last bytes before it."""
    try:
        with open(file, "rb") as stream:
            size = stream.seek(0, 2) if size is None else size
            stream.seek(max(size - _TAIL, 0))
            return size, stream.read(min(size, _TAIL))
    except FileNotFoundError:
        return 0, b""


_curves_of = lru_cache(8)(_Curves)


def progress(run: Run) -> Content:
    if not run.recipe:
        return None
    drawn = {network: _curves_of(own.path).drawn(run, network) for network, own in run.networks.items()}
    titles = {network: own.title or None for network, own in run.networks.items()}
    return [
        [w.part(f"tiles{network}", titles[network], summary) for network, (summary, _) in drawn.items()],
        w.part("samples", "Samples", _samples(run)),
        [
            w.part(f"curves{network}", titles[network] or "Training", figures, layout="grid")
            for network, (_, figures) in drawn.items()
        ],
    ]


def _samples(run: Run) -> Content:
    """The first step, and a few up to the one that is chosen."""
    folder, titles = run.folder, Titles.read(run.folder)
    found: dict[tuple[int, str], dict[int, str]] = defaultdict(dict)
    reached = max(map(run.step_of, run.networks.values()))
    for name, step, number in samples_in(folder):
        if step <= reached:  # later ones are of an attempt that was killed
            found[number, titles.of(number, name)][step] = name
    if not found:
        return None
    steps, prompts = sorted({step for row in found.values() for step in row}), sorted(found)
    last, first = given_number("upto", steps[-1]), given_number("prompt")
    shown = dict.fromkeys([steps[0], *[step for step in steps if step <= last][-_STEPS_IN_VIEW:]])
    by_step = {"": "The latest steps"} | {str(step): f"Up to step {step:,}" for step in reversed(steps[1:])}
    starts = range(0, len(prompts), _PROMPTS_IN_VIEW)
    by_prompt = {str(at): f"Prompts {at + 1} to {min(at + _PROMPTS_IN_VIEW, len(prompts))}" for at in starts}
    choices = [
        w.select("upto", by_step, given("upto"), aria_label="Steps") if len(steps) > _STEPS_IN_VIEW + 1 else None,
        w.select("prompt", by_prompt, str(first), aria_label="Prompts") if len(by_prompt) > 1 else None,
    ]
    where = w.hidden(path=here().name(folder.path))
    rows = (
        tag(
            "div",
            tag("h3", title),
            tag(
                "div",
                (w.player(folder.samples / row[s], f"Step {s:,}" if s else titles.start) for s in shown if s in row),
                class_="strip",
            ),
            class_="card prompt",
            id=f"prompt-{place}",
        )
        for place, (title, row) in enumerate((key[1], found[key]) for key in prompts[first : first + _PROMPTS_IN_VIEW])
    )
    return [
        tag("form", where, choices, action="/run#samples", class_="row", data_auto=True) if any(choices) else None,
        rows,
    ]
