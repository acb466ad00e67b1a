"""What a release stored must open in every later one. `v1/` was written by the first, and must never be changed.

It holds two runs of two steps: `full`, from scratch, and `lora`, on its `final/`. `expected.json` has the loss of each
one's third step, and the mean of each frame of a sample.
"""

import json
import shutil
from pathlib import Path

import pytest

import reeltrain
from tests.support.runs import metrics

STORED = Path(__file__).parent / "v1"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "v1")


def moved(stored, run):
    return [f"model.name={stored / 'full/final'}"] * (run == "lora")


@pytest.mark.parametrize("run", ["full", "lora"])
def test_a_run_resumes(stored, run, command):
    places = [f"data.path={stored / 'clips'}", f"cache.dir={stored / 'cache'}", *moved(stored, run)]
    code, _, errors = command("train", stored / run, "train.steps=3", *places)
    assert code == 0, errors
    assert metrics(stored / run, "loss")[2] == pytest.approx(EXPECTED[run]["loss"], rel=1e-4)


@pytest.mark.parametrize("source", ["full", "full/final", "lora", "lora/final", "lora/loras/step-2.safetensors"])
def test_it_samples_as_it_did(stored, source):
    run, is_file = source.partition("/")[0], source.endswith(".safetensors")
    name, lora = (stored / "full/final", stored / source) if is_file else (stored / source, None)
    overrides = [*moved(stored, run), "train.precision=fp32"]
    video = reeltrain.load(name, lora=lora, overrides=overrides).sample("a cat", steps=2)
    assert video.frames.mean((1, 2, 3)).tolist() == pytest.approx(EXPECTED[run]["frames"], abs=0.1)
