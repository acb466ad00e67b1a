"""A recipe in the making, with the settings that it is made from."""

from collections.abc import Mapping
from typing import Any

from reeltrain.migrate.flags import Fate, Trainer
from reeltrain.migrate.job import Job
from reeltrain.recipe.trees import Tree


class Draft:
    """Rules read a flag as `draft["name"]`. One that was given but that no rule reads gets a note."""

    def __init__(self, trainer: Trainer, settings: Mapping[str, Any], job: Job, notes: list[str]) -> None:
        self.trainer = trainer
        self.job = job
        self.keys: Tree = {}
        """Dotted."""
        self.note = notes.append
        self._settings = settings
        self._read = {trainer.config_flag}

    def __getitem__(self, word: str) -> Any:
        self._read.add(word)
        return self._settings.get(word, self.trainer.by_word[word].default)

    def has(self, *words: str) -> bool:
        """Whether any of these was given."""
        return any(word in self._settings for word in words)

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
        flag = self.trainer.by_word[word]
        self.note(f"{flag.name} is not given, and its default of {flag.default} {harm}. It is taken as {replacement}.")
        return replacement

    def complete(self) -> None:
        for flag in self.trainer.flags:
            if flag.is_copied:
                self.put(flag.keys[0], self[flag.word])
        for rule in self.trainer.rules:
            rule(self)
        for word, value in self._settings.items():
            flag = self.trainer.by_word[word]
            if flag.fate is not Fate.MAPPED:
                self.note(flag.explanation)
            elif word not in self._read and value is not False:
                self.note(f"{flag.name} has no effect with the other settings." + f" ({flag.text})" * bool(flag.text))
