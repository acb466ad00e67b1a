"""`doctor` on CUDA: all of it on a GPU, and on the pretend one the checks that a CPU would skip or run another way."""

import json
import subprocess

import pytest
import torch

from reeltrain.cli.doctor import launches, real_size
from reeltrain.cli.doctor.checks import CHECKS
from reeltrain.cli.doctor.testbed import Testbed, hardware
from reeltrain.model import offloading
from tests.support.pretend_cuda import PRETEND
from tests.support.runs import COMMAND

NARROW = real_size.Size(heads=1, ffn=256, tokens=((3, 12, 12),))
only_pretend = pytest.mark.skipif(not PRETEND, reason="a GPU runs all of doctor")


@pytest.fixture(scope="module")
def testbed(tmp_path_factory):
    return Testbed(tmp_path_factory.mktemp("doctor"))


@pytest.mark.skipif(PRETEND, reason="it needs real kernels")
def test_doctor_passes_on_this_gpu():
    job = subprocess.run([*COMMAND, "doctor", "--json"], capture_output=True, text=True)
    report = json.loads(job.stdout)
    assert torch.cuda.get_device_name() in report["machine"]["gpu"]
    assert [check for check in report["checks"] if check["result"] == "failed"] == []


@only_pretend
@pytest.mark.parametrize("name", ["attention/flash", "quantize/fp8"])
def test_a_check_passes(name, testbed):
    assert "limit" in CHECKS[name](testbed)


@only_pretend
def test_the_checks_at_real_size_work_at_a_small_one(testbed):
    assert "1 x Pretend RTX 4090" in hardware(testbed.device)["gpu"]
    assert "VRAM" in real_size.swapping(testbed, NARROW)
    assert "as a graph" in launches.still(testbed, NARROW)
    assert "allocator" in real_size.memory(testbed, NARROW)
    with pytest.raises(AssertionError, match=r"432 tokens.*MFU 0%"):  # a CPU is no 4090
        real_size.speed(testbed, NARROW)


@only_pretend
def test_a_block_that_runs_before_its_weights_arrive_is_caught(testbed, monkeypatch):
    monkeypatch.setattr(offloading._SwappedBlock, "wait", lambda guest: None)
    with pytest.raises(RuntimeError, match="did not wait for another stream"):
        CHECKS["swap/blocks"](testbed)
