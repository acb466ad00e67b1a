"""`v1-families/` was written by the first release, and must never be changed.

It holds a LoRA run of two steps on each family, one with references, a pair of experts and a run of two shards, with
their base models and data. For each, `expected.json` has the keys that it was given, the losses of an unbroken run's
steps 3 and 4, and the mean colour of each frame of a sample.
"""

import json
import shutil
from pathlib import Path

import pytest

import reeltrain
from tests.support.runs import metrics

STORED = Path(__file__).parent / "v1-families"
EXPECTED = json.loads((STORED / "expected.json").read_text())


def places(run):
    return [key.format(STORED) for key in EXPECTED[run]["places"]]


@pytest.mark.parametrize("run", EXPECTED)
def test_the_command_that_started_a_run_resumes_it(run, tmp_path, command):
    out = shutil.copytree(STORED / run, tmp_path / run)
    keys = [*places(run), *EXPECTED[run]["given"], "train.steps=4", "parallel.shard=1"]
    code, _, errors = command("train", "--out", out, *keys)
    assert code == 0, errors
    assert "Resuming from step 2" in errors
    for part, losses in EXPECTED[run]["losses"].items():
        assert metrics(out / part, "loss")[2:] == pytest.approx(losses, rel=1e-4)


@pytest.mark.parametrize("inside", ["", "final"])
@pytest.mark.parametrize("run", EXPECTED)
def test_it_samples_as_it_did(run, inside):
    request = {"label": "cat"} if run == "latte" else {"prompt": "a cat"}
    if run == "references":
        request["references"] = [STORED / "pictures/0/0.png"]
    overrides = [*(key for key in places(run) if key.startswith("model.")), "train.precision=fp32"]
    video = reeltrain.load(STORED / run / inside, overrides=overrides).sample(**request, steps=4)
    assert video.frames.mean((1, 2)).ravel().tolist() == pytest.approx(EXPECTED[run]["colours"], abs=0.02)
