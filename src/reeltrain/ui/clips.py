"""A dataset's screen: its clips a page at a time, or one of them large, under a bar of tools."""

from bisect import bisect_left
from pathlib import Path

from flask import Blueprint, Response

from reeltrain.core.progress import count_of
from reeltrain.data.prepared import STATE
from reeltrain.families.catalogue import MODELS
from reeltrain.prepare.editor import Editor, open_editor
from reeltrain.prepare.manifest import MANIFEST
from reeltrain.recipe.overwriting import is_path
from reeltrain.recipe.parsing import read_yaml
from reeltrain.recipe.trees import merge
from reeltrain.results.report.markup import Content, Markup, table, tag
from reeltrain.results.report.page import clipped
from reeltrain.ui import changes, manifests, previews
from reeltrain.ui import widgets as w
from reeltrain.ui.clip_views import Clip, card, large_view, tool
from reeltrain.ui.confining import confine_recipe
from reeltrain.ui.deleting import delete
from reeltrain.ui.jobs import Job, all_jobs, newest, start
from reeltrain.ui.manifests import requested_dataset
from reeltrain.ui.models import local_models
from reeltrain.ui.previews import CheckReport
from reeltrain.ui.request import Reply, int_param, param, url, workspace
from reeltrain.ui.uploads import drop_target

routes = Blueprint("clips", __name__)
routes.register_blueprint(changes.routes)
routes.register_blueprint(previews.routes)

_PAGE = 24
_NEIGHBOURS = 11
_MOST_SKIPS = 200
_KEYS = {
    "Arrows": "Go from clip to clip",
    "Enter": "Open a clip large",
    "Space": "Select it. Shift with a click or an arrow selects several.",
    "Ctrl+A": "Select the page",
    "Delete": "Drop or restore",
    "C": "Edit the caption. Ctrl+Enter goes to the next one.",
    "Ctrl+Z": "Undo. With Shift, redo.",
    "Esc": "Leave the caption, the selection or the large clip",
}
_LARGE_KEYS = {
    "Space": "Play or pause",
    "\u2190 \u2192": "One frame back or on. With Shift, ten.",
    "\u2191 \u2193": "The previous or next clip",
    "I, O": "Start or end the clip at this frame",
    "S, J": "Split at this frame; join to the next clip",
    "M": "Mute",
}


@routes.get("/dataset")
def dataset_screen() -> Response:
    dataset = requested_dataset(may_be_new=True)
    name, job = workspace.name(dataset), newest(all_jobs(workspace), "prepare", workspace.name(dataset))
    if not job:
        requested_dataset()
    editor = open_editor(dataset) if (dataset / MANIFEST).exists() else None
    rows = editor.rows if editor else []
    raw = workspace.root / job.about["raw"] if job else (dataset / rows[0].path).parent if rows else None
    raw = raw and raw.resolve()
    is_done = job and job.state == "Finished" and rows
    actions = w.row(
        w.link_button("Add footage", url("/footage", raw, out=name)) if raw else None,
        w.action("Delete dataset", "/dataset/delete", "danger", path=name) if (dataset / STATE).is_dir() else None,
        w.link_button("Train on it", url("/new", data=name), "main") if rows else None,
    )
    warned = tag("a", w.job_pill(job), href="#job") if job and is_done and job.warnings else None
    prepared = w.section("job", None, w.job_card(job, "Prepare") if job else None)
    screen = [
        w.heading(dataset.name, tag("small", manifests.summary(rows)) if rows else None, warned, actions),
        None if is_done else prepared,
        _clips(dataset, editor) if editor and rows else None,
        None if rows or (job and job.state != "Finished") else w.empty("It has no clips. Prepare some footage."),
        prepared if is_done else None,
        tag("p", f"Edits go straight into {name}/{MANIFEST}.", class_="aside") if rows else None,
    ]
    target = drop_target(raw, name) if raw else {}
    return w.page("Data", tag("div", screen, id="dataset", data_dataset=name, **target), title=dataset.name)


def _clips(dataset: Path, editor: Editor) -> Content:
    rows, (job, checked) = editor.rows, previews.requested_check()
    query = {key: param(key) for key in ("show", "find", "view")}
    places = manifests.matching(rows, query["show"], query["find"])
    opened = manifests.places_of(rows, [param("clip")]) if param("clip") else []

    def clips(chosen: list[int]) -> list[Clip]:
        return [Clip.of(dataset, rows[place], checked, query) for place in chosen]

    if opened:
        # The open clip stays listed when a change takes it out of the filter.
        places = sorted({*places, *opened})
        at = bisect_left(places, opened[0])
        first = max(min(at - _NEIGHBOURS // 2, len(places) - _NEIGHBOURS), 0)
        around = clips(places[first : first + _NEIGHBOURS])
        back = tag("a", "\u2190 All clips", href=url("/dataset", dataset, **query, page=at // _PAGE + 1), id="close")
        first_tools: Content = [back, tag("small", f"Clip {at + 1:,} of {len(places):,}", class_="count")]
        body: Content = large_view(around, at - first, [row for row in rows if row.path == rows[opened[0]].path])
    else:
        number = min(max(int_param("page", 1), 1), max(-(-len(places) // _PAGE), 1))
        shown, pager = w.paged(places, _PAGE, "/dataset", dataset, number=number, **query)
        first_tools, listed = _filter_form(dataset, query, len(places)), clips(list(shown))
        grid = tag("div", map(card, listed), class_="clips")
        body = [
            w.section("clips", None, grid if listed else w.empty("No clip matches.")),
            w.section("pages", None, pager),
        ]
    name = workspace.name(dataset)
    tools = [
        first_tools,
        _undo_tools(editor),
        None if opened else _menu("Edit many", "many", _bulk_form(name, len(places), query)),
        _menu("See as a model", "model-view", _view_form(name, job)),
        _menu("Keys", "keys", _key_list(_KEYS), tag("h3", "In the large clip"), _key_list(_LARGE_KEYS)),
    ]
    return [
        tag("div", tools, class_="row", id="tools"),
        _merge_notice(name) if editor.is_ahead else None,
        w.problem("That clip is no longer in the manifest.") if param("clip") and not opened else None,
        _check_card(job, checked, url("/dataset", dataset, **query | {"view": ""})) if job else None,
        body,
        None if opened else _selection_bar(),
    ]


def _menu(title: str, name: str, *content: Content) -> Markup:
    return tag("details", tag("summary", title), tag("div", content, class_="card stack"), class_="menu", id=name)


def _key_list(keys: dict[str, str]) -> Markup:
    return tag("dl", ([tag("dt", tag("kbd", key)), tag("dd", text)] for key, text in keys.items()))


def _filter_form(dataset: Path, query: dict[str, str], count: int) -> Markup:
    titles = {key: title for key, (title, _) in manifests.FILTERS.items()}
    hint = "Find a caption, file or reason"
    return tag(
        "form",
        w.hidden(path=workspace.name(dataset), view=query["view"]),
        w.select("show", titles, query["show"], aria_label="Show"),
        tag("input", type="search", name="find", value=query["find"], placeholder=hint, aria_label="Find"),
        tag("small", count_of(count, "clip"), class_="count") if query["show"] or query["find"] else None,
        action="/dataset",
        class_="row filter",
        data_auto=True,
    )


def _undo_tools(editor: Editor) -> Markup:
    done, undone = editor.last_title(), editor.last_title(undone=True)
    return tag(
        "div",
        tag("small", f"Undone: {undone}" if undone else done, role="status", id="last-change"),
        tool("Undo", "undo", done and f"Undo: {done}", disabled=not done),
        tool("Redo", "redo", undone and f"Redo: {undone}", disabled=not undone),
        class_="undoing",
    )


def _selection_bar() -> Markup:
    buttons = {"Drop": "drop", "Restore": "restore", "Edit captions": "many", "Select the page": "all", "Clear": "none"}
    tools = (tool(label, name) for label, name in buttons.items())
    return tag("div", tag("b"), tools, id="selection", class_="card row", hidden=True)


def _merge_notice(name: str) -> Markup:
    text = (
        f"{MANIFEST} was saved from an older copy, as by a spreadsheet that was left open. You see its edits merged "
        "with the newer ones. Training reads the file, which gets them with your next change."
    )
    return w.card(None, tag("p", text), w.action("Write it now", "/dataset/merge", path=name), id="older-copy")


def _view_form(name: str, job: Job | None) -> Markup:
    known = [*map(workspace.name, workspace.contents().recipes), *local_models(workspace), *(m.name for m in MODELS)]
    hint = "Clips then play at its frame rate, length and size, and any that it would skip are listed."
    seen_as = job.about.get("seen_as", "") if job else ""
    return w.form(
        "/dataset/check",
        w.hidden(path=name),
        w.textbox("Recipe or model", "seen_as", seen_as, hint, required=True, list="views"),
        w.suggestions("views", known),
        w.row(w.button("Check", "main")),
    )


def _check_card(job: Job, checked: CheckReport | None, leave: str) -> Markup:
    title = f"As {job.about.get('seen_as', 'a model')} sees them"
    if not checked or job.state != "Finished":
        return tag("div", w.job_card(job, title), id="view")
    skips = [
        (clipped(workspace.name(Path(skip["path"]))), clipped(skip["reason"])) for skip in checked.skipped[:_MOST_SKIPS]
    ]
    found = [
        [tag("p", note) for note in checked.notes],
        tag("p", f"The first {_MOST_SKIPS} that it skips:") if len(checked.skipped) > _MOST_SKIPS else None,
        table(("Skipped", "Reason"), skips) if skips else None,
    ]
    line = [f"{title}: it skips {len(checked.skipped):,}. ", tag("a", "Show them as they are", href=leave)]
    return w.details(line, w.job_card(job, None, found), class_="card", id="view")


def _bulk_form(name: str, count: int, query: dict[str, str]) -> Markup:
    scope = f"The {count_of(count, 'clip')} listed, on all pages. Select some to change only those."
    return w.form(
        "/dataset/bulk",
        w.hidden(path=name, show=query["show"], find=query["find"]),
        tag("p", scope, data_all=scope, id="scope"),
        w.labelled("Change", w.select("how", manifests.CHANGES)),
        w.textbox("Old text", "old"),
        w.textbox("New text", "new"),
        w.row(w.button("Apply", "main"), tag("small", "It first shows an example.")),
        id="bulk",
    )


@routes.post("/dataset/check")
def check() -> Reply:
    dataset, named = requested_dataset(), param("seen_as").strip()
    if named.lower().endswith((".yaml", ".yml")) and is_path(named, workspace.root):
        values, words = read_yaml(file := workspace.path(named)), [workspace.arg(file)]
    else:
        values, words = {"model": {"name": named}}, ["--model", named]
    confine_recipe(workspace, merge(values, {"data": {"path": str(dataset)}}))
    job = start(workspace, ["check", *words, "--data", workspace.arg(dataset), "--json"], dataset, seen_as=named)
    return {"go": url("/dataset", dataset, view=job.id)}


@routes.post("/dataset/delete")
def delete_dataset() -> Reply:
    delete(requested_dataset(), "with its captions and all else in that folder")
    return {"go": "/data"}
