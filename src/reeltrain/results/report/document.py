"""A page that needs no server, with the style and the script that all pages share."""

import base64
import hashlib
from importlib.resources import files
from pathlib import Path

from reeltrain.core.files import atomic_file
from reeltrain.results.report.markup import Content, Markup, tag


def section(title: str, parts: list[Markup | None], layout: str | None = None) -> Markup | None:
    return tag("section", tag("h2", title), tag("div", parts, class_=layout)) if any(parts) else None


def write_page(file: Path, title: str, *content: Content, footer: str = "Trained with reeltrain") -> None:
    style, script = ((files(__package__) / name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # The browser itself then refuses any other script, and any other host.
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "img-src 'self' file: data:; media-src 'self' file: data:"
    )
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{title} \u00b7 reeltrain"),
        tag("style", Markup(style)),
    )
    body = tag("body", tag("main", content), tag("footer", footer), tag("script", Markup(script)))
    page = "<!doctype html>\n" + tag("html", head, body, lang="en")
    with atomic_file(file, durable=False) as partial:
        partial.write_bytes(page.encode(errors="backslashreplace"))  # a file name need not be valid Unicode
