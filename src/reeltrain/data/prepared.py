"""What training reads from a dataset that `prepare` made, besides its manifest."""

import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.core.files import read_json, require_version
from reeltrain.data.manifests.rows import PREPARED_STATE, Locator, RowError
from reeltrain.data.remote import is_pattern, read_small

STATE = PREPARED_STATE
"""The folder beside the manifest, with its settings, its history, analyses and captions."""
VERSION = 2


@dataclass(frozen=True)
class Prepared:
    trigger: str = ""
    files: dict[str, str] = field(default_factory=dict)
    """The content hash of each file of the footage, by its absolute path."""
    copies: list[tuple[str, str]] = field(default_factory=list)
    """The content hashes of pairs of files that share a shot."""


def state_file(dataset: Path) -> Path:
    return dataset / STATE / "state.json"


@contextmanager
def reading_state(dataset: Path) -> Iterator[dict[str, Any]]:
    """Yields the contents of `state.json`, and turns any error in reading them into one that names the file."""
    file = state_file(dataset)
    stored = read_json(file) if file.exists() else {"version": VERSION}
    require_version(file, stored.get("version"), VERSION)
    try:
        yield stored
    except (AttributeError, LookupError, TypeError, ValueError, RowError) as error:
        raise ReeltrainError(f"{file} is damaged: {first_line(error)}. Correct it, or restore it.") from error


def read_prepared(path: Path | str | None) -> Prepared:
    """Reads the dataset at `path`, its folder or a manifest in it. Other data gives the empty default."""
    if isinstance(path, str):
        return _behind_url(path)
    if path is None or not path.exists():
        return Prepared()
    dataset = path.absolute() if path.is_dir() else path.absolute().parent
    with reading_state(dataset) as stored:
        locator, trigger = Locator(str(dataset)), stored.get("settings", {}).get("trigger", "")
        files = {str(locator.source(name)): facts[-1] for name, facts in stored.get("digests", {}).items()}
        copies = [(first, second) for first, second in stored.get("copies", ())]
        return Prepared(trigger.strip(), files, copies + _copies_of_version_1(stored.get("proposals", {})))


def _behind_url(url: str) -> Prepared:
    folder = os.path.dirname(url) if url.endswith(".csv") else url
    if (
        is_pattern(url)
        or url.endswith((".tar", ".parquet"))
        or not (data := read_small(f"{folder}/{STATE}/state.json"))
    ):
        return Prepared()
    with tempfile.TemporaryDirectory() as copy:
        (file := state_file(Path(copy))).parent.mkdir()
        file.write_bytes(data)
        try:
            return replace(read_prepared(Path(copy)), files={})
        except ReeltrainError as error:
            raise ReeltrainError(str(error).replace(copy, folder)) from None


def _copies_of_version_1(proposals: dict[str, Any]) -> list[tuple[str, str]]:
    """Version 1 has them only in the reasons of its proposed rows."""
    by_name: dict[str, list[str]] = defaultdict(list)
    for path, (digest, _) in proposals.items():
        by_name[path.rpartition("/")[2]] += [digest] * bool(digest)
    return [
        (digest, other)
        for digest, rows in proposals.values()
        for row in rows
        if digest and (match := re.fullmatch(r"duplicate of (.*?)(?: from frame \d+)?", row[3]))
        for other in by_name[match[1]]
    ]


def group_copies(copies: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Maps each file that shares shots with others, directly or not, to the lowest hash of its group."""
    groups: dict[str, set[str]] = {}
    for pair in copies:
        small, large = sorted((groups.setdefault(digest, {digest}) for digest in pair), key=len)
        if small is not large:
            large |= small
            groups |= dict.fromkeys(small, large)
    lowest = {key: min(group) for key, group in {id(group): group for group in groups.values()}.items()}
    return {digest: lowest[id(group)] for digest, group in groups.items()}


def with_other_trigger(caption: str, old: str, new: str) -> str:
    """Replaces the trigger word `old` with `new`. With no new one, it is only taken from the front."""
    if not old or old == new:
        return caption
    rest = "" if caption == old else caption.removeprefix(f"{old}, ")
    if not new:
        return rest
    either = "|".join(map(re.escape, sorted((old, new), key=len, reverse=True)))  # one may hold the other
    replaced, count = re.subn(rf"(?<!\w)(?:{either})(?!\w)", lambda _: new, rest)
    return replaced if count or rest == caption else f"{new}, {rest}".removesuffix(", ")
