"""With TEST_CPU_PRECISION=bf16 or fp32, `train.precision=auto` resolves as on that kind of CPU. torch emulates bf16.

conftest.py puts this folder on PYTHONPATH, so that the processes that tests start pretend too.
"""

import os
import sys


def capabilities(precision, real):
    """Returns a stand-in for `torch.cpu.get_capabilities`."""
    return lambda: {**real(), "avx512_bf16": precision == "bf16", "amx_bf16": False}


def pretend():
    import torch

    torch.cpu.get_capabilities = capabilities(os.environ["TEST_CPU_PRECISION"], torch.cpu.get_capabilities)


if __name__ == "sitecustomize":  # some commands must not import torch, so this waits for one that does
    sys.addaudithook(lambda event, given: event == "import" and given[0] == "reeltrain.parallel.devices" and pretend())
