"""Class labels that file and folder names carry."""

import os
import re

from reeltrain.data.records import Record

_UCF_NAME = re.compile(r"[/\\]v_([^_/\\]+)_g\d+_c\d+")
_NOT_A_CLASS = re.compile(r"train(ing)?|val(id|idation)?|test(ing)?|videos?|images?|clips?|stills?", re.IGNORECASE)


def ucf_label(path: str) -> str | None:
    """The class in a UCF-101 name, such as v_Archery_g01_c01. Other names have underscores for other reasons."""
    match = _UCF_NAME.search(path)
    return match[1] if match else None


def folder_label(record: Record, top: str) -> str | None:
    """The name of the folder that a clip lies in, unless that is the dataset's own."""
    if record.source.member is not None:
        return os.path.basename(os.path.dirname(record.source.member)) or None
    folder = os.path.dirname(record.source.path)
    return os.path.basename(folder) if len(folder) > len(top) else None


def look_like_classes(labels: set[str | None]) -> bool:
    return sum(label is not None and not _NOT_A_CLASS.fullmatch(label) for label in labels) > 1
