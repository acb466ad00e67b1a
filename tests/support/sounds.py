"""Clips with sound."""

import numpy as np

from reeltrain.data.media.write import Sound, write_video
from tests.support.clips import pattern


def write_sounding_clips(folder, frames, fps=24):
    """Two, each with a tone of its own on each side."""
    for seed, caption in enumerate(["a red cat", "a dog moving left"]):
        times = np.arange(round(frames / fps * 16_000)) / 16_000
        samples = 0.5 * np.sin(2 * np.pi * np.array([[300], [500]]) * (1 + seed) * times).astype(np.float32)
        write_video(folder / f"{seed}.mp4", pattern(frames, 32, 32, seed), fps, Sound(samples, 16_000))
        (folder / f"{seed}.txt").write_text(caption)
    return folder
