"""Starting runs as users do, and reading what they leave."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import reeltrain
from reeltrain.runs.folder import RunFolder

SHARED = Path(__file__).resolve().parents[3] / "shared"
COMMAND = [sys.executable, "-m", "reeltrain"]
QUICK = ["train.steps=4", "train.precision=fp32", "data.frames=9", "validation.prompts=[]", "optimizer.warmup_steps=0"]


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"../shared/{name} is absent")
    return SHARED / name


def settings(model, data, out, *overrides):
    return [f"model.name={model}", f"data.path={data}", f"out={out}", *QUICK, *overrides]


def train(model, data, out, *overrides):
    return reeltrain.train(reeltrain.Recipe.load(None, settings(model, data, out, *overrides)))


def cli(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


def metrics(run, key=None):
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return rows if key is None else [row[key] for row in rows]


def stored(run, group="weights"):
    return {name: tensor.clone() for name, tensor in RunFolder(run).newest().group(group).items()}


def assert_same_run(first, second):
    """Bit for bit."""
    for key in ("step", "loss", "lr", "grad_norm"):
        assert metrics(first, key) == metrics(second, key), key
    assert stored(first)
    for group in ("weights", "ema", "optimizer"):
        torch.testing.assert_close(stored(first, group), stored(second, group), rtol=0, atol=0)


def start(*arguments, **options):
    return subprocess.Popen([*COMMAND, *map(str, arguments)], stderr=subprocess.PIPE, text=True, **options)


def logged_steps(run):
    return (run / "metrics.jsonl").read_bytes().count(b"\n") if (run / "metrics.jsonl").exists() else 0


def wait_for_step(process, run, step):
    deadline = time.monotonic() + 240
    while logged_steps(run) < step:
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.005)
