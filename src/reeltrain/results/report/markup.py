"""Building HTML, in which every string is escaped unless it is `Markup`, and writing self-contained pages."""

import base64
import hashlib
import json
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import TypeAlias

from reeltrain.core.files import atomic_file

_VOID = {"img", "input", "meta", "source"}


class Markup(str):
    __slots__ = ()


Content: TypeAlias = "str | Iterable[Content] | None"


def join(content: Content) -> Markup:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else Markup(escape(content, quote=False))
    return Markup("".join(map(join, content or ())))


def tag(name: str, /, *content: Content, **attributes: object) -> Markup:
    """Returns an element. `class_` gives `class`, `data_x` gives `data-x`, and None or False gives no attribute."""
    written = "".join(
        f" {key.rstrip('_').replace('_', '-')}" + ("" if value is True else f'="{_quoted(value)}"')
        for key, value in attributes.items()
        if value is not None and value is not False
    )
    return Markup(f"<{name}{written}>" + ("" if name in _VOID else f"{join(content)}</{name}>"))


def _quoted(value: object) -> str:
    return value if isinstance(value, Markup) else escape(str(value))


def table(headings: Sequence[Content], rows: Iterable[Sequence[Content]]) -> Markup:
    head = tag("thead", tag("tr", (tag("th", heading) for heading in headings)))
    body = tag("tbody", (tag("tr", (tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", head, body), class_="scroll", tabindex=0)


def json_block(value: object) -> Markup:
    """Embeds JSON for the page's script, with `<` escaped so that nothing can close the element."""
    text = json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
    return tag("script", Markup(text), type="application/json")


def data_url(kind: str, content: bytes) -> Markup:
    return Markup(f"data:{kind};base64,{base64.b64encode(content).decode()}")


def section(title: str, parts: list[Markup | None], layout: str | None = None) -> Markup | None:
    return tag("section", tag("h2", title), tag("div", parts, class_=layout)) if any(parts) else None


def document(title: str, head: Content, body: Markup) -> bytes:
    viewport = tag("meta", name="viewport", content="width=device-width, initial-scale=1")
    head = tag("head", tag("meta", charset="utf-8"), viewport, tag("title", f"{title} \u00b7 reeltrain"), head)
    page = "<!doctype html>\n" + tag("html", head, body, lang="en")
    return page.encode(errors="backslashreplace")  # a file name need not be valid Unicode


def write_page(file: Path, title: str, *content: Content, footer: str = "Trained with reeltrain") -> None:
    style, script = ((files(__package__) / name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # The browser then refuses any other script or host.
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "img-src 'self' file: data:; media-src 'self' file: data:"
    )
    head = tag("meta", http_equiv="Content-Security-Policy", content=policy), tag("style", Markup(style))
    body = tag("body", tag("main", content), tag("footer", footer), tag("script", Markup(script)))
    with atomic_file(file, durable=False) as partial:
        partial.write_bytes(document(title, head, body))
