"""The Data screen, and a folder of raw footage: adding files to it, and running `prepare` on it."""

import os
import re
import shutil
import time
from pathlib import Path

from flask import Blueprint, Response, abort, current_app, redirect, request
from flask.typing import ResponseReturnValue

from reeltrain.core.errors import ReeltrainError, is_url
from reeltrain.core.progress import count_of, size_text
from reeltrain.data.config import DatasetConfig
from reeltrain.data.prepared import state_file
from reeltrain.prepare.folders import require_own_folders
from reeltrain.prepare.instructions import INSTRUCTIONS
from reeltrain.prepare.manifest import MANIFEST
from reeltrain.prepare.state import Settings, State
from reeltrain.recipe.overwriting import DATA_SUFFIXES, is_path
from reeltrain.results.report.markup import Content, Markup, table, tag
from reeltrain.ui import widgets as w
from reeltrain.ui.confining import confine_dataset
from reeltrain.ui.deleting import delete
from reeltrain.ui.jobs import Job, all_jobs, newest, start
from reeltrain.ui.manifests import summary
from reeltrain.ui.request import Reply, flags, int_param, param, url, workspace
from reeltrain.ui.workspace import Workspace, listing, new_name

routes = Blueprint("footage", __name__)

CHUNK_BYTES = 8 << 20
_FILE_NAME = re.compile(
    r'[^./\\:*?"<>|\0-\x1f][^/\\:*?"<>|\0-\x1f]*' if os.name == "nt" else r"[^./\\\0-\x1f][^/\\\0-\x1f]*"
)
_OPTIONS = ("trigger", "captioner", "captioner-model", "instruction", "seconds", "min-seconds", "max-blur")
_PAGE = 50
_MOST_FOLDERS = 200


@routes.get("/")
@routes.get("/data")
def data_screen() -> Response:
    contents, jobs = workspace.contents(), all_jobs(workspace)
    datasets = [_dataset_card(path, newest(jobs, "prepare", workspace.name(path))) for path in contents.datasets]
    footage = [
        _folder_card(url("/footage", path), path, count_of(listing(path).media, "file"))
        for path in contents.footage[:_MOST_FOLDERS]
    ]
    name = w.textbox("Name", "name", required=True, placeholder="my-cat", hint="The files go into footage/NAME.")
    other = w.textbox("Folder", "path", required=True, hint="Inside the page's folder, or one that --read names.")
    return w.page(
        "Data",
        w.heading("Data", note="Add footage, let prepare cut it into captioned clips, and then look through them."),
        w.section("datasets", "Datasets", datasets or w.empty("No dataset yet. Add footage below."), layout="cards"),
        w.section("footage", "Footage", footage, layout="cards"),
        w.section(
            "add",
            "Add footage",
            w.card(None, _upload_form(name)),
            w.details(
                "Or open a folder by its path",
                tag("form", other, w.row(w.button("Open")), action="/footage", class_="stack"),
                class_="card",
            ),
        ),
    )


def _folder_card(link: str, path: Path, note: str, state: Markup | None = None) -> Markup:
    title = w.row(tag("h3", workspace.name(path)), state)
    return tag("a", title, tag("p", note), href=link, class_="card")


def _dataset_card(path: Path, job: Job | None) -> Markup:
    try:
        note = summary(workspace.path(path / MANIFEST))
    except FileNotFoundError:
        note = "No clips yet"
    except ReeltrainError as error:
        note = str(error)
    return _folder_card(
        url("/dataset", path),
        path,
        note,
        w.job_pill(job) if job and (job.state != "Finished" or job.warnings) else None,
    )


def _upload_form(where: Content) -> Markup:
    limit = current_app.config["MAX_UPLOAD"]
    drop = tag(
        "label",
        tag("b", "Choose files, or drop them here"),
        tag("small", f"Videos, photos, and captions as .txt files of the same name. Up to {size_text(limit)} each."),
        tag("input", type="file", multiple=True, aria_label="Files"),
        class_="drop",
    )
    return w.form("/upload", where, drop, data_chunk=CHUNK_BYTES)


@routes.get("/footage")
def footage_screen() -> ResponseReturnValue:
    folder = workspace.path(param("path"), reading=True)
    if not folder.is_dir():
        abort(404, f"{param('path')} is not a folder.")
    if folder in workspace.contents().datasets:
        return redirect(url("/dataset", folder))
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    is_writable = folder.is_relative_to(workspace.root)
    shown, pager = w.paged(names, _PAGE, "/footage", folder)
    rows = [_file_row(folder / name, is_writable=is_writable) for name in shown]
    earlier = next((job for job in all_jobs(workspace) if job.about.get("raw") == workspace.name(folder)), None)
    return w.page(
        "Data",
        w.heading(workspace.name(folder), note="Raw footage. prepare only reads it."),
        w.section("prepare", "Prepare", w.card(None, _prepare_form(folder, earlier))),
        w.section(
            "files",
            count_of(len(names), "file"),
            tag("div", table(("Name", "Size", ""), rows), class_="card listing") if rows else None,
            pager,
            w.card(None, _upload_form(w.hidden(path=workspace.name(folder))), id="more") if is_writable else None,
        ),
        title=folder.name,
    )


def _file_row(file: Path, *, is_writable: bool) -> tuple[str, str, Markup | None]:
    if file.is_symlink() or file.is_dir():
        return file.name, "a link" if file.is_symlink() else "a folder", None
    can_go = is_writable and file.suffix.lower() in DATA_SUFFIXES
    remove = w.action("Delete", "/footage/delete", "danger", path=workspace.name(file)) if can_go else None
    return file.name, size_text(file.stat().st_size), remove


def _options(settings: Settings) -> dict[str, str]:
    values = {name: getattr(settings, name.replace("-", "_")) for name in _OPTIONS}
    return {name: f"{value:g}" if isinstance(value, float) else str(value) for name, value in values.items()}


def _stored_options(dataset: str) -> dict[str, str]:
    """Returns the form's fields for a dataset's settings. A field is empty where the setting is the default."""
    stored, defaults = (
        _options(State(workspace.path(state_file(Path(dataset))).parents[1]).settings),
        _options(Settings()),
    )
    return {name: value * (value != defaults[name]) for name, value in stored.items()}


def _chosen_options(out: Path) -> list[str]:
    """Returns the form's options. A dataset that exists keeps its settings, but for the fields that were changed."""
    if not (state_file(out).exists() and param("shown")):
        return flags(*_OPTIONS)
    shown, defaults = _stored_options(param("shown")), _options(Settings())
    changed = {name: value for name in _OPTIONS if (value := param(name).strip()) != shown[name]}
    return [word for name, value in changed.items() for word in (f"--{name}", value or defaults[name])]


def _prepare_form(folder: Path, earlier: Job | None) -> Markup:
    """Returns the form with the settings of the dataset that it names."""
    out = f"datasets/{folder.name}" + "-clips" * (workspace.name(folder) == f"datasets/{folder.name}")
    out = param("out") or (earlier.words[3] if earlier else out)
    shown = _stored_options(out)

    def option(label: str, name: str, hint: str, default: str = "", **attributes: object) -> Markup:
        return w.textbox(label, name, shown.get(name, default), hint, **attributes)

    return w.form(
        "/prepare",
        w.hidden(path=workspace.name(folder), shown=out),
        tag("p", "Finds the shots, crops black bars, leaves out the bad ones and captions the rest. Your edits stay."),
        w.fields(
            option("Dataset", "out", "Run it again to add new files.", out, required=True),
            option("Trigger word", "trigger", "Every caption gets it."),
            option(
                "Captioner",
                "captioner",
                "none, a hub id, a folder or a server's address. The default is downloaded.",
                placeholder="Qwen3-VL-4B; SmolVLM on a CPU",
                list="captioners",
            ),
            option(
                "What the LoRA is for",
                "instruction",
                "Or your own words to the captioner.",
                placeholder="general, character, style, motion",
                list="instructions",
            ),
        ),
        w.details(
            "More options",
            w.fields(
                option("Longest clip, in seconds", "seconds", "Longer shots are split.", placeholder="5"),
                option("Shortest clip, in seconds", "min-seconds", "Shorter shots are left out.", placeholder="1"),
                option("Most blur", "max-blur", "Shots with a higher score are left out.", placeholder="5"),
                option("Model on the server", "captioner-model", "For a captioner that is an address."),
            ),
            w.checkbox("Replace the model-labelled captions that I have not edited", "recaption"),
        ),
        w.suggestions("captioners", ["none", "auto"]),
        w.suggestions("instructions", INSTRUCTIONS),
        w.row(w.button("Prepare", "main")),
    )


@routes.post("/prepare")
def prepare() -> Reply:
    captioner = param("captioner").strip()
    raw, out = workspace.tree(param("path"), reading=True), workspace.tree(param("out").strip())
    if out == workspace.root:
        raise ReeltrainError("Name a folder of its own for the dataset, such as datasets/cat.")
    for folder in (raw, out):
        confine_dataset(workspace, DatasetConfig(path=folder))
    require_own_folders(raw, out, None)
    options = _chosen_options(out)
    captioner = captioner if "--captioner" in options else State(out).settings.captioner
    if captioner not in ("", "auto", "none") and is_path(captioner, workspace.root):
        workspace.tree(captioner, reading=True)
    words = ["prepare", workspace.arg(raw), "--out", workspace.arg(out), *options]
    words += ["--recaption"] * bool(param("recaption"))
    start(workspace, words, out, uses_device=captioner != "none" and not is_url(captioner), raw=workspace.name(raw))
    return {"go": url("/dataset", out)}


@routes.post("/upload")
def upload() -> Reply:
    """Appends one chunk of a file, and moves the file into place once it is whole."""
    name, limit = param("file"), current_app.config["MAX_UPLOAD"]
    folder = workspace.path(param("path") or f"footage/{new_name(param('name'), 'footage')}")
    size, offset, piece = int_param("size"), int_param("offset"), request.get_data()
    if not _FILE_NAME.fullmatch(name) or len(name.encode()) > 240:
        raise ReeltrainError(f"{name!r:.80} cannot be a file's name here. Rename it.")
    if Path(name).suffix.lower() not in DATA_SUFFIXES:
        raise ReeltrainError(f"{name} is not a video, a picture, a caption or a manifest.")
    if max(size, offset + len(piece)) > limit:
        raise ReeltrainError(
            f"{name} is over the limit of {size_text(limit)}. Copy it into {workspace.name(folder)}, or start "
            "`reeltrain ui` with a higher --max-upload."
        )
    if os.path.lexists(folder / name):
        raise ReeltrainError(f"{name} is there already. Delete that one first, or rename this one.")
    if size - offset > (free := shutil.disk_usage(workspace.root).free):
        raise ReeltrainError(f"{name} has {size_text(size)}, and the disk has {size_text(free)} free. Make room.")
    partial = workspace.internal("uploads", str(int_param("id")))
    partial.parent.mkdir(parents=True, exist_ok=True)
    with open(partial, "ab" if offset else "wb") as file:
        if file.tell() != offset or offset + len(piece) > size:
            raise ReeltrainError(f"A piece of {name} was lost on the way. Add it again.")
        file.write(piece)
    if offset + len(piece) == size:
        folder.mkdir(parents=True, exist_ok=True)
        shutil.move(partial, folder / name)
    return {"go": url("/footage", folder)}


def drop_abandoned_uploads(workspace: Workspace) -> None:
    for partial in workspace.internal("uploads").glob("*"):
        if time.time() - partial.lstat().st_mtime > 3600:
            partial.unlink()


@routes.post("/footage/delete")
def delete_file() -> Reply:
    file = workspace.path(param("path"))
    if file.suffix.lower() not in DATA_SUFFIXES or not file.is_file():
        abort(404, f"{param('path')} is not a file of footage.")
    delete(file, "from which clips are cut")
    return {}
