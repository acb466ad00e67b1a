"""The demo: real video files in, the ordinary `train` and `load`, and a GIF out."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from reeltrain.demo import shapes
from reeltrain.media.write import write_video
from reeltrain.recipe.parsing import parse_override
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.trees import merge
from reeltrain.runs.folder import RunFolder
from reeltrain.sampling.model import load
from reeltrain.training.run import train

logger = logging.getLogger(__name__)

_TAKES = 8
_COLUMNS = 8
_CELL, _CAPTION_HEIGHT, _GAP = 96, 30, 8


class Result(NamedTuple):
    right: int
    total: int
    gif: Path


def run_demo(out: Path, overrides: Iterable[str]) -> Result:
    own = {
        "out": str(out),
        "model": {"name": "tiny"},
        "data": {"path": str(out / "clips"), "frames": shapes.FRAMES, "resolution": shapes.SIDE},
        "cache": {"dir": str(out / "cache")},
        "train": {"steps": 2000, "batch_size": 8},
        "optimizer": {"schedule": "cosine", "final_lr_ratio": 0.1},
        "sampling": {"steps": 12},
        "checkpoint": {"every": 500},
        "validation": {"every": 500, "steps": None, "prompts": ["a red square moving left", "a blue circle moving up"]},
    }
    recipe = Recipe.from_dict(merge(own, *map(parse_override, overrides)))
    RunFolder(out).require_usable()
    logger.info("Writing %d clips of moving shapes to %s.", _TAKES * len(shapes.SCENES), out / "clips")
    shapes.write_clips(out / "clips", _TAKES)
    model = load(train(recipe))
    logger.info("Sampling every colour, shape and direction.")
    clips = [model.sample(scene.caption, seed=1000 + number).frames for number, scene in enumerate(shapes.SCENES)]
    write_video(out / "demo.gif", _gallery(clips), shapes.FPS)
    right = sum(
        shapes.observe(clip) == (scene.colour, scene.direction)
        for scene, clip in zip(shapes.SCENES, clips, strict=True)
    )
    return Result(right, len(clips), out / "demo.gif")


def _gallery(clips: list[np.ndarray]) -> np.ndarray:
    pitch = _CELL + _GAP, _CELL + _CAPTION_HEIGHT + _GAP
    size = _COLUMNS * pitch[0] + _GAP, -(-len(clips) // _COLUMNS) * pitch[1] + _GAP
    pages = [Image.new("RGB", size, (38, 38, 42)) for _ in clips[0]]
    font = ImageFont.load_default(12)
    for number, (scene, clip) in enumerate(zip(shapes.SCENES, clips, strict=True)):
        left, top = _GAP + number % _COLUMNS * pitch[0], _GAP + number // _COLUMNS * pitch[1]
        for page, frame in zip(pages, clip, strict=True):
            page.paste(Image.fromarray(frame).resize((_CELL, _CELL), Image.Resampling.NEAREST), (left, top))
            caption = scene.caption.replace(" moving", "\nmoving")
            ImageDraw.Draw(page).multiline_text((left, top + _CELL + 1), caption, (225, 225, 225), font, spacing=1)
    return np.stack([np.asarray(page) for page in pages])
