import pytest

from tests.support.clips import write_clip
from tests.support.detectors import save_dino


@pytest.fixture(scope="session")
def dino(tmp_path_factory):
    return save_dino(tmp_path_factory.mktemp("dino"))


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    """Six captioned clips of 20 frames. Tests must not change them."""
    folder = tmp_path_factory.mktemp("real")
    for seed in range(6):
        write_clip(folder / f"{seed}.mp4", f"pattern {seed}", frames=20, seed=seed)
    return folder
