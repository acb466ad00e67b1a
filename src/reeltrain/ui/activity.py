"""The Jobs screen: the queue, and every command that the page has run."""

from flask import Blueprint, Response, abort

from reeltrain.core.files import remove_folder
from reeltrain.core.progress import count_of
from reeltrain.core.status import STOP
from reeltrain.results.report.markup import Markup, tag
from reeltrain.ui.asking import Reply, address, confirm, given, given_number, here
from reeltrain.ui.jobs import SKIP_QUEUE, Job, all_jobs
from reeltrain.ui.widgets import action, empty, heading, job_card, page, pager, part

routes = Blueprint("jobs", __name__)

_PAGE = 20
_SCREENS = {"train": "/run", "prepare": "/dataset", "check": "/dataset", "plan": "/recipe"}


@routes.get("/jobs")
def jobs_screen() -> Response:
    jobs, number = all_jobs(here()), given_number("page", 1)
    live, ended = [job for job in jobs if job.status.is_live][::-1], [job for job in jobs if not job.status.is_live]
    note = "Each is an ordinary command, run in the page's folder. Those that need the device take turns."
    return page(
        "Jobs",
        "Jobs",
        heading("Jobs", note=note),
        part("live", "Running and queued", map(_card, live) if live else empty("Nothing is running.")),
        part(
            "ended",
            "Ended",
            map(_card, ended[(number - 1) * _PAGE : number * _PAGE]),
            pager(len(ended), _PAGE, number, "/jobs"),
            action("Clear this list", "/jobs/clear", "danger") if ended else None,
        ),
    )


def _card(job: Job) -> Markup:
    link = address(_SCREENS[job.kind], here().root / job.subject) if job.kind in _SCREENS else "/results"
    return job_card(job, tag("a", f"{job.kind} {job.subject}", href=link))


def _live_job() -> Job:
    found = (job for job in all_jobs(here()) if job.id == given("id") and job.status.is_live)
    return next(found, None) or abort(404, "That job has ended.")


@routes.post("/job/stop")
def stop() -> Reply:
    (_live_job().folder / STOP).touch()
    return {}


@routes.post("/job/start")
def start_now() -> Reply:
    job = _live_job()
    confirm("Start it beside what is running? They then share the device, and either may run out of memory.")
    (job.folder / SKIP_QUEUE).touch()
    return {}


@routes.post("/job/kill")
def kill() -> Reply:
    job = _live_job()
    confirm("End it at once? What it has not saved is lost.")
    job.kill()
    return {}


@routes.post("/jobs/clear")
def clear() -> Reply:
    ended = [job for job in all_jobs(here()) if not job.status.is_live]
    confirm(f"Delete the output of {count_of(len(ended), 'job')}? Datasets, runs and results stay.")
    for job in ended:
        remove_folder(job.folder)
    return {}
