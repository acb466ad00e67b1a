"""Real video and image files with captions."""

import numpy as np
from PIL import Image

from reeltrain.data.media.write import write_video


def pattern(frames, height, width, seed):
    """Smooth moving colours, different for each seed."""
    phases = np.random.default_rng(seed).uniform(0, 6, (3, 3))
    time, rows, columns = np.meshgrid(np.arange(frames) / 4, np.arange(height) / 9, np.arange(width) / 9, indexing="ij")
    channels = [np.sin(time + a) + np.sin(rows + b) + np.sin(columns + c) for a, b, c in phases]
    return (np.stack(channels, -1) * 40 + 128).astype(np.uint8)


def write_clip(path, caption="a clip", frames=9, size=(32, 32), fps=16, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".png":
        Image.fromarray(pattern(1, *size, seed)[0]).save(path)
    else:
        write_video(path, pattern(frames, *size, seed), fps)
    if caption is not None:
        path.with_suffix(".txt").write_text(caption, encoding="utf-8")
    return path


def write_mixed_clips(folder):
    """Five items in four shapes, a still among them."""
    write_clip(folder / "0.mp4", "a red square moving left", seed=0)
    write_clip(folder / "1.mp4", "a blue circle", seed=1)
    write_clip(folder / "2.mp4", "the cat moving up", frames=5, seed=2)
    write_clip(folder / "3.mp4", "a dog", size=(32, 48), seed=3)
    write_clip(folder / "4.png", "a green still", seed=4)
    return folder
