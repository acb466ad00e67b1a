"""The Data screen, with a card for each dataset and folder of footage, and the screen of one such folder."""

import os
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from flask import Blueprint, Response, abort, redirect
from flask.typing import ResponseReturnValue

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.progress import count_of, size_text
from reeltrain.data.media.source import MEDIA_SUFFIXES
from reeltrain.prepare.manifest import MANIFEST, Row, read_rows
from reeltrain.recipe.overwriting import DATA_SUFFIXES
from reeltrain.results.report.markup import Content, Markup, tag
from reeltrain.ui import manifests, preparing, previews, uploads
from reeltrain.ui import widgets as w
from reeltrain.ui.deleting import delete
from reeltrain.ui.jobs import Job, all_jobs, newest
from reeltrain.ui.request import Reply, param, url, workspace
from reeltrain.ui.uploads import chooser, drop_target
from reeltrain.ui.workspace import cache_by_stat, listing

routes = Blueprint("footage", __name__)
routes.register_blueprint(preparing.routes)
routes.register_blueprint(uploads.routes)

_PAGE = 48
_MOST_FOLDERS = 200
_PICTURES = 3


class Outline(NamedTuple):
    summary: str
    rows: list[Row]
    """A few, from all over the dataset."""


@cache_by_stat(1000)
def outline(manifest: Path) -> Outline:
    rows = read_rows(manifest.parent)
    kept = [row for row in rows if not row.left_out]
    return Outline(manifests.summary(rows), kept[:: max(len(kept) // _PICTURES, 1)][:_PICTURES])


@cache_by_stat(1000)
def first_media(folder: Path) -> list[Path]:
    files = (folder / name for name in _names(folder))
    return list(islice((file for file in files if file.suffix.lower() in MEDIA_SUFFIXES), _PICTURES))


def _names(folder: Path) -> list[str]:
    return sorted(name for name in os.listdir(folder) if not name.startswith("."))


@routes.get("/")
@routes.get("/data")
def data_screen() -> Response:
    contents, jobs = workspace.contents(), all_jobs(workspace)
    datasets = [_dataset_card(path, newest(jobs, "prepare", workspace.name(path))) for path in contents.datasets]
    footage = [_footage_card(path) for path in contents.footage[:_MOST_FOLDERS]]
    other = w.textbox("Folder", "path", required=True, hint="Inside the page's folder, or one that --read names.")
    opening = tag("form", other, w.row(w.button("Open")), action="/footage", class_="stack")
    return w.page(
        "Data",
        w.heading("Data"),
        w.section("datasets", None, chooser("New dataset"), datasets, layout="folders" + " none" * (not datasets)),
        w.section("footage", "Raw footage", footage, layout="folders small"),
        w.section("other", None, w.details("Open a folder by its path", opening, class_="quiet")),
    )


def _folder_card(link: str, path: Path, pictures: list[str], *lines: Content, **attributes: object) -> Markup:
    mosaic = [tag("img", src=picture, alt="", loading="lazy") for picture in pictures]
    return tag(
        "a",
        tag("div", mosaic or tag("span", "No picture", class_="missing"), class_="mosaic"),
        tag("h3", path.name),
        lines,
        tag("small", workspace.name(path)),
        href=link,
        class_="card folder",
        id=f"folder-{workspace.name(path)}",
        **attributes,
    )


def _dataset_card(path: Path, job: Job | None) -> Markup:
    rows: list[Row] = []
    try:
        summary, rows = outline(workspace.path(path / MANIFEST))
        note: Content = tag("p", summary)
    except FileNotFoundError:
        note = tag("p", "No clips yet")
    except ReeltrainError as error:
        note = w.problem(str(error))
    raw = workspace.root / job.about["raw"] if job else (path / rows[0].path).parent.resolve() if rows else None
    state = w.job_pill(job) if job and (job.state != "Finished" or job.warnings) else None
    pictures = [previews.link("/clip", path, row) for row in rows]
    target = drop_target(raw, workspace.name(path)) if raw else {}
    progress = w.phases(job.status) if job else None
    return _folder_card(url("/dataset", path), path, pictures, note, state, progress, **target)


def _footage_card(path: Path) -> Markup:
    pictures = [url("/footage/picture", file) for file in first_media(path)]
    note = tag("p", count_of(listing(path).media, "file"))
    return _folder_card(url("/footage", path), path, pictures, note, **drop_target(path))


@routes.get("/footage")
def footage_screen() -> ResponseReturnValue:
    folder = workspace.path(param("path"), reading=True)
    if not folder.is_dir():
        abort(404, f"{param('path')} is not a folder.")
    if folder in workspace.contents().datasets:
        return redirect(url("/dataset", folder))
    names, name = _names(folder), workspace.name(folder)
    is_writable = folder.is_relative_to(workspace.root)
    media, others = ([each for each in names if _is_media(each) == wanted] for wanted in (True, False))
    shown, pager = w.paged(media + others, _PAGE, "/footage", folder, out=param("out"))
    tiles = [_file_card(folder / each, is_writable=is_writable) for each in shown]
    earlier = next((job for job in all_jobs(workspace) if job.about.get("raw") == name), None)
    files = w.section(
        "files",
        None,
        tag("div", chooser("Add files") if is_writable else None, tiles, class_="folders small"),
        pager,
    )
    form = w.section("prepare", None, w.card("Cut it into captioned clips", preparing.prepare_form(folder, earlier)))
    screen = [
        w.heading(folder.name, tag("small", f"{count_of(len(names), 'file')} in {name}")),
        tag("div", files, form, class_="beside"),
    ]
    return w.page("Data", tag("div", screen, id="raw", **drop_target(folder, param("out"))), title=folder.name)


def _is_media(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in MEDIA_SUFFIXES


def _file_picture(file: Path, *, is_plain: bool) -> Markup:
    if _is_media(file.name) and not file.is_dir():
        return tag("img", src=url("/footage/picture", file), alt="", loading="lazy")
    if is_plain and file.suffix.lower() == ".txt":
        with suppress(OSError), open(file, encoding="utf-8-sig", errors="replace") as text:  # prepare says why not
            return tag("p", text.read(300), class_="words")
    return tag("span", "No picture", class_="missing")


def _file_card(file: Path, *, is_writable: bool) -> Markup:
    is_plain = file.is_file() and not file.is_symlink()
    note = size_text(file.stat().st_size) if is_plain else "a link" if file.is_symlink() else "a folder"
    can_go = is_plain and is_writable and file.suffix.lower() in DATA_SUFFIXES
    remove = w.action("Delete", "/footage/delete", "danger", path=workspace.name(file)) if can_go else None
    return tag(
        "div",
        tag("div", _file_picture(file, is_plain=is_plain), class_="mosaic"),
        tag("h3", file.name),
        w.row(tag("small", note), remove),
        class_="card folder",
        id=f"file-{file.name}",
    )


@routes.post("/footage/delete")
def delete_file() -> Reply:
    file = workspace.path(param("path"))
    if file.suffix.lower() not in DATA_SUFFIXES or not file.is_file():
        abort(404, f"{param('path')} is not a file of footage.")
    delete(file, "from which clips are cut")
    return {}
