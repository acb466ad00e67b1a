"""Building HTML in which every string is text, unless it is marked as markup."""

import base64
import json
from collections.abc import Iterable, Sequence
from html import escape
from typing import TypeAlias

_VOID = {"img", "input", "meta", "source"}


class Markup(str):
    __slots__ = ()


Content: TypeAlias = "str | Iterable[Content] | None"


def join(content: Content) -> Markup:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else Markup(escape(content, quote=False))
    return Markup("".join(map(join, content or ())))


def tag(name: str, /, *content: Content, **attributes: object) -> Markup:
    """`class_` is `class`, and `data_step` is `data-step`. An attribute that is None or False is left out."""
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
    """For the page's script to read. With no `<`, nothing in it can end the element."""
    text = json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
    return tag("script", Markup(text), type="application/json")


def data_url(kind: str, content: bytes) -> Markup:
    return Markup(f"data:{kind};base64,{base64.b64encode(content).decode()}")
