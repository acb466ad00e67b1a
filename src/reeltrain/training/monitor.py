"""Telling people how a run is going. Only the main rank has a monitor."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from reeltrain.recipe.schema import Recipe
from reeltrain.report.trackers.group import Trackers
from reeltrain.report.writer import ReportWriter
from reeltrain.runs.folder import RunFolder
from reeltrain.runs.metrics import StepLog


class Monitor:
    def __init__(self, recipe: Recipe, folder: RunFolder, first_step: int) -> None:
        self._metrics = StepLog(folder.metrics, first_step)
        self._held_out = StepLog(folder.held_out, first_step or -1)
        self._layer_norms = StepLog(folder.layer_norms, first_step)
        self._report = ReportWriter(folder)
        self._trackers = Trackers(recipe, folder, first_step)
        self._step = first_step

    def has_scored(self, step: int) -> bool:
        return self._held_out.last_step == step

    def updated(self, row: Mapping[str, Any]) -> None:
        self._metrics.append(row)
        self._trackers.updated(row)
        self._step = row["step"]
        self._report.write_if_due(self._step)

    def scored(self, step: int, loss: float, by_noise: Sequence[float]) -> None:
        self._held_out.append({"step": step, "loss": loss, "by_noise": list(by_noise)})
        self._trackers.scored(step, loss, by_noise)
        self._report.write_if_due(step)

    def measured_layers(self, step: int, gradients: Mapping[str, float], weights: Mapping[str, float]) -> None:
        self._layer_norms.append({"step": step, "gradients": gradients, "weights": weights})
        self._trackers.measured_layers(step, gradients, weights)

    def sampled(self, step: int, files: Sequence[Path]) -> None:
        """`files` are in the order of the prompts."""
        self._trackers.sampled(step, files)
        self._report.write_if_due(step)

    def sync(self) -> None:
        """Call it before a save, so that after a power cut no log is behind the checkpoint."""
        self._metrics.sync()

    def close(self) -> None:
        """Call it however the run ends."""
        self._report.write(self._step, ended=True)
        self._trackers.close()
