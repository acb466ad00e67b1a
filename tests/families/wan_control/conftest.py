import numpy as np
import pytest
from PIL import Image

from tests.support.clips import pattern


@pytest.fixture(scope="package")
def given(tmp_path_factory):
    """For each name, a lossless file and its frames, [T, H, W, 3] in uint8."""
    folder, mask = tmp_path_factory.mktemp("given"), np.zeros((9, 32, 32, 3), np.uint8)
    for frame in range(9):
        mask[frame, 5:21, 2 * frame + 1 : 2 * frame + 14] = 255
    clips = {name: pattern(9, 32, 32, seed) for seed, name in enumerate(["video", "control"])} | {"mask": mask}
    clips |= {name: pattern(1, 32, 32, seed) for seed, name in enumerate(["first", "last", "one", "two"], start=5)}
    for name, frames in clips.items():
        head, *rest = map(Image.fromarray, frames)
        head.save(folder / f"{name}.png", save_all=True, append_images=rest, duration=62.5)
    return {name: (folder / f"{name}.png", frames) for name, frames in clips.items()}
