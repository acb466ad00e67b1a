"""Weights & Biases."""

from collections.abc import Mapping
from pathlib import Path

from reeltrain.report.trackers.tracker import TrackedRun

_LOGIN_SECONDS = 60
_FINISH_SECONDS = 600


class WeightsAndBiases:
    def __init__(self, run: TrackedRun, folder: Path) -> None:
        import wandb

        self._run = wandb.init(
            project=run.recipe.tracking.project,
            name=run.name,
            id=run.id,
            resume="allow",
            reinit="create_new",
            dir=folder,
            # By default it takes over the terminal, and waits for a login or for the network without end.
            settings=wandb.Settings(
                console="off", quiet=True, login_timeout=_LOGIN_SECONDS, finish_timeout=_FINISH_SECONDS
            ),
        )
        self._run.config.update(run.recipe.to_dict(), allow_val_change=True)
        # Its own counter cannot go back, so it would drop the steps that a resumed run repeats.
        self._run.define_metric("*", step_metric="step")

    def log_numbers(self, step: int, numbers: Mapping[str, float]) -> None:
        self._run.log({"step": step, **numbers})

    def log_sample(self, step: int, key: str, title: str, file: Path) -> None:
        import wandb

        is_video = file.suffix == ".mp4"
        media = wandb.Video(str(file), title, format="mp4") if is_video else wandb.Image(str(file), caption=title)
        self._run.log({"step": step, key: media})

    def close(self) -> None:
        self._run.finish()
