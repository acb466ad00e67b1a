"""A run's checkpoints by LoRA strengths: a folder of videos for each cell, and each prompt's cells in one video."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.data.media.write import write_video
from reeltrain.parallel.world import World
from reeltrain.recipe.prompts import Entry
from reeltrain.results.trained import TrainedModel
from reeltrain.runs.folder import RunFolder
from reeltrain.runs.ref import RunRef
from reeltrain.sampling.bulk import Target, list_samples, require_bounded
from reeltrain.sampling.folder import PLAN
from reeltrain.sampling.pipeline import request_maker

logger = logging.getLogger(__name__)

MOST_CELLS = 100
_LARGEST_PICTURE = (2160, 3840)
_SMALLEST_SIDE = 128  # a cell's, so that its caption fits
_GAP = 4


class Grid(NamedTuple):
    cells: list[Target]
    captions: list[str]
    columns: int


def plan_grid(
    trained: TrainedModel,
    steps: Sequence[TrainedModel],
    strengths: Sequence[float],
    entries: Sequence[Entry],
    seeds: int,
    out: Path,
) -> Grid:
    """Lays out a row for each of `steps`, and a column for each strength. Either may be empty."""
    count = max(len(steps), 1) * max(len(strengths), 1)
    if count > MOST_CELLS:
        raise ReeltrainError(f"That grid has {count:,} cells, and the most is {MOST_CELLS}. Name fewer --checkpoints.")
    require_bounded(count * len(entries) * seeds)
    if (out / PLAN).exists():
        raise ReeltrainError(f"--out: {out} holds the samples of one model. Name another folder for a grid.")
    if strengths and not any(part.has_lora for part in trained.networks):
        raise ReeltrainError("--strengths is given, but this model has no LoRA. Leave it out, or give a LoRA.")
    if strengths and (
        own := next((entry for entry in entries if entry.keywords.get("lora_strength") is not None), None)
    ):
        raise ReeltrainError(f"{own.where}A LoRA strength is given, and so is --strengths. Keep one of the two.")
    if strengths:
        trained, steps = trained.as_study(), [model.as_study() for model in steps]
        if fixed := dict.fromkeys(str(lora) for part in trained.networks for lora in part.beside):
            logger.info("--strengths scales the LoRA under study, and not %s.", " or ".join(fixed))
    maker = request_maker(trained)
    columns = {
        f"strength {strength:g}": [Entry(where, keywords | {"lora_strength": strength}) for where, keywords in entries]
        for strength in strengths
    }
    samples = {name: list_samples(maker, column, seeds) for name, column in (columns or {"": list(entries)}).items()}
    rows = {f"step {model.step}": model for model in steps} or {"": trained}
    captions = [", ".join(filter(None, (row, column))) for row in rows for column in samples]
    folders = (out / caption.replace(", ", "_").replace(" ", "-") for caption in captions)
    cells = [Target(model, next(folders), column) for model in rows.values() for column in samples.values()]
    is_table = len(rows) > 1 and len(samples) > 1
    return Grid(cells, captions, len(samples) if is_table else count if count <= 4 else math.ceil(math.sqrt(count)))


def at_steps(trained: TrainedModel, run: Path, asked: Sequence[int] | None, ema: bool | None) -> list[TrainedModel]:
    """Returns the run's model at the `asked` steps, or at all. The models share their encoders."""
    steps = RunRef(run).saved_steps(asked or (), ema, "--checkpoints")
    if len(steps) > MOST_CELLS:
        raise ReeltrainError(f"--checkpoints: a grid has at most {MOST_CELLS} cells. Name steps, such as 250,500.")
    return [trained.at_step(RunFolder(run), step, ema) for step in steps]


def write_grids(grid: Grid, files: Sequence[Sequence[Path]], out: Path, world: World) -> None:
    """Tile the cells' videos. `files` has a list for each cell."""
    for number in range(world.rank, len(files[0]), world.size):
        row = grid.cells[0].samples[number].row
        frames = _tiled([cell[number] for cell in files], grid, row["frames"], row["height"], row["width"])
        write_video(out / f"grid-{row['file_name']}", frames, row["fps"])
    world.wait()


def _tiled(files: Sequence[Path], grid: Grid, frames: int, height: int, width: int) -> np.ndarray:
    rows = math.ceil(len(files) / grid.columns)
    room = min(_LARGEST_PICTURE[0] / rows / height, _LARGEST_PICTURE[1] / grid.columns / width)
    scale = min(math.ceil(_SMALLEST_SIDE / width), room)
    height, width = (max(int(side * scale) // 2 * 2, 2) for side in (height, width))
    size = max(min(width // 12, 28), 6)
    bar = 2 * size
    down, across = bar + height, width + _GAP
    board = Image.new("RGB", (grid.columns * across + _GAP, rows * down + _GAP), (24, 27, 34))
    corners = [(_GAP + n % grid.columns * across, bar + n // grid.columns * down) for n in range(len(files))]
    for (left, top), caption in zip(corners, grid.captions, strict=True):
        ImageDraw.Draw(board).text((left, top - size), caption, "white", ImageFont.load_default(size), "lm")
    result = np.repeat(np.asarray(board)[None], frames, axis=0)
    for (left, top), file in zip(corners, files, strict=True):
        try:
            with av.open(f"file:{file}") as reader:
                for picture, frame in zip(result, reader.decode(video=0), strict=True):
                    method = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS
                    picture[top : top + height, left : left + width] = frame.to_image().resize((width, height), method)
        except (av.FFmpegError, ValueError, IndexError) as error:
            raise ReeltrainError(f"Cannot read {file}: {first_line(error)}. Delete it, and sample again.") from error
    return result
