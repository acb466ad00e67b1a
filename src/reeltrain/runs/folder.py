"""The layout of a run folder, its lock and its checkpoints; and the folder of a run of two experts."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from filelock import FileLock, Timeout

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import (
    CHECKPOINT_INDEX,
    EXPERTS_MARK,
    RUN_MARK,
    RUN_RECIPE,
    read_json,
    recover,
    remove_folder,
    require_version,
    write_json,
)
from reeltrain.core.status import announcing
from reeltrain.recipe.parsing import read_yaml
from reeltrain.runs.logs import read_rows

if TYPE_CHECKING:  # it imports torch, which those who only look at a folder do without
    from reeltrain.runs.checkpoint import Checkpoint

logger = logging.getLogger(__name__)


VERSION = 1
_CHECKPOINT_NAME = re.compile(r"step-(\d{8,})")


class Best(NamedTuple):
    step: int
    value: float
    key: str
    """`loss`, `kvd` or `fvd`."""


class RunFolder:
    def __init__(self, path: Path, pair: "RunFolder | None" = None) -> None:
        self.path = path
        self.shown_in = pair or self
        """Where its samples and its report go: one of two experts shares those of the `pair`."""
        self.recipe = path / RUN_RECIPE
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
        self.final = path / "final"
        self.earlier_final = path / "final-earlier"
        self.logs = path / "logs"

    @property
    def exists(self) -> bool:
        marker = self.path / RUN_MARK
        if marker.exists():
            require_version(marker, read_json(marker).get("version"), VERSION)
        return marker.exists()

    def of_stages(self, count: int) -> list["RunFolder"]:
        """Where each stage's items are listed. The last stage's stand in the run's own folder."""
        return [*(RunFolder(self.path / "stages" / str(number)) for number in range(1, count)), self]

    def require_usable(self) -> None:
        """Refuse a folder in which a run would overwrite something of the user's."""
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
            self.samples,
        ):
            if taken.exists():
                raise ReeltrainError(
                    f"out: {self.path} is not a run folder, and a run would overwrite its {taken.name}. "
                    "Move that, or name a new folder."
                )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the folder's only writer. The system releases the lock if the process dies."""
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
            for folder in (self.path, self.checkpoints, self.loras, self.samples):
                recover(folder)
            if not (self.exists or holds_experts(self.path)):
                self.mark()
            with announcing(self.path) if self.shown_in is self else nullcontext():
                yield
        finally:
            lock.release()

    def mark(self, *, saved: bool = False) -> None:
        write_json(self.path / RUN_MARK, {"format": "reeltrain-run", "version": VERSION, "saved": saved})

    @property
    def has_saved(self) -> bool:
        """Whether it ever had a checkpoint, so that starting again would overwrite work."""
        results = (
            bool(self.steps())
            or self.final.exists()
            or self.earlier_final.exists()
            or any(self.loras.glob("step-*.safetensors"))
        )
        return results or (self.exists and read_json(self.path / RUN_MARK).get("saved", False))

    def withdraw_final(self) -> None:
        """`final/` means that the run is finished. While a finished one is trained further, it has another name."""
        if self.final.exists():
            self.drop_earlier_final()
            self.final.rename(self.earlier_final)
            logger.info("Until the run is finished again, its former result is in %s.", self.earlier_final)

    def restart_held_out(self, step: int) -> None:
        """Losses on other items cannot be compared, so none of them may count as the best."""
        if self.held_out.exists():
            aside = _ended(self.held_out, step)
            logger.warning("The held-out items have changed, so their curve starts again. The old one is in %s.", aside)

    def keep_scores_of(self, protocol: str, step: int) -> None:
        """The same for scores by another detector, or of other clips or sampling settings."""
        if step and any(row.get("protocol") != protocol for row in read_rows(self.scores)):
            aside = _ended(self.scores, step)
            logger.warning(
                "The score is measured in a new way, so its curve starts again. The old one is in %s.", aside
            )

    def drop_earlier_final(self) -> None:
        if self.earlier_final.exists():
            remove_folder(self.earlier_final)

    def checkpoint_path(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """Of the complete checkpoints, oldest first. Anything else in the folder is left alone."""
        return self._steps_with(CHECKPOINT_INDEX)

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
        """Keep a damaged or foreign folder, under a name that no longer counts as a checkpoint."""
        path, copy = self.checkpoint_path(step), 1
        while (aside := path.with_name(f"{path.name}.damaged-{copy}")).exists():
            copy += 1
        path.rename(aside)

    @cached_property
    def best_by(self) -> str:
        """The run's `validation.best`. It is read once, so that editing the file does not disturb a running job."""
        if not self.recipe.exists():
            return "loss"
        return str(read_yaml(self.recipe).get("validation", {}).get("best", "loss"))

    def best(self, *also: int) -> Best | None:
        """The step with the lowest figure, among those that have a checkpoint and `also`."""
        candidates, key = {*self.steps(), *also}, self.best_by
        rows = read_rows(self.held_out if key == "loss" else self.scores)
        found = (Best(row["step"], row[key], key) for row in rows if row["step"] in candidates)
        return min((best for best in found if best.value is not None), key=lambda best: best.value, default=None)

    def best_step(self, *also: int) -> int | None:
        best = self.best(*also)
        return best.step if best else None

    def prune(self, keep: int | None) -> None:
        best = self.best_step()
        for step in self.steps()[:-keep] if keep else ():
            if step != best:
                remove_folder(self.checkpoint_path(step))


def _ended(log: Path, step: int) -> Path:
    names = (log.with_stem(f"{log.stem}-until-{step}{f'-{n}' * bool(n)}") for n in count())
    return log.rename(next(name for name in names if not name.exists()))


def find_checkpoint(path: Path, *groups: str) -> "Checkpoint | None":
    """The checkpoint that `path` is, or the newest of the run that it is, with these groups verified."""
    from reeltrain.runs.checkpoint import Checkpoint

    if path.name == "best" and not path.exists() and (run := RunFolder(path.parent)).exists:
        if (step := run.best_step()) is None:
            if run.best_by != "loss":
                raise ReeltrainError(f"{run.path} has no checkpoint with a score yet. Wait for its next validation.")
            raise ReeltrainError(f"{run.path} has no checkpoint with a held-out loss. Train with data.held_out set.")
        path = run.checkpoint_path(step)
    if (path / CHECKPOINT_INDEX).is_file():
        checkpoint = Checkpoint.open(path)
        checkpoint.verify(*groups)
        return checkpoint
    if path.parent.name == "checkpoints":
        steps = ", ".join(f"step-{step:08d}" for step in RunFolder(path.parent.parent).steps()) or "none"
        raise ReeltrainError(f"{path} is not a complete checkpoint. That run has: {steps}.")
    return RunFolder(path).newest(*groups)


_EXPERTS_VERSION = 1
EXPERTS = ("high", "low")


def lora_file(expert: str) -> str:
    return f"{expert}_noise.safetensors"


def holds_experts(path: Path) -> bool:
    if exists := (path / EXPERTS_MARK).is_file():
        require_version(path / EXPERTS_MARK, read_json(path / EXPERTS_MARK).get("version"), _EXPERTS_VERSION)
    return exists


def mark_for_experts(path: Path) -> None:
    if holds_experts(path):
        return
    if RunFolder(path).exists:
        raise ReeltrainError(f"out: {path} is the run of a single network. Name another folder for both experts.")
    RunFolder(path).require_usable()
    write_json(path / EXPERTS_MARK, {"format": "reeltrain-experts", "version": _EXPERTS_VERSION})
