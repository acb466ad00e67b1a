"""What a comparison reads from each run: its name, recipe, curves and samples. Nothing in a run is changed."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.recipe.changes import upgraded
from reeltrain.recipe.parsing import read_yaml
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.trees import Tree, flatten
from reeltrain.results.report.curves import Curve, LogCurves
from reeltrain.runs.folder import RunFolder
from reeltrain.runs.logs import read_rows
from reeltrain.runs.samples import Titles, samples_in

logger = logging.getLogger(__name__)

_HUES = ("blue", "orange", "teal", "violet", "rose", "olive", "sky", "slate")
_COLOURS = [f"{hue} {stroke}".strip() for stroke in ("", "dashed", "dotted") for hue in _HUES]
HELD_OUT = "held-out loss"


class Prompt(NamedTuple):
    title: str
    repeat: int
    """A run may have one prompt several times, each with its own seed."""


@dataclass(frozen=True)
class ComparedRun:
    """One network: a pair counts as two."""

    name: str
    colour: str
    folder: RunFolder

    @cached_property
    def curves(self) -> dict[str, Curve]:
        """Of every number in its logs."""
        metrics, held_out = LogCurves(self.folder.metrics, None), LogCurves(self.folder.held_out, None)
        scores = LogCurves(self._scores, ("kvd", "fvd"))  # unlike the metrics, it has step 0
        for log in (metrics, held_out, scores):
            log.catch_up()
        renamed = {HELD_OUT if key == "loss" else key: curve for key, curve in held_out.curves.items()}
        return metrics.curves | scores.curves | renamed

    @property
    def _scores(self) -> Path:
        return self.folder.path / "scores.jsonl"

    @cached_property
    def protocol(self) -> str | None:
        """Stands for the detector, the real clips and the sampling settings of its scores."""
        return next(read_rows(self._scores), {}).get("protocol")

    @cached_property
    def _clock(self) -> tuple[np.ndarray, np.ndarray]:
        steps, seconds = self.curves.get("step_seconds", Curve()).running_total()
        return np.append(0, steps), np.append(0, seconds)

    @property
    def last_step(self) -> int:
        return max((curve.last_step for curve in self.curves.values()), default=0)

    @property
    def seconds(self) -> float:
        return float(self._clock[1][-1])

    def seconds_at(self, steps: np.ndarray | int) -> np.ndarray:
        """The wall time of its steps so far, which leaves out pauses, validation and saving."""
        return np.asarray(np.interp(steps, *self._clock))

    @cached_property
    def settings(self) -> Tree:
        """With the keys that are newer than the run, at the values that it behaves as having."""
        stored = upgraded(read_yaml(self.folder.recipe))
        try:
            stored = Recipe.from_dict(stored).to_dict()
        except ReeltrainError as error:  # as when its plug-in is not installed here
            logger.warning("%s is compared as it is written: %s.", self.folder.recipe, first_line(error))
        return {key: value for key, value in flatten(stored).items() if key != "out"}

    @cached_property
    def samples(self) -> dict[Prompt, dict[int, Path]]:
        """Files by step. Those after the last step were left by an attempt that was killed."""
        titles, found = Titles.read(self.folder), defaultdict[tuple[int, str], dict[int, Path]](dict)
        for name, step, number in samples_in(self.folder):
            if step <= self.last_step:
                found[number, titles.of(number, name)][step] = self.folder.samples / name
        seen, samples = Counter[str](), {}
        for (_, title), files in sorted(found.items()):
            samples[Prompt(title, seen[title])] = files
            seen[title] += 1
        return samples


def open_runs(paths: Sequence[Path]) -> list[ComparedRun]:
    places = [Path(os.path.abspath(path.expanduser())) for path in paths]
    if twice := next((place for place, count in Counter(map(Path.resolve, places)).items() if count > 1), None):
        raise ReeltrainError(f"{twice} is named twice. Name each run once.")
    folders: list[tuple[str, RunFolder]] = []
    for path, place, name in zip(paths, places, _names(places), strict=True):
        if not RunFolder(place).is_run:
            raise ReeltrainError(f"{path} is not a run folder. Name the folders that `train` was given as --out.")
        for part, run in RunFolder(place).networks.items():
            pair = RunFolder(run.path.parent)
            shares = pair.is_pair and pair.samples.is_dir()  # the first release kept each run's samples apart
            if run.exists:
                folders.append((f"{name}/{part}" if part else name, RunFolder(run.path, pair if shares else None)))
    for name, folder in folders:
        if not folder.recipe.is_file():
            raise ReeltrainError(f"{name} has no {folder.recipe.name}, so it has not started yet. Leave it out.")
    if len(folders) > len(_COLOURS):
        raise ReeltrainError(f"A page compares at most {len(_COLOURS)} runs, and these are {len(folders)}. Name fewer.")
    return [ComparedRun(name, colour, folder) for (name, folder), colour in zip(folders, _COLOURS, strict=False)]


def _names(places: Sequence[Path]) -> list[str]:
    """As few of each path's last parts as tell them all apart."""
    for depth in range(1, max(len(place.parts) for place in places) + 1):
        names = ["/".join(place.parts[-depth:]) for place in places]
        if len(set(names)) == len(names) and set(names).isdisjoint(("high", "low")):
            break
    return names
