"""The frame of every screen, and the HTML widgets that screens share."""

import os
import time
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from flask import Response, request

from reeltrain.core.progress import count_of
from reeltrain.core.status import Status
from reeltrain.results.report.markup import Content, Markup, document, join, tag
from reeltrain.results.report.page import duration, time_unit
from reeltrain.ui.jobs import LOG, WAITING, Job, command_line, tail
from reeltrain.ui.request import int_param, url, workspace

T = TypeVar("T")
_MOST_WARNINGS = 200
_TABS = {"Data": "/data", "New run": "/new", "Runs": "/runs", "Results": "/results", "Jobs": "/jobs"}


def page(tab: str, *content: Content, title: str | None = None, version: str | None = None) -> Response:
    """Returns a whole screen. ui.js polls its URL and patches what differs. A new `version` clears old refusals."""
    assets = Markup('<link rel="stylesheet" href="/ui.css"><link rel="icon" href="data:,">')
    links = (tag("a", name, href=link, aria_current="page" if name == tab else None) for name, link in _TABS.items())
    body = tag(
        "body",
        tag("nav", tag("div", tag("b", "reeltrain", class_="logo"), links), class_="tabs"),
        tag("p", id="lost", class_="error", role="alert", hidden=True),
        tag("main", content, data_version=version),
        _dialog(),
        tag("footer", str(workspace.root)),
        class_="ui",
    )
    response = Response(
        document(tab if title is None else title, [assets, tag("script", src="/ui.js", defer=True)], body)
    )
    response.add_etag()
    response.make_conditional(request)
    return response


def _dialog() -> Markup:
    """ui.js fills this in with each question. Cancel comes first, so it has the focus."""
    answers = row(button("Cancel", value="no"), button("", "main", value="yes"))
    form = tag("form", tag("h2"), tag("p"), answers, method="dialog", class_="stack")
    return tag("dialog", form, id="ask", aria_label="Question")


def heading(title: str, *beside: Content, note: Content = None) -> Markup:
    return tag("header", tag("h1", title), beside, tag("p", note) if note else None)


def section(name: str, title: str | None, *content: Content, layout: str = "stack") -> Markup | None:
    """Returns None if there is no content. `name` is the id by which ui.js matches the section."""
    if not (inside := join(content)):
        return None
    return tag("section", title and tag("h2", title), tag("div", inside, class_=layout), id=name)


def card(title: Content, *content: Content, **attributes: object) -> Markup:
    return tag("div", tag("h3", title) if title else None, content, class_="card stack", **attributes)


def empty(*content: Content) -> Markup:
    return tag("p", content, class_="empty")


def problem(message: str) -> Markup | None:
    return tag("p", message, class_="error") if message else None


def with_code(text: str) -> Content:
    """Shows what is between backticks as code."""
    return [tag("code", part) if number % 2 else part for number, part in enumerate(" ".join(text.split()).split("`"))]


def pill(state: str) -> Markup:
    return tag("span", state, class_=f"state {state.lower()}")


def row(*content: Content) -> Markup:
    return tag("div", content, class_="row")


def form(action: str, *content: Content, class_: str = "stack", **attributes: object) -> Markup:
    reply = tag("output", class_="reply", role="status")
    return tag("form", content, reply, action=action, method="post", class_=class_, autocomplete="off", **attributes)


def hidden(**values: object) -> list[Markup]:
    return [tag("input", type="hidden", name=name, value=value) for name, value in values.items()]


def button(label: str, kind: str | None = None, **attributes: object) -> Markup:
    """`kind` is `main` or `danger`."""
    return tag("button", label, class_=kind, **attributes)


def action(label: str, route: str, kind: str | None = None, **values: object) -> Markup:
    return form(route, hidden(**values), button(label, kind), class_="action")


def link_button(label: str, link: str, kind: str = "") -> Markup:
    return tag("a", label, href=link, class_=f"button {kind}".strip())


def labelled(label: Content, control: Content, hint: Content = None) -> Markup:
    return tag("div", tag("label", tag("span", label), control), tag("small", hint) if hint else None, class_="field")


def textbox(label: str, name: str, value: object = "", hint: Content = None, **attributes: object) -> Markup:
    return labelled(label, tag("input", name=name, value=value, **attributes), hint)


def text_area(name: str, text: str = "", **attributes: object) -> Markup:
    return tag("textarea", "\n" + text, name=name, **attributes)  # a browser drops the first newline


def select(name: str, options: Iterable[str], chosen: str = "", **attributes: object) -> Markup:
    labels = options if isinstance(options, dict) else {value: value for value in options}
    listed = (tag("option", label, value=value, selected=value == chosen) for value, label in labels.items())
    return tag("select", listed, name=name, **attributes)


def checkbox(label: str, name: str, value: object = "yes", *, checked: bool = False) -> Markup:
    return tag("label", tag("input", type="checkbox", name=name, value=value, checked=checked), label, class_="tick")


def suggestions(name: str, values: Iterable[str]) -> Markup:
    return tag("datalist", (tag("option", value=value) for value in values), id=name)


def fields(*content: Content) -> Markup:
    return tag("div", content, class_="fields")


def details(title: Content, *content: Content, **attributes: object) -> Markup:
    return tag("details", tag("summary", title), tag("div", content, class_="stack"), **attributes)


def command(words: list[str]) -> Markup:
    line = tag("div", tag("code", command_line(words)), tag("button", "Copy", type="button"), class_="command")
    return details("Show command", line, class_="quiet")


def log(text: str) -> Markup:
    return tag("pre", text, class_="log", tabindex=0)


def ago(moment: float) -> str:
    seconds = time.time() - moment
    unit, size = time_unit(seconds)
    return "just now" if size == 1 else f"{seconds // size:.0f} {unit} ago"


def phases(status: Status) -> Markup | None:
    if not status.is_live:
        return None
    lines = []
    for each in (each for each in status.phases if each.total or each is status.phases[-1]):
        facts = [f"{each.done:,} of {each.total:,}" if each.total and " of " not in each.detail else "", each.detail]
        if each.first < each.done < each.total:
            left = (status.written - each.began) / (each.done - each.first) * (each.total - each.done)
            facts.append(f"{duration(left)} left".replace(" ", "\xa0"))
        share = f"{each.done / each.total:.4f}" if each.total else None
        bar = None if each.title == WAITING else tag("progress", value=share)
        lines.append(tag("div", tag("b", each.title), " ", tag("small", " \u00b7 ".join(filter(None, facts))), bar))
    return tag("div", lines or tag("div", tag("b", "Working"), tag("progress")), class_="phases")


def job_controls(job: Job) -> list[Markup]:
    if job.state == "Queued":
        return [action("Start now", "/job/start", id=job.id), action("Cancel", "/job/stop", id=job.id)]
    if job.state == "Stopping":
        return [action("End at once", "/job/kill", "danger", id=job.id)]
    return [action("Stop", "/job/stop", id=job.id)] if job.is_live else []


def job_pill(job: Job) -> Markup:
    if job.state == "Finished" and job.warnings:
        return tag("span", f"Finished, with {count_of(len(job.warnings), 'warning')}", class_="state warned")
    return pill(job.state)


def _warnings(lines: list[str]) -> Markup | None:
    shown = [line.replace(f"{workspace.root}{os.sep}", "") for line in lines[:_MOST_WARNINGS]]
    shown += [f"And {len(lines) - _MOST_WARNINGS:,} more, in the job's folder."] * (len(lines) > _MOST_WARNINGS)
    return tag("ul", (tag("li", line) for line in shown), class_="warnings") if lines else None


def job_state(job: Job) -> Content:
    killed = "Its process was killed, perhaps for lack of memory." * job.was_killed
    return [phases(job.status), problem(job.error or killed), _warnings(job.warnings)]


def job_folds(job: Job) -> Markup:
    output = tail(job.folder / LOG, 60)
    shown = details("Show output", log(output), id=f"output-{job.id}", class_="quiet") if output else None
    return tag("div", command(job.words), shown, class_="folds")


def job_card(job: Job, title: Content = None, *content: Content) -> Markup:
    top = row(tag("h3", title or job.kind), job_pill(job), tag("small", ago(job.status.began)), job_controls(job))
    return card(None, top, job_state(job), content, job_folds(job), id=f"job-{job.id}")


def paged(
    items: Sequence[T], size: int, *link: Any, number: int = 0, **query: Any
) -> tuple[Sequence[T], Markup | None]:
    """Returns the requested page of items, and links to the others. `link` and `query` go to `url`."""

    def to(label: str, target: int) -> Markup | None:
        is_other = 1 <= target <= last and target != number
        return link_button(label, url(*link, **query, page=target)) if is_other else None

    last, number = -(-len(items) // size), number or int_param("page", 1)
    where = tag("span", f"Page {number:,} of {last:,}")
    links = to("First", 1), to("Previous", number - 1), where, to("Next", number + 1), to("Last", last)
    return items[(number - 1) * size : number * size], tag("div", links, class_="row pager") if last > 1 else None
