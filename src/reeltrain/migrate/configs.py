"""Configs with sections and lists, in TOML, YAML or JSON, as a trainer's settings."""

import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.migrate.flags import Draft, Flag, FlagStatus, ForeignScript, Nested
from reeltrain.migrate.refusals import other_training
from reeltrain.migrate.settings import TRUTHS, Settings, from_keys, number, read_small_text
from reeltrain.recipe.parsing import parse_yaml_file
from reeltrain.recipe.trees import Tree

_MAX_DEPTH = 16
_MAX_ROWS = 1000
_STARTS_AS_TOML = re.compile(r"([ \t]*(#.*)?\n)*[ \t]*(\[\[?[\w.]+\]\]?[ \t]*(#|\n)|\w+[ \t]+=[ \t])")


def is_toml(file: Path, text: str) -> bool:
    return file.suffix.lower() == ".toml" or bool(_STARTS_AS_TOML.match(text))


def read_tree(file: Path) -> Any:
    """Every scalar is text, whatever the format."""
    text = read_small_text(file)
    kind = "JSON" if file.suffix.lower() == ".json" else "TOML" if is_toml(file, text) else None
    if kind is None:
        return parse_yaml_file(file)
    try:
        return _as_text(json.loads(text) if kind == "JSON" else tomllib.loads(text), 0)
    except (ValueError, RecursionError) as error:
        raise ReeltrainError(
            f"{file} is not valid {kind}: {first_line(error)}. Correct it, and write paths with /."
        ) from None


def _as_text(value: Any, depth: int) -> Any:
    if depth > _MAX_DEPTH:
        raise ValueError(f"it is nested over {_MAX_DEPTH} deep")
    if isinstance(value, dict):
        return {key: _as_text(entry, depth + 1) for key, entry in value.items()}
    if isinstance(value, list):
        return [_as_text(entry, depth + 1) for entry in value]
    return value if value is None or isinstance(value, str) else str(value).lower()


def from_tree(tree: Tree, trainer: ForeignScript, where: str, notes: list[str]) -> Settings:
    """Keys have their sections' names in front. Web pages write out every key, so one that is off gets no note."""
    values, nested = {}, {}
    for key, value in _dotted(tree, trainer, ""):
        flag = trainer.by_word.get(key)
        if value in (None, "") or (not (flag and flag.status is FlagStatus.MAPPED) and _is_off(value, flag)):
            continue
        if flag and flag.kind is Nested and flag.status is FlagStatus.MAPPED:
            nested[key] = value
        else:
            values[key] = value
    if reason := other_training("", values.keys() - trainer.by_word.keys(), {}):
        raise ReeltrainError(f"{where}: {reason}")
    return from_keys(values, trainer, where, notes) | nested


def _dotted(tree: Tree, trainer: ForeignScript, prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict) and prefix + key not in trainer.by_word:
            yield from _dotted(value, trainer, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _is_off(value: Any, flag: Flag | None) -> bool:
    if not isinstance(value, str):
        return not value
    plain = TRUTHS.get(value.lower(), number(value, whole=False))
    return (flag.default if flag and flag.default is not None else 0) in (plain, value)


def sections_in(value: Any, name: str) -> list[Tree]:
    if not (isinstance(value, list) and value and all(isinstance(entry, dict) for entry in value)):
        raise ReeltrainError(f"{name} should be a list with one or more sections of keys. Correct it.")
    if len(value) > _MAX_ROWS:
        raise ReeltrainError(f"{name} has {len(value):,} entries, and at most {_MAX_ROWS:,} are read. Join some.")
    return value


def completed(draft: Draft, table: ForeignScript, tree: Tree, where: str, found: Mapping[str, Any] = {}) -> Draft:
    """One of several sections that have a table of their own, such as datasets. `found` is for its rules."""
    part = Draft(table, from_tree(tree, table, where, draft.notes), draft.job, draft.origin, draft.notes)
    part.found |= found
    try:
        part.complete()
    except ReeltrainError as error:
        raise ReeltrainError(f"{where}: {error}") from None
    return part


def counts_in(value: Any, name: str, *lengths: int) -> list[int]:
    """Whole numbers above 0, from one or a list. `lengths` are how many there may be, if not any."""
    listed = value if isinstance(value, list) else [value]
    counts = [int(number(str(text), whole=True) or 0) for text in listed]
    if min(counts, default=0) < 1 or len(counts) > _MAX_ROWS or (lengths and len(counts) not in lengths):
        wanted = " or ".join(map(str, lengths)) or "one or more"
        raise ReeltrainError(
            f"{name} cannot be {str(value).replace(chr(39), ''):.60}. Give {wanted} whole numbers above 0."
        )
    return counts
