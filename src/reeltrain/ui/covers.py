"""A few pictures and a few words for whatever a recipe can train on."""

from pathlib import Path

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.progress import count_of
from reeltrain.data.prepared import STATE
from reeltrain.prepare.manifest import MANIFEST
from reeltrain.results.report.markup import Markup, tag
from reeltrain.ui import previews
from reeltrain.ui.footage import first_media, outline
from reeltrain.ui.pairs import PairSet
from reeltrain.ui.request import url, workspace
from reeltrain.ui.workspace import PAIRS_MARK, listing

_PAIRS_SHOWN = 3


def data_cover(path: Path) -> tuple[Markup, str]:
    try:
        links, note = _pictures(workspace.path(path, reading=True))
    except ReeltrainError as error:
        links, note = [], str(error)
    except FileNotFoundError:
        links, note = [], "No clips yet"
    return tag("div", (tag("img", src=link, alt="", loading="lazy") for link in links), class_="mosaic"), note


def _pictures(path: Path) -> tuple[list[str], str]:
    if (path / STATE).is_dir():
        summary, rows = outline(workspace.path(path / MANIFEST))
        return [previews.link("/clip", path, row) for row in rows], summary
    if path.is_dir():
        files, note = first_media(path), count_of(listing(path).media, "file")
    elif (path.parent / PAIRS_MARK).exists():
        pairs = PairSet(path.parent).rows
        files, note = [path.parent / row["path"] for row in pairs[:_PAIRS_SHOWN]], count_of(len(pairs), "pair")
    else:
        files, note = [], ""
    return [url("/footage/picture", file) for file in files], note
