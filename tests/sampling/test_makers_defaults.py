"""Each model samples as its makers do, unless it is told otherwise."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from diffusers import EulerAncestralDiscreteScheduler, WanPipeline

import reeltrain
from reeltrain.core.errors import ReeltrainError
from reeltrain.recipe.resolve import resolve
from reeltrain.recipe.wiring import build_scheduler
from tests.families.opensora import small
from tests.support.configs import write_wan_configs
from tests.support.models import TI2V_VAE, WAN_NEGATIVE, save_wan, with_shift
from tests.support.runs import train

STORED = Path(__file__).parents[1] / "formats/v1-families"
SMALL = {"seed": 5, "frames": 5, "height": 16, "width": 16}
FP32 = ["train.precision=fp32"]
I2V = {"in_channels": 36, "out_channels": 16}
CLIP = I2V | {"image_dim": 1280, "added_kv_proj_dim": 5120}
P480, P720 = 480 * 832, 720 * 1280


def resolved(model, *keys):
    return resolve(reeltrain.Recipe.load(None, [f"model.name={model}", *keys]))


def update(file, values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


@pytest.mark.parametrize(
    ("name", "size", "network", "expected"),
    [
        ("renamed", "1.3B", {}, (50, 6, 8, P480, 81)),
        ("renamed", "14B", {}, (50, 5, 5, P480, 81)),
        ("720p/Wan2.1-I2V-14B-480P", "14B", CLIP, (40, 5, 3, P480, 81)),
        ("Wan2.1-I2V-14B-720P", "14B", CLIP, (40, 5, 5, P720, 81)),
        ("models--Wan-AI--Wan2.1-I2V-14B-720P/snapshots/abc", "14B", CLIP, (40, 5, 5, P720, 81)),
        ("720p/renamed", "14B", CLIP, (40, 5, 5, P480, 81)),
        ("renamed", "14B", CLIP | {"pos_embed_seq_len": 514}, (50, 5, 16, P720, 81)),
        ("pair", "14B", {}, (40, (4, 3), 12, P480, 81)),
        ("pair", "14B", I2V, (40, 3.5, 5, P480, 81)),
        ("ti2v", "14B", {"in_channels": 48, "out_channels": 48}, (50, 5, 5, 704 * 1280, 121)),
    ],
)
def test_wan(name, size, network, expected, tmp_path):
    folder = write_wan_configs(tmp_path / name, size)
    update(folder / "transformer/config.json", network)
    update(folder / "model_index.json", {"boundary_ratio": 0.875} if name == "pair" else {})
    update(folder / "vae/config.json", TI2V_VAE if name == "ti2v" else {})
    recipe, family = resolved(folder)
    sampling, shift = recipe.sampling, build_scheduler(recipe, family).config.flow_shift
    assert (sampling.steps, sampling.guidance, shift, recipe.data.max_pixels, recipe.data.frames) == expected
    assert sampling.negative_prompt == WAN_NEGATIVE


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return save_wan(tmp_path_factory.mktemp("experts"), two_experts=True)


@pytest.mark.parametrize(
    ("keys", "ours", "stock"),
    [
        ([], {}, (40, 4.0, 3.0)),
        (["model.expert=low"], {"steps": 6}, (6, 4.0, 3.0)),
        ([], {"steps": 6, "guidance": 2}, (6, 2.0, 2.0)),
        (["sampling.guidance=[3.5,1]"], {"steps": 6}, (6, 3.5, 1.0)),
        ([], {"steps": 6, "guidance": 1}, (6, 1.0, 1.0)),
    ],
)
def test_two_experts_against_the_stock_pipeline(keys, ours, stock, pair):
    pipeline = with_shift(WanPipeline.from_pretrained(pair), 12.0)
    pipeline.set_progress_bar_config(disable=True)
    options = dict(zip(("num_inference_steps", "guidance_scale", "guidance_scale_2"), stock, strict=True))
    options |= {"num_frames": 5, "height": 16, "width": 16, "generator": torch.Generator().manual_seed(5)}
    expected = pipeline("a cat", negative_prompt=WAN_NEGATIVE, **options).frames[0] * 255
    video = reeltrain.load(pair, overrides=FP32 + keys).sample("a cat", **SMALL, **ours)
    assert np.abs(video.frames - expected).max() < 0.55
    if stock[0] == 40:
        assert (pipeline.scheduler.timesteps >= 875).sum() == 26


def test_guidance_by_expert_needs_two(wan):
    with pytest.raises(ReeltrainError, match="each of two experts"):
        resolved(wan, "sampling.guidance=[4,3]")


def test_the_makers_negative_prompt_may_go_unused(wan, clips, tmp_path):
    keys = ["train.steps=1", "sampling.guidance=1", "validation.prompts=null", "validation.steps=1", "data.frames=5"]
    run = train(wan, clips, tmp_path / "run", *keys)
    for source in (run, run / "final"):
        assert reeltrain.load(source).sample("a cat", steps=1, **SMALL).frames.shape == (5, 16, 16, 3)
    with pytest.raises(ReeltrainError, match="no effect at guidance 1"):
        reeltrain.load(run).sample("a cat", negative_prompt="blurry")


def test_a_model_from_scratch_has_no_negative_prompt(wan):
    assert resolved(wan, "model.from_scratch=true").recipe.sampling.negative_prompt == ""
    assert resolved("tiny").recipe.sampling.negative_prompt == ""


def test_open_sora_plan(tmp_path):
    keys = small.save_transformer(tmp_path), "model.vae=pixels", "model.text_encoder=words"
    recipe, family = resolved(*keys)
    assert (recipe.sampling.steps, recipe.sampling.guidance) == (100, 7.5)
    assert recipe.sampling.negative_prompt.startswith("nsfw, lowres, bad anatomy")
    ours, theirs = build_scheduler(recipe, family), EulerAncestralDiscreteScheduler()
    for scheduler in (ours, theirs):
        scheduler.set_timesteps(100)
    assert type(ours) is type(theirs)
    assert torch.equal(ours.sigmas, theirs.sigmas)
    for other in ("objective.kind=flow", "objective.prediction=clean"):
        assert resolved(*keys, other).recipe.sampling.scheduler == "auto"
        with pytest.raises(ReeltrainError, match="euler_ancestral cannot follow"):
            resolved(*keys, other, "sampling.scheduler=euler_ancestral")


@pytest.mark.parametrize("version", ["v5.1", "v5"])
def test_easyanimate(version):
    vae = f"model.vae={STORED}/models/easyanimate-v5.1/vae"
    sampling = resolved(STORED / f"models/easyanimate-{version}", vae).recipe.sampling
    assert (sampling.steps, sampling.guidance) == (50, 6)
    assert sampling.negative_prompt.startswith("Twisted body, limb deformities")


@pytest.mark.parametrize("run", ["experts", "opensora"])
def test_the_command_that_started_a_stored_run_keeps_its_sampling(run, command, tmp_path):
    def settings(folder):
        runs = sorted(file.parent for file in folder.rglob("metrics.jsonl"))
        recipes = [yaml.safe_load((part / "recipe.yaml").read_text()) for part in runs]
        notes = json.loads((folder / "final/reeltrain.json").read_text())["defaults"]
        return [part["sampling"] for part in (*recipes, notes)]

    expected = json.loads((STORED / "expected.json").read_text())[run]
    out = shutil.copytree(STORED / run, tmp_path / run)
    keys = [key.format(STORED) for key in expected["places"]] + expected["given"]
    assert command("train", "--out", out, *keys, "train.steps=3")[0] == 0
    for now, before in zip(settings(out), settings(STORED / run), strict=True):
        assert before.items() <= now.items()
