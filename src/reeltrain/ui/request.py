"""Reading the fields of an HTTP request, and asking the user before anything is lost."""

import os
from pathlib import Path
from typing import cast
from urllib.parse import urlencode

from flask import current_app, request
from werkzeug.local import LocalProxy

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import remove_folder
from reeltrain.ui.jobs import all_jobs
from reeltrain.ui.workspace import Workspace

Reply = dict[str, str]
"""A POST's answer to ui.js: a URL to `go` to, a section to `show`, a `note`, or the saved text's new `base`."""

workspace = cast(Workspace, LocalProxy(lambda: current_app.config["WORKSPACE"]))


class Question(Exception):
    """Makes the page ask the user, and on a yes repeat the request with `confirmed`."""


def param(name: str) -> str:
    return request.form.get(name, request.args.get(name, "")).replace("\r\n", "\n")


def int_param(name: str, default: int = 0) -> int:
    if not (text := param(name).strip()):
        return default
    if not (text.isascii() and text.isdecimal() and len(text) < 16):
        raise ReeltrainError(f"{name} cannot be {text!r:.40}. Give a whole number.")
    return int(text)


def flags(*names: str) -> list[str]:
    """Returns the filled-in fields of these names as command-line options."""
    return [word for name in names if (value := param(name).strip()) for word in (f"--{name}", value)]


def confirm(question: str) -> None:
    if param("confirmed") != "yes":
        raise Question(question)


def url(route: str, path: Path | None = None, **query: object) -> str:
    query = ({"path": workspace.name(path)} if path else {}) | {key: value for key, value in query.items() if value}
    return f"{route}?{urlencode(query, safe='/', errors='replace')}".rstrip("?")


def delete(path: Path, what: str) -> None:
    if path == workspace.root:
        raise ReeltrainError(f"{path} is the page's own folder. Delete it from a shell.")
    for job in (job for job in all_jobs(workspace) if job.is_live):
        for named in (Path(os.path.normpath(workspace.root / name)) for name in job.paths):
            if named.is_relative_to(path) or path.is_relative_to(named):
                raise ReeltrainError(f"`{job.kind}` is at work on {workspace.name(named)}. Stop it first.")
    confirm(f"Delete {workspace.name(path)}, {what}? This cannot be undone.")
    remove_folder(path) if path.is_dir() else path.unlink()
