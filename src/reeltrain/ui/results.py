"""The Results screen: `sample`, `compare` and `export`, each into a folder of its own under results/."""

import re
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

from flask import Blueprint, abort, redirect, request
from flask.typing import ResponseReturnValue

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import SAMPLES_MARK, read_json, remove_folder
from reeltrain.core.progress import size_text
from reeltrain.recipe.parsing import read_yaml
from reeltrain.results.report.markup import Content, Markup, table, tag
from reeltrain.runs.moving import relocated
from reeltrain.runs.samples import Titles
from reeltrain.ui import widgets as w
from reeltrain.ui.confining import confine_recipe
from reeltrain.ui.deleting import delete
from reeltrain.ui.jobs import Job, all_jobs, start
from reeltrain.ui.request import Reply, flags, param, url, workspace
from reeltrain.ui.run_state import Run
from reeltrain.ui.runs import requested_run
from reeltrain.ui.workspace import RESULTS, listing

routes = Blueprint("results", __name__)

_PAGE = 5
_MOST_PLAYING = 24
_LONGEST_TITLE = 300
_CELL_NUMBER = re.compile(r"(?:(?<=step)|(?<=strength))-(-?\d+(?:\.\d+)?(?:e[+-]\d+)?)")
_INPUTS = {
    "first_frame": ("image",),
    "control_video": ("control",),
    "inpaint": ("video", "mask"),
    "references": ("reference",),
}
_INPUT_TITLES = {
    "image": "First frame",
    "control": "Control video",
    "video": "Video",
    "mask": "Mask",
    "reference": "References",
}


@routes.get("/results")
def results_screen() -> ResponseReturnValue:
    jobs, paths = all_jobs(workspace), workspace.contents().runs
    names = list(map(workspace.name, paths))
    if not (chosen := param("path")) and paths:  # the URL keeps it chosen when another run becomes the newest
        return redirect(url("/results", max(paths, key=lambda path: path.stat().st_mtime)))
    choice = tag(
        "form", w.select("path", names, chosen, aria_label="Run"), action="/results", class_="row", data_auto=True
    )
    nothing = w.empty("There is no run yet. ", tag("a", "Start one", href="/new"), ".")
    return w.page(
        "Results",
        w.heading(
            "Results", choice if paths else None, note="Try a run's checkpoints, and take the best one to ComfyUI."
        ),
        w.section("use", None, _run_tools(chosen) if chosen else nothing, layout="halves"),
        w.section("made", "Made here", _results(jobs)),
        w.section("compare", "Compare runs", _compare_form(names) if len(names) > 1 else None),
    )


def _run_tools(name: str) -> Content:
    try:
        run = requested_run(name)
        if not (run.saves and run.recipe):
            return w.empty(f"{name} has not saved yet.")
        return [
            w.card("Sample", _sample_form(run), id=f"sample-{name}"),
            w.card("Download", _downloads(run), id="download"),
        ]
    except ReeltrainError as error:
        return w.problem(str(error))


def _sample_form(run: Run) -> Markup:
    conditions = [name for name, keys in run.recipe.get("conditioning", {}).items() if keys is not None]
    inputs = [name for condition in conditions for name in _INPUTS.get(condition, ())]
    prompt = next(iter(Titles.read(run.folder).titles), "") if not inputs else run.recipe["data"].get("trigger") or ""
    ticks = (
        tag("span", w.checkbox(f"{step:,}", "step", step, checked=step == run.saves[-1]), id=f"step-{step}")
        for step in reversed(run.saves)
    )
    return w.form(
        "/sample",
        w.hidden(path=run.name),
        w.labelled("Prompt", w.text_area("prompt", prompt, rows=3, required=True)) if "text" in conditions else None,
        tag("fieldset", tag("legend", "Checkpoints, by step. Several are shown side by side."), w.row(ticks)),
        w.fields(
            w.textbox("LoRA strengths", "strengths", "1", "0,0.5,1 compares three. 0 is the base model.")
            if run.recipe["lora"].get("rank")
            else None,
            w.textbox("Seed", "seed", "0"),
            w.textbox("Class", "label") if "label" in conditions else None,
            (w.textbox(_INPUT_TITLES[name], name, hint="A path in the page's folder.") for name in inputs),
        ),
        w.details(
            "More options",
            w.fields(
                (w.textbox(name.title(), name, placeholder="as trained") for name in ("frames", "width", "height")),
                w.textbox("Denoising steps", "steps"),
                w.textbox("Guidance", "guidance"),
                w.textbox("Negative prompt", "negative-prompt"),
            ),
        ),
        w.row(w.button("Sample", "main")),
        data_keep=True,
    )


def _downloads(run: Run) -> Content:
    name, rows = run.folder.path.name, []
    files = {part: folder.lora_files() for part, folder in run.folder.networks.items()}
    for step in reversed(run.saves):
        links = [
            _download(loras[step], "-".join(filter(None, [name, part and f"{part}_noise", f"step-{step}.safetensors"])))
            for part, loras in files.items()
            if step in loras
        ]
        rows += [(f"{step:,}", links)] * bool(links)
    formats = ("comfyui", "diffusers", "kohya", "diffsynth") if run.recipe["lora"].get("rank") else ("original",)
    export = w.form(
        "/export",
        w.hidden(path=run.name),
        w.fields(
            w.labelled("Format", w.select("format", formats)),
            w.labelled("Precision", w.select("precision", ("bf16", "fp16", "fp32"))),
        ),
        w.row(w.button("Export")),
    )
    return [
        tag("p", "Each save leaves a file for ComfyUI's models/loras folder.") if rows else None,
        table(("Step", "LoRA"), rows) if rows else None,
        w.details("Export the last checkpoint" + ", smaller or for another tool" * bool(rows), export, open=not rows),
    ]


def _download(file: Path, name: str) -> Markup:
    size = size_text(file.stat().st_size)
    return tag("div", tag("a", name, href=url("/file", file, name=name), download=True), " ", tag("small", size))


def _compare_form(names: list[str]) -> Markup:
    ticks = (tag("span", w.checkbox(name, "run", name), id=f"tick-{name}") for name in names)
    note = tag("p", "One page with their curves, their samples and the settings that differ.")
    return w.card(None, w.form("/compare", note, w.row(ticks), w.row(w.button("Compare"))))


def _results(jobs: list[Job]) -> Content:
    home = workspace.path(RESULTS)
    folders = [home / name for name in reversed(listing(home).folders) if name[0] != "."] if home.is_dir() else []
    by_subject = {job.subject: job for job in jobs}
    shown, pager = w.paged(folders, _PAGE, "/results", workspace.path(param("path")) if param("path") else None)
    return [[_result(folder, by_subject.get(workspace.name(folder))) for folder in shown], pager]


def _result(folder: Path, job: Job | None) -> Markup:
    """Returns a result's card. A grid's cells get a player each, since the tiled video has no sound."""
    name = workspace.name(folder)

    def files(pattern: str) -> list[Path]:
        found = (file for file in folder.glob(pattern) if file.suffix in (".mp4", ".png", ".html", ".safetensors"))
        return sorted((file for file in found if not (file.is_symlink() or file.parent.is_symlink())), key=_grid_order)

    cells, others = files("[!.]*/[!.]*"), files("[!.]*")
    players = [
        w.player(file, _CELL_NUMBER.sub(r" \1", file.parent.name).replace("_", ", "), plays=place < _MOST_PLAYING)
        for place, file in enumerate(cells)
    ]
    content = [
        tag("div", players, class_="strip") if cells else None,
        w.row(
            [_link(file) for file in others],
            None if job and job.is_live else w.action("Delete", "/result/delete", "danger", path=name),
        ),
    ]
    if job:
        return w.job_card(job, job.about.get("title") or name, content)
    return w.card(_title(folder, cells), content, id=name)


def _grid_order(file: Path) -> tuple[list[float], str]:
    return [float(number) for number in _CELL_NUMBER.findall(file.parent.name)], file.name


def _title(folder: Path, cells: list[Path]) -> str:
    """Returns the run and the prompt that a result's own files record, for a result whose job is gone."""
    with suppress(ReeltrainError, LookupError, TypeError):
        plan = read_json(workspace.path(cells[0].parent / SAMPLES_MARK))
        first = plan["videos"][0]
        return f"{plan['model']['source']}: {first['prompt'] or first['label']}"[:_LONGEST_TITLE]
    return workspace.name(folder)


def _link(file: Path) -> Markup:
    if file.suffix == ".safetensors":
        return _download(file, file.name)
    title = "Open the comparison" if file.suffix == ".html" else "All in one video"
    return tag("a", title, href=url("/file", file), class_="button", target="_blank")


def _start(
    words: list[str], label: str, title: str, file: str = "", *, uses_device: bool = False, **about: str
) -> Reply:
    stem = f"{RESULTS}/{time.strftime('%Y%m%d-%H%M%S')}-{label}"
    folder = next(path for n in count(1) if not (path := workspace.path(stem + f"-{n}" * (n > 1))).exists())
    folder.mkdir(parents=True)
    try:
        words = [*words, "--out", workspace.arg(folder / file)]
        start(workspace, words, folder, uses_device=uses_device, title=title, **about)
    except ReeltrainError:
        remove_folder(folder)
        raise
    return {"show": "made"}


def _confined_run() -> Run:
    run = requested_run()
    stored = relocated(read_yaml(run.folder.recipe), run.folder.path)
    confine_recipe(workspace, {key: stored[key] for key in ("model", "lora", "cache") if key in stored})
    return run


@routes.post("/sample")
def sample() -> Reply:
    run, steps = _confined_run(), request.form.getlist("step")[::-1]
    if not steps:
        raise ReeltrainError("Tick at least one checkpoint.")
    words = ["sample", workspace.arg(run.folder.path), *flags("prompt"), "--checkpoints", ",".join(steps)]
    words += flags("strengths", "seed", "label", "frames", "width", "height", "steps", "guidance", "negative-prompt")
    for name in (name for name in _INPUT_TITLES if param(name).strip()):
        words += [f"--{name}", workspace.arg(workspace.tree(param(name).strip(), reading=True))]
    title = f"{run.name}: {param('prompt').strip() or param('label')}"[:_LONGEST_TITLE]
    return _start(words, f"{run.folder.path.name}-sample", title, uses_device=True, run=run.name)


@routes.post("/export")
def export() -> Reply:
    path = (run := _confined_run()).folder.path
    words = ["export", workspace.arg(path), *flags("format", "precision")]
    return _start(words, f"{path.name}-export", f"{run.name}: export", f"{path.name}.safetensors", run=run.name)


@routes.post("/compare")
def compare() -> Reply:
    paths = [requested_run(name).folder.path for name in request.form.getlist("run")]
    if len(paths) < 2:
        raise ReeltrainError("Tick two runs or more.")
    title = " against ".join(map(workspace.name, paths))
    return _start(["compare", *map(workspace.arg, paths)], "compare", title, "compare.html")


@routes.post("/result/delete")
def delete_result() -> Reply:
    if (folder := workspace.path(param("path"))).parent != workspace.path(RESULTS) or not folder.is_dir():
        abort(404, f"{param('path')} is not a result.")
    delete(folder, "with all that is in it")
    return {}
