"""`train.attention_gradient=sampled` in whole runs."""

import logging
import os

import pytest
import torch

import reeltrain
from reeltrain.runs.checkpoint import Checkpoint
from reeltrain.runs.folder import RunFolder
from reeltrain.training import auto
from reeltrain.training.data import TrainingData
from tests.support.clips import write_clip
from tests.support.ranks import assert_agree, train_all
from tests.support.runs import assert_same_run, metrics, settings, train
from tests.training.test_compiling import MODELS, assert_close_runs, steps_at_each_compilation

SAMPLED = ["train.attention_gradient=sampled", "train.attention_share=0.4"]
COMMON = ["train.steps=2", "train.batch_size=2", "data.resolution=96", "lora.rank=2", "optimizer.eps=1e-4"]
# One of each kind of block. Latte's learned positions fix its size, and it attends within single frames.
FAMILIES = ["hunyuan-video-1.5", "ltx-2.3", "minimax-h3"]
if os.environ.get("EVERY_CHECK"):
    FAMILIES = [model for model in MODELS if model not in ("latte", "pixels")]


def write_clips(folder, side):
    for number in range(3):
        write_clip(folder / f"{number}.mp4", None, 9, (side, side), seed=number)
    (folder / "clips.csv").write_text("path,caption,label\n0.mp4,a cat,0\n1.mp4,the red dog,1\n2.mp4,up,0\n")
    return folder / "clips.csv"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("data"), 96)


@pytest.fixture(scope="module")
def sampled(wan, data, tmp_path_factory):
    return train(wan, data, tmp_path_factory.mktemp("sampled") / "run", *COMMON, *SAMPLED)


def shares(run):
    folder = RunFolder(run)
    return Checkpoint.open(folder.checkpoint_path(folder.steps()[-1])).index["run"]["attention_shares"]


def assert_sampled(run, exact):
    """The loss is exact, and the gradient is near the exact one, but not the same."""
    assert metrics(run, "loss")[0] == pytest.approx(metrics(exact, "loss")[0], rel=1e-5)
    assert 1e-6 < abs(metrics(run, "grad_norm")[0] / metrics(exact, "grad_norm")[0] - 1) < 0.5


def test_the_forward_pass_is_exact_and_the_gradient_is_drawn(wan, data, sampled, tmp_path):
    assert_sampled(sampled, train(wan, data, tmp_path / "run", *COMMON))
    assert shares(sampled)["variance"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        "train.recompute=all train.micro_batch_tokens=1",
        "train.recompute=keep_attention",
        "train.recompute=offload_attention train.slice_tokens=40",
    ],
)
def test_memory_settings_draw_the_same_blocks(keys, wan, data, sampled, tmp_path):
    assert_close_runs(train(wan, data, tmp_path / "run", *COMMON, *SAMPLED, *keys.split()), sampled)


@pytest.mark.slow
def test_compiled_blocks_share_one_graph_and_draw_the_same_blocks(wan, data, sampled, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(auto, "_can_compile", lambda device: True)
    keys = [*COMMON, *SAMPLED, "train.recompute=keep_attention"]
    run, made = steps_at_each_compilation(wan, data, tmp_path / "traced", *keys)
    assert made
    assert not any(made)
    assert_close_runs(run, sampled)
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        assert_close_runs(train(wan, data, tmp_path / "run", *keys, "train.compile=true"), sampled)
    assert "eagerly" not in caplog.text


@pytest.mark.slow
def test_ranks_draw_the_same_blocks_and_measure_the_same_variance(wan, data, sampled, tmp_path):
    layouts = {"replicated": [], "sharded": ["parallel.shard=2"], "sequence": ["parallel.sequence=2"]}
    recipes = [settings(wan, data, tmp_path / name, *COMMON, *SAMPLED, *keys) for name, keys in layouts.items()]
    train_all(2, recipes)
    for name in layouts:
        assert_agree(tmp_path / name, sampled)
        assert shares(tmp_path / name)["variance"] == pytest.approx(shares(sampled)["variance"], rel=0.05)


@pytest.mark.slow
def test_a_run_chooses_its_shares_says_so_and_resumes_with_them(wan, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(TrainingData, "measures_before", lambda _, step: step in (1, 3))
    caplog.set_level(logging.INFO, "reeltrain")
    data, keys = write_clips(tmp_path, 288), ["data.resolution=288", "lora.rank=2", SAMPLED[0]]
    unbroken = train(wan, data, tmp_path / "unbroken", *keys, "train.steps=3")
    assert shares(unbroken)["step"] == 3
    assert 0 < shares(unbroken)["variance"] < 0.1
    assert f"From step 3, attention's gradient is sampled on {sum(shares(unbroken)['shares']) / 2:.0%}" in caplog.text
    caplog.clear()
    for steps in (1, 3):
        resumed = train(wan, data, tmp_path / "resumed", *keys, f"train.steps={steps}", f"cache.dir={tmp_path}")
    assert_same_run(resumed, unbroken)
    assert caplog.text.count("From step") == 2


def test_short_clips_stay_exact(wan, data, tmp_path, caplog):
    caplog.set_level(logging.INFO, "reeltrain")
    runs = (
        train(wan, data, tmp_path / how, *COMMON, f"train.attention_gradient={how}") for how in ("exact", "sampled")
    )
    assert_same_run(*runs)
    assert "would not be faster on clips this short" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("model", FAMILIES)
def test_every_family(model, tmp_path):
    keys = [*MODELS[model](tmp_path), *COMMON, "train.steps=1", "train.batch_size=1", "data.resolution=160"]
    data = write_clips(tmp_path, 160)
    assert_sampled(train("", data, tmp_path / "sampled", *keys, *SAMPLED), train("", data, tmp_path / "exact", *keys))


def test_a_share_without_sampling_is_refused(wan, data, tmp_path):
    with pytest.raises(reeltrain.ReeltrainError, match=r"train\.attention_share has no effect without"):
        train(wan, data, tmp_path / "run", SAMPLED[1])
