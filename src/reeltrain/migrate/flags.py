"""A trainer's flags, and what becomes of each. Importing and the manual's tables both read these."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reeltrain.migrate.draft import Draft


class Fate(Enum):
    MAPPED = "mapped"
    IDLE = "did nothing in the original"
    AUTOMATIC = "is automatic here"
    OLDER = "is for a model generation that reeltrain does not load"
    LACKING = "has no counterpart"


class Switch:
    """The kind of a flag that takes no value."""


@dataclass(frozen=True)
class Flag:
    name: str
    """With its dashes. A YAML key has none."""
    fate: Fate
    text: str
    kind: type = str
    default: Any = None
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
        return f"{self.name} {self.fate.value}. {self.text}".strip()


def copied(name: str, kind: type, default: Any, key: str, text: str = "") -> Flag:
    return Flag(name, Fate.MAPPED, text, kind, default, (key,), is_copied=True)


def ruled(name: str, kind: type, default: Any, keys: str, text: str = "", choices: tuple[str, ...] = ()) -> Flag:
    return Flag(name, Fate.MAPPED, text, kind, default, tuple(keys.split()), choices=choices)


def idle(name: str, text: str = "", kind: type = str) -> Flag:
    return Flag(name, Fate.IDLE, text, kind)


def automatic(name: str, text: str, kind: type = str) -> Flag:
    return Flag(name, Fate.AUTOMATIC, text, kind)


def lacking(name: str, text: str, kind: type = str) -> Flag:
    return Flag(name, Fate.LACKING, text, kind)


@dataclass(frozen=True)
class Trainer:
    title: str
    script: str
    """Its usual file name."""
    flags: Sequence[Flag]
    rules: Sequence[Callable[["Draft"], object]]
    """They run in order, after the flags that are simply copied."""
    config_flag: str | None = None
    """The flag that names its YAML file."""
    telling_keys: frozenset[str] = frozenset()
    """Keys by which that file is recognised."""

    @cached_property
    def by_word(self) -> dict[str, Flag]:
        return {flag.word: flag for flag in self.flags}

    @cached_property
    def options(self) -> dict[str, Flag]:
        """The flags of its command line."""
        return {flag.name: flag for flag in self.flags if flag.name.startswith("--")}
