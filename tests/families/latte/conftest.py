import pytest

from tests.families.latte.models import save_latte_1, save_vae
from tests.support.clips import write_clip


@pytest.fixture(scope="session")
def vae(tmp_path_factory):
    return save_vae(tmp_path_factory.mktemp("vae"))


@pytest.fixture(scope="session")
def latte_1(tmp_path_factory):
    return save_latte_1(tmp_path_factory.mktemp("latte-1"), num_layers=2)


@pytest.fixture(scope="session")
def class_folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classes")
    for seed, name in enumerate(["cat/0.mp4", "dog/1.mp4"]):
        write_clip(folder / name, None, frames=12, seed=seed)
    return folder
