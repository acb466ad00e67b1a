"""The columns that conditionings read: reference images, face detections and shots."""

from collections.abc import Mapping
from typing import Any

from reeltrain.data.manifests.cells import as_frame, as_structure
from reeltrain.data.manifests.paths import Locator
from reeltrain.data.manifests.rows import RowError

EXTRA_ROLES = ("references", "facedetect_v1", "facedetect_v1_frame_index", "shots")


def read_extras(cells: Mapping[str, Any], locator: Locator) -> dict[str, Any] | None:
    """`cells` holds a row's filled cells by role."""
    extras: dict[str, Any] = {}
    for role in EXTRA_ROLES:
        if role not in cells:
            continue
        value: Any
        if role == "references":
            value = _references(cells[role], locator)
        elif role == "shots":
            value = _shots(as_structure(cells[role], role), locator)
        elif role == "facedetect_v1_frame_index":
            value = _frame_numbers(as_structure(cells[role], role), role)
        else:
            value = as_structure(cells[role], role)
        if value:
            extras[role] = value
    return extras or None


def paths_in(extras: Mapping[str, Any]) -> list[str]:
    views = [view for identity in extras.get("references", ()) for view in identity]
    return views + [shot["path"] for shot in extras.get("shots", ()) if shot.get("path")]


def _references(value: Any, locator: Locator) -> list[list[str]]:
    """Nested as [identity][view]. A flat list is several views of one identity."""
    if isinstance(value, str):
        text = value.strip()
        value = as_structure(text, "references") if text.startswith("[") and text.endswith("]") else [text]
    if isinstance(value, list):
        nested = any(isinstance(item, list) for item in value)
        identities = [item if isinstance(item, list) else [item] for item in value] if nested else [value]
        if all(isinstance(view, str) and view.strip() for views in identities for view in views):
            return [[locator.path(view) for view in views] for views in identities if views]
    raise RowError("the references are not paths. Give a path, a list of paths, or such a list for each identity")


def _frame_numbers(value: Any, role: str) -> list[int | None]:
    if not isinstance(value, list) or None in (numbers := [as_frame(item, role) for item in value]):
        raise RowError(f"{role} is not a list of frame numbers. Write it as [0, 30]")
    return numbers


def _shots(value: Any, locator: Locator) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(shot, dict) for shot in value):
        raise RowError('shots is not a list of objects. Write it as [{"path": ..., "caption": ...}, ...]')
    for shot in value:
        if shot.get("path") is not None:
            if not isinstance(shot["path"], str) or not shot["path"].strip():
                raise RowError("a shot's path is not a file name. Write it as a string")
            shot["path"] = locator.path(shot["path"])
    return value
