"""The names of a run's validation videos, and the title of each."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field

from reeltrain.core.files import read_json, write_json
from reeltrain.runs.folder import RunFolder

_NAME = re.compile(r"step-(\d{8,})-(\d+)\.(mp4|png)")


def sample_name(step: int, number: int, *, is_still: bool) -> str:
    return f"step-{step:08d}-{number}.{'png' if is_still else 'mp4'}"


def samples_in(folder: RunFolder) -> Iterator[tuple[str, int, int]]:
    """Yields (file name, step, prompt number)."""
    for name in os.listdir(folder.samples) if folder.samples.is_dir() else ():
        if parts := _NAME.fullmatch(name):
            yield name, int(parts[1]), int(parts[2])


@dataclass(frozen=True)
class Titles:
    """`samples/prompts.json`."""

    titles: list[str] = field(default_factory=list)
    """The titles of the current prompts."""
    earlier: dict[str, str] = field(default_factory=dict)
    """The titles of videos from earlier prompts, by file name."""
    start: str = "Untrained"
    """The label of step 0."""

    @classmethod
    def read(cls, folder: RunFolder) -> "Titles":
        stored = read_json(folder.prompts) if folder.prompts.exists() else {}
        return cls(list(map(str, stored.get("titles", ()))), stored.get("earlier", {}), stored.get("start", cls.start))

    def of(self, number: int, name: str = "") -> str:
        title = self.earlier.get(name, self.titles[number] if number < len(self.titles) else "")
        return title or f"Prompt {number + 1}"


def retitle(folder: RunFolder, titles: Sequence[str], step: int, *, is_trained_at_start: bool) -> None:
    """Store new titles. Videos up to `step` keep theirs; later ones are deleted if their title changes."""
    old, new, earlier = Titles.read(folder), Titles(list(titles)), {}
    for name, made_at, number in list(samples_in(folder)):
        if (title := old.of(number, name)) == new.of(number):
            continue
        if made_at <= step:
            earlier[name] = title
        else:
            (folder.samples / name).unlink()
    write_json(folder.prompts, asdict(Titles(new.titles, earlier, "Start" if is_trained_at_start else Titles.start)))
