"""Reading the fields of an HTTP request, and asking the user before anything is lost."""

from pathlib import Path
from typing import cast
from urllib.parse import urlencode

from flask import current_app, request
from werkzeug.local import LocalProxy

from reeltrain.core.errors import ReeltrainError
from reeltrain.ui.workspace import Workspace

Reply = dict[str, str]
"""A POST's answer to ui.js: a URL to `go` to, a section to `show`, a `note`, or the saved text's new `base`."""

workspace = cast(Workspace, LocalProxy(lambda: current_app.config["WORKSPACE"]))


class Question(Exception):
    """Makes the page ask the user, and on a yes repeat the request with `confirmed`."""

    def __init__(self, question: str, yes: str) -> None:
        super().__init__(question)
        self.yes = yes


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


def confirm(question: str, yes: str = "Go on") -> None:
    """The dialog's title is the text up to the first line break or "? ". `yes` labels its button."""
    if param("confirmed") != "yes":
        raise Question(question, yes)


def url(route: str, path: Path | None = None, **query: object) -> str:
    query = ({"path": workspace.name(path)} if path else {}) | {key: value for key, value in query.items() if value}
    return f"{route}?{urlencode(query, safe='/', errors='replace')}".rstrip("?")
