"""The frame of every screen, and the parts that screens share. All strings are text, as in the report."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from flask import Response, request

from reeltrain.core.status import Status
from reeltrain.results.report.markup import Content, Markup, join, tag
from reeltrain.results.report.page import duration, time_unit
from reeltrain.ui.jobs import LOG, WAITING, Job, command_line, tail
from reeltrain.ui.request import address, here

_TABS = {"Data": "/data", "New run": "/new", "Runs": "/runs", "Results": "/results", "Jobs": "/jobs"}


def page(tab: str, title: str, *content: Content) -> Response:
    """The script asks for the same address again and again, and changes only what differs."""
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{title} \u00b7 reeltrain"),
        Markup('<link rel="stylesheet" href="/ui.css"><link rel="icon" href="data:,">'),
        tag("script", src="/ui.js", defer=True),
    )
    links = (tag("a", name, href=link, aria_current="page" if name == tab else None) for name, link in _TABS.items())
    body = tag(
        "body",
        tag("nav", tag("div", tag("b", "reeltrain"), links), class_="tabs"),
        tag("p", id="lost", class_="error", role="alert", hidden=True),
        tag("main", content),
        tag("footer", str(here().root)),
        class_="ui",
    )
    response = Response(("<!doctype html>\n" + tag("html", head, body, lang="en")).encode(errors="backslashreplace"))
    response.add_etag()
    response.make_conditional(request)
    return response


def heading(title: str, *beside: Content, note: Content = None) -> Markup:
    return tag("header", tag("h1", title), beside, tag("p", note) if note else None)


def part(name: str, title: str | None, *content: Content, layout: str = "stack") -> Markup | None:
    """Its `name` keeps it in place while others come and go."""
    if not (inside := join(content)):
        return None
    return tag("section", title and tag("h2", title), tag("div", inside, class_=layout), id=name)


def card(title: Content, *content: Content, **attributes: object) -> Markup:
    return tag("div", tag("h3", title) if title else None, content, class_="card stack", **attributes)


def empty(*content: Content) -> Markup:
    return tag("p", content, class_="empty")


def problem(message: str) -> Markup | None:
    return tag("p", message, class_="error") if message else None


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


def entry(label: str, name: str, value: object = "", hint: Content = None, **attributes: object) -> Markup:
    return labelled(label, tag("input", name=name, value=value, **attributes), hint)


def text_area(name: str, text: str = "", **attributes: object) -> Markup:
    return tag("textarea", "\n" + text, name=name, **attributes)  # a browser drops the first newline


def select(name: str, options: Mapping[str, str], chosen: str = "", **attributes: object) -> Markup:
    listed = (tag("option", label, value=value, selected=value == chosen) for value, label in options.items())
    return tag("select", listed, name=name, **attributes)


def tick(label: str, name: str, value: object = "yes", *, checked: bool = False) -> Markup:
    return tag("label", tag("input", type="checkbox", name=name, value=value, checked=checked), label, class_="tick")


def suggestions(name: str, values: Iterable[str]) -> Markup:
    return tag("datalist", (tag("option", value=value) for value in values), id=name)


def fields(*content: Content) -> Markup:
    return tag("div", content, class_="fields")


def fold(title: Content, *content: Content, **attributes: object) -> Markup:
    return tag("details", tag("summary", title), tag("div", content, class_="stack"), **attributes)


def command(words: list[str]) -> Markup:
    return tag("div", tag("code", command_line(words)), tag("button", "Copy", type="button"), class_="command")


def log(text: str) -> Markup:
    return tag("pre", text, class_="log", tabindex=0)


def player(file: Path, caption: Content = None) -> Markup:
    """It starts muted, as browsers demand, and its controls turn the sound on."""
    link = address("/file", file)
    media = (
        tag("video", src=link, controls=True, autoplay=True, muted=True, loop=True, playsinline=True)
        if file.suffix == ".mp4"
        else tag("img", src=link, alt=file.name)
    )
    return tag("figure", media, tag("figcaption", caption), id=f"file-{here().name(file)}")


def ago(moment: float) -> str:
    seconds = time.time() - moment
    unit, size = time_unit(seconds)
    return "just now" if size == 1 else f"{seconds // size:.0f} {unit} ago"


def phases(status: Status) -> Markup | None:
    """Each one that counts something, and the innermost."""
    if not status.is_live:
        return None
    lines = []
    for each in (each for each in status.phases if each.total or each is status.phases[-1]):
        facts = [f"{each.done:,} of {each.total:,}" if each.total and " of " not in each.detail else "", each.detail]
        if each.first < each.done < each.total:
            left = (status.written - each.began) / (each.done - each.first) * (each.total - each.done)
            facts.append(f"{duration(left)} left")
        share = f"{each.done / each.total:.4f}" if each.total else None
        bar = None if each.title == WAITING else tag("progress", value=share)
        lines.append(tag("div", tag("b", each.title), " ", tag("small", " \u00b7 ".join(filter(None, facts))), bar))
    return tag("div", lines or tag("div", tag("b", "Working"), tag("progress")), class_="phases")


def job_controls(job: Job) -> list[Markup]:
    if job.state == "Queued":
        return [action("Start now", "/job/start", id=job.id), action("Cancel", "/job/stop", id=job.id)]
    if job.state == "Stopping":
        return [action("End at once", "/job/kill", "danger", id=job.id)]
    return [action("Stop", "/job/stop", id=job.id)] if job.status.is_live else []


def job_card(job: Job, title: Content = None, *content: Content) -> Markup:
    was_killed = not job.status.is_live and job.status.outcome is None
    output = tail(job.folder / LOG, 60)
    return card(
        None,
        row(tag("h3", title or job.kind), pill(job.state), tag("small", ago(job.status.began)), job_controls(job)),
        phases(job.status),
        problem(job.error or "Its process was killed, perhaps for lack of memory." * was_killed),
        content,
        command(job.words),
        fold("Output", log(output), id=f"output-{job.id}") if output else None,
        id=f"job-{job.id}",
    )


def pager(count: int, size: int, number: int, route: str, path: Path | None = None, **query: object) -> Markup | None:
    if (last := -(-count // size)) <= 1:
        return None

    def to(label: str, target: int) -> Markup | None:
        is_other = 1 <= target <= last and target != number
        return link_button(label, address(route, path, **query, page=target)) if is_other else None

    where = tag("span", f"Page {number:,} of {last:,}")
    links = to("First", 1), to("Previous", number - 1), where, to("Next", number + 1), to("Last", last)
    return tag("div", links, class_="row pager")
