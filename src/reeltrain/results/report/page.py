"""A run's `report.html` and `loss.png`: the panels, the page, and a writer whose failures never end a run."""

import json
import logging
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from reeltrain.core.errors import first_line
from reeltrain.core.progress import count_of
from reeltrain.results.report.charts import METRICS, Chart, figure, run_charts, score_charts, short_number, write_plot
from reeltrain.results.report.curves import Curve, LogCurves, parse_row
from reeltrain.results.report.gallery import Gallery
from reeltrain.results.report.markup import Content, Markup, data_url, section, table, tag, write_page
from reeltrain.runs.folder import Best, RunFolder

logger = logging.getLogger(__name__)


def run_name(folder: RunFolder) -> str:
    """Returns the run's name. A run inside a pair is only called `high` or `low`, so it takes the pair's name too."""
    path = folder.path.resolve()
    return f"{path.parent.name}-{path.name}" if RunFolder(path.parent).is_pair else path.name


def recipe_facts(recipe: Mapping[str, Any]) -> list[str]:
    model, rank = str(recipe.get("model", {}).get("name", "")), recipe.get("lora", {}).get("rank")
    kind = str(recipe.get("method", {}).get("kind", "diffusion"))
    return [
        (path.parent if path.name == "final" else path).name if (path := Path(model)).is_absolute() else model,
        f"LoRA of rank {rank}" if rank else "full training",
        *[kind] * (kind != "diffusion"),
    ]


def header(name: str, recipe: Mapping[str, Any], metrics: Mapping[str, Curve], step: int, *, ended: bool) -> Markup:
    train = recipe.get("train", {})
    epoch = metrics["epoch"].last if "epoch" in metrics else 0
    done = max(step / (train.get("steps") or float("inf")), epoch / (train.get("epochs") or float("inf")))
    state = "Training" if not ended else "Finished" if done >= 1 else "Stopped"
    facts = [
        *(recipe_facts(recipe) if recipe else ()),
        f"batch of {train['batch_size']}" if train.get("batch_size") else "",
        f"written {datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
    ]
    return tag(
        "header",
        tag("h1", name),
        tag("span", state, class_=f"state {state.lower()}"),
        tag("p", " \u00b7 ".join(filter(None, facts))),
        tag("progress", value=f"{done:.4f}") if 0 < done < 1 else None,
    )


def tiles(
    recipe: Mapping[str, Any], metrics: Mapping[str, Curve], charts: Mapping[str, Chart], best: Best | None, step: int
) -> Markup:
    def latest(key: str) -> float:
        return float(charts[key].lines[0].points.mean[-1])

    steps = recipe.get("train", {}).get("steps")
    skips = int(metrics["skipped"].total) if "skipped" in metrics else 0
    notes = [f"of {steps:,}" if steps else "", f"{skips:,} skipped" if skips else ""]
    shown = [("Step", f"{step:,}", ", ".join(filter(None, notes)))]
    if "loss" in metrics:
        shown.append(("Training loss", short_number(latest("loss")), "recent average"))
    if best:
        figure = "held-out loss" if best.key == "loss" else best.key.upper()
        shown.append((f"Best {figure}", short_number(best.value), f"at step {best.step:,}"))
    if "step_seconds" in metrics:
        mfu = f", {latest('mfu'):.0f}% MFU" if "mfu" in charts and not _is_lora(recipe) else ""
        shown.append(("Speed", f"{latest('seconds'):.3g} s", f"per step{mfu}"))
        epochs = f"{short_number(round(metrics['epoch'].last, 1))} epochs" if "epoch" in metrics else ""
        shown.append(("Time in steps", duration(metrics["step_seconds"].total), epochs))
    if "memory" in charts:
        shown.append(("Peak memory", f"{charts['memory'].lines[0].points.high.max():.3g} GiB", ""))
    cells = (
        tag("div", tag("dt", name), tag("dd", value, tag("small", note)), class_="card") for name, value, note in shown
    )
    return tag("dl", cells, class_="tiles")


_UTILISATION = ("seconds", "tokens", "mfu", "memory")


def _is_lora(recipe: Mapping[str, Any]) -> bool:
    return bool(recipe.get("lora", {}).get("rank"))


def figures(recipe: Mapping[str, Any], charts: Mapping[str, Chart], suffix: str = "") -> list[Markup | None]:
    """Draws the charts. A LoRA is judged by its samples, so its charts of utilisation are folded away."""
    drawn = {key: figure(key + suffix, chart) for key, chart in charts.items()}
    folded = [drawn.pop(key) for key in _UTILISATION if key in drawn and _is_lora(recipe)]
    inside = tag("summary", "Speed, memory and utilisation"), tag("div", folded, class_="grid")
    return [*drawn.values(), tag("details", inside, class_="folded", id=f"utilisation{suffix}") if folded else None]


def duration(seconds: float) -> str:
    unit, size = time_unit(seconds)
    return f"{seconds / size:.1f} {unit}" if size > 1 else f"{seconds:.0f} s"


def time_unit(seconds: float) -> tuple[str, int]:
    units = (("days", 86400), ("h", 3600), ("min", 60))
    return next(((unit, size) for unit, size in units if seconds >= 2 * size), ("s", 1))


_MOST_ROWS = 200
_MOST_CHARACTERS = 600


def first_batch(path: Path) -> Markup:
    picture = tag("img", src=data_url("image/png", path.read_bytes()), alt="Frames and captions of the first batch")
    note = "The first, middle and last frame of each sample, as the encoder got them."
    return _card("First batch", note, tag("div", picture, class_="scroll sheet", tabindex=0))


def buckets(path: Path) -> Markup:
    rows = list(_rows(path))
    total, most = sum(row["clips"] for row in rows), max((row["clips"] for row in rows), default=0)
    cells = (
        (f"{row['frames']}", f"{row['width']} \u00d7 {row['height']}", f"{row['clips']:,}", _bar(row["clips"], most))
        for row in rows[:_MOST_ROWS]
    )
    note = f"{count_of(total, 'clip')} in {count_of(len(rows), 'shape')}.{_truncation_note(len(rows), path)}"
    return _card("Buckets", note, table(("Frames", "Width \u00d7 height", "Clips", ""), cells))


def items(path: Path) -> Markup:
    rows = list(islice(_rows(path), 20))
    folders = {re.sub(r"[^/\\]*$", "", row["path"]) for row in rows}
    shared = folders.pop() if len(folders) == 1 else ""
    cells = [
        (clipped(row["path"].removeprefix(shared)), clipped(" | ".join(row["captions"]) or row["label"]))
        for row in rows
    ]
    note = f"The first items of {path.name}" + f", in {clipped(shared)}" * bool(shared)
    return _card("Captions", note, table(("File", "Caption or label"), cells))


def skipped(path: Path) -> Markup:
    reasons: Counter[str] = Counter()
    cells: list[tuple[str, str]] = []
    for row in _rows(path):
        reasons[row["reason"]] += 1
        # One common reason must not crowd the others out.
        if len(cells) < _MOST_ROWS and reasons[row["reason"]] <= _MOST_ROWS // 4:
            cells.append((clipped(row["path"]), clipped(row["reason"])))
    if not cells:
        return _card("Skipped files", "None.")
    note = f"{count_of(reasons.total(), 'file')}.{_truncation_note(reasons.total(), path, len(cells))}"
    common = [(f"{count:,}", clipped(reason)) for reason, count in reasons.most_common(5) if count > 1]
    summary = table(("Files", "Commonest reasons"), common) if common else None
    return _card("Skipped files", note, summary, table(("File", "Reason"), cells))


def layer_norms(path: Path) -> Markup | None:
    row = last_row(path)
    gradients = {name: norm for name, norm in row.get("gradients", {}).items() if norm is not None}
    if not gradients:
        return None
    names = sorted(gradients, key=gradients.__getitem__, reverse=True)[:6]
    cells = ((name, _number(gradients[name]), _number(row["weights"].get(name))) for name in names)
    note = f"At step {row['step']:,}. All layers are in {path.name}."
    return _card("Largest gradients", note, table(("Layer", "Gradient", "Weight"), cells))


def recipe_panel(path: Path) -> Markup:
    text = _without_home(path.read_text(encoding="utf-8"))
    return tag("details", tag("summary", path.name), tag("pre", text), class_="card")


def _card(title: str, note: str, *content: Content) -> Markup:
    return tag("div", tag("h3", title), tag("p", note), content, class_="card", id=title.lower().replace(" ", "-"))


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    # Unlike the faster parser, json accepts the surrogates of an undecodable file name.
    with open(path, "rb") as file:
        yield from map(json.loads, file)


def last_row(path: Path) -> dict[str, Any]:
    with open(path, "rb") as file:
        size, reach = file.seek(0, os.SEEK_END), 1 << 16
        while True:
            file.seek(max(size - reach, 0))
            row = next(filter(None, map(parse_row, reversed(file.readlines()))), {})
            if row or reach >= size:
                return row
            reach *= 4


def clipped(value: object) -> str:
    text = "" if value is None else _without_home(str(value))
    return text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "\u2026"


def _without_home(text: str) -> str:
    """Replaces the home folder with ~, since pages get shared and it has its owner's name."""
    return re.sub(rf"(?<![\w.-]){re.escape(os.path.expanduser('~'))}(?=[/\\])", "~", text)


def _number(value: float | None) -> str:
    return "" if value is None else short_number(value)


def _truncation_note(total: int, path: Path, shown: int = _MOST_ROWS) -> str:
    return f" {shown} are listed here, and all in {path.name}." if total > shown else ""


def _bar(value: int, most: int) -> Markup:
    return tag("span", class_="bar", style=f"width:{value / max(most, 1):.1%}")


T = TypeVar("T")


class RunLogs:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.metrics = LogCurves(folder.metrics, (*METRICS, "measure", "epoch", "skipped"))
        self.held_out = LogCurves(folder.held_out, ("loss",), lists=("by_noise",))
        self.scores = LogCurves(folder.scores, ("kvd", "kvd_error", "fvd", "fvd_error"))

    def charts(self, best: Best | None, step: int) -> dict[str, Chart]:
        for log in (self.metrics, self.held_out, self.scores):
            log.catch_up()
        scored = score_charts(self.scores.curves, best, step)
        return scored | run_charts(self.metrics.curves, self.held_out.curves, best, step)


class Report:
    """A run's page, which each `write` updates from what has changed. Logs may only grow meanwhile.

    The runs of a pair share one page, and `folder` is the run that is training.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._shown = folder, folder.shown_in
        self._logs = {run.title or "Training": RunLogs(run) for run in self._shown.networks.values()}
        self._gallery = Gallery(self._shown)
        self._cache: dict[tuple[Callable[..., Any], Path], tuple[object, Any]] = {}

    def write(self, step: int, *, ended: bool = False) -> None:
        folder, name, is_pair = self._folder, run_name(self._shown), len(self._logs) > 1
        recipe = self._cached(_read_recipe, folder.recipe) or {}
        summaries, sections, reached = [], [], []
        for number, (title, logs) in enumerate(self._logs.items()):
            metrics, is_training = logs.metrics.curves, logs.folder.path == folder.path
            last_step = step if is_training else max(logs.folder.steps(), default=0)
            # A new best step is scored first, and saved afterwards.
            best = logs.folder.best(*([step] if is_training and step and not ended else []))
            charts = logs.charts(best, last_step)
            *shown, folded = figures(recipe, charts, f"-{number}" * is_pair)
            summary = tiles(recipe, metrics, charts, best, last_step)
            summaries.append(section(title, [summary]) if is_pair else summary)
            norms = self._cached(layer_norms, logs.folder.layer_norms)
            sections.append(section(title, [*shown, norms, folded], "grid"))
            reached.append((last_step, metrics))
            if "loss" in charts and is_training:
                write_plot(charts["loss"], folder.loss_plot)
        behind, metrics = min(reached, key=lambda pair: pair[0])
        data = [
            self._cached(first_batch, folder.first_batch),
            self._cached(items, folder.items),
            self._cached(buckets, folder.buckets),
            self._cached(skipped, folder.skipped),
        ]
        samples = section("Samples", [self._gallery.html(behind, best.step if best and not is_pair else None)])
        write_page(
            self._shown.report,
            name,
            header(name, recipe, metrics, behind, ended=ended),
            [samples, summaries] if _is_lora(recipe) else [summaries, samples],
            sections,
            section("Data", data, "grid"),
            section("Recipe", [self._cached(recipe_panel, self._shown.recipe)]),
        )

    def _cached(self, make: Callable[[Path], T], path: Path) -> T | None:
        """Returns `make(path)`, cached until the file changes, or None if there is no file."""
        if not path.exists():
            return None
        stat = path.stat()
        stamp = (stat.st_size, stat.st_mtime_ns)
        if (make, path) not in self._cache or self._cache[make, path][0] != stamp:
            self._cache[make, path] = stamp, make(path)
        return self._cache[make, path][1]


def _read_recipe(path: Path) -> dict[str, Any]:
    return RunFolder(path.parent).read_recipe()


_MOST_OVERHEAD = 0.005
_SHORTEST_PAUSE_SECONDS = 10.0
_LONGEST_PAUSE_SECONDS = 600.0  # a suspended process makes a write seem slow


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
        if not self._folder.path.is_dir():  # it was moved, and only a checkpoint is worth recreating it
            return
        started = self._clock()
        try:
            self._report.write(step, ended=ended)
            self._failure = None
        except Exception as error:  # a failed report must not end the run
            if type(error) is not self._failure:
                logger.warning(
                    "Cannot write %s: %s. Training is not affected, and it will be tried again.",
                    self._folder.shown_in.report,
                    first_line(error),
                    exc_info=not isinstance(error, OSError),
                )
            self._failure = type(error)
        now = self._clock()
        self._due = now + min(max((now - started) / _MOST_OVERHEAD, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
