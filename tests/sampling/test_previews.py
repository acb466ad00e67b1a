"""Previews with their own LoRAs, guidance, sampler, size and seed."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import reeltrain
from reeltrain.results.trained import TrainedModel
from reeltrain.sampling.sampler import Sampler
from tests.support.loras import plain_lora, speed_up
from tests.support.models import save_wan
from tests.support.runs import assert_same_run, train

RUN = ["train.steps=2", "validation.every=1", "optimizer.lr=0.05", "data.frames=1", "lora.rank=2"]
PROMPT = "validation.prompts=[{prompt: a cat, frames: 1, height: 32, width: 16, seed: 7}]"
FAST = [PROMPT, "validation.steps=4", "validation.guidance=1", "validation.scheduler=lcm"]
AS_PREVIEW = {"frames": 1, "height": 32, "width": 16, "seed": 7, "steps": 4, "guidance": 1}


@pytest.fixture
def latents(monkeypatch):
    """What each batch is denoised to."""
    found, denoise = [], Sampler.denoise
    monkeypatch.setattr(Sampler, "denoise", lambda *given: found.append(denoise(*given)) or found[-1])
    return found


def sample(source, loras):
    return reeltrain.load(source, lora=loras, overrides=["sampling.scheduler=lcm"]).sample("a cat", **AS_PREVIEW)


def distance(first, second):
    return ((first[0] - second[0]).norm() / second[0].norm()).item()


@pytest.mark.parametrize(
    ("keys", "tolerance"),
    [
        (["lora.kind=dora", "ema.decay=0.5"], 1e-5),
        (["model.quantize=int8", "train.swap_blocks=2", "lora.targets=attn1"], 0.01),
        (["lora.rank=0"], 1e-5),
    ],
    ids=["dora", "quantised", "full"],
)
def test_a_preview_has_the_lora_and_training_does_not(wan, clips, tmp_path, latents, keys, tolerance):
    lora = f"{speed_up(tmp_path / 'fast.safetensors')}:0.5"
    run = train(wan, clips, tmp_path / "run", *RUN, *keys, *FAST, f"validation.loras={lora}")
    assert_same_run(run, train(wan, clips, tmp_path / "plain", *RUN, *keys))
    preview, video = latents[-1], sample(run, lora)
    assert distance(preview, latents[-1]) < tolerance
    picture = np.asarray(Image.open(max((run / "samples").glob("*.png"))))
    assert np.abs(picture.astype(int) - video.frames[0]).max() <= 1

    (tmp_path / "fast.safetensors").unlink()  # the run's result does not need it
    sample(run / "final", None)
    assert distance(preview, latents[-1]) > 0.1
    sampling = TrainedModel.open(run / "final").recipe.sampling
    assert (sampling.steps, sampling.guidance, sampling.scheduler) == (50, 5, "auto")


def test_each_expert_gets_its_own_lora_and_its_saves_are_named_for_it(clips, tmp_path, latents, command):
    model = save_wan(tmp_path / "a14b", two_experts=True)
    files = [str(speed_up(tmp_path / f"fast_{part}_noise.safetensors", n)) for n, part in enumerate(("high", "low"))]
    keys = [*RUN, PROMPT, "validation.guidance=1", "validation.sigmas=[1,0.9,0.6]", "model.expert=both"]
    keys += ["checkpoint.every=1", "checkpoint.keep=1", "sampling.negative_prompt=blurry"]
    run = train(model, clips, tmp_path / "run", *keys, f"validation.loras={json.dumps(files)}")
    preview, overrides = latents[-1], ["sampling.sigmas=[1,0.9,0.6]", "sampling.negative_prompt="]
    reeltrain.load(run, lora=files, overrides=overrides).sample("a cat", **AS_PREVIEW | {"steps": 3})
    assert distance(preview, latents[-1]) < 1e-5

    saved = run / "low/loras/step-1_low_noise.safetensors"
    saved = saved.rename(saved.with_name("step-1.safetensors"))  # its name in earlier releases
    assert command("export", run, "--step", 1, "--format", "comfyui", "--out", tmp_path / "cat.safetensors")[0] == 0
    for part, file in {"high": run / "high/loras/step-1_high_noise.safetensors", "low": saved}.items():
        exported = tmp_path / f"cat_{part}_noise.safetensors"
        torch.testing.assert_close(load_file(exported), load_file(file))

    nameless = speed_up(tmp_path / "fast.safetensors")
    with pytest.raises(reeltrain.ReeltrainError, match=r"fast.safetensors:high or"):
        train(model, clips, tmp_path / "other", *keys, f"validation.loras={nameless}")


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("validation.loras=gone.safetensors", "gone.safetensors does not exist. Give validation.loras"),
        ("validation.loras={}/other.safetensors", "other.safetensors"),
        ("validation.guidance=[4,3]", "validation.guidance.*two experts"),
    ],
)
def test_a_mistake_is_found_before_anything_is_encoded(wan, clips, tmp_path, key, message):
    plain_lora(tmp_path / "other.safetensors", "diffusion_model.double_blocks.0.img_attn.proj")
    with pytest.raises(reeltrain.ReeltrainError, match=message):
        train(wan, clips, tmp_path / "run", *FAST, key.format(tmp_path), f"cache.dir={tmp_path / 'cache'}")
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
