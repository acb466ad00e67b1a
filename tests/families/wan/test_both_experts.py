"""Both of Wan 2.2's experts from one command."""

import itertools
import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import WanPipeline
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_post_hook

import reeltrain
from reeltrain.core.errors import ReeltrainError
from reeltrain.runs.folder import RunFolder
from reeltrain.runs.logs import read_rows
from reeltrain.training.stopping import Stopped
from tests.formats.test_released_families import EXPECTED, STORED, places
from tests.support.models import WAN_NEGATIVE, save_wan, with_shift
from tests.support.runs import assert_same_run, metrics, settings, stored, train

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
    options = {"guidance_scale": 4.0, "guidance_scale_2": 3.0, "num_inference_steps": 6, "num_frames": 5, **size}
    expected = stock("a cat", WAN_NEGATIVE, generator=torch.Generator().manual_seed(0), **options)
    ours = reeltrain.load(source, overrides=["train.precision=fp32"]).sample("a cat", steps=6, frames=5, **size)
    assert np.abs(ours.frames - expected.frames[0] * 255).max() < 0.6


def test_each_expert_trains_as_it_would_alone(run, model, clips, tmp_path):
    train(model, clips, tmp_path / "resumed", *BOTH, "train.steps=2")
    resumed = train(model, clips, tmp_path / "resumed", *BOTH)
    for expert in ("high", "low"):
        assert_same_run(run / expert, train(model, clips, tmp_path / expert, *BOTH, f"model.expert={expert}"))
        assert_same_run(run / expert, resumed / expert)


def test_the_two_files_load_in_the_stock_pipeline(run, model):
    stock = with_shift(WanPipeline.from_pretrained(model), 12.0)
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


TURNS = [*BOTH, "checkpoint.every=2", "validation.every=2", "validation.prompts=a cat", "validation.steps=6"]
TURNS += ["sampling.frames=1", "sampling.height=32", "sampling.width=32", "data.held_out=0.2", "train.steps=6"]


@pytest.fixture(scope="module")
def in_turns(model, clips, tmp_path_factory):
    return train(model, clips, tmp_path_factory.mktemp("turns"), *TURNS)


def test_the_experts_take_turns_and_share_their_previews_and_report(in_turns):
    saved = sorted(in_turns.glob("*/loras/*"), key=lambda file: file.stat().st_mtime_ns)
    assert [f"{file.parts[-3]} {file.stem[5:].removesuffix(f'_{file.parts[-3]}_noise')}" for file in saved] == [
        "high 2",
        "low 2",
        "low 4",
        "high 4",
        "high 6",
        "low 6",
    ]
    assert sorted(file.name for file in in_turns.rglob("step-*-0.png") if file.parent.name == "samples") == [
        f"step-0000000{step}-0.png" for step in (0, 2, 4, 6)
    ]
    together = reeltrain.load(in_turns).sample("a cat", steps=6).frames[0]
    assert np.array_equal(Image.open(in_turns / "samples/step-00000006-0.png"), together)
    assert not np.array_equal(reeltrain.load(in_turns / "low").sample("a cat", steps=6).frames[0], together)
    [report] = in_turns.rglob("report.html")
    assert all(words in report.read_text() for words in ("High-noise expert", "Low-noise expert", ">Finished<"))
    assert reeltrain.load(in_turns / "best").sample("a cat", steps=2).frames.any()


def test_eval_gives_each_expert_the_loss_that_its_run_logged(in_turns, command):
    figures = json.loads(command("eval", in_turns, "--no-ema", "--json")[1])
    logged = {name: list(read_rows(in_turns / name / "held_out.jsonl"))[-1] for name in ("low", "high")}
    assert figures["by_noise"] == pytest.approx(logged["low"]["by_noise"] + logged["high"]["by_noise"], rel=1e-4)
    assert figures["experts"]["high"]["loss"] == pytest.approx(logged["high"]["loss"], rel=1e-4)


def test_a_runs_best_can_be_frozen_or_continued(in_turns, model, clips, tmp_path):
    best = [
        in_turns / name / f"loras/step-{RunFolder(in_turns / name).best_step()}_{name}_noise.safetensors"
        for name in ("high", "low")
    ]
    keys = ["train.steps=1", f"model.loras=[{in_turns / 'best'}]", f"lora.init_from={in_turns / 'best'}"]
    recipe = reeltrain.Recipe.load(train(model, clips, tmp_path, *keys, "model.expert=low") / "recipe.yaml")
    assert ([lora.file for lora in recipe.model.loras], recipe.lora.init_from) == (best, best[1])
    with pytest.raises(ReeltrainError, match=r"Set model\.expert to high or low"):
        train(model, clips, tmp_path / "both", *keys, *BOTH)


@pytest.mark.parametrize(("expert", "step"), [("high", 1), ("low", 3)])
@pytest.mark.slow
def test_any_stop_leaves_a_pair_that_its_folder_resumes(in_turns, model, clips, expert, step, tmp_path, command):
    run, updates = tmp_path / "run", itertools.count(1)

    def stop(*_):
        if next(updates) == step + 2 * (expert == "low"):
            signal.raise_signal(signal.SIGTERM)

    with register_optimizer_step_post_hook(stop), pytest.raises(Stopped):
        train(model, clips, run, *TURNS)
    assert RunFolder(run / expert).steps()
    assert not (run / "final").exists()
    assert command("export", run, "--format", "comfyui", "--out", tmp_path / "pair.safetensors")[0] == 0
    stock = with_shift(WanPipeline.from_pretrained(model), 12.0)
    stock.load_lora_weights(tmp_path / "pair_high_noise.safetensors")
    stock.load_lora_weights(tmp_path / "pair_low_noise.safetensors", load_into_transformer_2=True)
    assert_same_video(run, stock)
    assert command("train", run)[0] == 0
    for name in ("high", "low"):
        assert_same_run(run / name, in_turns / name)


def test_a_pair_of_the_first_release_resumes_from_its_folder(tmp_path, command):
    run = shutil.copytree(STORED / "experts", tmp_path / "run")
    code, _, errors = command("train", run, *places("experts"), "train.steps=4", f"cache.dir={tmp_path / 'cache'}")
    assert code == 0, errors
    for name, losses in EXPECTED["v1-families/experts"]["losses"].items():
        assert metrics(run / name, "loss")[2:] == pytest.approx(losses, rel=1e-4)
