"""The Runs screen: a card for each run with its latest sample, its loss and its time left."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from flask import Blueprint, Response

from reeltrain.core.errors import ReeltrainError
from reeltrain.results.report.charts import short_number, smoothed
from reeltrain.results.report.curves import Curve, LogCurves
from reeltrain.results.report.markup import Content, Markup, tag
from reeltrain.results.report.page import clipped, duration
from reeltrain.runs.samples import samples_in
from reeltrain.ui import players
from reeltrain.ui import widgets as w
from reeltrain.ui.jobs import all_jobs
from reeltrain.ui.request import param, url, workspace
from reeltrain.ui.run_state import GrowingLogs, Run, run_paths

routes = Blueprint("run_cards", __name__)

_PAGE = 24
_CURVE_POINTS = 60
_ORDERS: dict[str, tuple[str, Callable[[Run], Any]]] = {
    "": (
        "Active first",
        lambda run: (1 if run.state == "Queued" else 0, run.changed) if run.live else (2, -run.changed),
    ),
    "new": ("Newest", lambda run: -run.changed),
    "old": ("Oldest", lambda run: run.changed),
    "name": ("Name", lambda run: run.name.casefold()),
    "steps": ("Most steps", lambda run: -run.step),
}


@routes.get("/runs")
def runs_screen() -> Response:
    jobs, words, order = all_jobs(workspace), param("find").casefold().split(), param("sort")
    if order not in _ORDERS:
        raise ReeltrainError(f"sort cannot be {order!r:.40}. Choose from the list.")
    paths, ranked, unreadable = run_paths(jobs), [], []
    for path in paths:
        try:
            run = Run.at(path, jobs)
            trigger = run.recipe.get("data", {}).get("trigger") or ""
            if all(word in f"{run.name} {run.state} {run.kind} {trigger}".casefold() for word in words):
                ranked.append((_ORDERS[order][1](run), run))
        except (ReeltrainError, OSError) as error:
            if all(word in f"{workspace.name(path)} unreadable".casefold() for word in words):
                unreadable.append(_unreadable(path, error))
    runs = [run for _, run in sorted(ranked, key=lambda pair: pair[0])]
    shown, pager = w.paged(list[Run | Markup]([*runs, *unreadable]), _PAGE, "/runs", find=param("find"), sort=order)
    search = tag(
        "form",
        tag("input", type="search", name="find", value=param("find"), placeholder="Search", aria_label="Search"),
        w.select("sort", {key: title for key, (title, _) in _ORDERS.items()}, order, aria_label="Sort"),
        action="/runs",
        class_="row search",
        data_live=True,
    )
    nothing = w.empty("No run matches." if paths else ["No run yet. ", tag("a", "Start one", href="/new"), "."])
    return w.page(
        "Runs",
        w.heading("Runs", w.row(search if paths else None, w.link_button("New run", "/new", "main"))),
        w.section(
            "runs", None, [_card(each) if isinstance(each, Run) else each for each in shown] or nothing, layout="cards"
        ),
        w.section("pages", None, pager),
    )


def _link(path: Path, cover: Content, state: str, *content: Content) -> Markup:
    name = workspace.name(path)
    title = w.row(tag("h3", name), w.pill(state))
    cover = tag("div", cover, class_="cover")
    return tag("a", cover, title, content, href=url("/run", path), class_="card stack run", id=f"run-{name}")


def _unreadable(path: Path, error: Exception) -> Markup:
    return _link(path, None, "Unreadable", w.problem(str(error)))


def _card(run: Run) -> Markup:
    try:
        logs = [_logs_of(folder.metrics) for folder in run.folder.networks.values()]
        curves = [each.read(_summary) for each in logs]
        left = _time_left(run, [seconds for _, seconds in curves])
        return _link(
            run.folder.path,
            _latest_sample(run),
            run.state,
            tag("p", run.kind),
            next((curve for curve, _ in curves if curve), None),
            w.phases(run.live)
            if run.live
            else tag("small", " \u00b7 ".join(filter(None, [run.position, left, w.ago(run.changed)]))),
            w.problem(clipped(run.error)),
        )
    except (ReeltrainError, OSError) as error:
        return _unreadable(run.folder.path, error)


def _latest_sample(run: Run) -> Content:
    made = (each for each in samples_in(run.folder) if each[1] <= run.furthest_step)
    if latest := max(made, key=lambda each: (each[1], -each[2]), default=None):
        return players.media(run.folder.samples / latest[0])
    return "No sample yet" if run.live else "No sample"


@lru_cache(4 * _PAGE)
def _logs_of(file: Path) -> GrowingLogs[LogCurves]:
    return GrowingLogs([file], lambda: LogCurves(file, ("loss", "step_seconds")))


def _summary(log: LogCurves) -> tuple[Markup | None, float | None]:
    """Returns the small loss curve, and the usual seconds of a step."""
    log.catch_up()
    loss, seconds = log.curves.get("loss"), log.curves.get("step_seconds")
    return _curve(loss) if loss else None, float(np.median(seconds.points().mean)) if seconds else None


def _curve(loss: Curve) -> Markup | None:
    if len(values := smoothed(loss.points().mean)) < 2:
        return None
    means = np.array([part.mean() for part in np.array_split(values, min(len(values), _CURVE_POINTS))])
    heights = 100 * (means.max() - means) / (np.ptp(means) or 1)
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(np.linspace(0, 100, len(means)), heights, strict=True))
    shapes = tag("polygon", points=f"0,110 {points} 100,110"), tag("polyline", points=points)
    drawing = tag("svg", shapes, viewBox="0 -5 100 115", preserveAspectRatio="none", role="img", aria_label="Loss")
    return tag("div", drawing, tag("small", f"loss {short_number(float(values[-1]))}"), class_="spark")


def _time_left(run: Run, paces: list[float | None]) -> str:
    """For a run that has stopped: the steps after its last save, at its pace so far."""
    steps, pace = run.recipe.get("train", {}).get("steps"), next(filter(None, paces), None)
    if run.state == "Finished" or not (steps and pace):
        return ""
    left = sum(max(steps - max(folder.steps(), default=0), 0) for folder in run.folder.networks.values())
    return f"{duration(left * pace)} left"
