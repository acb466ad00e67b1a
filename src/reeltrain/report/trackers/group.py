"""The trackers of a run, as one. A tracker that fails is dropped, and the run goes on."""

import importlib.util
import logging
import math
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from reeltrain.errors import ReeltrainError, first_line
from reeltrain.files import read_json, require_version, write_json
from reeltrain.recipe.outputs import TrackingConfig
from reeltrain.recipe.schema import Recipe
from reeltrain.report.gallery import prompt_title, read_titles
from reeltrain.report.summary import run_name
from reeltrain.report.trackers.comet import Comet
from reeltrain.report.trackers.tensorboard import TensorBoard
from reeltrain.report.trackers.tracker import TrackedRun, Tracker
from reeltrain.report.trackers.wandb import WeightsAndBiases
from reeltrain.runs.folder import RunFolder

logger = logging.getLogger(__name__)

VERSION = 1
_SECRET_VARIABLES = ("WANDB_API_KEY", "COMET_API_KEY")


class _Service(NamedTuple):
    tracker: type[Tracker]
    package: str
    """Its name both for pip and for import."""


_SERVICES = {
    "tensorboard": _Service(TensorBoard, "tensorboard"),
    "wandb": _Service(WeightsAndBiases, "wandb"),
    "comet": _Service(Comet, "comet_ml"),
}


def require_trackers(config: TrackingConfig) -> None:
    readers = {"project": ("wandb", "comet"), "dir": tuple(_SERVICES), "every": tuple(_SERVICES)}
    for key, names in readers.items():
        if getattr(config, key) != TrackingConfig.model_fields[key].default and set(names).isdisjoint(config.trackers):
            raise ReeltrainError(
                f"tracking.{key} has no effect unless tracking.trackers has {' or '.join(names)}. "
                "Add one, or remove the key."
            )
    if missing := [name for name in config.trackers if importlib.util.find_spec(_SERVICES[name].package) is None]:
        packages = " ".join(_SERVICES[name].package for name in missing)
        raise ReeltrainError(f"tracking.trackers has {' and '.join(missing)}, which needs: pip install {packages}")


class Trackers:
    def __init__(self, recipe: Recipe, folder: RunFolder, first_step: int) -> None:
        self._folder = folder
        self._every = recipe.tracking.every
        self._working: dict[str, Tracker] = {}
        for name in dict.fromkeys(recipe.tracking.trackers):
            with self._dropping_on_failure(name):
                files = (recipe.tracking.dir or folder.path / "trackers") / name
                files.mkdir(parents=True, exist_ok=True)
                run = TrackedRun(_run_id(folder), run_name(folder), recipe, first_step)
                self._working[name] = _SERVICES[name].tracker(run, files)

    def updated(self, row: Mapping[str, Any]) -> None:
        if self._working and row["step"] % self._every == 0:
            self._log(row["step"], {f"train/{key}": value for key, value in row.items() if key != "step"})

    def scored(self, step: int, loss: float, by_noise: Sequence[float]) -> None:
        levels = {f"held_out/noise_{level}": value for level, value in enumerate(by_noise, start=1)}
        self._log(step, {"held_out/loss": loss} | levels)

    def measured_layers(self, step: int, gradients: Mapping[str, float], weights: Mapping[str, float]) -> None:
        kinds = {"gradient_norm": gradients, "weight_norm": weights}
        self._log(step, {f"{kind}/{layer}": norm for kind, norms in kinds.items() for layer, norm in norms.items()})

    def sampled(self, step: int, files: Sequence[Path]) -> None:
        for name, tracker in list(self._working.items()):
            with self._dropping_on_failure(name):
                titles = read_titles(self._folder)
                for number, file in enumerate(files):
                    tracker.log_sample(step, f"samples/{number}", prompt_title(titles, number), file)

    def close(self) -> None:
        for name in list(self._working):
            with self._dropping_on_failure(name):
                self._working.pop(name).close()

    def _log(self, step: int, values: Mapping[str, Any]) -> None:
        numbers = {
            key: float(value)
            for key, value in values.items()
            if isinstance(value, int | float) and math.isfinite(value)
        }
        for name, tracker in list(self._working.items()):
            with self._dropping_on_failure(name):
                tracker.log_numbers(step, numbers)

    @contextmanager
    def _dropping_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001  (the clients share no error type)
            reason = _without_secrets(first_line(error))
            if tracker := self._working.pop(name, None):
                try:
                    tracker.close()
                except Exception as second:  # noqa: BLE001
                    reason += f"; on closing it: {_without_secrets(first_line(second))}"
            logger.warning(
                "The tracker %s failed (%s), and is off until the next start. The run and its %s are not affected.",
                name,
                reason,
                self._folder.metrics.name,
            )


def _run_id(folder: RunFolder) -> str:
    path = folder.path / "tracker-id.json"
    if not path.exists():
        write_json(path, {"version": VERSION, "id": secrets.token_hex(16)})
    stored = read_json(path)
    require_version(path, stored.get("version"), VERSION)
    return stored["id"]


def _without_secrets(text: str) -> str:
    for variable in _SECRET_VARIABLES:
        if secret := os.environ.get(variable, "").strip():
            text = text.replace(secret, f"<{variable}>")
    return text
