"""`shots.html`: every row of the manifest, kept or left out, with its pictures, its crop and its caption."""

import os
from bisect import bisect_left
from collections import Counter
from itertools import groupby
from pathlib import Path
from urllib.parse import quote

from reeltrain.core.progress import count_of
from reeltrain.data.media.source import Source
from reeltrain.prepare.analysis import Analysis
from reeltrain.prepare.manifest import MANIFEST, Row
from reeltrain.results.report.markup import Content, Markup, tag, write_page

PAGE = "shots.html"
_ROWS_A_PAGE = 1000

Located = tuple[Row, Source, Analysis | None]


def reasons(rows: list[Row]) -> str:
    """Summarises why rows are left out, with counts."""
    kinds = (row.left_out.partition(":")[0].partition(" of ")[0][:30] for row in rows if row.left_out)
    return ", ".join(f"{count:,} {kind}" for kind, count in Counter(kinds).most_common())


def write_pages(dataset: Path, located: list[Located]) -> None:
    rows = [row for row, *_ in located]
    kept = [row for row in rows if not row.left_out]
    seconds = sum(
        (row.end(found.info) - row.start_frame) / found.fps
        for row, _, found in located
        if found and not row.left_out and found.info.frames > 1
    )
    tiles = [
        _tile("Kept", f"{len(kept):,}", f"{seconds:,.0f} seconds of video"),
        _tile("Left out", f"{len(rows) - len(kept):,}", reasons(rows)),
        _tile("Captioned", f"{sum(bool(row.caption) for row in kept):,}", "of those kept"),
        _tile("Cropped", f"{sum(bool(row.crop) for row in kept):,}", "to the outlined part"),
    ]
    starts = range(0, max(len(rows), 1), _ROWS_A_PAGE)
    names = [PAGE, *(f"shots-{number}.html" for number in range(2, len(starts) + 1))]
    links = [tag("a", str(number), href=name) for number, name in enumerate(names, start=1)] * (len(names) > 1)
    hint = f"To restore a shot, empty its left_out cell in {MANIFEST}. To leave one out, write a reason there."
    choices = [
        tag("label", tag("input", type="radio", name="show", id=f"show-{key}", checked=key == "all"), title)
        for key, title in (("all", "All"), ("kept", "Kept"), ("out", "Left out"))
    ]
    for name, start in zip(names, starts, strict=True):
        files = groupby(located[start : start + _ROWS_A_PAGE], key=lambda each: each[0].path)
        write_page(
            dataset / name,
            dataset.name,
            tag("header", tag("h1", dataset.name), tag("p", hint)),
            tag("dl", tiles, class_="tiles"),
            tag("nav", choices, links, class_="choices"),
            [_file(dataset, path, list(own)) for path, own in files],
            footer="Prepared with reeltrain",
        )
    number = len(names) + 1
    while (stale := dataset / f"shots-{number}.html").exists():
        stale.unlink()
        number += 1


def _tile(title: str, value: str, detail: str) -> Markup:
    return tag("div", tag("dt", title), tag("dd", value, tag("small", detail)), class_="card")


def _file(dataset: Path, path: str, own: list[Located]) -> Content:
    """Renders a file's rows. A single row gets no heading, so that photos lie side by side."""
    cards = [_card(dataset, *each) for each in own]
    heading = tag("h2", path.rpartition("/")[2], " ", tag("small", count_of(len(cards), "shot")))
    return cards if len(cards) == 1 else tag("section", heading, cards, class_="file")


def _card(dataset: Path, row: Row, source: Source, analysis: Analysis | None) -> Markup:
    title = row.path.rpartition("/")[2]
    link = Path(row.path).as_uri() if os.path.isabs(row.path) else quote(row.path)
    facts = []
    if analysis and analysis.info.frames > 1:
        end = row.end(analysis.info)
        start = min(row.start_frame, end - 1)
        first, last = (float(analysis.frames(frame, frame + 1)["time"][0]) for frame in (start, end - 1))
        title, link = f"{title} at {int(first // 60)}:{first % 60:04.1f}", f"{link}#t={first:.3f},{last:.3f}"
        facts += [f"frames {row.start_frame} to {end}", f"{last - first + 1 / analysis.fps:.1f} s"]
    if size := row.crop or (analysis and analysis.info):
        facts.append(f"{size.width} \u00d7 {size.height}")
    facts += [f"{name} {row.others[name]}" for name in ("motion", "brightness", "blur") if name in row.others]
    href = link if link.startswith("file:") else f"./{link}"
    return tag(
        "article",
        tag("div", _pictures(dataset, row, analysis), class_="frames") if analysis else None,
        tag("h3", tag("a", title, href=href) if source.member is None else title),
        tag("p", " \u00b7 ".join(facts)),
        tag("p", f"Left out: {row.left_out}", class_="reason") if row.left_out else None,
        tag("blockquote", row.caption, " ", tag("small", row.caption_by)) if row.caption else None,
        tag("p", "No caption", class_="reason") if not (row.caption or row.left_out) else None,
        class_="card shot " + ("out" if row.left_out else "kept"),
    )


def _pictures(dataset: Path, row: Row, analysis: Analysis) -> list[Markup]:
    info, frames = analysis.info, analysis.pictures
    first, end = bisect_left(frames, row.start_frame), bisect_left(frames, row.end_frame or info.frames)
    # A short rest of a shot may have no picture of its own.
    shown = frames[max(first - 1, 0) : first]
    if first < end:
        shown = list(dict.fromkeys(frames[place] for place in (first, (first + end) // 2, end - 1)))
    outline = None
    if crop := row.crop:
        shares = crop.left / info.width, crop.top / info.height, crop.width / info.width, crop.height / info.height
        outline = tag("i", style="left:{:.2%};top:{:.2%};width:{:.2%};height:{:.2%}".format(*shares))
    folder = analysis.folder.relative_to(dataset).as_posix()
    images = (
        tag("img", src=f"{folder}/{at}.jpg", alt=f"Frame {at}", loading="lazy", width=info.width, height=info.height)
        for at in shown
    )
    return [tag("span", image, outline, style=f"max-width:{110 * info.width // info.height}px") for image in images]
