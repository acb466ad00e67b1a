"""A dataset's screen: its clips, a page at a time, with their captions and the reasons why some are left out."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from flask import Blueprint, Response, abort, send_file
from pydantic_core import from_json

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import digest_of
from reeltrain.core.progress import count_of
from reeltrain.data.prepared import STATE
from reeltrain.families.catalogue import MODELS
from reeltrain.prepare.history import editing
from reeltrain.prepare.manifest import MANIFEST, Row
from reeltrain.recipe.overwriting import is_path
from reeltrain.recipe.parsing import read_yaml
from reeltrain.recipe.trees import merge
from reeltrain.results.report.markup import Content, Markup, table, tag
from reeltrain.results.report.page import clipped
from reeltrain.ui import manifests
from reeltrain.ui import widgets as w
from reeltrain.ui.confining import confine_recipe
from reeltrain.ui.deleting import delete
from reeltrain.ui.jobs import RESULT, Job, all_jobs, newest, start
from reeltrain.ui.models import local_models
from reeltrain.ui.request import Reply, confirm, int_param, param, url, workspace
from reeltrain.ui.workspace import cache_by_stat, listing

routes = Blueprint("clips", __name__)

_PAGE = 24
_MOST_SKIPS = 200


class CheckReport(NamedTuple):
    """The output of `check --json`, with items by file and first frame."""

    items: dict[tuple[str, int], dict[str, Any]]
    skipped: list[dict[str, str]]
    notes: list[str]


@cache_by_stat(2)
def _checked(result: Path) -> CheckReport:
    try:
        report = from_json(result.read_bytes())
    except ValueError:  # it failed before it printed
        return CheckReport({}, [], [])
    items = {(item["path"], item["start_frame"]): item for item in reversed(report["items"])}
    return CheckReport(items, report["skipped"], report["notes"])


def _dataset() -> Path:
    dataset = workspace.path(param("path"))
    if dataset.is_dir():
        for folder in (dataset, dataset / STATE, dataset / STATE / "captions"):
            for link in listing(folder).links if folder.is_dir() else ():
                workspace.path(folder / link)
    return dataset


def _prepared() -> Path:
    if not ((dataset := _dataset()) / STATE).is_dir():
        abort(404, f"{param('path')} is not a dataset that prepare has written.")
    return dataset


def _requested_check() -> tuple[Job | None, CheckReport | None]:
    """Returns the job that the URL's `view` names, and its report once it has ended."""
    job = next((job for job in all_jobs(workspace) if job.id == param("view")), None) if param("view") else None
    return job, _checked(job.folder / RESULT) if job and job.kind == "check" and not job.is_live else None


@routes.get("/dataset")
def dataset_screen() -> Response:
    dataset = _dataset()
    name, manifest = workspace.name(dataset), dataset / MANIFEST
    job = newest(all_jobs(workspace), "prepare", name)
    if not job:
        _prepared()
    rows = manifests.rows_of(manifest) if manifest.exists() else []
    raw = workspace.root / job.about["raw"] if job else (dataset / rows[0].path).parent if rows else None
    actions = w.row(
        w.link_button("Train on it", url("/new", data=name), "main") if rows else None,
        w.link_button("Add files, or prepare again", url("/footage", raw, out=name)) if raw else None,
        w.action("Delete", "/dataset/delete", "danger", path=name) if (dataset / STATE).is_dir() else None,
    )
    note = f"{manifests.summary(manifest)}. Edits go straight into {name}/{MANIFEST}." if rows else None
    return w.page(
        "Data",
        w.heading(name, actions, note=note),
        w.section("job", None, w.job_card(job) if job else None),
        _clips(dataset, rows) if rows else None if job else w.empty("It has no clips. Run prepare on some footage."),
        title=dataset.name,
    )


def _clips(dataset: Path, rows: list[Row]) -> Content:
    name, (job, checked) = workspace.name(dataset), _requested_check()
    query = {key: param(key) for key in ("show", "find", "view")}
    places = manifests.matching(rows, query["show"], query["find"])
    number = min(max(int_param("page", 1), 1), max(-(-len(places) // _PAGE), 1))
    shown, pager = w.paged(places, _PAGE, "/dataset", dataset, number=number, **query)
    cards = [_card(dataset, rows[at], at, checked) for at in shown]
    choice = tag(
        "form",
        w.hidden(path=name, view=query["view"]),
        w.select(
            "show", {key: title for key, (title, _) in manifests.FILTERS.items()}, query["show"], aria_label="Show"
        ),
        tag(
            "input",
            type="search",
            name="find",
            value=query["find"],
            placeholder="Caption, file or reason",
            aria_label="Find",
        ),
        w.button("Find"),
        action="/dataset",
        class_="row search",
        data_auto=True,
    )
    return [
        w.section("tools", None, _view_form(name, job, checked), _bulk_form(name, len(places), query)),
        w.section("choice", count_of(len(places), "clip"), choice),
        w.section("clips", None, cards or w.empty("No clip matches."), layout="cards"),
        w.section("pages", None, pager),
    ]


def _view_form(name: str, job: Job | None, checked: CheckReport | None) -> Markup:
    known = [*map(workspace.name, workspace.contents().recipes), *local_models(workspace), *(m.name for m in MODELS)]
    hint = "Clips then play at its frame rate, length and size, and any that it would skip are listed."
    skips = [
        (clipped(workspace.name(Path(skip["path"]))), clipped(skip["reason"]))
        for skip in (checked.skipped if checked else [])[:_MOST_SKIPS]
    ]
    found = checked and [
        [tag("p", note) for note in checked.notes],
        tag(
            "p",
            f"It skips {len(checked.skipped):,}." + f" The first {_MOST_SKIPS}:" * (len(checked.skipped) > _MOST_SKIPS),
        ),
        table(("Skipped", "Reason"), skips) if skips else None,
    ]
    return w.details(
        "See the clips as a model will",
        w.form(
            "/dataset/check",
            w.hidden(path=name),
            w.textbox(
                "Recipe or model",
                "seen_as",
                job.about.get("seen_as", "") if job else "",
                hint,
                required=True,
                list="views",
            ),
            w.suggestions("views", known),
            w.row(w.button("Check")),
        ),
        w.job_card(job, None, found) if job else None,
        class_="card",
        id="view",
        open=bool(job),
    )


def _bulk_form(name: str, count: int, query: dict[str, str]) -> Markup:
    return w.details(
        "Edit all at once",
        w.form(
            "/dataset/bulk",
            w.hidden(path=name, show=query["show"], find=query["find"]),
            w.fields(
                w.labelled("Change", w.select("how", manifests.CHANGES)),
                w.textbox("Old text", "old"),
                w.textbox("New text", "new"),
            ),
            w.row(
                w.button("Apply"),
                tag("small", f"To the {count_of(count, 'clip')} listed below, on all pages. It asks first."),
            ),
            id="bulk",
        ),
        class_="card",
    )


def _item(source: object, row: Row, checked: CheckReport | None) -> dict[str, Any] | None:
    return checked.items.get((str(source), row.start_frame)) if checked else None


def _card(dataset: Path, row: Row, place: int, checked: CheckReport | None) -> Markup:
    key, title, facts, media, notes = manifests.key_of(row, place), manifests.title_of(row), [], None, []
    try:
        source, info = manifests.locate(workspace, dataset, row)
    except ReeltrainError as error:
        media = w.problem(str(error))
    else:
        item = _item(source, row, checked)
        link = url("/clip", dataset, key=key, view=item and param("view"))
        if info and info.frames > 1:
            end, rate = min(row.end_frame or info.frames, info.frames), info.fps
            facts = [f"frames {row.start_frame} to {end}", f"{(end - row.start_frame) / rate:.1f} s" if rate else ""]
            video = tag("video", src=f"{link}&moving=1", poster=link, loop=True, playsinline=True, preload="none")
            media = tag("button", video, class_="play", aria_label=f"Play {title}")
        elif info or not row.left_out:
            media = tag("img", src=link, alt=title, loading="lazy")
        facts += [f"{size.width}\xa0\u00d7\xa0{size.height}"] if (size := row.crop or info) else []
        if item:
            notes = ["Trains as {frames} frames of {width} \u00d7 {height}".format(**item["bucket"]), *item["notes"]]
        elif checked and checked.items and not row.left_out:
            skips = (skip["reason"] for skip in checked.skipped if skip["path"] == str(source))
            reasons = [reason for reason in dict.fromkeys(skips) if "left out" not in reason][:3]
            notes = [f"Skipped: {' '.join(reasons) or 'it was left out or different at the check'}"]
    target = {"path": workspace.name(dataset), "key": key}
    caption = w.text_area(
        "caption", row.caption, rows=3, placeholder="No caption", aria_label="Caption", data_base=digest_of(row.caption)
    )
    toggle = w.action(*("Restore", "/clip/restore") if row.left_out else ("Drop", "/clip/drop"), **target)
    return tag(
        "article",
        media,
        w.row(tag("h3", title), None if manifests.is_unreadable(row) else toggle),
        tag("p", " \u00b7 ".join(filter(None, [*facts, row.caption_by and f"caption:\xa0{row.caption_by}"]))),
        tag("p", "; ".join(notes), class_="treated") if notes else None,
        tag("p", f"Left out: {clipped(row.left_out)}", class_="reason") if row.left_out else None,
        w.form("/clip/caption", w.hidden(**target), caption, data_auto=True),
        class_="card stack shot " + ("out" if row.left_out else "kept"),
        id=f"clip-{key}",
    )


@routes.get("/clip")
def clip() -> Response:
    dataset, moving = _prepared(), bool(param("moving"))
    row = manifests.find(manifests.rows_of(dataset / MANIFEST), param("key"))
    item = _item(manifests.locate(workspace, dataset, row).source, row, _requested_check()[1])
    file = manifests.preview(workspace, dataset, row, item and item["cut"], moving=moving)
    return send_file(file, "video/mp4" if moving else "image/jpeg")


@routes.post("/clip/caption")
def caption() -> Reply:
    with editing(_prepared()) as rows:
        row = manifests.find(rows, param("key"))
        if param("base") != digest_of(row.caption) and manifests.storable(param("caption")) != row.caption:
            confirm(f"This caption has changed meanwhile, to:\n\n{clipped(row.caption)}\n\nReplace it with yours?")
        manifests.set_caption(row, param("caption"))
    return {"note": "Saved", "base": digest_of(row.caption)}


@routes.post("/clip/<any(drop, restore):how>")
def drop_or_restore(how: str) -> Reply:
    with editing(_prepared()) as rows:
        row = manifests.find(rows, param("key"))
        if how == "restore" and manifests.is_unreadable(row):
            raise ReeltrainError(f"{manifests.title_of(row)} cannot be read. Replace the file, and prepare again.")
        before = row.left_out
        manifests.change(row, how, "", param("reason"))
    if row.left_out == before:
        return {}
    undo = url("/clip/drop" if before else "/clip/restore", _prepared(), key=param("key"), reason=before)
    return {"note": f"{'Restored' if before else 'Dropped'} {manifests.title_of(row)}.", "undo": undo}


@routes.post("/dataset/bulk")
def bulk() -> Reply:
    how, old, new = param("how"), param("old"), param("new")
    if how not in manifests.CHANGES or bool(old) != (how == "replace") or (new and how in ("drop", "restore")):
        raise ReeltrainError("Fill in the old text only to replace it, and the new text only to change captions.")
    with editing(_prepared()) as rows:
        changed = []
        for row in (rows[place] for place in manifests.matching(rows, param("show"), param("find"))):
            before = replace(row)
            manifests.change(row, how, old, new)
            changed += [(before.caption, row.caption)] * (row != before)
        if not changed:
            raise ReeltrainError("That changes no clip." + " Unreadable files stay left out." * (how == "restore"))
        first, second = (clipped(caption) or "(no caption)" for caption in changed[0])
        example = f" The first caption,\n\n{first}\n\nbecomes\n\n{second}" * (first != second)
        confirm(f"{manifests.CHANGES[how]}: change {count_of(len(changed), 'clip')}?{example}")
    return {"note": f"Changed {count_of(len(changed), 'clip')}."}


@routes.post("/dataset/check")
def check() -> Reply:
    dataset, named = _prepared(), param("seen_as").strip()
    if named.lower().endswith((".yaml", ".yml")) and is_path(named, workspace.root):
        values, words = read_yaml(file := workspace.path(named)), [workspace.arg(file)]
    else:
        values, words = {"model": {"name": named}}, ["--model", named]
    confine_recipe(workspace, merge(values, {"data": {"path": str(dataset)}}))
    job = start(workspace, ["check", *words, "--data", workspace.arg(dataset), "--json"], dataset, seen_as=named)
    return {"go": url("/dataset", dataset, view=job.id)}


@routes.post("/dataset/delete")
def delete_dataset() -> Reply:
    delete(_prepared(), "with its captions and all else in that folder")
    return {"go": "/data"}
