"""The layout of a run folder, its lock and its checkpoints. A pair is a folder with a run for each expert."""

import logging
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import yaml
from filelock import FileLock, Timeout

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.core.files import (
    INDEX,
    PAIR_MARK,
    RUN_MARK,
    read_json,
    recover,
    remove_folder,
    require_version,
    write_json,
    write_text,
)
from reeltrain.core.status import announcing
from reeltrain.runs.logs import read_rows

if TYPE_CHECKING:  # it imports torch, which the web page does without
    from reeltrain.runs.checkpoint import Checkpoint

logger = logging.getLogger(__name__)


VERSION = 1
RECIPE = "recipe.yaml"
EXPERTS = ("high", "low")
_CHECKPOINT_NAME = re.compile(r"step-(\d{8,})")
_LORA_NAME = re.compile(r"step-(\d+)(?:_(?:high|low)_noise)?")


class Best(NamedTuple):
    step: int
    value: float
    key: str
    """The metric: `loss`, `kvd` or `fvd`."""


class RunFolder:
    def __init__(self, path: Path, pair: "RunFolder | None" = None) -> None:
        self.path = path
        self.shown_in = pair or self
        """The folder that holds this run's samples and report. The two runs of a pair share the pair's."""
        self.recipe = path / RECIPE
        self.metrics = path / "metrics.jsonl"
        self.held_out = path / "held_out.jsonl"
        self.scores = path / "scores.jsonl"
        self.layer_norms = path / "layer_norms.jsonl"
        self.buckets = path / "buckets.jsonl"
        self.report = path / "report.html"
        self.loss_plot = path / "loss.png"
        self.items = path / "items.jsonl"
        self.skipped = path / "skipped.jsonl"
        self.trusted = path / "trusted.jsonl"
        self.first_batch = path / "first-batch.png"
        self.checkpoints = path / "checkpoints"
        self.samples = self.shown_in.path / "samples"
        self.prompts = self.samples / "prompts.json"
        self.loras = path / "loras"
        self.unfused = path / "unfused"
        """A LoKr's own factors at each save, where its file in `loras` has some of them fused into a LoRA."""
        self.final = path / "final"
        self.earlier_final = path / "final-earlier"
        self.logs = path / "logs"
        self.tracker_id = path / "tracker-id.json"

    @property
    def exists(self) -> bool:
        marker = self.path / RUN_MARK
        if marker.exists():
            require_version(marker, read_json(marker).get("version"), VERSION)
        return marker.exists()

    @property
    def is_pair(self) -> bool:
        marker = self.path / PAIR_MARK
        if marker.is_file():
            require_version(marker, read_json(marker).get("version"), VERSION)
        return marker.is_file()

    @property
    def is_run(self) -> bool:
        return self.exists or self.is_pair

    @property
    def networks(self) -> dict[str, "RunFolder"]:
        """A pair's runs by expert, or else {"": self}."""
        return {name: RunFolder(self.path / name, self) for name in EXPERTS} if self.is_pair else {"": self}

    @property
    def parts(self) -> set[Path]:
        """The files and folders that a run writes."""
        named = {value for value in vars(self).values() if isinstance(value, Path)} - {self.path}
        return named | {self.path / name for name in ("stages", *EXPERTS * (self.path / PAIR_MARK).exists())}

    @property
    def title(self) -> str:
        return "" if self.shown_in is self else f"{self.path.name.title()}-noise expert"

    def read_recipe(self, loader: Any = yaml.SafeLoader) -> dict[str, Any]:
        """Returns an empty dict before the run has started."""
        try:
            values = yaml.load(self.recipe.read_bytes(), loader) if self.recipe.exists() else {}
        except yaml.YAMLError as error:
            raise ReeltrainError(
                f"{self.recipe} is not valid YAML: {first_line(error)}. Restore it from a copy."
            ) from None
        if not isinstance(values, dict):
            raise ReeltrainError(f"{self.recipe} is not the recipe that a run writes. Restore it from a copy.")
        return values

    def write_recipe(self, recipe: dict[str, Any]) -> None:
        """Write `recipe.yaml`. The high-noise run of a pair also writes the pair's."""
        write_text(self.recipe, yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True, width=120))
        if self.shown_in is not self and self.path.name == EXPERTS[0]:
            self.shown_in.write_recipe(self.shown_in.pair_recipe(recipe))

    def pair_recipe(self, high: dict[str, Any]) -> dict[str, Any]:
        """Returns this pair's recipe, derived from the resolved recipe of its high-noise run."""
        recipe: dict[str, Any] = deepcopy(high) | {"out": str(self.path)}
        recipe["model"]["expert"] = "both"
        recipe["objective"].pop("time_range", None)
        if start := recipe["train"].get("start_from") and Path(recipe["train"]["start_from"]):
            recipe["train"]["start_from"] = str(start.parents[1] / "best" if start.name == "best" else start.parent)
        return recipe

    def of_stages(self, count: int) -> list["RunFolder"]:
        """Returns the folder that lists each stage's items. The last stage uses the run folder itself."""
        return [*(RunFolder(self.path / "stages" / str(number)) for number in range(1, count)), self]

    def require_usable(self) -> None:
        """Refuse a folder in which a run would overwrite the user's files."""
        if self.path.exists() and not self.path.is_dir():
            raise ReeltrainError(f"out: {self.path} is a file. Name a folder for the run.")
        if self.exists or self.steps():
            return
        for taken in (
            self.recipe,
            self.metrics,
            self.items,
            self.skipped,
            self.report,
            self.loss_plot,
            self.final,
            self.loras,
            self.unfused,
            self.samples,
        ):
            if taken.exists():
                raise ReeltrainError(
                    f"out: {self.path} is not a run folder, and a run would overwrite its {taken.name}. "
                    "Move that, or name a new folder."
                )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder against other writers. The system releases the lock if the process dies."""
        lock = FileLock(self.path / ".lock", thread_local=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except Timeout:
            raise ReeltrainError(f"Another process is training in {self.path}. Stop it, or name another out.") from None
        except OSError as error:
            raise ReeltrainError(
                f"out: cannot write to {self.path} ({error.strerror}). Name another folder."
            ) from error
        try:
            for folder in (self.path, self.checkpoints, self.loras, self.unfused, self.samples):
                recover(folder)
            if not self.is_run:
                self.mark()
            with announcing(self.path) if self.shown_in is self else nullcontext():
                yield
        finally:
            lock.release()

    def mark(self, *, saved: bool = False) -> None:
        write_json(self.path / RUN_MARK, {"format": "reeltrain-run", "version": VERSION, "saved": saved})

    def mark_as_pair(self) -> None:
        if self.exists:
            raise ReeltrainError(
                f"out: {self.path} is the run of a single network. Name another folder for both experts."
            )
        if not self.is_pair:
            self.require_usable()
            write_json(self.path / PAIR_MARK, {"format": "reeltrain-experts", "version": VERSION})

    @property
    def has_saved(self) -> bool:
        """Whether the run ever had a checkpoint, so that starting again would overwrite work."""
        results = bool(self.steps()) or self.final.exists() or self.earlier_final.exists() or bool(self.lora_files())
        return results or (self.exists and read_json(self.path / RUN_MARK).get("saved", False))

    def withdraw_final(self) -> None:
        """Rename `final/`, which marks a run as done, while training continues."""
        if self.final.exists():
            self.drop_earlier_final()
            self.final.rename(self.earlier_final)
            logger.info("Until the run is finished again, its former result is in %s.", self.earlier_final)

    def restart_held_out(self, step: int) -> None:
        """Start a new held-out curve, since losses on other items cannot be compared or count as the best."""
        if self.held_out.exists():
            aside = _archive(self.held_out, step)
            logger.warning("The held-out items have changed, so their curve starts again. The old one is in %s.", aside)

    def restart_scores_unless(self, protocol: str, step: int) -> None:
        """Start a new score curve if the detector, the clips or the sampling settings have changed."""
        if step and any(row.get("protocol") != protocol for row in read_rows(self.scores)):
            aside = _archive(self.scores, step)
            logger.warning(
                "The score is measured in a new way, so its curve starts again. The old one is in %s.", aside
            )

    def drop_earlier_final(self) -> None:
        if self.earlier_final.exists():
            remove_folder(self.earlier_final)

    def checkpoint_path(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """Returns the complete checkpoints' steps, oldest first."""
        return self._steps_with(INDEX)

    def log_file(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.log"

    def lora_file(self, step: int) -> Path:
        """In a pair, the name has the expert, so that both fit in one folder. Earlier releases left it out."""
        plain = self.loras / f"step-{step}.safetensors"
        folder = Path(os.path.abspath(self.path))
        if plain.exists() or folder.name not in EXPERTS or not RunFolder(folder.parent).is_pair:
            return plain
        return plain.with_stem(f"{plain.stem}_{folder.name}_noise")

    def trainable(self, file: Path) -> Path:
        """Returns the form of a saved LoRA that an adapter of the run's kind can take."""
        return self.unfused / file.name if (self.unfused / file.name).is_file() else file

    def lora_files(self) -> dict[int, Path]:
        names = ((_LORA_NAME.fullmatch(file.stem), file) for file in self.loras.glob("step-*.safetensors"))
        return {int(name[1]): file for name, file in names if name}

    def saves(self, *, with_loras: bool = True) -> list[int]:
        """Returns the steps at which every network has a checkpoint or a LoRA file."""
        each = ({*run.steps(), *(run.lora_files() if with_loras else ())} for run in self.networks.values())
        return sorted(set.intersection(*each))

    def _steps_with(self, pattern: str) -> list[int]:
        names = (_CHECKPOINT_NAME.fullmatch(path.parent.name) for path in self.checkpoints.glob(f"*/{pattern}"))
        return sorted({int(name[1]) for name in names if name})

    def newest(self, *groups: str) -> "Checkpoint | None":
        """The newest checkpoint that passes its checksums; None only if there is no checkpoint at all."""
        from reeltrain.runs.checkpoint import Checkpoint, DamagedCheckpoint

        problems = []
        for step in sorted({*self.steps(), *self._steps_with("weights-*.safetensors")}, reverse=True):
            try:
                checkpoint = Checkpoint.open(self.checkpoint_path(step))
                checkpoint.verify(*groups)
            except DamagedCheckpoint as error:
                problems.append(str(error))
                continue
            if problems:
                logger.warning("%s Using step %d instead.", " ".join(problems), step)
            return checkpoint
        if problems:
            raise ReeltrainError(f"{' '.join(problems)} Restore a checkpoint from a copy, or train into another out.")
        return None

    def set_aside(self, step: int) -> None:
        """Rename a damaged or stale checkpoint folder, so that it no longer counts."""
        path, copy = self.checkpoint_path(step), 1
        while (aside := path.with_name(f"{path.name}.damaged-{copy}")).exists():
            copy += 1
        path.rename(aside)

    @cached_property
    def best_by(self) -> str:
        """The run's `validation.best`. It is read once, so that editing the file does not disturb a running job."""
        return str(self.read_recipe().get("validation", {}).get("best", "loss"))

    def best(self, *also: int) -> Best | None:
        """The step with the lowest `best_by` metric, among the checkpoints and `also`."""
        return self.best_of({*self.steps(), *also})

    def best_of(self, candidates: Collection[int]) -> Best | None:
        key = self.best_by
        rows = read_rows(self.held_out if key == "loss" else self.scores)
        found = (Best(row["step"], row[key], key) for row in rows if row["step"] in candidates)
        return min((best for best in found if best.value is not None), key=lambda best: best.value, default=None)

    def best_step(self, *also: int) -> int | None:
        best = self.best(*also)
        return best.step if best else None

    def prune(self, keep: int | None) -> None:
        for step in self.prunable(self.steps(), keep):
            remove_folder(self.checkpoint_path(step))

    def prunable(self, steps: Collection[int], keep: int | None) -> list[int]:
        """Returns those of the steps that are neither among the last `keep` nor the best."""
        best = self.best_of(steps)
        return [step for step in (sorted(steps)[:-keep] if keep else ()) if not (best and step == best.step)]


def _archive(log: Path, step: int) -> Path:
    names = (log.with_stem(f"{log.stem}-until-{step}{f'-{n}' * bool(n)}") for n in count())
    return log.rename(next(name for name in names if not name.exists()))
