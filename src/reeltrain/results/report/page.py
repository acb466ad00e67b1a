"""`report.html` and `loss.png`, made from the files of a run folder and kept fresh at no risk to the run."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import yaml

from reeltrain.core.errors import first_line
from reeltrain.results.report.charts import METRICS, Chart, figure, run_charts, score_charts, write_plot
from reeltrain.results.report.curves import LogCurves
from reeltrain.results.report.document import section, write_page
from reeltrain.results.report.gallery import Gallery
from reeltrain.results.report.panels import (
    buckets,
    first_batch,
    header,
    items,
    layer_norms,
    recipe_panel,
    run_name,
    skipped,
    tiles,
)
from reeltrain.runs.folder import Best, RunFolder

logger = logging.getLogger(__name__)


T = TypeVar("T")


class RunLogs:
    """Of one network."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.metrics = LogCurves(folder.metrics, (*METRICS, "epoch", "skipped"))
        self.held_out = LogCurves(folder.held_out, ("loss",), lists=("by_noise",))
        self.scores = LogCurves(folder.scores, ("kvd", "kvd_error", "fvd", "fvd_error"))

    def charts(self, best: Best | None, step: int) -> dict[str, Chart]:
        """After reading what the logs have gained."""
        for log in (self.metrics, self.held_out, self.scores):
            log.catch_up()
        scored = score_charts(self.scores.curves, best, step)
        return scored | run_charts(self.metrics.curves, self.held_out.curves, best, step)


class Report:
    """Keep one for the length of a run: each `write` reads only what has changed. Logs may only grow meanwhile.

    The runs of a pair share one page, with their joint samples and the curves of each.
    """

    def __init__(self, folder: RunFolder) -> None:
        """`folder` is that of the network that is being trained."""
        self._folder, self._shown = folder, folder.shown_in
        self._logs = {run.title or "Training": RunLogs(run) for run in self._shown.networks.values()}
        self._gallery = Gallery(self._shown)
        self._made: dict[tuple[Callable[..., Any], Path], tuple[object, Any]] = {}

    def write(self, step: int, *, ended: bool = False) -> None:
        folder, name, is_pair = self._folder, run_name(self._shown), len(self._logs) > 1
        recipe = self._of_file(_read_recipe, folder.recipe) or {}
        summaries, sections, reached = [], [], []
        for number, (title, logs) in enumerate(self._logs.items()):
            metrics, is_training = logs.metrics.curves, logs.folder.path == folder.path
            own_step = step if is_training else max(logs.folder.steps(), default=0)
            # A new best step is scored first, and saved afterwards.
            best = logs.folder.best(*([step] if is_training and step and not ended else []))
            charts = logs.charts(best, own_step)
            figures = [figure(f"{key}-{number}" if is_pair else key, chart) for key, chart in charts.items()]
            summary = tiles(recipe, metrics, charts, best, own_step)
            summaries.append(section(title, [summary]) if is_pair else summary)
            sections.append(section(title, [*figures, self._of_file(layer_norms, logs.folder.layer_norms)], "grid"))
            reached.append((own_step, metrics))
            if "loss" in charts and is_training:
                write_plot(charts["loss"], folder.loss_plot)
        behind, metrics = min(reached, key=lambda pair: pair[0])
        data = [
            self._of_file(first_batch, folder.first_batch),
            self._of_file(items, folder.items),
            self._of_file(buckets, folder.buckets),
            self._of_file(skipped, folder.skipped),
        ]
        write_page(
            self._shown.report,
            name,
            header(name, recipe, metrics, behind, ended=ended),
            summaries,
            section("Samples", [self._gallery.html(behind, best.step if best and not is_pair else None)]),
            sections,
            section("Data", data, "grid"),
            section("Recipe", [self._of_file(recipe_panel, self._shown.recipe)]),
        )

    def _of_file(self, make: Callable[[Path], T], path: Path) -> T | None:
        """`make(path)`, done again only when the file has changed. None if there is no such file."""
        if not path.exists():
            return None
        stat = path.stat()
        stamp = (stat.st_size, stat.st_mtime_ns)
        if (make, path) not in self._made or self._made[make, path][0] != stamp:
            self._made[make, path] = stamp, make(path)
        return self._made[make, path][1]


def _read_recipe(path: Path) -> dict[str, Any]:
    return yaml.safe_load(path.read_bytes())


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
        if not self._folder.path.is_dir():  # it has been moved, and only a save is worth making it anew
            return
        started = self._clock()
        try:
            self._report.write(step, ended=ended)
            self._failure = None
        except Exception as error:  # no fault of the report is worth a run
            if type(error) is not self._failure:
                logger.warning(
                    "Cannot write %s: %s. Training is not affected, and it will be tried again.",
                    self._folder.shown_in.report,
                    first_line(error),
                    exc_info=not isinstance(error, OSError),
                )
            self._failure = type(error)
        now = self._clock()
        self._due = now + min(max((now - started) / _SHARE_OF_RUN, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
