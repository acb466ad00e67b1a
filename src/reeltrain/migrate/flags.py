"""A foreign script's flags, what becomes of each, and the recipe in the making."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from reeltrain.core.errors import ReeltrainError
from reeltrain.recipe.trees import Tree


@dataclass
class Job:
    """What the launcher and its configs say. None is what they leave open."""

    ranks: int | None = None
    zero_stage: int = 0
    shard_group: int | None = None
    """Ranks that share one copy of the state, where that is not all of them."""
    offloads_optimizer: bool = False
    precision: str | None = None
    accumulation: int | None = None
    clip_norm: float | None = None
    compiles: bool = False
    cpu_only: bool = False


class FlagStatus(Enum):
    MAPPED = "mapped"
    IDLE = "did nothing in the original"
    AUTOMATIC = "is automatic here"
    LACKING = "has no counterpart"
    REFUSED = "is refused"


class Switch:
    """The kind of a flag that takes no value."""


class Nested:
    """The kind of a key that may hold sections, or lists of lists. Its rule takes it apart."""


@dataclass(frozen=True)
class Flag:
    name: str
    """With its dashes. A YAML key has none."""
    status: FlagStatus
    text: str
    kind: type = str
    default: Any = None
    """Of a key that is not mapped, the value at which it does nothing, where that is not 0 or false."""
    keys: tuple[str, ...] = ()
    """The recipe keys that it decides."""
    is_copied: bool = False
    """Whether its value goes to its one key as it is, with no rule."""
    choices: tuple[str, ...] = ()

    @property
    def word(self) -> str:
        return self.name.lstrip("-")

    @property
    def explanation(self) -> str:
        return f"{self.name} {self.status.value}. {self.text}".strip()


def copied(name: str, kind: type, default: Any, key: str, text: str = "") -> Flag:
    return Flag(name, FlagStatus.MAPPED, text, kind, default, (key,), is_copied=True)


def ruled(name: str, kind: type, default: Any, keys: str, text: str = "", choices: tuple[str, ...] = ()) -> Flag:
    return Flag(name, FlagStatus.MAPPED, text, kind, default, tuple(keys.split()), choices=choices)


def idle(name: str, text: str = "", kind: type = str) -> Flag:
    return Flag(name, FlagStatus.IDLE, text, kind)


def automatic(name: str, text: str, kind: type = str) -> Flag:
    return Flag(name, FlagStatus.AUTOMATIC, text, kind)


def lacking(name: str, text: str, kind: type = str, default: Any = None) -> Flag:
    return Flag(name, FlagStatus.LACKING, text, kind, default)


def refused(name: str, text: str, kind: type = str, default: Any = None) -> Flag:
    """Leaving it out would give another kind of training."""
    return Flag(name, FlagStatus.REFUSED, text, kind, default)


def each(make: Callable[..., Flag], prefix: str, words: str, *arguments: Any) -> list[Flag]:
    """Flags that share their fate."""
    return [make(prefix + word, *arguments) for word in words.split()]


@dataclass(frozen=True)
class ForeignScript:
    title: str
    script: str
    """Its usual file name."""
    flags: Sequence[Flag]
    rules: Sequence[Callable[["Draft"], object]]
    """They run in order, after the flags that are simply copied."""
    signs: frozenset[str] = frozenset()
    """Flags and file names that few other trainers have."""
    recognise: Callable[["Draft"], object] = lambda draft: None
    """Runs first of all, to tell the trainer's versions and stages apart."""
    parent: "ForeignScript | None" = None
    """The trainer whose flags it inherits."""
    config_flag: str | None = None
    """The flag that names its config file."""
    telling_keys: frozenset[str] = frozenset()
    """Keys by which that file is recognised."""
    unwrap: Callable[[Tree, list[str]], Tree] | None = None
    """From a file with sections to the one that holds the settings. It may add notes."""
    parts: Sequence["ForeignScript"] = ()
    """The tables for its datasets and sample prompts."""

    @cached_property
    def by_word(self) -> dict[str, Flag]:
        return {flag.word: flag for flag in self.flags}

    @cached_property
    def options(self) -> dict[str, Flag]:
        """The flags of its command line."""
        return {flag.name: flag for flag in self.flags if flag.name.startswith("--")}

    def unknown(self, names: Iterable[str]) -> list[str]:
        """Those that are none of its flags, not even cut short."""
        return [name for name in names if not any(option.startswith(name) for option in self.options)]


class Origin(NamedTuple):
    """What is known of a command beside its settings."""

    find: Callable[[str], Path | None]
    """Looks for a file that the command names."""
    script: str = ""
    """The path of its .py file."""
    encodings: Sequence[Mapping[str, Any]] = ()
    """The settings of the earlier commands that only encode data."""


class Draft:
    """Rules read a flag as `draft["name"]`. One that was given but that no rule reads gets a note."""

    def __init__(
        self, trainer: ForeignScript, settings: Mapping[str, Any], job: Job, origin: Origin, notes: list[str]
    ) -> None:
        self.trainer = trainer
        self.job = job
        self.origin = origin
        self.keys: Tree = {}
        """Dotted."""
        self.defaults = {flag.word: flag.default for flag in trainer.flags}
        """A rule changes these where it finds a relative of the usual script."""
        self.encoding: Mapping[str, Any] = {}
        """The settings of the command that encoded this one's data."""
        self.found: dict[str, Any] = {}
        """What `recognise` learned, for the rules."""
        self.settings = dict(settings)
        self.notes = notes
        self.note = notes.append
        self._read = {trainer.config_flag}

    def __getitem__(self, word: str) -> Any:
        self._read.add(word)
        return self.settings.get(word, self.defaults[word])

    def has(self, *words: str) -> bool:
        """Whether any of these was given."""
        return any(word in self.settings for word in words)

    def put(self, key: str, value: Any) -> None:
        """None leaves the key to reeltrain's default."""
        if value is not None:
            self.keys[key] = value

    def copy(self, section: str, **words: str) -> None:
        for key, word in words.items():
            self.put(f"{section}.{key}", self[word])

    def harmless(self, word: str, replacement: Any, harm: str) -> Any:
        """The flag's value if it was given, and else `replacement` in place of the original's default."""
        if self.has(word):
            return self[word]
        flag, default = self.trainer.by_word[word], self.defaults[word]
        self.note(f"{flag.name} is not given, and its default of {default} {harm}. It is taken as {replacement}.")
        return replacement

    def complete(self) -> None:
        self.trainer.recognise(self)
        for flag in self.trainer.flags:
            if flag.is_copied:
                self.put(flag.keys[0], self[flag.word])
        for rule in self.trainer.rules:
            rule(self)
        for word in self.settings:
            if self.trainer.by_word[word].status is FlagStatus.REFUSED:
                raise ReeltrainError(self.trainer.by_word[word].explanation)
        for word, value in self.settings.items():
            flag = self.trainer.by_word[word]
            if flag.status is not FlagStatus.MAPPED:
                self.note(flag.explanation)
            elif word not in self._read and value is not False:
                self.note(f"{flag.name} has no effect with the other settings." + f" ({flag.text})" * bool(flag.text))
