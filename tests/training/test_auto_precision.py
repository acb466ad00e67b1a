"""The main job with `train.precision=auto`, on a CPU with bf16 instructions and on one without."""

import numpy as np
import pytest

import reeltrain
from tests.support.runs import assert_same_run, metrics, train

AUTO = ["train.precision=auto", "train.steps=2"]
SMALL = {"frames": 5, "height": 32, "width": 32, "steps": 2}


def video(source, *overrides):
    return reeltrain.load(source, overrides=overrides).sample("a cat", **SMALL).frames


@pytest.mark.parametrize("model", ["tiny", "wan"])
def test_a_run_trains_resumes_and_samples_in_the_precision_of_the_cpu(model, cpu_precision, wan, clips, tmp_path):
    model = wan if model == "wan" else model
    train(model, clips, tmp_path / "auto", *AUTO, "train.steps=1")
    run = train(model, clips, tmp_path / "auto", *AUTO)
    assert_same_run(run, train(model, clips, tmp_path / "named", *AUTO, f"train.precision={cpu_precision}"))
    expected = video(run, f"train.precision={cpu_precision}")
    for source in (run, run / "final"):
        np.testing.assert_array_equal(video(source), expected)


def test_the_two_kinds_of_cpu_differ_only_by_rounding(cpu_precision, wan, clips, tmp_path):
    other = "fp32" if cpu_precision == "bf16" else "bf16"
    auto = metrics(train(wan, clips, tmp_path / "auto", *AUTO), "loss")
    named = metrics(train(wan, clips, tmp_path / "other", *AUTO, f"train.precision={other}"), "loss")
    assert auto != named
    assert auto == pytest.approx(named, rel=0.05)
