"""Tables of another trainer's flags, and the draft recipe that their rules fill in."""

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
    """The launcher's settings. None means unspecified."""

    ranks: int | None = None
    zero_stage: int = 0
    shard_group: int | None = None
    """Ranks that share one copy of the sharded state, if not all."""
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
    """The kind of a key that holds sections or nested lists."""


@dataclass(frozen=True)
class Flag:
    name: str
    """A flag with its dashes, or a config key."""
    status: FlagStatus
    text: str
    kind: type = str
    default: Any = None
    """The original's default. An unmapped key at this value gets no note."""
    keys: tuple[str, ...] = ()
    """The recipe keys that the flag sets."""
    is_copied: bool = False
    """Whether the value is copied to its key unchanged, and needs no rule."""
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
    """Declares a flag that a rule reads to set `keys`."""
    return Flag(name, FlagStatus.MAPPED, text, kind, default, tuple(keys.split()), choices=choices)


def idle(name: str, text: str = "", kind: type = str) -> Flag:
    return Flag(name, FlagStatus.IDLE, text, kind)


def automatic(name: str, text: str, kind: type = str) -> Flag:
    return Flag(name, FlagStatus.AUTOMATIC, text, kind)


def lacking(name: str, text: str, kind: type = str, default: Any = None) -> Flag:
    return Flag(name, FlagStatus.LACKING, text, kind, default)


def refused(name: str, text: str, kind: type = str, default: Any = None) -> Flag:
    """Declares a flag that cannot be dropped without changing the kind of training."""
    return Flag(name, FlagStatus.REFUSED, text, kind, default)


def each(make: Callable[..., Flag], prefix: str, words: str, *arguments: Any) -> list[Flag]:
    """Declares several flags with the same arguments."""
    return [make(prefix + word, *arguments) for word in words.split()]


@dataclass(frozen=True)
class ForeignScript:
    title: str
    script: str
    """The script's usual file name."""
    flags: Sequence[Flag]
    rules: Sequence[Callable[["Draft"], object]]
    """Rules run in order, after the copied flags are set."""
    signs: frozenset[str] = frozenset()
    """Flags and file names that few other trainers have."""
    recognise: Callable[["Draft"], object] = lambda draft: None
    """Runs first, to tell the trainer's versions and stages apart."""
    parent: "ForeignScript | None" = None
    """The trainer whose flags are inherited."""
    config_flag: str | None = None
    """The flag that names the config file."""
    config_gives_defaults: bool = False
    """Whether that file may hold any subset of the flags, and the command line outranks it."""
    config_suffix: str = ""
    """Appended to a config file's name that lacks it."""
    model_flag: str | None = None
    """A flag that the command line must give if its config file is not found."""
    has_cache_scripts: bool = False
    """Whether separate scripts fill the cache. Their flags are not in the table, and get no notes."""
    config_signs: frozenset[str] = frozenset()
    """Keys that identify the config file. `*.key` matches in any section."""
    unwrap: Callable[[Tree, list[str]], Tree] | None = None
    """Extracts the settings from a config with sections."""
    parts: Sequence["ForeignScript"] = ()
    """The tables for datasets and sample prompts."""

    @cached_property
    def by_word(self) -> dict[str, Flag]:
        return {flag.word: flag for flag in self.flags}

    @cached_property
    def options(self) -> dict[str, Flag]:
        """The command-line flags, by name."""
        return {flag.name: flag for flag in self.flags if flag.name.startswith("--")}

    def unknown(self, names: Iterable[str]) -> list[str]:
        """Returns the names that are neither a flag nor a prefix of one."""
        return [name for name in names if not any(option.startswith(name) for option in self.options)]


class Origin(NamedTuple):
    """The context of a training command."""

    find: Callable[[str], Path | None]
    """Looks for a file that the command names."""
    script: str = ""
    encodings: Sequence[Mapping[str, Any]] = ()
    """The settings of earlier commands that only fill the cache."""


class Draft:
    """A recipe being built. Rules read flags as `draft["name"]`; a given flag that no rule reads gets a note."""

    def __init__(
        self, trainer: ForeignScript, settings: Mapping[str, Any], job: Job, origin: Origin, notes: list[str]
    ) -> None:
        self.trainer = trainer
        self.job = job
        self.origin = origin
        self.keys: Tree = {}
        """The recipe so far, with dotted keys."""
        self.defaults = {flag.word: flag.default for flag in trainer.flags}
        """The flags' defaults, which a rule changes when it detects a fork."""
        self.encoding: Mapping[str, Any] = {}
        """The settings of the command that cached the data."""
        self.found: dict[str, Any] = {}
        """Facts that `recognise` and earlier rules leave for later ones."""
        self.settings = dict(settings)
        self.notes = notes
        self.note = notes.append
        self._read = {trainer.config_flag}

    def __getitem__(self, word: str) -> Any:
        self._read.add(word)
        return self.settings.get(word, self.defaults[word])

    def has(self, *words: str) -> bool:
        """Whether any of these flags was given."""
        return any(word in self.settings for word in words)

    def put(self, key: str, value: Any) -> None:
        """Sets a recipe key, unless the value is None."""
        if value is not None:
            self.keys[key] = value

    def copy(self, section: str, **words: str) -> None:
        for key, word in words.items():
            self.put(f"{section}.{key}", self[word])

    def given_or(self, word: str, replacement: Any, harm: str) -> Any:
        """Returns the flag's value, or `replacement` with a note if the harmful default would apply."""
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
