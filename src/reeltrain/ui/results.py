"""The Results screen, by run: `sample`, `compare` and `export`, each into a folder of its own under results/."""

import json
import re
import time
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

from flask import Blueprint, abort, redirect, request
from flask.typing import ResponseReturnValue

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import remove_folder, write_text
from reeltrain.core.progress import count_of
from reeltrain.recipe.parsing import read_yaml
from reeltrain.results.export.settings import comfyui_settings
from reeltrain.results.report.markup import Content, Markup, tag
from reeltrain.runs.moving import relocated
from reeltrain.runs.samples import Titles
from reeltrain.ui import grids, players
from reeltrain.ui import widgets as w
from reeltrain.ui.confining import confine_recipe
from reeltrain.ui.deleting import delete
from reeltrain.ui.jobs import Job, all_jobs, start
from reeltrain.ui.pairs import PairSet
from reeltrain.ui.request import Reply, flags, param, url, workspace
from reeltrain.ui.run_state import Run
from reeltrain.ui.runs import requested_run
from reeltrain.ui.samples import Samples, all_samples, result_folders, samples_in
from reeltrain.ui.workspace import RESULTS

routes = Blueprint("results", __name__)

_PAGE = 4
_LONGEST_TITLE = 300
_FOLDER_NAME = re.compile(r"\d+-\d+-(.*?)(?:-\d+)?")
_LINKED = {".mp4": "video", ".png": "picture", ".html": "page", ".safetensors": "LoRA"}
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


class _Result(NamedTuple):
    folder: Path
    source: str
    """The run that it is of. Empty for a comparison, and for an export of a run that is gone."""
    cells: list[Samples]
    job: Job | None


def _all_results(jobs: list[Job], runs: list[Path]) -> list[_Result]:
    by_subject, found = {job.subject: job for job in jobs}, []
    exporters = {f"{path.name}-export": workspace.name(path) for path in runs}
    for folder in result_folders():
        cells, job = samples_in(folder), by_subject.get(workspace.name(folder))
        label = _FOLDER_NAME.fullmatch(folder.name)
        source = (
            cells[0].source
            if cells
            else job.about.get("run", "")
            if job
            else exporters.get(label[1], "")
            if label
            else ""
        )
        found.append(_Result(folder, source, cells, job))
    return found


@routes.get("/results")
def results_screen() -> ResponseReturnValue:
    contents = workspace.contents()
    results, names = _all_results(all_jobs(workspace), contents.runs), list(map(workspace.name, contents.runs))
    # Samples and pairs outlive their run, and may be of a base model.
    others = [each.source for each in results] + [each.source for each in all_samples()]
    others += [PairSet(path).source for path in contents.pairs]
    sources = list(filter(None, dict.fromkeys([*names, *others])))
    if not (chosen := param("path")) and sources:  # the URL keeps it chosen when another run becomes the newest
        newest = max(contents.runs, key=lambda path: path.stat().st_mtime, default=workspace.root / sources[0])
        return redirect(url("/results", newest))
    choice = tag(
        "form", w.select("path", sources, chosen, aria_label="Run"), action="/results", class_="row", data_auto=True
    )
    run, side = None, list[Content]()
    try:
        run = requested_run(chosen) if chosen and (chosen in names or chosen not in sources) else None
        saves, side = _saves(run, chosen), _tools(run, chosen)
    except ReeltrainError as error:
        saves = w.problem(str(error))
    own = [each for each in results if each.source == chosen and chosen]
    shown, pager = w.paged(own, _PAGE, "/results", workspace.root / chosen)
    main = [
        w.section("made", None, (_result(each, run) for each in shown), pager),
        w.section("saves", "While it trained" if own and run else None, saves),
    ]
    link = w.link_button("Open the run", url("/run", run.folder.path)) if run else None
    comparisons = [_result(each, None) for each in results if not each.source]
    return w.page(
        "Results",
        w.heading("Results", w.row(choice if sources else None, link)),
        tag("div", tag("div", main), tag("aside", side, class_="stack"), class_="halves results")
        if any(side)
        else main,
        w.section("compare", "Compare runs", _compare_form(names) if len(names) > 1 else None, comparisons),
    )


def _saves(run: Run | None, chosen: str) -> Content:
    if not run:
        return None if chosen else w.empty("There is no run yet. ", tag("a", "Start one", href="/new"), ".")
    return grids.previews(run) or w.empty(f"{chosen} has not saved yet.")


def _tools(run: Run | None, source: str) -> list[Content]:
    if not source:
        return []
    picked = len(PairSet.of(workspace, source).rows)
    note = "Pick the better of two samples, and train a model that leans your way."
    link = w.link_button("Pick pairs" + f" ({picked:,} so far)" * bool(picked), url("/pairs", source=source))
    pairs = w.card("Teach it your taste", tag("p", note), w.row(link), id="taste")
    if not (run and run.saves and run.recipe):
        return [] if run and not picked else [pairs]
    return [
        w.card("Sample", _sample_form(run), id=f"sample-{source}"),
        pairs if _can_pair(run) else None,
        _speed_card(run),
        w.details("Export in another format", _export_form(run), class_="card", id="export"),
    ]


def _speed_card(run: Run) -> Markup | None:
    if run.recipe.get("method", {}).get("kind") == "dmd" and run.recipe["sampling"]["sigmas"]:
        return w.card("Its settings", tag("p", w.with_code(comfyui_settings(run.recipe["sampling"]))), id="faster")
    if run.recipe.get("objective", {}).get("kind") != "flow":
        return None
    link = w.link_button("Train a speed-up", url("/new", goal="speed-up", model=run.name))
    return w.card("Make it fast", tag("p", "With a speed-up LoRA, a video takes four steps."), w.row(link), id="faster")


def _can_pair(run: Run) -> bool:
    """A manifest of pairs has a caption, and no column for any input but the first frame."""
    conditions = set(_conditions(run))
    return "text" in conditions and conditions.isdisjoint(_INPUTS.keys() - {"first_frame"})


def _conditions(run: Run) -> list[str]:
    return [name for name, keys in run.recipe.get("conditioning", {}).items() if keys is not None]


def input_fields(run: Run) -> list[Markup]:
    names = (name for condition in _conditions(run) for name in _INPUTS.get(condition, ()))
    return [w.textbox(_INPUT_TITLES[name], name, hint="A path in the page's folder.") for name in names]


def input_flags() -> list[str]:
    paths = {name: workspace.tree(path, reading=True) for name in _INPUT_TITLES if (path := param(name).strip())}
    return [word for name, path in paths.items() for word in (f"--{name}", workspace.arg(path))]


def _sample_form(run: Run) -> Markup:
    conditions, inputs = _conditions(run), input_fields(run)
    prompt = next(iter(Titles.read(run.folder).titles), "") if not inputs else run.recipe["data"].get("trigger") or ""
    ticks = (
        tag("span", w.checkbox(f"{step:,}", "step", step, checked=step == run.saves[-1]), id=f"step-{step}")
        for step in reversed(run.saves)
    )
    return w.form(
        "/sample",
        w.hidden(path=run.name),
        w.labelled("Prompt", w.text_area("prompt", prompt, rows=3, required=True)) if "text" in conditions else None,
        tag("fieldset", tag("legend", "Checkpoints: a row for each"), w.row(ticks)),
        w.fields(
            w.textbox("LoRA strengths", "strengths", "1", "A column for each, as in 0,0.5,1.")
            if run.recipe["lora"].get("rank")
            else None,
            w.textbox("Seed", "seed", "0"),
            w.textbox("Class", "label") if "label" in conditions else None,
            inputs,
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


def _export_form(run: Run) -> Markup:
    formats = ("comfyui", "diffusers", "kohya", "diffsynth") if run.recipe["lora"].get("rank") else ("original",)
    return w.form(
        "/export",
        w.hidden(path=run.name),
        w.fields(
            w.labelled("Checkpoint", w.select("step", {str(step): f"Step {step:,}" for step in reversed(run.saves)})),
            w.labelled("Format", w.select("format", formats)),
            w.labelled("Precision", w.select("precision", ("bf16", "fp16", "fp32"))),
        ),
        w.row(w.button("Export")),
    )


def _compare_form(names: list[str]) -> Markup:
    ticks = (tag("span", w.checkbox(name, "run", name), id=f"tick-{name}") for name in names)
    note = tag("p", "One page with their curves, their samples and the settings that differ.")
    return w.card(None, w.form("/compare", note, w.row(ticks), w.row(w.button("Compare"))))


def _result(result: _Result, run: Run | None) -> Markup:
    """Returns a result's card. A grid's cells get a player each, since the tiled video has no sound."""
    folder, _, cells, job = result
    name, is_live = workspace.name(folder), bool(job and job.is_live)
    rows = cells[0].videos if cells else []
    title = grids.title_of(rows[0]) if len(rows) == 1 else job and job.about.get("title")
    title = title or (count_of(len(rows), "sample") if rows else name)
    files = [file for file in sorted(folder.glob("[!.]*")) if file.suffix in _LINKED and not file.is_symlink()]
    links = [_link(file) for file in files if len(rows) == 1 or file.suffix in (".html", ".safetensors")]
    remove = None if is_live else w.action("Delete", "/result/delete", "danger", path=name)
    is_plain = not job or (job.state == "Finished" and not job.warnings)
    top = [
        w.row(
            tag("h3", title[:_LONGEST_TITLE]),
            w.job_pill(job) if job and not is_plain else None,
            tag("small", w.ago(job.status.began)) if job else None,
            w.job_controls(job) if job else None,
        ),
        w.job_state(job) if job else None,
    ]
    end = [links, remove]
    folds = w.job_folds(job) if job else None
    if not rows:
        return w.card(None, top, w.row(end), folds, id=name)
    return players.together(top, grids.of_result(cells, run, is_live=is_live), beside=end, below=folds, id=name)


def _link(file: Path) -> Markup:
    if file.suffix == ".safetensors":
        return grids.download(file, file.name, file.name)
    title = "Open the comparison" if file.suffix == ".html" else "All in one " + _LINKED[file.suffix]
    return tag("a", title, href=url("/file", file), class_="button", target="_blank")


def start_result(
    words: list[str],
    label: str,
    title: str,
    file: str = "",
    *,
    prompts: Sequence[str] = (),
    uses_device: bool = False,
    **about: str,
) -> Reply:
    """Starts a command that writes into a new folder. `prompts` go into a file there, as they may be many."""
    stem = f"{RESULTS}/{time.strftime('%Y%m%d-%H%M%S')}-{label}"
    folder = next(path for n in count(1) if not (path := workspace.path(stem + f"-{n}" * (n > 1))).exists())
    folder.mkdir(parents=True)
    try:
        if prompts:
            write_text(
                listed := folder / "prompts.jsonl", "".join(json.dumps({"prompt": each}) + "\n" for each in prompts)
            )
            words = [*words, "--prompts", workspace.arg(listed)]
        words = [*words, "--out", workspace.arg(folder / file)]
        start(workspace, words, folder, uses_device=uses_device, title=title, **about)
    except ReeltrainError:
        remove_folder(folder)
        raise
    return {"show": "compare" if words[0] == "compare" else "made"}


def confined_run() -> Run:
    run = requested_run()
    stored = relocated(read_yaml(run.folder.recipe), run.folder.path)
    confine_recipe(workspace, {key: stored[key] for key in ("model", "lora", "cache") if key in stored})
    return run


@routes.post("/sample")
def sample() -> Reply:
    run, steps = confined_run(), request.form.getlist("step")[::-1]
    if not steps:
        raise ReeltrainError("Tick at least one checkpoint.")
    words = ["sample", workspace.arg(run.folder.path), *flags("prompt"), "--checkpoints", ",".join(steps)]
    words += flags("strengths", "seed", "label", "frames", "width", "height", "steps", "guidance", "negative-prompt")
    words += input_flags()
    title = (param("prompt").strip() or param("label") or "Samples")[:_LONGEST_TITLE]
    return start_result(words, f"{run.folder.path.name}-sample", title, uses_device=True, run=run.name)


@routes.post("/export")
def export() -> Reply:
    path = (run := confined_run()).folder.path
    words = ["export", workspace.arg(path), *flags("step", "format", "precision")]
    return start_result(
        words, f"{path.name}-export", f"Export for {param('format')}", f"{path.name}.safetensors", run=run.name
    )


@routes.post("/compare")
def compare() -> Reply:
    paths = [requested_run(name).folder.path for name in request.form.getlist("run")]
    if len(paths) < 2:
        raise ReeltrainError("Tick two runs or more.")
    title = " against ".join(map(workspace.name, paths))
    return start_result(["compare", *map(workspace.arg, paths)], "compare", title, "compare.html")


@routes.post("/result/delete")
def delete_result() -> Reply:
    if (folder := workspace.path(param("path"))).parent != workspace.path(RESULTS) or not folder.is_dir():
        abort(404, f"{param('path')} is not a result.")
    videos = sum(len(each.present() & {row["file_name"] for row in each.videos}) for each in samples_in(folder))
    delete(folder, f"with its {count_of(videos, 'sample')}" if videos else "with all that is in it")
    return {}
