"""Clips of a coloured shape moving on black, and reading the colour and direction back from pixels."""

from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reeltrain import rng
from reeltrain.files import write_text
from reeltrain.media.write import write_video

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
    """[FRAMES, SIDE, SIDE, 3] in uint8. The shape starts at a random place from which it stays in view."""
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
