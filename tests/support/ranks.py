"""Real jobs of several processes on the loopback address. As a script, it trains each recipe of a JSON list."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import metrics

ROOT = Path(__file__).resolve().parents[2]
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(ranks, *arguments, launcher=None):
    place = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"] if launcher is None else launcher
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *place, *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | ENVIRONMENT, cwd=ROOT, stderr=subprocess.PIPE, text=True)


def train_all(ranks, recipes):
    """Launches are slow, so one serves many runs."""
    job = torchrun(ranks, "-m", "tests.support.ranks", json.dumps(recipes))
    try:
        errors = job.communicate(timeout=500)[1]
    finally:
        job.terminate()
    assert job.returncode == 0, errors[-6000:]


def assert_agree(run, expected):
    for key in ("step", "loss", "grad_norm"):
        assert metrics(run, key) == pytest.approx(metrics(expected, key), rel=1e-4), key


if __name__ == "__main__":
    import reeltrain

    for overrides in json.loads(sys.argv[1]):
        print(*overrides, file=sys.stderr)
        reeltrain.train(reeltrain.Recipe.load(None, overrides))
