import gc
import logging
import os
import sys

import pytest
import torch
from hypothesis import settings

from tests.support.browsers import launched
from tests.support.clips import write_mixed_clips
from tests.support.gpus import ON_CUDA, hide_gpus
from tests.support.models import save_wan
from tests.support.other_cpu import sitecustomize as other_cpu
from tests.support.stores import OFFLINE, proxy, s3, s3_endpoint, web  # noqa: F401 (fixtures)

# Tests compare with the CPU bit for bit, and start ranks by the dozen, so neither they nor their child processes see a
# GPU. Those in cuda/on_device do: cuda/test_cuda.py runs them in one process, which has the card to itself.
if not ON_CUDA:
    hide_gpus()
    collect_ignore = ["cuda/on_device"]

# The models are tiny, and test processes run side by side. Child processes inherit the setting.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# Probing the CPU's vector instructions, and a pool of compilers, each import torch again several times.
os.environ |= {"TORCHINDUCTOR_VEC_ISA_OK": "0", "TORCHINDUCTOR_COMPILE_THREADS": "1"}

os.environ |= OFFLINE

if os.environ.get("TEST_CPU_PRECISION"):
    other_cpu.pretend()
    paths = [os.path.dirname(other_cpu.__file__), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

# pytest would listen to this logger, and torch.compile would then print every graph for it.
torch._logging._internal.trace_log = logging.Logger("unheard")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each collection walks all that torch, transformers and diffusers have imported


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["REELTRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def wan(tmp_path_factory):
    """A small Wan pipeline in the hub's layout. Tests must not change it."""
    return save_wan(tmp_path_factory.mktemp("models") / "small-wan")


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """Five captioned items in four shapes. Tests must not change them."""
    return write_mixed_clips(tmp_path_factory.mktemp("clips"))


@pytest.fixture(params=["fp32", "bf16"])
def cpu_precision(request, monkeypatch):
    """Runs a test on both kinds of CPU. Returns what `train.precision=auto` then means in this process."""
    pretended = other_cpu.capabilities(request.param, torch.cpu.get_capabilities)
    monkeypatch.setattr(torch.cpu, "get_capabilities", pretended)
    return request.param


@pytest.fixture(scope="module")
def browser():
    with launched("chromium") as browser:
        yield browser


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs the command line in this process, which spares importing torch again. Returns (exit code, out, err)."""
    from reeltrain.cli.app import main

    package = logging.getLogger("reeltrain")
    monkeypatch.setattr(package, "handlers", [])
    monkeypatch.setattr(package, "propagate", True)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["reeltrain", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return (ended.value.code, *capsys.readouterr())

    yield run
    package.setLevel(logging.NOTSET)
