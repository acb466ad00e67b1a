"""Files that are dropped on the page. They come in chunks, and move into their folder once they are whole."""

import os
import re
import shutil
import time
from pathlib import Path

from flask import Blueprint, current_app, request

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.progress import size_text
from reeltrain.recipe.overwriting import DATA_SUFFIXES
from reeltrain.results.report.markup import Content, Markup, tag
from reeltrain.ui.request import Reply, int_param, param, url, workspace
from reeltrain.ui.workspace import Workspace, new_name

routes = Blueprint("uploads", __name__)

CHUNK_BYTES = 8 << 20
"""The most that one request may hold."""
_FILE_NAME = re.compile(
    r'[^./\\:*?"<>|\0-\x1f][^/\\:*?"<>|\0-\x1f]*' if os.name == "nt" else r"[^./\\\0-\x1f][^/\\\0-\x1f]*"
)


def drop_target(folder: Path, dataset: str = "") -> dict[str, str]:
    """Returns the attributes of an element that takes dropped files into `folder`, to be prepared into `dataset`."""
    if not folder.is_relative_to(workspace.root) or folder == workspace.root or folder.is_file():
        return {"data_drop": "", "data_out": dataset}  # they get a new folder
    return {"data_drop": workspace.name(folder), "data_out": dataset}


def chooser(title: str, *content: Content) -> Markup:
    limit = size_text(current_app.config["MAX_UPLOAD"])
    return tag(
        "label",
        tag("b", title),
        tag("span", "Drop videos, photos or a folder anywhere, or click to choose."),
        tag("small", f"A .txt file of the same name is a caption. Up to {limit} each."),
        content,
        tag("input", type="file", multiple=True, aria_label="Files"),
        class_="chooser",
    )


def _folder() -> Path:
    return workspace.path(param("path") or f"footage/{new_name(param('name'), 'footage')}")


@routes.post("/upload/begin")
def begin() -> Reply:
    """Names the folder that files will go into, and the screen from which it is prepared."""
    folder = _folder()
    return {"path": workspace.name(folder), "go": url("/footage", folder, out=param("out")), "chunk": str(CHUNK_BYTES)}


@routes.post("/upload")
def upload() -> Reply:
    """Appends one chunk of a file. Its name may begin with subfolders."""
    name, limit, folder = param("file"), current_app.config["MAX_UPLOAD"], _folder()
    size, offset, piece = int_param("size"), int_param("offset"), request.get_data()
    if not all(_FILE_NAME.fullmatch(part) and len(part.encode()) <= 240 for part in name.split("/")):
        raise ReeltrainError(f"{name!r:.80} cannot be a file's name here. Rename it.")
    if Path(name).suffix.lower() not in DATA_SUFFIXES:
        raise ReeltrainError(f"{name} is not a video, a picture, a caption or a manifest.")
    if max(size, offset + len(piece)) > limit:
        raise ReeltrainError(
            f"{name} is over the limit of {size_text(limit)}. Copy it into {workspace.name(folder)}, or start "
            "`reeltrain ui` with a higher --max-upload."
        )
    if os.path.lexists(target := workspace.path((folder / name).parent) / Path(name).name):
        raise ReeltrainError(f"{name} is there already. Delete that one first, or rename this one.")
    if size - offset > (free := shutil.disk_usage(workspace.root).free):
        raise ReeltrainError(f"{name} has {size_text(size)}, and the disk has {size_text(free)} free. Make room.")
    (partial := _partial()).parent.mkdir(parents=True, exist_ok=True)
    with open(partial, "ab" if offset else "wb") as file:
        if file.tell() != offset or offset + len(piece) > size:
            raise ReeltrainError(f"A piece of {name} was lost on the way. Add it again.")
        file.write(piece)
    if offset + len(piece) == size:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(partial, target)
    return {}


def _partial() -> Path:
    return workspace.internal("uploads", str(int_param("id")))


@routes.post("/upload/cancel")
def cancel() -> Reply:
    _partial().unlink(missing_ok=True)
    return {}


def drop_abandoned_uploads(workspace: Workspace) -> None:
    for partial in workspace.internal("uploads").glob("*"):
        if time.time() - partial.lstat().st_mtime > 3600:
            partial.unlink()
