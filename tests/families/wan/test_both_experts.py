"""Both of Wan 2.2's experts from one command."""

from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import WanPipeline

import reeltrain
from reeltrain.errors import ReeltrainError
from tests.support.models import save_wan
from tests.support.runs import assert_same_run, settings, stored, train

BOTH = ["model.expert=both", "optimizer.lr=0.02"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_wan(tmp_path_factory.mktemp("experts"), two_experts=True)


@pytest.fixture(scope="module")
def run(model, clips, tmp_path_factory):
    return train(model, clips, tmp_path_factory.mktemp("run"), *BOTH)


def assert_same_video(source, stock):
    size = {"height": 32, "width": 32}
    stock.set_progress_bar_config(disable=True)
    expected = stock("a cat", generator=torch.Generator().manual_seed(0), num_inference_steps=6, num_frames=5, **size)
    ours = reeltrain.load(source, overrides=["train.precision=fp32"]).sample("a cat", steps=6, frames=5, **size)
    assert np.abs(ours.frames - expected.frames[0] * 255).max() < 0.6


def test_each_expert_trains_as_it_would_alone(run, model, clips, tmp_path):
    train(model, clips, tmp_path / "resumed", *BOTH, "train.steps=2")
    resumed = train(model, clips, tmp_path / "resumed", *BOTH)
    for expert in ("high", "low"):
        assert_same_run(run / expert, train(model, clips, tmp_path / expert, *BOTH, f"model.expert={expert}"))
        assert_same_run(run / expert, resumed / expert)


def test_the_two_files_load_in_the_stock_pipeline(run, model):
    stock = WanPipeline.from_pretrained(model)
    stock.load_lora_weights(run / "final/high_noise.safetensors")
    stock.load_lora_weights(run / "final/low_noise.safetensors", load_into_transformer_2=True)
    assert_same_video(run, stock)
    assert_same_video(run / "final", stock)


def test_export_gives_two_files_or_one_merged_model(run, command, tmp_path):
    _, printed, _ = command("export", run, "--format", "kohya", "--out", tmp_path / "cat.safetensors")
    assert printed.split() == [str(tmp_path / f"cat_{expert}_noise.safetensors") for expert in ("high", "low")]
    assert command("export", run, "--format", "model", "--out", tmp_path / "merged")[0] == 0
    assert_same_video(run, WanPipeline.from_pretrained(tmp_path / "merged"))


def test_a_full_run_gives_one_pipeline(model, clips, tmp_path):
    keys = settings(model, clips, tmp_path, "lora.rank=0", "train.steps=1", "optimizer.lr=0.02", "data.resolution=32")
    run = reeltrain.train(reeltrain.Recipe.load(Path(__file__).parents[3] / "recipes/wan-two-experts.yaml", keys))
    assert stored(run / "low")
    assert_same_video(run, WanPipeline.from_pretrained(run / "final"))


def test_the_two_kinds_of_run_folder_are_not_mixed(run, model, clips):
    with pytest.raises(ReeltrainError, match=r"model\.expert=both"):
        train(model, clips, run)
    with pytest.raises(ReeltrainError, match="single network"):
        train(model, clips, run / "high", *BOTH)
