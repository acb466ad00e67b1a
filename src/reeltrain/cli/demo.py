"""The demo: clips of moving shapes in, the ordinary `train` and `load`, and a GIF out."""

import logging
from collections.abc import Iterable
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from reeltrain.core import rng
from reeltrain.core.files import write_text
from reeltrain.data.media.write import write_video
from reeltrain.recipe.overwriting import recipe_inputs, require_own_folder
from reeltrain.recipe.parsing import parse_override
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.trees import merge
from reeltrain.runs.folder import RunFolder
from reeltrain.sampling.pipeline import load
from reeltrain.training.trainer import train

logger = logging.getLogger(__name__)


COLOURS = {"red": (235, 40, 40), "green": (40, 220, 60), "blue": (50, 80, 245), "yellow": (240, 225, 40)}
SHAPES = ("square", "circle")
DIRECTIONS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
FRAMES, SIDE, FPS = 8, 32, 8

_RADIUS = 5
_SPEED = 3
_LIT = 100
_LEAST_AREA, _MOST_AREA = 20, 400
_LEAST_TRAVEL = 4


class Scene(NamedTuple):
    colour: str
    shape: str
    direction: str

    @property
    def caption(self) -> str:
        return f"a {self.colour} {self.shape} moving {self.direction}"


SCENES = [Scene(*parts) for parts in product(COLOURS, SHAPES, DIRECTIONS)]


def draw(scene: Scene, generator: np.random.Generator) -> np.ndarray:
    """Returns uint8 [FRAMES, SIDE, SIDE, 3]. The shape starts at a random place from which it stays in view."""
    path = np.arange(FRAMES)[:, None] * _SPEED * np.array(DIRECTIONS[scene.direction])
    centres = generator.integers(_RADIUS - path.min(0), SIDE - _RADIUS - path.max(0) + 1) + path
    rows, columns = (np.abs(np.arange(SIDE) + 0.5 - centres[:, axis, None]) for axis in (0, 1))
    distance = (np.maximum if scene.shape == "square" else np.hypot)(rows[:, :, None], columns[:, None, :])
    return ((distance < _RADIUS)[..., None] * COLOURS[scene.colour]).astype(np.uint8)


def write_clips(folder: Path, takes: int) -> None:
    for scene, take in product(SCENES, range(takes)):
        clip = folder / f"{'-'.join(scene)}-{take}.mp4"
        if not clip.exists():
            write_text(clip.with_suffix(".txt"), scene.caption + "\n")
            write_video(clip, draw(scene, rng.generator("demo", *scene, take)), FPS)


def observe(frames: np.ndarray) -> tuple[str, str] | None:
    """The colour and direction of the one object in a clip; None if there is none, or it hardly moves."""
    lit = frames.max(axis=-1) > _LIT
    if not all(_LEAST_AREA <= frame.sum() <= _MOST_AREA for frame in lit):
        return None
    travel = np.argwhere(lit[-1]).mean(0) - np.argwhere(lit[0]).mean(0)
    if np.abs(travel).max() < _LEAST_TRAVEL:
        return None
    seen = frames[lit].mean(0)
    colour = max(COLOURS, key=lambda name: seen @ COLOURS[name] / np.linalg.norm(COLOURS[name]))
    return colour, max(DIRECTIONS, key=lambda name: travel @ DIRECTIONS[name])


_TAKES = 8
_COLUMNS = 8
_CELL, _CAPTION_HEIGHT, _GAP = 96, 30, 8


class Result(NamedTuple):
    right: int
    total: int
    gif: Path


def run_demo(out: Path, overrides: Iterable[str]) -> Result:
    defaults = {
        "out": str(out),
        "model": {"name": "tiny", "vae": "pixels"},
        "data": {"path": str(out / "clips"), "frames": FRAMES, "resolution": SIDE},
        "cache": {"dir": str(out / "cache")},
        "train": {"steps": 2000, "batch_size": 8},
        "optimizer": {"schedule": "cosine", "final_lr_ratio": 0.1},
        "sampling": {"steps": 12},
        "checkpoint": {"every": 500},
        "validation": {"every": 500, "steps": None, "prompts": ["a red square moving left", "a blue circle moving up"]},
    }
    recipe = Recipe.from_dict(merge(defaults, *map(parse_override, overrides)))
    require_own_folder("--out", out, "run", recipe_inputs(recipe))
    (folder := RunFolder(out)).require_usable()
    if not folder.is_run:
        folder.mark()  # its clips lie inside it
    logger.info("Writing %d clips of moving shapes to %s.", _TAKES * len(SCENES), out / "clips")
    write_clips(out / "clips", _TAKES)
    model = load(train(recipe))
    logger.info("Sampling every colour, shape and direction.")
    clips = [model.sample(scene.caption, seed=1000 + number).frames for number, scene in enumerate(SCENES)]
    write_video(out / "demo.gif", _gallery(clips), FPS)
    right = sum(observe(clip) == (scene.colour, scene.direction) for scene, clip in zip(SCENES, clips, strict=True))
    return Result(right, len(clips), out / "demo.gif")


def _gallery(clips: list[np.ndarray]) -> np.ndarray:
    pitch = _CELL + _GAP, _CELL + _CAPTION_HEIGHT + _GAP
    size = _COLUMNS * pitch[0] + _GAP, -(-len(clips) // _COLUMNS) * pitch[1] + _GAP
    pages = [Image.new("RGB", size, (38, 38, 42)) for _ in clips[0]]
    font = ImageFont.load_default(12)
    for number, (scene, clip) in enumerate(zip(SCENES, clips, strict=True)):
        left, top = _GAP + number % _COLUMNS * pitch[0], _GAP + number // _COLUMNS * pitch[1]
        for page, frame in zip(pages, clip, strict=True):
            page.paste(Image.fromarray(frame).resize((_CELL, _CELL), Image.Resampling.NEAREST), (left, top))
            caption = scene.caption.replace(" moving", "\nmoving")
            ImageDraw.Draw(page).multiline_text((left, top + _CELL + 1), caption, (225, 225, 225), font, spacing=1)
    return np.stack([np.asarray(page) for page in pages])
