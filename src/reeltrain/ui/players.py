"""Samples on a screen: single ones, groups that play in step, and grids. screens.js plays them."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from reeltrain.results.report.markup import Content, Markup, tag
from reeltrain.ui.request import url, workspace


def media(file: Path) -> Markup:
    """A video loads only once it is in sight, since browsers can decode only so many."""
    if file.suffix != ".mp4":
        return tag("img", src=url("/file", file), alt=file.name, loading="lazy", class_="sample")
    return tag(
        "video", src=url("/file", file), muted=True, loop=True, playsinline=True, preload="none", class_="sample"
    )


def cell(file: Path, caption: Content = None) -> Markup:
    return tag("figure", media(file), caption and tag("figcaption", caption), id=f"file-{workspace.name(file)}")


def gap(words: str) -> Markup:
    return tag("div", words, class_="gap")


def together(
    *content: Content, beside: Content = None, below: Content = None, sounds: bool = False, **attributes: object
) -> Markup:
    """Returns a card whose videos show the same moment, with one button and one scrubber for all.

    With `sounds`, a click has another use, and a button lets the video under the pointer be heard.
    """
    toggle = tag("button", tag("span", "Play"), tag("span", "Pause"), type="button", class_="toggle")
    scrubber = tag("input", type="range", min=0, max=1000, value=0, aria_label="Time")
    sound = tag("label", tag("input", type="checkbox"), "Sound under the pointer", class_="tick") if sounds else None
    controls = tag("div", toggle, scrubber, sound, class_="deck")
    bar = tag("div", controls, beside, class_="row")
    return tag("div", content, bar, below, class_="card stack together", **attributes)


def grid(columns: Sequence[Content], rows: Iterable[tuple[object, Content, Sequence[Content]]]) -> Markup:
    """Each row is a key that stays the same, a heading and the cells."""
    head = tag("tr", tag("td"), (tag("th", tag("div", name, class_="clamped"), scope="col") for name in columns))
    body = (
        tag("tr", tag("th", heading, scope="row"), (tag("td", each) for each in cells), id=f"row-{key}")
        for key, heading, cells in rows
    )
    table = tag(
        "table", tag("thead", head) if any(columns) else None, tag("tbody", body), style=f"--columns:{len(columns)}"
    )
    return tag("div", table, class_="matrix", tabindex=0)
