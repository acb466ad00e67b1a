"""A run's logs, first-batch preview, speed figures, report and trackers."""

import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from torch import profiler

from reeltrain.core.encoder import thumbnail
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import atomic_file
from reeltrain.data.loader import Loader
from reeltrain.data.media.write import legible, wrapped
from reeltrain.methods.method import MEASURE
from reeltrain.parallel.devices import peak_memory
from reeltrain.parallel.world import World
from reeltrain.planning.gpus import peak_flops
from reeltrain.planning.tracing import Flops
from reeltrain.recipe.schema import Recipe
from reeltrain.results.report.page import ReportWriter
from reeltrain.results.report.trackers import Trackers
from reeltrain.runs.folder import RunFolder
from reeltrain.runs.logs import StepLog
from reeltrain.runs.uploading import Uploader

logger = logging.getLogger(__name__)


class _LogFile(logging.FileHandler):
    """A log file that drops lines on a full disk. The terminal still shows them."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def close(self) -> None:
        with suppress(OSError):
            super().close()


@contextmanager
def logging_to(file: Path) -> Iterator[None]:
    """Copy log messages, and any fatal error, into `file`."""
    file.parent.mkdir(parents=True, exist_ok=True)
    handler = _LogFile(file, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    package = logging.getLogger("reeltrain")
    # Python prints warnings by itself only while there is no handler at all.
    handlers = [handler] if package.hasHandlers() or logging.lastResort is None else [handler, logging.lastResort]
    package.handlers += handlers
    try:
        yield
    except Exception as error:
        trace = None if isinstance(error, ReeltrainError) else (type(error), error, error.__traceback__)
        handler.handle(package.makeRecord(package.name, logging.ERROR, __file__, 0, "%s", (error,), trace))
        raise
    finally:
        for added in handlers:
            package.removeHandler(added)
        handler.close()


_WARM_UP_STEPS = 2


def speed_figures(
    tokens: list[int], seconds: float, flops: Flops, dtype: torch.dtype, world: World
) -> dict[str, float]:
    """Returns the throughput of a step with samples of these lengths. MFU does not count recomputation."""
    possible = seconds * world.size * peak_flops(world.device, dtype)
    return {
        "tokens": sum(tokens),
        "tokens_per_second": sum(tokens) / seconds,
        "mfu": sum(map(flops.at, tokens)) / possible,
        "peak_memory": peak_memory(world.device),
    }


@contextmanager
def profiling(steps: int | None, steps_left: int, file: Path) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each step."""
    if not steps or not steps_left:
        yield lambda: None
        return

    def write(finished: profiler.profile) -> None:
        finished.export_chrome_trace(str(file))
        logger.info("The profile is in %s. Perfetto and chrome://tracing open it.", file)

    warm_up = min(_WARM_UP_STEPS, max(steps_left - steps, 0))
    schedule = profiler.schedule(wait=0, warmup=warm_up, active=steps, repeat=1)
    with profiler.profile(schedule=schedule, on_trace_ready=write, record_shapes=True) as profile:
        yield profile.step


class Monitor:
    """Writes metrics, the report and trackers, on the main rank."""

    def __init__(self, recipe: Recipe, folder: RunFolder, first_step: int, mirror: Uploader | None = None) -> None:
        self._metrics = StepLog(folder.metrics, first_step)
        self._held_out = StepLog(folder.held_out, first_step or -1)
        self._layer_norms = StepLog(folder.layer_norms, first_step)
        self._scores = StepLog(folder.scores, first_step or -1)
        self._logs = (self._metrics, self._held_out, self._layer_norms, self._scores)
        self._report = ReportWriter(folder)
        self._trackers = Trackers(recipe, folder, first_step)
        self._step, self._mirror = first_step, mirror
        self.update_mirror()
        self.goes_on = False
        """Whether training goes on with the other run of a pair."""

    @property
    def mirror_lag(self) -> str:
        """The end of a line of progress."""
        return self._mirror.note if self._mirror else ""

    def update_mirror(self) -> None:
        if self._mirror:
            self._mirror.update()

    def has_held_out_loss(self, step: int) -> bool:
        return self._held_out.last_step == step

    def log_step(self, row: Mapping[str, Any]) -> None:
        self._metrics.append(row)
        self._trackers.updated(row)
        self._step = row["step"]
        self._report.write_if_due(self._step)

    def log_held_out_loss(self, step: int, loss: float, by_noise: Sequence[float]) -> None:
        self._held_out.append({"step": step, "loss": loss, "by_noise": list(by_noise)})
        self._trackers.scored(step, loss, by_noise)
        self._report.write_if_due(step)

    def has_score(self, step: int) -> bool:
        return self._scores.last_step == step

    def log_score(self, step: int, row: Mapping[str, Any]) -> None:
        """Log KVD and FVD. They also join the step's row of the metrics, which step 0 lacks."""
        figures = {key: row[key] for key in ("kvd", "fvd")}
        self._metrics.amend(step, figures)
        self._scores.append({"step": step, **row})
        self._trackers.scored_samples(step, figures)
        self._report.write_if_due(step)

    def log_variety(self, step: int, figures: Mapping[str, float]) -> None:
        """Log the previews' motion and diversity."""
        self._metrics.amend(step, {f"{MEASURE}{name}": value for name, value in figures.items()})
        self._trackers.scored_samples(step, figures)

    def log_layer_norms(self, step: int, gradients: Mapping[str, float], weights: Mapping[str, float]) -> None:
        self._layer_norms.append({"step": step, "gradients": gradients, "weights": weights})
        self._trackers.measured_layers(step, gradients, weights)

    def log_samples(self, step: int, files: Sequence[Path]) -> None:
        self._trackers.sampled(step, files)
        self._report.write_if_due(step)
        self.update_mirror()

    def sync(self) -> None:
        """Flush before a save, so that no log is behind the checkpoint."""
        for log in self._logs:
            log.sync()

    def close(self) -> None:
        self.sync()
        for log in self._logs:
            log.close()
        self._report.write(self._step, ended=not self.goes_on)
        self._trackers.close()


_MOST_SAMPLES = 16
_CELL = 128
_TEXT_WIDTH = 420
_GAP = 6
_FONT_SIZE, _LINE = 13, 18


def write_first_batch(loader: Loader, path: Path) -> None:
    """Draw each sample's first, middle and last frames, with its file name and caption."""
    visits = loader.order.visits(1)[:_MOST_SAMPLES]
    left = 3 * (_CELL + _GAP) + _GAP
    sheet = Image.new("RGB", (left + _TEXT_WIDTH, len(visits) * (_CELL + _GAP) + _GAP), "white")
    for row, visit in enumerate(visits):
        (item, example), top = loader.resolve(visit), _GAP + row * (_CELL + _GAP)
        thumbnails = [
            loader.source.cache.get(encoding)["thumbnail"]
            if loader.source.is_cached(encoding)
            else thumbnail(encoding.load())
            for encoding in loader.builder.clip_encodings(example)
        ]
        frames = [frame for clip in thumbnails for frame in clip.numpy()]  # none if the method makes its own
        for column, place in enumerate(sorted({0, len(frames) // 2, len(frames) - 1}) if frames else ()):
            sheet.paste(_fitted(frames[place]), (_GAP + column * (_CELL + _GAP), top))
        name = f"{Path(str(item.record.source)).name} ({example.shape})"
        caption = " / ".join(" | ".join(part.captions) for part in example.parts)
        below = _write(sheet, name, (left, top), lines=2)
        _write(sheet, caption, (left, below), lines=5)
    with atomic_file(path) as partial:
        sheet.save(partial)


def _write(sheet: Image.Image, text: str, corner: tuple[int, int], lines: int) -> int:
    """Returns the y of the next line."""
    text, font = legible(text, _FONT_SIZE)
    shown = list(islice(wrapped(text, font, _TEXT_WIDTH - 4 * _GAP), lines + 1))
    if shown[lines:]:
        shown[lines - 1 :] = [shown[lines - 1] + " ..."]
    for number, line in enumerate(shown):
        ImageDraw.Draw(sheet).text((corner[0], corner[1] + number * _LINE), line, "black", font)
    return corner[1] + len(shown) * _LINE


def _fitted(frame: np.ndarray) -> Image.Image:
    return ImageOps.contain(Image.fromarray(frame), (_CELL, _CELL), Image.Resampling.NEAREST)
