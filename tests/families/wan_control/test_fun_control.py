"""Wan Fun control against diffusers' network and sampling loop, with the inputs laid out as VideoX-Fun does."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, WanImageToVideoPipeline, WanPipeline
from PIL import Image
from torch.nn import functional

import reeltrain
from reeltrain.core.errors import ReeltrainError
from reeltrain.encoders.placing import on_device
from reeltrain.recipe.resolve import resolve
from reeltrain.training.setup import load_data
from tests.families.wan_control.models import save_fun
from tests.support.batches import assert_target_recovers_the_clip, training_batch
from tests.support.runs import settings, train

OPTIONS = {"negative_prompt": "blurry", "height": 32, "width": 32}


@pytest.fixture(scope="module")
def fun(tmp_path_factory):
    return cache(lambda kind: save_fun(tmp_path_factory.mktemp("fun"), kind))


def pixels(frames):
    return torch.from_numpy(frames).permute(3, 0, 1, 2)[None] / 127.5 - 1


@torch.no_grad()
def stock_video(model, kind, frames, lora=None):
    folder = model.parent / "stock"
    stock = WanPipeline.from_pretrained(folder, scheduler=FlowMatchEulerDiscreteScheduler(shift=5.0))
    stock.set_progress_bar_config(disable=True)
    if lora:
        stock.load_lora_weights(lora)
    mean, std = (torch.tensor(stock.vae.config[f"latents_{name}"]).view(-1, 1, 1, 1) for name in ("mean", "std"))

    def encoded(clip):
        return (stock.vae.encode(clip).latent_dist.mode() - mean) / std

    zeros = encoded(torch.zeros(1, 3, 9, 32, 32)) * 0
    parts, more = [encoded(pixels(frames["control"])) if "control" in frames else zeros], {}
    if kind.startswith("2.1"):
        start = encoded(pixels(frames["image"])) if "image" in frames else zeros[:, :, :1]
        parts.append(torch.cat([start, zeros[:, :, 1:]], dim=2))
        seen = frames.get("references", frames.get("image"))
        image = WanImageToVideoPipeline.from_pretrained(folder)
        tokens = torch.zeros(1, 5, 8) if seen is None else image.encode_image(Image.fromarray(seen[0]))
        more["encoder_hidden_states_image"] = tokens
    else:
        clip = pixels(frames["video"]) if "video" in frames else torch.zeros(1, 3, 9, 32, 32)
        known = pixels(frames["mask"])[:, :1] < 0 if "mask" in frames else torch.zeros(1, 1, 9, 32, 32, dtype=bool)
        for name, at in (("image", 0), ("last_image", -1)):
            if name in frames:
                clip[:, :, at], known[:, :, at] = pixels(frames[name])[:, :, 0], True
        by_four = known[:, 0, [0, 0, 0, *range(9)]].view(1, 3, 4, 32, 32).transpose(1, 2).float()
        parts += [
            functional.interpolate(by_four, zeros.shape[2:], mode="trilinear"),
            encoded(clip * known) * known.any(),
        ]
    reference = encoded(pixels(frames["references"])) if "references" in frames else zeros[:, :, :1]
    starts_clean = kind == "5b" and "image" in frames

    def before(_, arguments, named):
        noisy = named["hidden_states"]
        if starts_clean:
            noisy = torch.cat([parts[-1][:, :, :1], noisy[:, :, 1:]], dim=2)
            named["timestep"] = named["timestep"][:, None] * torch.tensor([1, 0, 1, 1])  # one token a frame
        inputs = torch.cat([noisy, *parts], dim=1)
        if kind != "2.1":
            marked = torch.cat([reference, torch.ones_like(reference[:, :1])], dim=1)
            ahead = functional.pad(marked, (0, 0, 0, 0, 0, 0, inputs.shape[1], 0))
            inputs = torch.cat([ahead, functional.pad(inputs, (0, 0, 0, 0, 0, 0, 0, marked.shape[1]))], dim=2)
        return arguments, named | more | {"hidden_states": inputs}

    stock.transformer.register_forward_pre_hook(before, with_kwargs=True)
    stock.transformer.register_forward_hook(lambda _, arguments, output: (output[0][:, :, -3:],))
    noise = torch.randn(zeros.shape, generator=torch.Generator().manual_seed(2))
    options = {"num_frames": 9, "num_inference_steps": 3, "guidance_scale": 6, "output_type": "latent", **OPTIONS}
    latents = stock("a red cat", latents=noise, **options).frames
    if starts_clean:
        latents[:, :, :1] = parts[-1][:, :, :1]
    return (stock.vae.decode(latents * std + mean).sample[0].permute(1, 2, 3, 0).numpy() + 1) * 127.5


def our_video(source, files):
    model = reeltrain.load(source, overrides=["train.precision=fp32", "data.fps=16"])
    files = {key: [file] if key == "references" else file for key, file in files.items()}
    return model.sample("a red cat", seed=2, steps=3, frames=9, **files, **OPTIONS).frames


def chosen(given, keys):
    """The files, and their frames."""
    names = {"image": "first", "last_image": "last", "references": "one"}
    return ({key: given[names.get(key, key)][part] for key in keys.split()} for part in (0, 1))


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("2.1", "control image"),
        ("2.1-reference", "control"),
        ("2.1-reference", "image references"),
        ("2.2", "control video mask last_image references"),
        ("5b", "control image"),
    ],
)
def test_a_sample_equals_the_stock_networks(fun, given, kind, keys):
    files, frames = chosen(given, keys)
    assert np.abs(our_video(fun(kind), files) - stock_video(fun(kind), kind, frames)).max() < 0.55


def test_a_lora_loads_in_diffusers_and_the_merged_model_loads_again(fun, given, tmp_path, command):
    model, (files, frames) = fun("2.2"), chosen(given, "control")
    row = {"path": str(given["video"][0]), "text": "a cat", "control_file_path": str(files["control"])}
    (manifest := tmp_path / "clips.json").write_text(json.dumps([row]))
    run = train(model, manifest, tmp_path / "run", "optimizer.lr=0.05", "lora.rank=4", "train.steps=2")
    ours = our_video(run, files)
    assert np.abs(ours - stock_video(model, "2.2", frames, run / "loras/step-2.safetensors")).max() < 0.55
    assert np.abs(ours - stock_video(model, "2.2", frames)).max() > 2
    assert command("export", run, "--format", "model", "--precision", "fp32", "--out", tmp_path / "merged")[0] == 0
    assert np.abs(our_video(tmp_path / "merged", files).astype(int) - ours).max() <= 1

    data = load_data(*resolve(reeltrain.Recipe.load(None, settings(model, manifest, tmp_path / "data"))))
    inputs = [training_batch(data, step=step).inputs["condition_latents"][0] for step in range(200)]
    for part in (slice(16), slice(16, None)):  # the control video, and the first frame
        assert 10 <= sum(not one[part].any() for one in inputs) <= 32
    assert_target_recovers_the_clip(data, FlowMatchEulerDiscreteScheduler(shift=5.0))


@pytest.mark.parametrize("kind", ["2.1-reference", "2.2"])
def test_a_clip_without_a_reference_takes_one_of_its_frames(fun, given, tmp_path, kind):
    """VideoX-Fun takes the first frame 40 % of the time, and drops the reference and the start 10 % of the time."""
    (manifest := tmp_path / "clips.json").write_text(json.dumps([{"path": str(given["video"][0]), "text": "a cat"}]))
    data = load_data(*resolve(reeltrain.Recipe.load(None, settings(fun(kind), manifest, tmp_path / "run"))))
    clip, vae = data.dataset.example(data.dataset.items[0], 0).clip.load(), data.family.autoencoder
    with on_device(vae, torch.device("cpu")):
        frames = [vae.encode(clip[:, [index]])["mean"] for index in range(9)]
    drawn = []
    for inputs in (training_batch(data, step=step).inputs for step in range(300)):
        reference = inputs.get("reference_latents")
        index = None if reference is None else int(np.argmin([(reference[0] - one).norm() for one in frames]))
        drawn.append((index, bool(inputs["condition_latents"].any())))
    first, later = ([start for index, start in drawn if index in among] for among in ([0], range(1, 9)))
    assert (len(first) / 300, len(later) / 300) == pytest.approx((0.36, 0.54), abs=0.07)
    assert (np.mean(first), np.mean(later)) == pytest.approx((0.9, 0.9 * (kind == "2.2")), abs=0.07)
    assert {(index + 1) // 2 for index, _ in drawn if index} == {1, 2, 3, 4}


def test_two_experts_stay_a_pair_in_an_export(fun, tmp_path, command):
    pair = shutil.copytree(fun("2.2"), tmp_path / "pair")
    for expert in ("high", "low"):
        (pair / f"{expert}_noise_model").mkdir()
        for name in ("config.json", "diffusion_pytorch_model.safetensors"):
            shutil.copy(pair / name, pair / f"{expert}_noise_model")
    assert command("export", pair, "--format", "model", "--out", tmp_path / "out")[0] == 0
    for model in (pair, tmp_path / "out"):
        family = resolve(reeltrain.Recipe(model={"name": str(model)})).family
        other = family.other_expert()
        assert (family.time_range, other.time_range, other.name) == ((0.9, 1), (0, 0.9), "wan-fun-control")
    shutil.rmtree(pair / "low_noise_model")
    with pytest.raises(ReeltrainError, match="low-noise expert that goes with"):
        resolve(reeltrain.Recipe(model={"name": str(pair)})).family.other_expert()


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("2.1", "references", "cannot take references"),
        ("2.1", "image last_image", "first image only"),
        ("2.1", "video mask", "cannot take a video and a mask"),
        ("2.2", "control mask", "go together"),
    ],
)
def test_what_a_model_has_no_place_for_is_refused(fun, given, kind, keys, message):
    with pytest.raises(ReeltrainError, match=message):
        our_video(fun(kind), next(chosen(given, keys)))
