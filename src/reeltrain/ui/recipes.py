"""The New run screen, and a recipe's screen with its form, YAML and plan. The file is the only state."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flask import Blueprint, Response, abort

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import digest_of, file_digest, write_text
from reeltrain.core.progress import size_text
from reeltrain.core.textfile import read_text
from reeltrain.data.prepared import STATE
from reeltrain.families.catalogue import MODELS, TASKS, keys_for
from reeltrain.recipe.parsing import read_yaml
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.trees import Tree, flatten, nest
from reeltrain.results.report.markup import Content, Markup, tag
from reeltrain.results.report.page import duration
from reeltrain.runs.folder import RunFolder
from reeltrain.ui import form
from reeltrain.ui import widgets as w
from reeltrain.ui.confining import confine_recipe
from reeltrain.ui.deleting import delete
from reeltrain.ui.jobs import Job, all_jobs, newest, start
from reeltrain.ui.merging import merged
from reeltrain.ui.models import local_models
from reeltrain.ui.request import Reply, confirm, flags, param, url, workspace
from reeltrain.ui.runs import start_training
from reeltrain.ui.splicing import with_key
from reeltrain.ui.workspace import new_name

routes = Blueprint("recipes", __name__)

_MOST_BYTES = 1 << 20
_writing = threading.Lock()


def _data_names() -> list[str]:
    contents = workspace.contents()
    return [workspace.name(path) for path in (*contents.datasets, *contents.footage)]


@routes.get("/new")
def new_screen() -> Response:
    contents, data, local = workspace.contents(), _data_names(), local_models(workspace)
    tasks = [
        tag(
            "label",
            tag("input", type="radio", name="task", value=key, checked=key == "text"),
            tag("b", title),
            tag("small", note),
        )
        for key, (title, note) in TASKS.items()
    ]
    models = [
        tag(
            "div",
            w.labelled("Model", w.select(f"model-{task}", {m.name: m.title for m in MODELS if m.task == task} | local)),
            class_=f"for-{task}",
        )
        for task in TASKS
    ]
    start_form = w.form(
        "/recipe/new",
        tag("div", tasks, class_="tasks", role="radiogroup", aria_label="Task"),
        w.fields(
            models,
            w.textbox("Or another model", "other", placeholder="A hub id, a folder or a checkpoint file"),
            w.labelled("Dataset", w.select("data", data, param("data"), required=True)),
            w.textbox("Name", "name", Path(param("data")).name, "Of the recipe and of the run.", required=True),
        ),
        w.row(w.button("Create the recipe", "main")),
    )
    lacking = w.empty("There is nothing to train on yet. ", tag("a", "Add footage", href="/data"), " first.")
    listed = [
        tag(
            "a",
            tag("h3", workspace.name(file)),
            tag("p", f"changed {w.ago(file.stat().st_mtime)}"),
            href=url("/recipe", file),
            class_="card",
        )
        for file in contents.recipes
    ]
    return w.page(
        "New run",
        w.heading("New run", note="A run's settings are one YAML file, its recipe. The next screen has all of them."),
        w.section("start", None, w.card(None, start_form) if data else lacking),
        w.section("recipes", "Recipes", listed, layout="cards"),
    )


def _create(name: str, text: str) -> Reply:
    file, out = workspace.path(f"recipes/{name}.yaml"), f"runs/{name}"
    with _writing:
        if taken := next((path for path in (file, workspace.path(out)) if path.exists()), None):
            raise ReeltrainError(f"{workspace.name(taken)} exists already. Choose another name.")
        write_text(file, with_key(text, "out", out))
    return {"go": url("/recipe", file)}


@routes.post("/recipe/new")
def create() -> Reply:
    name, task, data = new_name(param("name"), "run"), param("task"), workspace.path(param("data"), reading=True)
    if task not in TASKS:
        raise ReeltrainError("Choose a task.")
    keys = keys_for(task, param("other").strip() or param(f"model-{task}")) | {"data.path": workspace.arg(data)}
    text = f"# {TASKS[task][0]}\n"
    for key, value in keys.items():
        text = with_key(text, key, value)
    return _create(name, text)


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
    links: Content = None
    try:
        values = read_yaml(file)
        links = _links(file, confine_recipe(workspace, values, deeply=False))
    except ReeltrainError as error:
        mistake = str(error).replace(str(file), name)
    job = newest(all_jobs(workspace), "plan", name)
    is_current = job is not None and job.about["digest"] == file_digest(file)
    errors = form.errors_by_key(mistake or (job.error if job and is_current else ""))
    editor = w.form(
        "/recipe/text",
        w.hidden(path=name),
        w.text_area(
            "text",
            text,
            rows=min(max(text.count("\n") + 2, 12), 28),
            spellcheck="false",
            aria_label="YAML",
            data_base=digest_of(text),
            data_merges=True,
        ),
        w.row(w.button("Save"), tag("small", "Leaving the box saves too. Comments are kept.")),
        data_auto=True,
        id="yaml",
    )
    models = [*(model.name for model in MODELS), *local_models(workspace)]
    shown = (
        w.empty("The form comes back once the YAML can be read.")
        if values is None
        else form.settings(url("/recipe/key", file), values, _planned(job, values), errors)
    )
    copy = w.form(
        "/recipe/copy",
        w.hidden(path=name),
        w.textbox("Name of the copy", "name", required=True),
        w.row(w.button("Copy the recipe")),
    )
    side = [
        w.card("Plan and start", _plan(file, job if is_current else None, is_valid=not mistake), id="plan"),
        w.card(name, editor, w.problem(mistake), id="file"),
    ]
    remove = w.action("Delete the recipe", "/recipe/delete", "danger", path=name)
    main = [shown, w.details("Copy or delete", copy, remove, class_="card", id="manage")]
    return w.page(
        "New run",
        w.heading(
            file.stem, links, note="The form and the YAML are two views of one file. An empty field takes the default."
        ),
        tag("div", tag("div", main, class_="stack"), tag("aside", side, class_="stack"), class_="halves"),
        w.suggestions("for-model.name", dict.fromkeys(models)),
        w.suggestions("for-data.path", _data_names()),
        title=file.stem,
        version=digest_of(text),
    )


def _planned(job: Job | None, values: Tree) -> Tree:
    """Returns the defaults that the last plan resolved, if that plan was for this model."""
    if not job or job.about["model"] != form.value_at(values, "model.name"):
        return {}
    set_then = job.about["keys"].split()
    return nest({key: value for key, value in flatten(job.result().get("recipe", {})).items() if key not in set_then})


def _links(file: Path, recipe: Recipe) -> Content:
    data, out = recipe.data.path, recipe.out
    links = []
    if data and (workspace.root / data / STATE).is_dir():
        links.append(w.action("Preview the clips", "/dataset/check", path=data, seen_as=workspace.name(file)))
    if out and RunFolder(workspace.root / out).is_run:
        links.append(w.link_button("Open its run", url("/run", workspace.root / out)))
    return w.row(links)


def _plan(file: Path, job: Job | None, *, is_valid: bool) -> Content:
    name, figures = workspace.name(file), job.result() if job and job.state == "Finished" else {}
    ask = w.form(
        "/recipe/plan",
        w.hidden(path=name),
        w.row(
            w.button("Plan", None if figures else "main", disabled=bool(job and job.is_live)),
            tag("input", name="device", placeholder="For this machine, or a card: 4090, 16GB", aria_label="Device"),
        ),
        id="ask-plan",
    )
    if not job:
        note = "The plan says whether it fits, before any weights are downloaded. Start comes with it."
        return [tag("p", note if is_valid else "Correct the recipe first."), ask]
    if not figures:
        return [ask, w.job_card(job)]
    train = w.action(
        "Start" if figures["fits"] else "Start anyway",
        "/recipe/start",
        "main" if figures["fits"] else "danger",
        path=name,
        digest=job.about["digest"],
    )
    return [ask, _verdict(name, figures), w.command(job.words), train, w.command(["train", workspace.arg(file)])]


def _verdict(name: str, figures: dict[str, Any]) -> Markup:
    largest, (verdict, *more) = figures["largest"], figures["verdict"]
    whole = f", and {duration(figures['total_seconds'])} for {figures['steps']:,} steps" if figures["steps"] else ""
    facts = [
        *more,
        f"On {figures['device']}, {figures['kind']}, in {figures['precision']}: {figures['strategy']}.",
        "The largest clip has {frames} frames of {width} \u00d7 {height}.".format(**largest),
        f"An estimated {figures['seconds_per_step']:.3g} s a step{whole}. Nothing is calibrated on a GPU.",
        *figures["notes"],
    ]
    remedies = []
    for remedy in figures["remedies"]:
        cost = f"{size_text(remedy['peak_memory'])}, {remedy['seconds_per_step']:.3g} s a step"
        apply: Content = w.action("Apply", "/recipe/apply", path=name, changes="\n".join(remedy["changes"]))
        if remedy["count"] != figures["count"]:
            cost, apply = f"{cost}, on {remedy['count']} devices, from a shell", None
        remedies.append(w.row(tag("div", tag("code", " ".join(remedy["changes"])), tag("p", cost)), apply))
    if not (remedies or figures["fits"]):
        facts.append("No memory setting makes it fit. Lower data.frames or data.resolution.")
    return tag(
        "div",
        tag("p", verdict, class_="verdict " + ("fits" if figures["fits"] else "error")),
        tag("ul", (tag("li", fact) for fact in facts)),
        remedies and [tag("h3", "These fit without swapping blocks" if figures["fits"] else "These fit"), remedies],
        class_="stack remedies",
    )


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
    return _create(new_name(param("name"), "copy"), read_text(_file()))


@routes.post("/recipe/delete")
def delete_recipe() -> Reply:
    delete(_file(), "but none of its runs")
    return {"go": "/new"}


@routes.post("/recipe/plan")
def plan() -> Reply:
    file = _file()
    digest = file_digest(file)
    recipe = confine_recipe(workspace, values := read_yaml(file))
    words = ["plan", workspace.arg(file), *flags("device"), "--json"]
    about = {"recipe": workspace.name(file), "model": recipe.model.name, "keys": " ".join(flatten(values))}
    start(workspace, words, file, uses_device=False, digest=digest, **about)
    return {}


@routes.post("/recipe/start")
def start_run() -> Reply:
    file = _file()
    if param("digest") != file_digest(file):
        raise ReeltrainError("The recipe has changed since its plan. Plan it again.")
    return start_training([workspace.arg(file)], read_yaml(file), file)
