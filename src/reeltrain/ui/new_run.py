"""The New run screen: what to teach, a model and a dataset become a recipe."""

from itertools import count
from pathlib import Path
from typing import Any

from flask import Blueprint, Response

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import write_text
from reeltrain.core.progress import count_of
from reeltrain.data.prepared import STATE
from reeltrain.families.catalogue import GOALS, MODELS, TASKS, keys_for, keys_to_teach
from reeltrain.prepare.state import State
from reeltrain.recipe.parsing import parse_yaml
from reeltrain.results.report.markup import Content, Markup, tag
from reeltrain.runs.folder import RunFolder
from reeltrain.ui import widgets as w
from reeltrain.ui.covers import data_cover
from reeltrain.ui.models import downloaded_models, keys_on_top_of, local_models
from reeltrain.ui.pairs import PairSet
from reeltrain.ui.recipes import create_recipe, is_free
from reeltrain.ui.request import Reply, param, url, workspace
from reeltrain.ui.splicing import one_line, with_key
from reeltrain.ui.workspace import Contents, new_name

routes = Blueprint("new_run", __name__)

_TYPED, _PROMPTS = "*", "*prompts"
"""The choices that take the text below them."""
_FROM_CLIPS = " ".join(goal for goal in GOALS if goal != "preference")
_AFTER_TRAINING = "speed-up preference"
_MOST_FOLDERS = 200


def _choice(name: str, value: str, *content: Content, **attributes: object) -> Markup:
    """screens.js hides a choice whose `data-goal` or `data-task` lacks the chosen one, and keeps one chosen."""
    radio = tag("input", type="radio", name=name, value=value, checked=param(name) == value)
    return tag("label", radio, content, class_="choice", id=f"{name}-{value}", **attributes)


def _step(number: int, title: str, *content: Content) -> Markup:
    return tag("section", tag("h2", tag("span", str(number)), title), content, class_="step stack", id=f"step-{number}")


def _group(label: str, kind: str, *choices: Content) -> Markup:
    return tag("div", choices, class_=f"options {kind}", role="radiogroup", aria_label=label)


@routes.get("/new")
def new_screen() -> Response:
    contents = workspace.contents()
    goals = (
        _choice("goal", key, tag("i", class_=f"icon {key}"), tag("b", goal.title), tag("small", goal.note))
        for key, goal in GOALS.items()
        if key != "preference" or contents.pairs
    )
    tasks = (_choice("task", key, title, title=note) for key, (title, note) in TASKS.items())
    other = w.textbox("Its name or path", "other", placeholder="A hub id, a diffusers folder or a checkpoint file")
    prompts = w.labelled("Prompts, one on each line", w.text_area("prompts", rows=6))
    form = w.form(
        "/recipe/new",
        _step(1, "What should it learn?", _group("What to teach", "goals", goals)),
        _step(
            2,
            "From which videos?",
            _group("Dataset", "sets", _data_choices(contents)),
            tag(
                "div",
                w.textbox("Path", "elsewhere", hint="A folder, a manifest or a file of prompts."),
                data_data=_TYPED,
            ),
            tag("div", prompts, data_data=_PROMPTS),
        ),
        _step(
            3,
            "On which model?",
            _group("Task", "switch", tasks),
            _group("Model", "models", _model_choices(contents)),
            tag("div", other, data_model=_TYPED),
        ),
        tag(
            "div",
            tag("input", name="name", placeholder="Name (optional)", aria_label="Name"),
            w.button("Continue", "main"),
            tag("small", "Next: the settings, and whether it fits. Nothing trains yet."),
            class_="row card onward",
        ),
        id="start",
    )
    recipes = [
        tag(
            "a",
            tag("h3", workspace.name(file)),
            tag("p", f"changed {w.ago(file.stat().st_mtime)}"),
            href=url("/recipe", file),
            class_="card",
        )
        for file in contents.recipes
    ]
    jump = w.row(w.link_button(count_of(len(recipes), "saved recipe"), "#recipes")) if recipes else None
    return w.page("New run", w.heading("New run", jump), form, w.section("recipes", "Recipes", recipes, layout="cards"))


def _data_choices(contents: Contents) -> Content:
    def of(path: Path, title: str, goals: str, kind: str = "") -> Markup:
        cover, note = data_cover(path)
        words = tag("b", title), tag("small", note + kind)
        return _choice("data", workspace.name(path), cover, words, data_goal=goals, title=workspace.name(path))

    def plain(value: str, title: str, note: str, **attributes: object) -> Markup:
        return _choice("data", value, tag("b", title), tag("small", note), **attributes)

    footage = [path for path in contents.footage if path not in contents.samples][:_MOST_FOLDERS]
    adding = tag("a", tag("b", "Add videos"), tag("small", "Make a dataset first"), href="/data", class_="choice")
    return [
        (of(path, path.name, _FROM_CLIPS) for path in contents.datasets),
        (of(path, workspace.name(path), _FROM_CLIPS, ", not prepared") for path in footage),
        (of(PairSet(path).manifest, path.name, "preference") for path in contents.pairs),
        plain(_PROMPTS, "Only prompts", "A speed-up needs no videos", data_goal="speed-up"),
        plain(_TYPED, "Somewhere else", "Type its path"),
        None if contents.datasets or footage else adding,
    ]


def _model_choices(contents: Contents) -> Content:
    def of(name: str, title: str, note: str, *, is_here: bool, **attributes: object) -> Markup:
        note_class = "here" if is_here else None
        return _choice("model", name, tag("b", title), tag("small", note, class_=note_class), title=name, **attributes)

    downloaded, known = downloaded_models(), dict[str, Markup]()
    for model in sorted(MODELS, key=lambda model: model.name not in downloaded):
        tasks = " ".join(each.task for each in MODELS if each.name == model.name)
        note = "Built in" if "/" not in model.name else "On disk" if model.name in downloaded else "To download"
        known.setdefault(model.name, of(model.name, model.title, note, is_here=note == "On disk", data_task=tasks))
    local = local_models(workspace) | {name: name for name in sorted(downloaded) if name not in known}
    runs = (workspace.name(path) for path in contents.runs if _has_result(RunFolder(path)))
    return [
        (of(name, title, "On disk", is_here=True) for name, title in local.items()),
        known.values(),
        (of(name, name, "Your run, on its model", is_here=True, data_goal=_AFTER_TRAINING) for name in runs),
        _choice("model", _TYPED, tag("b", "Another model"), tag("small", "Type its name or path")),
    ]


def _has_result(run: RunFolder) -> bool:
    return run.final.is_dir() or run.loras.is_dir()


def _typed(name: str, field: str, what: str) -> str:
    if not (chosen := param(field).strip() if param(name) == _TYPED else param(name)):
        raise ReeltrainError(f"Choose {what}, or type where it is.")
    return chosen


def _free_name(stem: str) -> str:
    plain = "".join(each if each.isalnum() else "-" for each in stem[:50]).strip("-") or "run"
    return next(name for number in count(1) if is_free(name := plain + f"-{number}" * (number > 1)))


@routes.post("/recipe/new")
def create() -> Reply:
    goal, task, model = param("goal"), param("task"), _typed("model", "other", "a model")
    if goal not in GOALS or task not in TASKS:
        raise ReeltrainError("Choose what it should learn, and a task.")
    prompts = [line.strip() for line in param("prompts").splitlines() if line.strip()]
    data = None if param("data") == _PROMPTS else workspace.path(_typed("data", "elsewhere", "a dataset"), reading=True)
    if not (data.exists() if data else prompts):
        raise ReeltrainError(f"{workspace.name(data)} does not exist. Check the path." if data else "Type a prompt.")
    stem = ("prompts" if not data else data.parent.name if goal == "preference" else data.stem) + GOALS[goal].suffix
    name = new_name(param("name"), "run") if param("name").strip() else _free_name(stem)
    own_prompts = workspace.path(f"prompts/{name}.txt")
    if not data and own_prompts.exists():
        raise ReeltrainError(f"{workspace.name(own_prompts)} exists already. Choose another name.")

    is_run = "\0" not in model and RunFolder(workspace.root / model).is_run
    keys: dict[str, Any] = keys_on_top_of(workspace, model) if is_run else keys_for(task, model)
    keys |= {"data.path": workspace.arg(data or own_prompts)}
    trigger = State(data).settings.trigger if data and (data / STATE).is_dir() else ""
    text = f"# {GOALS[goal].title}\n"
    for key, value in (keys | keys_to_teach(goal, task, model, trigger)).items():
        text = with_key(text, key, parse_yaml(one_line(value), key))  # which has numbers as text
    reply = create_recipe(name, text)
    if not data:
        write_text(own_prompts, "\n".join(prompts) + "\n")
    return reply
