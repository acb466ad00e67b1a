from functools import cache

import pytest

from tests.families.ltx2.models import save_ltx2
from tests.support.sounds import write_sounding_clips


@pytest.fixture(scope="session")
def ltx(tmp_path_factory):
    return cache(lambda version: save_ltx2(tmp_path_factory.mktemp("ltx"), version))


@pytest.fixture(scope="session")
def like_released(tmp_path_factory):
    return cache(lambda version: save_ltx2(tmp_path_factory.mktemp("ltx"), version, like_released=True))


@pytest.fixture(scope="session")
def sounding(tmp_path_factory):
    return write_sounding_clips(tmp_path_factory.mktemp("sounding"), 9)
