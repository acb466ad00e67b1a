"""Resolves a user's path to a run, a pair, `RUN/best` or a checkpoint."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import INDEX
from reeltrain.runs.folder import EXPERTS, RunFolder

if TYPE_CHECKING:
    from reeltrain.runs.checkpoint import Checkpoint

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunRef:
    """A path given where a run is expected. A file or a model folder has no `run`."""

    path: Path

    @property
    def is_best(self) -> bool:
        """Whether the path is `RUN/best`, a virtual name."""
        return self.path.name == "best" and not self.path.exists() and RunFolder(self.path.parent).is_run

    @property
    def is_step(self) -> bool:
        is_checkpoint = (self.path / INDEX).is_file() and any(self.path.glob("weights-*.safetensors"))
        return is_checkpoint or self.is_best

    @property
    def exists(self) -> bool:
        return self.path.exists() or self.is_best

    @property
    def run(self) -> RunFolder | None:
        """The run or pair that the path is, or of which it names a step."""
        path = self.path.parent if self.is_best else self.path.parent.parent if self.is_step else self.path
        return RunFolder(path) if RunFolder(path).is_run else None

    @property
    def networks(self) -> dict[str, "RunRef"]:
        """The same reference into each run of a pair, or else this one under the key ""."""
        if not (self.run and self.run.is_pair):
            return {"": self}
        return {name: RunRef(self.run.path / name / self.path.relative_to(self.run.path)) for name in EXPERTS}

    def checkpoint(self, *groups: str) -> "Checkpoint | None":
        """Returns the named checkpoint, or the run's newest, with these groups verified."""
        from reeltrain.runs.checkpoint import Checkpoint

        path = self.path
        if self.is_best:
            run = RunFolder(path.parent)
            if (step := run.best_step()) is not None:
                path = run.checkpoint_path(step)
            elif run.best_by != "loss":
                raise ReeltrainError(f"{run.path} has no checkpoint with a score yet. Wait for its next validation.")
            else:
                raise ReeltrainError(
                    f"{run.path} has no checkpoint with a held-out loss. Train with data.held_out set."
                )
        if (path / INDEX).is_file():
            checkpoint = Checkpoint.open(path)
            checkpoint.verify(*groups)
            return checkpoint
        if path.parent.name == "checkpoints" and not path.is_file():  # ComfyUI keeps models in a folder of that name
            steps = ", ".join(f"step-{step:08d}" for step in RunFolder(path.parent.parent).steps()) or "none"
            raise ReeltrainError(f"{path} is not a complete checkpoint. That run has: {steps}.")
        return RunFolder(path).newest(*groups)

    def saved_steps(self, asked: Sequence[int], ema: bool | None, flag: str) -> Sequence[int]:
        """Returns the `asked` steps, or all, of which the run has a checkpoint or a file in `loras/`."""
        if not (run := RunFolder(self.path)).is_run:
            raise ReeltrainError(f"{flag} needs a run's folder, and {self.path} is not one. Name the run itself.")
        # LoRA files hold the default weights, so a choice of EMA or raw ones needs a checkpoint.
        saved = run.saves(with_loras=ema is None)
        if not saved or not set(asked) <= set(saved):
            more = " Without --ema or --no-ema, those in loras/ count too." * (saved != run.saves())
            steps = ", ".join(map(str, saved)) or "none"
            raise ReeltrainError(f"{flag}: {self.path} has only these steps: {steps}.{more}")
        return asked or saved

    def saved_loras(self) -> list[tuple[Path, str | None]]:
        """Returns the LoRA file of the named step, or the newest. A pair has two."""
        assert self.run, "only a run has saved LoRAs"
        found = []
        for name, ref in self.networks.items():
            run = ref.run or RunFolder(ref.path)
            files = run.lora_files()
            checkpoint = ref.checkpoint("weights") if ref.is_step else None
            if (step := checkpoint.step if checkpoint else max(files, default=-1)) in files:
                found.append((files[step], name or None))
        if 0 < len(found) < len(self.networks):
            logger.warning("Only the %s-noise expert of %s has saved a LoRA so far.", found[0][1], self.path)
        if not found and not self.is_step and any(self.run.final.glob("*.safetensors")):
            return [(self.run.final, None)]
        if not found:
            raise ReeltrainError(
                f"The run {self.path} has saved no LoRA. Wait for its first save, or name a LoRA's run."
            )
        return found
