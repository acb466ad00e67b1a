"""Reading the fields of an HTTP request, and asking the user before anything is lost."""

import os
from pathlib import Path
from urllib.parse import urlencode

from flask import current_app, request

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import remove_folder
from reeltrain.ui.jobs import all_jobs
from reeltrain.ui.workspace import Workspace

Reply = dict[str, str]
"""For the script: an address to `go` to, a part to `show`, a `note`, or the new `base` of the text that was saved."""


class Question(Exception):
    """The page asks it, and on a yes repeats the request with `confirmed`."""


def here() -> Workspace:
    return current_app.config["WORKSPACE"]


def given(name: str) -> str:
    """From the form that was posted, else from the address."""
    return request.form.get(name, request.args.get(name, "")).replace("\r\n", "\n")


def given_number(name: str, default: int = 0) -> int:
    if not (text := given(name).strip()):
        return default
    if not (text.isascii() and text.isdecimal() and len(text) < 16):
        raise ReeltrainError(f"{name} cannot be {text!r:.40}. Give a whole number.")
    return int(text)


def flags(*names: str) -> list[str]:
    """The fields of these names that are filled in, as a command's options."""
    return [word for name in names if (value := given(name).strip()) for word in (f"--{name}", value)]


def confirm(question: str) -> None:
    if given("confirmed") != "yes":
        raise Question(question)


def address(route: str, path: Path | None = None, **query: object) -> str:
    query = ({"path": here().name(path)} if path else {}) | {key: value for key, value in query.items() if value}
    return f"{route}?{urlencode(query, safe='/', errors='replace')}".rstrip("?")


def delete(path: Path, what: str) -> None:
    """After asking, and never from under a job."""
    workspace = here()
    if path == workspace.root:
        raise ReeltrainError(f"{path} is the page's own folder. Delete it from a shell.")
    for job in (job for job in all_jobs(workspace) if job.status.is_live):
        for named in (Path(os.path.normpath(workspace.root / name)) for name in job.paths):
            if named.is_relative_to(path) or path.is_relative_to(named):
                raise ReeltrainError(f"`{job.kind}` is at work on {workspace.name(named)}. Stop it first.")
    confirm(f"Delete {workspace.name(path)}, {what}? This cannot be undone.")
    remove_folder(path) if path.is_dir() else path.unlink()
