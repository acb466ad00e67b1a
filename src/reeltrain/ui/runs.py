"""A run's screen and the Jobs screen: watching, stopping and resuming runs, and the queue of all commands."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from flask import Blueprint, Response, abort

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import file_digest, remove_folder
from reeltrain.core.progress import count_of
from reeltrain.core.status import STOP, read_status
from reeltrain.recipe.overwriting import recipe_inputs, require_own_folder
from reeltrain.recipe.parsing import parse_override, read_yaml
from reeltrain.recipe.trees import Tree, merge
from reeltrain.results.report import page as report
from reeltrain.results.report.markup import Content, Markup, tag
from reeltrain.runs.moving import relocated
from reeltrain.runs.samples import samples_in
from reeltrain.ui import widgets as w
from reeltrain.ui.confining import confine_recipe
from reeltrain.ui.deleting import delete
from reeltrain.ui.jobs import LOG, SKIP_QUEUE, Job, all_jobs, start, tail
from reeltrain.ui.request import Reply, confirm, int_param, param, url, workspace
from reeltrain.ui.run_state import Run, curves, panel, samples
from reeltrain.ui.workspace import Outside

routes = Blueprint("runs", __name__)

_JOBS_PAGE = 20


def requested_run(name: str | None = None) -> Run:
    run = Run.at(workspace.path(name or param("path")), all_jobs(workspace))
    if not (run.job or run.folder.is_run):
        abort(404, f"{run.name} is not a run.")
    return run


@routes.get("/run")
def run_screen() -> Response:
    folder = (run := requested_run()).folder
    first = next(iter(networks := folder.networks.values()))
    logs = [file for each in networks if (file := each.logs / "rank-0.log").exists()]
    # The job's output also covers start-up, before the run folder exists, and crashes.
    log = run.job.folder / LOG if run.job else max(logs, key=lambda file: file.stat().st_mtime, default=None)
    data = ((report.first_batch, first.first_batch), (report.buckets, first.buckets), (report.skipped, first.skipped))
    text = tail(log) if log else ""
    return w.page(
        "Runs",
        w.heading(
            run.name, w.pill(run.state), w.row(_controls(run)), note=run.kind and f"{run.kind} \u00b7 {run.position}"
        ),
        w.section(
            "now",
            None,
            w.card(None, w.phases(run.live), id="phase") if run.live else None,
            w.problem(run.error),
        ),
        w.section("samples", None, samples(run)),
        w.section("onward", None, None if run.live or not run.recipe else _resume_form(run)),
        curves(run),
        w.section(
            "log",
            "Log",
            w.card(
                None, w.log(text) if text else tag("p", "Nothing yet."), w.command(run.job.words) if run.job else None
            ),
        ),
        w.section("data", "Data", (panel(make)(file) for make, file in data if file.exists()), layout="grid"),
        w.section("recipe", "Recipe", panel(report.recipe_panel)(folder.recipe) if run.recipe else None),
        title=folder.path.name,
    )


def _controls(run: Run) -> Content:
    job = run.job
    results = w.link_button("Results", url("/results", run.folder.path), "main") if run.saves else None
    if run.status and run.status.is_live:
        if run.state == "Running":
            return [results, w.action("Save and stop", "/run/stop", path=run.name)]
        return [results, w.action("End at once", "/job/kill", "danger", id=job.id) if job else None]
    if job and job.is_live:
        return [results, w.job_controls(job)]
    recipe = job and job.about.get("recipe")
    return [
        results,
        w.link_button("Open the recipe", url("/recipe", workspace.root / recipe)) if recipe else None,
        w.action("Delete", "/run/delete", "danger", path=run.name),
    ]


def _resume_form(run: Run) -> Markup:
    is_done, steps = run.folder.final.exists(), run.recipe["train"].get("steps")
    hint = "As on the command line: optimizer.lr=5e-5, or data.allow_changes=true after editing captions."
    return w.card(
        None,
        w.form(
            "/run/resume",
            w.hidden(path=run.name),
            w.fields(
                w.textbox(
                    "Up to step",
                    "steps",
                    "",
                    f"It goes on from step {max(run.saves, default=0):,}.",
                    placeholder=None if is_done else steps,
                    required=is_done,
                    inputmode="numeric",
                ),
                w.textbox("Other settings", "settings", "", hint),
            ),
            w.row(w.button("Train longer") if is_done else w.button("Resume", "main")),
        ),
        id="resume",
    )


def start_training(words: list[str], values: Tree, recipe: Path | None = None) -> Reply:
    asked = confine_recipe(workspace, values)
    if (out := asked.out) is None or workspace.path(out) == workspace.root:
        raise ReeltrainError("out is not set. Name a folder for the run, such as runs/first.")
    run = Run.at(workspace.path(out), all_jobs(workspace))
    if run.live:
        raise ReeltrainError(f"{out} is {run.state.lower()} already. Stop it, or name another run folder.")
    if not run.saves:
        require_own_folder("out", run.folder.path, "run", recipe_inputs(asked, workspace.root))
    if recipe and run.saves:
        confirm(f"{out} has been trained to step {max(run.saves):,}. Go on from there with this recipe?", "Train")
    about = {"recipe": workspace.name(recipe), "digest": file_digest(recipe)} if recipe else {}
    about |= {"data": str(asked.data.path)} if asked.data.path else {}
    start(workspace, ["train", *words], run.folder.path, uses_device=True, **about)
    return {"go": url("/run", run.folder.path)}


@routes.post("/run/resume")
def resume() -> Reply:
    run, steps = requested_run(), int_param("steps")
    try:
        settings = shlex.split(param("settings").replace("\\", "\\\\"))  # a Windows path keeps its backslashes
    except ValueError as error:
        raise ReeltrainError(f"Other settings: {error}. Write each as key=value.") from None
    if param("steps").strip():
        if steps <= (saved := max(run.saves, default=0)):
            raise ReeltrainError(f"The run has saved step {saved:,}. Give a later one.")
        settings += [f"train.steps={steps}", *["train.epochs=null"] * bool(run.recipe["train"].get("epochs"))]
    if stray := next((word for word in settings if word.startswith(("-", "out="))), None):
        raise ReeltrainError(f"Other settings cannot hold {stray}. Write each as key=value, and leave out as it is.")
    typed, out = merge(*map(parse_override, settings)), workspace.arg(run.folder.path)
    stored = relocated(read_yaml(run.folder.recipe), run.folder.path, typed, base=workspace.root)
    return start_training([out, *settings], merge(stored, {"out": out}, typed))


@routes.post("/run/stop")
def stop() -> Reply:
    if not ((run := requested_run()).status and run.status.is_live):
        raise ReeltrainError("It has stopped already.")
    (run.folder.path / STOP).touch()
    return {}


def _holdings(run: Run) -> str:
    networks = run.folder.networks.values()
    counts = {
        "LoRA file": sum(len(each.lora_files()) for each in networks),
        "checkpoint": sum(len(each.steps()) for each in networks),
        "sample": sum(1 for _ in samples_in(run.folder)),
    }
    named = [count_of(number, kind) for kind, number in counts.items() if number]
    return ", ".join(named) + " and " * bool(named)


@routes.post("/run/delete")
def delete_run() -> Reply:
    run = requested_run()
    if run.live:
        raise ReeltrainError("It is running. Stop it first.")
    if run.folder.is_run:
        delete(run.folder.path, f"with {_holdings(run)}all else in that folder")
    else:
        confirm(f"Delete the output of the failed start of {run.name}?", "Delete")
    for job in all_jobs(workspace):
        if (job.kind, job.subject) == ("train", run.name):
            remove_folder(job.folder)
    return {"go": "/runs"}


_SCREENS = {"train": "/run", "prepare": "/dataset", "check": "/dataset", "plan": "/recipe"}


@routes.get("/jobs")
def jobs_screen() -> Response:
    jobs = all_jobs(workspace)
    live, ended = [job for job in jobs if job.is_live][::-1], [job for job in jobs if not job.is_live]
    shown, pager = w.paged(ended, _JOBS_PAGE, "/jobs")
    cards = [*_shell_runs(jobs), *map(_job_card, live)]
    clear = w.action("Clear this list", "/jobs/clear", "danger") if ended else None
    note = "Each is an ordinary command, run in the page's folder. Those that need the device take turns."
    return w.page(
        "Jobs",
        w.heading("Jobs", note=note),
        w.section("live", "Running and queued", cards or w.empty("Nothing is running.")),
        w.section("ended", "Ended", map(_job_card, shown), pager, clear),
    )


def _shell_runs(jobs: list[Job]) -> Iterator[Markup]:
    """Yields a card for each live run that is no job of the page."""
    own = {job.subject for job in jobs if job.kind == "train" and job.is_live and not job.is_waiting}
    for path in workspace.contents().runs:
        with suppress(Outside):  # Runs says why it is not shown
            if (status := read_status(workspace.tree(path))) and status.is_live and workspace.name(path) not in own:
                title = tag("h3", tag("a", f"train {workspace.name(path)}", href=url("/run", path)))
                state = w.pill("Stopping" if status.stopping else "Running")
                stop = w.action("Save and stop", "/run/stop", path=workspace.name(path))
                header = w.row(title, state, tag("small", f"from a shell, {w.ago(status.began)}"), stop)
                yield w.card(None, header, w.phases(status), id=f"shell-{workspace.name(path)}")


def _job_card(job: Job) -> Markup:
    link = url(_SCREENS[job.kind], workspace.root / job.subject) if job.kind in _SCREENS else "/results"
    return w.job_card(job, tag("a", f"{job.kind} {job.subject}", href=link))


def _live_job() -> Job:
    found = (job for job in all_jobs(workspace) if job.id == param("id") and job.is_live)
    return next(found, None) or abort(404, "That job has ended.")


@routes.post("/job/stop")
def stop_job() -> Reply:
    (_live_job().folder / STOP).touch()
    return {}


@routes.post("/job/start")
def start_now() -> Reply:
    job = _live_job()
    question = f"Start {job.kind} {job.subject} beside what is running?"
    confirm(f"{question} They then share the device, and either may run out of memory.", "Start")
    (job.folder / SKIP_QUEUE).touch()
    return {}


@routes.post("/job/kill")
def kill() -> Reply:
    job = _live_job()
    confirm(f"End {job.kind} {job.subject} at once? What it has not saved is lost.", "End it")
    job.kill()
    return {}


@routes.post("/jobs/clear")
def clear_jobs() -> Reply:
    ended = [job for job in all_jobs(workspace) if not job.is_live]
    confirm(f"Delete the output of {count_of(len(ended), 'job')}? Datasets, runs and results stay.", "Delete")
    for job in ended:
        remove_folder(job.folder)
    return {}
