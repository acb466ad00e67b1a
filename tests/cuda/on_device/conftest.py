import gc

import pytest

from reeltrain.training import auto
from tests.support.pretend_cuda import PRETEND


@pytest.fixture(autouse=True)
def _quick_collections():
    """Every run on CUDA ends with a collection, which would walk through all of the libraries' objects each time."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _no_trace_for_small_runs(monkeypatch):
    """On CUDA every run traces its memory, which takes half of a test's time and never touches the device.

    On the pretend one, only runs that set `train.memory_gib` do, as on a CPU.
    """
    if PRETEND:
        choose = auto.choose_if_roomy
        monkeypatch.setattr(auto, "choose_if_roomy", lambda *arguments: choose(*arguments[:-1], "cpu"))
