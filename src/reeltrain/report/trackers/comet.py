"""Comet."""

import os
from collections.abc import Mapping
from pathlib import Path

from reeltrain.recipe.trees import flatten
from reeltrain.report.trackers.tracker import TrackedRun


class Comet:
    def __init__(self, run: TrackedRun, folder: Path) -> None:
        os.environ.setdefault("COMET_DISABLE_AUTO_LOGGING", "1")  # or importing it patches other libraries
        import comet_ml

        # By default it also sends source code, the terminal's output and the environment, which may hold tokens.
        config = comet_ml.ExperimentConfig(
            name=run.name,
            offline_directory=str(folder),
            log_code=False,
            log_git_metadata=False,
            log_git_patch=False,
            log_env_details=False,
            parse_args=False,
            auto_output_logging=False,
            auto_log_co2=False,
            display_summary_level=0,
        )
        self._experiment = comet_ml.start(
            project=run.recipe.tracking.project, experiment_key=run.id, mode="get_or_create", experiment_config=config
        )
        self._experiment.log_parameters(flatten(run.recipe.to_dict()))

    def log_numbers(self, step: int, numbers: Mapping[str, float]) -> None:
        self._experiment.log_metrics(dict(numbers), step=step)

    def log_sample(self, step: int, key: str, title: str, file: Path) -> None:
        log = self._experiment.log_video if file.suffix == ".mp4" else self._experiment.log_image
        log(str(file), name=key.replace("/", "-"), step=step, metadata={"prompt": title})

    def close(self) -> None:
        self._experiment.end()
