"""Parses a trainer's settings from its command line, or from a TOML, YAML or JSON config."""

import json
import math
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.core.nearest import suggest_setting
from reeltrain.core.textfile import read_text
from reeltrain.migrate.flags import Draft, Flag, FlagStatus, ForeignScript, Nested, Switch
from reeltrain.migrate.refusals import other_training
from reeltrain.migrate.shell.words import Word
from reeltrain.recipe.parsing import parse_yaml_file
from reeltrain.recipe.trees import Tree

Settings = dict[str, Any]

_OPTION = re.compile(r"(--[A-Za-z][\w.-]*)(=|$)")
TRUTHS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_WANTED = {int: "a whole number", float: "a number, such as 0.5 or 1e-4", bool: "true or false"}
_MAX_BYTES = 1 << 20


_MAX_DEPTH = 16
_MAX_ROWS = 1000
_STARTS_AS_TOML = re.compile(r"([ \t]*(#.*)?\n)*[ \t]*(\[\[?[\w.]+\]\]?[ \t]*(#|\n)|\w+[ \t]+=[ \t])")


@contextmanager
def located(where: str, hint: str = "") -> Iterator[None]:
    """Prefixes errors with the file and line that they are about."""
    try:
        yield
    except ReeltrainError as error:
        raise ReeltrainError(f"{where}: {error}{hint}") from None


def read_small_text(file: Path) -> str:
    if file.is_file() and file.stat().st_size > _MAX_BYTES:
        raise ReeltrainError(f"{file} is over {_MAX_BYTES >> 20} MiB, too large for a script or a config. Name one.")
    return read_text(file)


def options_in(words: list[Word]) -> Iterator[tuple[str, list[Word]]]:
    """Yields each `--name` with its values. Words before the first flag come under an empty name."""
    name, values = "", list[Word]()
    for word in words:
        if option := _OPTION.match(word.text):
            yield name, values
            name, values = option[1], [word._replace(text=word.text[option.end() :])] if option[2] else []
        elif word.text or word.known:
            values.append(word)
    yield name, values


def doubts_of(words: Iterable[Word]) -> list[str]:
    return [doubt for word in words for doubt in word.doubts]


def from_arguments(words: list[Word], trainer: ForeignScript, where: str, notes: list[str]) -> Settings:
    """Parses like argparse, but notes what argparse would refuse if the rest is usable."""
    settings: Settings = {}
    notes += doubts_of(word for word in words if not word.text or _OPTION.fullmatch(word.text))
    for name, values in options_in(words):
        flag = _flag_named(name, trainer, where, notes) if name else None
        if flag is None:
            spare = [word for word in values[1:] if not word.known] if name else values
        elif flag.status is not FlagStatus.MAPPED:
            # Its value is neither kept nor shown, since it may be a token.
            settings[flag.word], spare = None, [] if flag.kind is list else values[flag.kind is not Switch :]
        elif flag.kind is Switch:
            worded = bool(values) and values[0].text.lower() in TRUTHS
            settings[flag.word], spare = TRUTHS[values[0].text.lower()] if worded else True, values[worded:]
        elif not values and flag.kind is list and trainer.unwrap:
            continue  # an empty list
        elif not values:
            raise ReeltrainError(f"{where}: {flag.name} has no value. Give it one, or remove it.")
        else:
            count = len(values) if flag.kind is list else 1
            _store(settings, flag, values[:count], where, notes)
            spare = values[count:]
            if flag.kind is bool and settings.get(flag.word) is False:
                notes.append(f"{flag.name} {values[0].text} is off here. The original took any word for true.")
        notes += [f"{word.text!r} belongs to no flag, and is left out." for word in spare if word.known]
        notes += doubts_of(values if flag and flag.status is FlagStatus.MAPPED else spare)
    return settings


def from_keys(values: Mapping[str, Any], trainer: ForeignScript, where: str, notes: list[str]) -> Settings:
    settings: Settings = {}
    for key, value in values.items():
        flag = trainer.by_word.get(key)
        if flag is None:
            notes.append(_unknown(key, trainer, trainer.by_word))
        elif value is not None and flag.status is not FlagStatus.MAPPED:
            settings[key] = None
        elif value is not None:
            texts = value if isinstance(value, list) and flag.kind is list else [value]
            if not all(isinstance(text, str) for text in texts):
                raise ReeltrainError(f"{where}: {key} holds a list or a section where a plain value belongs. Give one.")
            _store(settings, flag, [_interpolated(text, values) for text in texts], where, notes)
    return settings


def _interpolated(text: str, values: Mapping[str, Any]) -> Word:
    """Expands OmegaConf's ${key}, which Latte's configs use."""
    text = re.sub(r"\$\{(\w+)\}", lambda found: str(values.get(found[1]) or found[0]), text)
    return Word(text, known="${" not in text)


def _flag_named(name: str, trainer: ForeignScript, where: str, notes: list[str]) -> Flag | None:
    if name in trainer.options:
        return trainer.options[name]
    longer = [option for option in trainer.options if option.startswith(name)]
    if len(longer) > 1:
        raise ReeltrainError(f"{where}: {name} could be any of {', '.join(longer)}. Write it in full.")
    notes.append(f"{name} is read as {longer[0]}." if longer else _unknown(name, trainer, trainer.options))
    return trainer.options[longer[0]] if longer else None


def _unknown(name: str, trainer: ForeignScript, known: Mapping[str, Flag]) -> str:
    return f"{name} is not a known setting of {trainer.title}, and is left out.{suggest_setting(name, known)}"


def _store(settings: Settings, flag: Flag, words: list[Word], where: str, notes: list[str]) -> None:
    is_text = flag.kind in (str, list, Path) and not flag.choices
    if unknown := next((word.text for word in words if not word.known), None):
        outcome = "It stays as typed: correct it in the recipe" if is_text else "The flag is left out"
        notes.append(f"{flag.name} is {unknown}, which cannot be worked out. {outcome}.")
        if not is_text:
            return
    value = [word.text for word in words] if flag.kind is list else _converted(flag, words[0].text, where)
    if value == "":
        settings.pop(flag.word, None)
    else:
        settings[flag.word] = value


def _converted(flag: Flag, text: str, where: str) -> Any:
    if flag.choices and text not in flag.choices:
        raise ReeltrainError(f"{where}: {flag.name} cannot be {text!r}. Give one of: {', '.join(flag.choices)}.")
    if flag.kind is str:
        return text
    if flag.kind is Path:
        return as_path(text, f"{where}: {flag.name}")
    kind = bool if flag.kind is Switch else flag.kind
    value = TRUTHS.get(text.lower() or "0") if kind is bool else number(text, whole=kind is int)
    if value is None:
        raise ReeltrainError(f"{where}: {flag.name} cannot be {text!r}. Give {_WANTED[kind]}.")
    return value


def as_path(text: str, name: str) -> str:
    """Returns the path with forward slashes."""
    if re.search(r"[\x00-\x1f]", text):
        raise ReeltrainError(f"{name} is {text!r:.80}, in which a backslash was read as an escape. Write it with /.")
    return re.sub(r"(?<=.)\\+|^\\", "/", text)


def number(text: str, *, whole: bool) -> float | None:
    try:
        return int(text) if whole else float(text) if math.isfinite(float(text)) else None
    except ValueError:
        value = number(text, whole=False) if whole else None  # 1e6 steps
        return int(value) if value is not None and value == int(value) else None


def is_toml(file: Path, text: str) -> bool:
    return file.suffix.lower() == ".toml" or bool(_STARTS_AS_TOML.match(text))


def read_tree(file: Path) -> Any:
    """Reads a config, with every scalar as text."""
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
    """Parses a nested config by dotted keys. GUIs write every key, so one that is off gets no note."""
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


def read_section(draft: Draft, table: ForeignScript, tree: Tree, where: str, found: Mapping[str, Any] = {}) -> Draft:
    """Converts one dataset or sample prompt by its own table. `found` is passed to the rules."""
    part = Draft(table, from_tree(tree, table, where, draft.notes), draft.job, draft.origin, draft.notes)
    part.found |= found
    with located(where):
        part.complete()
    return part


def counts_in(value: Any, name: str, *lengths: int) -> list[int]:
    """Parses one positive integer or a list of them. `lengths` restricts how many."""
    listed = value if isinstance(value, list) else [value]
    counts = [int(number(str(text), whole=True) or 0) for text in listed]
    if min(counts, default=0) < 1 or len(counts) > _MAX_ROWS or (lengths and len(counts) not in lengths):
        wanted = " or ".join(map(str, lengths)) or "one or more"
        raise ReeltrainError(
            f"{name} cannot be {str(value).replace(chr(39), ''):.60}. Give {wanted} whole numbers above 0."
        )
    return counts
