"""A recipe's screen, with its form, its YAML and its plan. The file is the only state."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flask import Blueprint, Response, abort

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import digest_of, file_digest, write_text
from reeltrain.core.progress import size_text
from reeltrain.core.textfile import read_text
from reeltrain.data.prepared import STATE
from reeltrain.families.catalogue import MODELS
from reeltrain.recipe.parsing import read_yaml
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.trees import Tree
from reeltrain.results.report.markup import Content, Markup, tag
from reeltrain.runs.folder import RunFolder
from reeltrain.ui import form
from reeltrain.ui import widgets as w
from reeltrain.ui.confining import confine_recipe
from reeltrain.ui.covers import data_cover
from reeltrain.ui.deleting import delete
from reeltrain.ui.jobs import all_jobs
from reeltrain.ui.merging import merged
from reeltrain.ui.models import downloaded_models, local_models
from reeltrain.ui.plans import Plans, start_plan
from reeltrain.ui.request import Reply, confirm, param, url, workspace
from reeltrain.ui.runs import start_training
from reeltrain.ui.splicing import line_of, with_key
from reeltrain.ui.workspace import new_name

routes = Blueprint("recipes", __name__)

_MOST_BYTES = 1 << 20
_SPARE_LINES = 40
_writing = threading.Lock()


def _taken(name: str) -> Path | None:
    return next(filter(Path.exists, map(workspace.path, (f"recipes/{name}.yaml", f"runs/{name}"))), None)


def is_free(name: str) -> bool:
    return _taken(name) is None


def create_recipe(name: str, text: str) -> Reply:
    with _writing:
        if taken := _taken(name):
            raise ReeltrainError(f"{workspace.name(taken)} exists already. Choose another name.")
        write_text(file := workspace.path(f"recipes/{name}.yaml"), with_key(text, "out", f"runs/{name}"))
    return {"go": url("/recipe", file)}


def _file() -> Path:
    file = workspace.path(param("path"))
    if file.suffix.lower() not in (".yaml", ".yml") or not file.is_file():
        abort(404, f"{param('path')} is not a recipe.")
    if RunFolder(file.parent).is_run:
        raise ReeltrainError(f"{param('path')} is a run's record of its settings. Change them where it is resumed.")
    if file.stat().st_size > _MOST_BYTES:
        raise ReeltrainError(f"{param('path')} is over {size_text(_MOST_BYTES)}, the most for a recipe.")
    return file


@routes.get("/recipe")
def recipe_screen() -> Response:
    file = _file()
    name, text, mistake = workspace.name(file), read_text(file), ""
    values: Tree | None = None
    recipe: Recipe | None = None
    try:
        values = read_yaml(file)
        recipe = confine_recipe(workspace, values, deeply=False)
    except ReeltrainError as error:
        mistake = str(error).replace(str(file), name)
    plans = Plans(file, values if values and recipe else {})
    if values is None:
        front, others = w.empty("The form comes back once the YAML can be read."), None
    else:
        defaults = plans.defaults(form.value_at(values, "model.name"))
        errors = form.errors_by_key(mistake or plans.error)
        front, others = form.settings(url("/recipe/key", file), values, defaults, errors)
    copy = w.form(
        "/recipe/copy",
        w.hidden(path=name),
        w.textbox("Name of the copy", "name", required=True),
        w.row(w.button("Copy the recipe")),
    )
    remove = w.action("Delete the recipe", "/recipe/delete", "danger", path=name)
    main = [
        _data(name, values),
        front,
        _editor(name, text, mistake or plans.error),
        others,
        w.details("Copy or delete", copy, remove, class_="card", id="manage"),
    ]
    has_run = recipe and recipe.out and RunFolder(workspace.root / recipe.out).is_run
    link = (
        w.link_button("Open its run", url("/run", workspace.root / recipe.out))
        if recipe and recipe.out and has_run
        else None
    )
    contents = workspace.contents()
    models = [*local_models(workspace), *sorted(downloaded_models()), *(model.name for model in MODELS)]
    return w.page(
        "New run",
        w.heading(file.stem, w.row(link)),
        tag("div", tag("div", main, class_="stack"), tag("aside", plans.card(mistake)), class_="halves recipe"),
        w.suggestions("for-model.name", dict.fromkeys(models)),
        w.suggestions("for-data.path", map(workspace.name, (*contents.datasets, *contents.footage))),
        title=file.stem,
        version=digest_of(text),
    )


def _data(name: str, values: Tree | None) -> Markup | None:
    """Shows what the recipe trains on, even while another key has a mistake."""
    path = form.value_at(values or {}, "data.path")
    if not (isinstance(path, str) and os.path.exists(data := workspace.root / path)):
        return None
    cover, note = data_cover(data)
    is_prepared = (data / STATE).is_dir()
    title: Content = tag("a", path, href=url("/dataset", data)) if is_prepared else path
    preview = w.action("Preview the clips", "/dataset/check", path=path, seen_as=name) if is_prepared else None
    return w.card(None, cover, w.row(tag("h3", title), tag("small", note), preview), id="footage")


def _faulty_lines(name: str, text: str, message: str) -> dict[int, str]:
    """Returns each line of an error under the number of the recipe's line that it is about."""
    found: dict[int, str] = {}
    for line in message.splitlines():
        numbered, keyed = re.match(rf"{re.escape(name)}, line (\d+)", line), re.match(r"\w[\w.]*\w", line)
        if number := int(numbered[1]) if numbered else keyed and line_of(text, keyed[0]):
            found.setdefault(number, line)
    return found


def _editor(name: str, text: str, message: str) -> Markup:
    """The numbers and the marks lie behind the text area, which has as many rows as its text and so never scrolls."""
    count, faulty = text.count("\n") + 1, _faulty_lines(name, text, message)
    numbers = tag("pre", "\n".join(map(str, range(1, count + _SPARE_LINES))), aria_hidden="true")
    marks = (tag("mark", style=f"--line:{number - 1}", data_line=number) for number in faulty)
    area = w.text_area(
        "text",
        text,
        rows=count + 1,
        spellcheck="false",
        aria_label="YAML",
        aria_invalid="true" if faulty else None,
        data_base=digest_of(text),
        data_merges=True,
    )
    editor = w.form(
        "/recipe/text",
        w.hidden(path=name),
        tag("div", tag("div", numbers, tag("div", marks), area), class_="source"),
        w.row(w.button("Save"), tag("small", "Leaving the box saves too. The form above edits this same file.")),
        data_auto=True,
        id="yaml",
    )
    said = (line if line.startswith(name) else f"Line {number}: {line}" for number, line in sorted(faulty.items()))
    return w.card(name, editor, w.problem("\n".join(said)), id="file")


@contextmanager
def _locked_file() -> Iterator[Path]:
    file = _file()
    for job in all_jobs(workspace):
        if job.kind == "train" and job.is_waiting and job.about.get("recipe") == workspace.name(file):
            raise ReeltrainError("A run of this recipe is queued, and reads it at its turn. Copy it, or cancel that.")
    with _writing:
        yield file


def _set(changes: list[tuple[str, str]]) -> Reply:
    with _locked_file() as file:
        before = text = read_text(file)
        for key, typed in changes:
            text = with_key(text, key, form.value_of(key, typed))
        if text != before:
            write_text(file, text)
    return {}


@routes.post("/recipe/key")
def set_key() -> Reply:
    return _set([(param("key"), param("value"))])


@routes.post("/recipe/apply")
def apply_remedy() -> Reply:
    return _set([change.partition("=")[::2] for change in param("changes").splitlines()])


@routes.post("/recipe/text")
def set_text() -> Reply:
    """Saves the YAML even if it is invalid. The screen then shows the errors."""
    if len((text := param("text")).encode()) > _MOST_BYTES or "\0" in text:
        raise ReeltrainError(f"A recipe is text of at most {size_text(_MOST_BYTES)}.")
    with _locked_file() as file:
        now, original = read_text(file), param("original")
        both = text if param("base") == digest_of(now) else merged(original, text, now) if original else None
        if both is None and now != text:
            confirm(
                f"{workspace.name(file)} has changed since you began to type. Replace it with your text?", "Replace"
            )
        if (both := text if both is None else both) != now:
            write_text(file, both)
    return {"note": "Saved", "base": digest_of(text)}


@routes.post("/recipe/copy")
def copy_recipe() -> Reply:
    return create_recipe(new_name(param("name"), "copy"), read_text(_file()))


@routes.post("/recipe/delete")
def delete_recipe() -> Reply:
    delete(_file(), "but none of its runs")
    return {"go": "/new"}


@routes.post("/recipe/plan")
def plan() -> Reply:
    start_plan(_file(), param("device").strip(), param("digest"))
    return {}


@routes.post("/recipe/start")
def start_run() -> Reply:
    file = _file()
    if param("digest") != file_digest(file):
        raise ReeltrainError("The recipe has changed since its plan. Start it once the new plan is there.")
    return start_training([workspace.arg(file)], read_yaml(file), file)
