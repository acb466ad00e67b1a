import pytest

from tests.families.easyanimate.models import save_v5, save_v51


@pytest.fixture(scope="session")
def v51(tmp_path_factory):
    return save_v51(tmp_path_factory.mktemp("easyanimate") / "v51")


@pytest.fixture(scope="session")
def v5(tmp_path_factory):
    return save_v5(tmp_path_factory.mktemp("easyanimate") / "v5")
