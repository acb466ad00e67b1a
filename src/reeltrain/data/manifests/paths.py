"""Paths as manifests spell them."""

import os
import re

from reeltrain.data.manifests.limits import MAX_PATH_CHARACTERS
from reeltrain.data.manifests.rows import RowError
from reeltrain.media.source import MEDIA_SUFFIXES, Source

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+://")
_DRIVE = re.compile(r"[a-zA-Z]:/")
# Nearly every path in a large manifest is like this, and needs no repair.
_PLAIN_RELATIVE = re.compile(r"(?:\w[\w.-]{0,200}+/){0,16}+\w[\w.-]{0,200}+")
_INSIDE_TAR = re.compile(r"\.t(?:ar(?:\.gz|\.bz2|\.xz)?|gz)(?=[/\\])", re.IGNORECASE)


def suffix_of(name: str) -> str:
    """The lower-case ending of a file name, with its dot; empty if it has none."""
    dot = name.rfind(".")
    return name[dot:].lower() if dot >= 0 else ""


def names_media(text: str) -> bool:
    return suffix_of(text.strip().strip("\"'")) in MEDIA_SUFFIXES


class Locator:
    """Makes a manifest's paths absolute without touching the files that they name."""

    def __init__(self, base: str) -> None:
        self._prefix = os.path.join(base, "")
        self._is_folder: dict[str, bool] = {}

    def path(self, written: str) -> str:
        if _PLAIN_RELATIVE.fullmatch(written):
            return self._prefix + written.replace("/", os.sep)
        text = written.strip().replace("\\", "/")
        if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
            text = text[1:-1]
        if len(text) > MAX_PATH_CHARACTERS:
            raise RowError(f"the path is longer than the limit of {MAX_PATH_CHARACTERS} characters. Check the columns")
        if "\0" in text or "\n" in text:
            raise RowError(f"the path {text[:80]!r} holds a control character. Correct the path")
        if ":" in text:
            if _URL.match(text):
                raise RowError(f"{text} is a URL. Download the file and give its path")
            if _DRIVE.match(text):
                if os.name != "nt":
                    raise RowError(
                        f"{written} is on a Windows drive. Write it relative to the manifest, or to data.root"
                    )
                return os.path.normpath(text)
        if text.startswith("~/"):
            return os.path.normpath(os.path.expanduser(text))
        return os.path.abspath(text) if text.startswith("/") else os.path.normpath(self._prefix + text)

    def source(self, written: str) -> Source:
        path = self.path(written)
        if ".t" not in path and ".T" not in path:
            return Source(path)
        for match in _INSIDE_TAR.finditer(path):
            archive = path[: match.end()]
            # An unpacked archive often keeps its name.
            if archive not in self._is_folder:
                self._is_folder[archive] = os.path.isdir(archive)
            if not self._is_folder[archive]:
                return Source(archive, path[match.end() + 1 :].replace("\\", "/"))
        return Source(path)
