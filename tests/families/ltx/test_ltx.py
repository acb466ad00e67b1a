"""LTX-Video against diffusers' pipeline."""

import json
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from diffusers import LTXPipeline
from safetensors.torch import load_file

import reeltrain
from reeltrain.recipe.resolve import resolve
from reeltrain.training.setup import load_data
from tests.docs.pages import blocks
from tests.families.ltx.models import save_ltx
from tests.support.batches import training_batch
from tests.support.clips import write_clip
from tests.support.plugins import installed
from tests.support.runs import settings, train


@pytest.fixture(scope="module")
def ltx(tmp_path_factory):
    return save_ltx(tmp_path_factory.mktemp("ltx"))


def assert_same_video(source, stock, fps=12):
    stock.set_progress_bar_config(disable=True)
    size = {"height": 32, "width": 64}
    options = {"num_frames": 9, "num_inference_steps": 4, "frame_rate": fps, "output_type": "np", **size}
    expected = stock("a red cat", "blurry", generator=torch.Generator().manual_seed(2), **options).frames[0]
    model = reeltrain.load(source, overrides=["train.precision=fp32"])
    ours = model.sample("a red cat", negative_prompt="blurry", seed=2, steps=4, frames=9, fps=fps, **size)
    assert np.abs(ours.frames - expected * 255).max() < 0.55
    return ours.frames


@pytest.mark.parametrize("family", ["ltx-video", "my-ltx"])
def test_a_sample_equals_the_stock_pipelines_at_each_frame_rate(ltx, family, tmp_path):
    example = installed(tmp_path, "my_ltx", blocks("adding-a-family.md", "python")[0], families={"ltx": "Ltx"})
    with example if family == "my-ltx" else nullcontext():
        assert resolve(reeltrain.Recipe(model={"name": str(ltx)})).family.name == family
        slow, fast = (assert_same_video(ltx, LTXPipeline.from_pretrained(ltx), fps) for fps in (4, 30))
    assert np.abs(slow.astype(int) - fast).max() > 2


def test_a_vae_with_timestep_conditioning_decodes_as_in_the_pipeline(tmp_path):
    model = save_ltx(tmp_path, timestep_conditioning=True)
    assert_same_video(model, LTXPipeline.from_pretrained(model))


def test_a_lora_and_the_merged_model_load_in_diffusers(ltx, clips, tmp_path, command):
    run = train(ltx, clips, tmp_path / "run", "optimizer.lr=0.05", "lora.rank=4", "data.fps=16")
    stock = LTXPipeline.from_pretrained(ltx)
    base = assert_same_video(ltx, stock)
    stock.load_lora_weights(run / "final")
    assert np.abs(assert_same_video(run, stock).astype(int) - base).max() > 2
    assert command("export", run, "--format", "model", "--out", tmp_path / "merged")[0] == 0
    assert_same_video(run, LTXPipeline.from_pretrained(tmp_path / "merged"))
    assert "diffusion_model.transformer_blocks.1.ff.net.2.lora_B.weight" in load_file(run / "loras/step-4.safetensors")


def test_training_sees_the_pipelines_latents_and_the_clips_true_rate(ltx, tmp_path):
    write_clip(tmp_path / "clips/a.mp4", frames=20, fps=30)
    data = load_data(
        *resolve(reeltrain.Recipe.load(None, settings(ltx, tmp_path / "clips", tmp_path, "data.stride=2")))
    )
    assert training_batch(data).inputs["fps"].tolist() == [15]
    [request] = data.builder.clip_encodings(data.dataset.example(data.dataset.items[0], 0))
    vae = LTXPipeline.from_pretrained(ltx).vae
    mean = vae.encode(request.load()[None]).latent_dist.mean
    expected = LTXPipeline._normalize_latents(mean, vae.latents_mean, vae.latents_std, vae.config.scaling_factor)
    torch.testing.assert_close(data.source.cache.get(request)["mean"], expected[0])


@pytest.mark.slow
def test_plan_takes_the_released_size(tmp_path, command):
    configs = {
        "transformer": {"_class_name": "LTXVideoTransformer3DModel"},
        "vae": {"_class_name": "AutoencoderKLLTXVideo"},
    }
    configs |= {"text_encoder": {"model_type": "t5", "d_model": 4096}, "tokenizer": {}}
    for name, config in configs.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / ("config.json" if config else "tokenizer.json")).write_text(json.dumps(config))
    plan = json.loads(command("plan", "--model", tmp_path, "--device", "4090", "--json")[1])
    assert plan["fits"]
    assert not plan["notes"]
    assert plan["trained_weights"] == 28 * 32 * (8 * 2 * 2048 + 2 * 5 * 2048)


def test_one_step_gives_a_video_although_the_schedule_is_stretched(ltx):
    assert reeltrain.load(ltx).sample("a red cat", steps=1, frames=1, height=32, width=32).frames.std() > 0
