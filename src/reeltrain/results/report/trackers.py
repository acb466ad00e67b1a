"""Experiment trackers, on each service's client.

accelerate's wrappers take no video, and their global state would choose a device and join the job a second time.
"""

import importlib.util
import logging
import math
import os
import secrets
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.core.files import read_json, require_version, write_json
from reeltrain.model.compat import add_summary
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.sections import TrackingConfig
from reeltrain.recipe.trees import flatten
from reeltrain.results.report.gallery import as_gif
from reeltrain.results.report.page import run_name
from reeltrain.runs.folder import RunFolder
from reeltrain.runs.samples import Titles

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrackedRun:
    id: str
    """32 hexadecimal digits, which stay the same across resumes."""
    name: str
    recipe: Recipe
    first_step: int


class Tracker(Protocol):
    def __init__(self, run: TrackedRun, folder: Path) -> None: ...

    def log_numbers(self, step: int, numbers: Mapping[str, float]) -> None: ...

    def log_sample(self, step: int, key: str, title: str, file: Path) -> None:
        """`file` is an MP4 or a PNG."""

    def close(self) -> None: ...


class TensorBoard:
    def __init__(self, run: TrackedRun, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Runs may share `tracking.dir`. Purging hides the steps that a killed attempt logged after its last save.
        self._writer = SummaryWriter(
            str(folder / f"{run.name}-{run.id[:6]}"), purge_step=run.first_step and run.first_step + 1, flush_secs=10
        )
        self._writer.add_text("recipe", _verbatim(run.recipe.to_yaml()), run.first_step)

    def log_numbers(self, step: int, numbers: Mapping[str, float]) -> None:
        for key, number in numbers.items():
            self._writer.add_scalar(key, number, step)

    def log_sample(self, step: int, key: str, title: str, file: Path) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata

        # TensorBoard has no player: it shows a video as an animated image. torch's add_video would need moviepy.
        image = Summary.Image(encoded_image_string=as_gif(file) if file.suffix == ".mp4" else file.read_bytes())
        value = Summary.Value(tag=key, image=image, metadata=SummaryMetadata(summary_description=_verbatim(title)))
        add_summary(self._writer, Summary(value=[value]), step)

    def close(self) -> None:
        self._writer.close()


def _verbatim(text: str) -> str:
    """TensorBoard reads text as Markdown."""
    return textwrap.indent(text, "    ")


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
            # By default wandb takes over the terminal, and waits forever for a login or the network.
            settings=wandb.Settings(
                console="off", quiet=True, login_timeout=_LOGIN_SECONDS, finish_timeout=_FINISH_SECONDS
            ),
        )
        self._run.config.update(run.recipe.to_dict(), allow_val_change=True)
        # wandb's step counter cannot go back, so it would drop the steps that a resumed run repeats.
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


class Comet:
    def __init__(self, run: TrackedRun, folder: Path) -> None:
        os.environ.setdefault("COMET_DISABLE_AUTO_LOGGING", "1")  # or importing it patches other libraries
        import comet_ml

        # By default Comet also sends code, terminal output and the environment, which may hold tokens.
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


VERSION = 1
_SECRET_VARIABLES = ("WANDB_API_KEY", "COMET_API_KEY")


class _Service(NamedTuple):
    tracker: type[Tracker]
    package: str


_SERVICES = {
    "tensorboard": _Service(TensorBoard, "tensorboard"),
    "wandb": _Service(WeightsAndBiases, "wandb"),
    "comet": _Service(Comet, "comet_ml"),
}


def require_trackers(config: TrackingConfig) -> None:
    if missing := [name for name in config.trackers if importlib.util.find_spec(_SERVICES[name].package) is None]:
        packages = " ".join(_SERVICES[name].package for name in missing)
        raise ReeltrainError(f"tracking.trackers has {' and '.join(missing)}, which needs: pip install {packages}")


class Trackers:
    """All of a run's trackers. A tracker that fails is dropped, and the run goes on."""

    def __init__(self, recipe: Recipe, folder: RunFolder, first_step: int) -> None:
        self._folder = folder
        self._every = recipe.tracking.every
        self._working: dict[str, Tracker] = {}
        for name in dict.fromkeys(recipe.tracking.trackers):
            with self._guarded(name):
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

    def scored_samples(self, step: int, figures: Mapping[str, float]) -> None:
        self._log(step, {f"score/{name}": value for name, value in figures.items()})

    def measured_layers(self, step: int, gradients: Mapping[str, float], weights: Mapping[str, float]) -> None:
        kinds = {"gradient_norm": gradients, "weight_norm": weights}
        self._log(step, {f"{kind}/{layer}": norm for kind, norms in kinds.items() for layer, norm in norms.items()})

    def sampled(self, step: int, files: Sequence[Path]) -> None:
        for name, tracker in list(self._working.items()):
            with self._guarded(name):
                titles = Titles.read(self._folder)
                for number, file in enumerate(files):
                    tracker.log_sample(step, f"samples/{number}", titles.of(number, file.name), file)

    def close(self) -> None:
        for name in list(self._working):
            with self._guarded(name):
                self._working.pop(name).close()

    def _log(self, step: int, values: Mapping[str, Any]) -> None:
        numbers = {
            key: float(value)
            for key, value in values.items()
            if isinstance(value, int | float) and math.isfinite(value)
        }
        for name, tracker in list(self._working.items()):
            with self._guarded(name):
                tracker.log_numbers(step, numbers)

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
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
    path = folder.tracker_id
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
