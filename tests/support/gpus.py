"""Which processes of the test suite see a GPU, and counting the times that the host waits for one."""

import json
import os
import warnings
from contextlib import contextmanager

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

_ON_CUDA, _VISIBLE, _BEFORE = "REELTRAIN_TEST_ON_CUDA", "CUDA_VISIBLE_DEVICES", "REELTRAIN_TEST_VISIBLE_BEFORE"
ON_CUDA = _ON_CUDA in os.environ


def hide_gpus():
    os.environ.setdefault(_BEFORE, json.dumps(os.environ.get(_VISIBLE)))  # an xdist worker finds them hidden already
    os.environ[_VISIBLE] = "-1"


def environment_with_gpus():
    """For a process that sees the GPUs that the user's shell does."""
    environment = os.environ | {_ON_CUDA: "1", _VISIBLE: json.loads(os.environ[_BEFORE])}
    return {name: value for name, value in environment.items() if value is not None}


@contextmanager
def syncs_by_step():
    """Yields a list that gets, at each optimizer update, the source lines that have synchronised since the last."""
    steps = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "called a synchronizing CUDA operation")

        def end_step(*_):
            steps.append([f"{each.filename}:{each.lineno}" for each in caught if "called a sync" in str(each.message)])
            caught.clear()

        torch.cuda.set_sync_debug_mode("warn")
        try:
            with register_optimizer_step_post_hook(end_step):
                yield steps
        finally:
            torch.cuda.set_sync_debug_mode("default")
