"""Choosing the attention kernel, also while another program uses the device."""

import itertools

import pytest
import torch

from reeltrain.model import kernels
from reeltrain.model.kernels import fastest, time_kernels

CPU = torch.device("cpu")


@pytest.mark.filterwarnings("ignore")
def test_only_kernels_that_run_are_timed():
    assert list(time_kernels(CPU, torch.float32, 64, 16, ["cudnn", "flash", "flash3", "math"])) == ["flash", "math"]


@pytest.mark.parametrize(
    ("seconds", "usual", "is_in_use", "name"),
    [
        ({"flash": 1, "cudnn": 0.97}, "flash", False, "flash"),
        ({"flash": 1, "cudnn": 0.9}, "flash", False, "cudnn"),
        ({"flash": 0.97, "cudnn": 1}, "cudnn", False, "cudnn"),
        ({"flash": 1, "cudnn": 0.9}, "flash", True, "flash"),
        ({"flash": 1.7, "cudnn": 1}, "flash", True, "cudnn"),
        ({"flash": 1, "efficient": 2}, "cudnn", True, "flash"),
        ({}, "flash", False, "auto"),
    ],
)
def test_another_kernel_must_be_clearly_faster(seconds, usual, is_in_use, name):
    assert fastest({kernel: [each] for kernel, each in seconds.items()}, usual, is_in_use=is_in_use) == name


@pytest.mark.parametrize("length", [3, 7, 13])
def test_a_burst_of_another_program_never_picks_the_slow_kernel(length, monkeypatch):
    """Here `math` plays an H100's cuDNN, and the other program makes `length` passes in a row five times slower."""
    for start in range(14):
        calls = itertools.count(-start)

        def seconds(parts, calls=calls):
            return (1.7 if torch.backends.cuda.flash_sdp_enabled() else 1) * (5 if 0 <= next(calls) < length else 1)

        monkeypatch.setattr(kernels, "_seconds", seconds)
        assert fastest(time_kernels(CPU, torch.float32, 8, 8, ["flash", "math"]), "math") == "math"


def test_a_full_device_rules_out_no_kernel(monkeypatch):
    def gradients(parts):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(kernels, "_gradients", gradients)
    with pytest.raises(torch.OutOfMemoryError):
        time_kernels(CPU, torch.float32, 8, 8, ["flash"])
