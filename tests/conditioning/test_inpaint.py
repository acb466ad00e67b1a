"""Inpainting, against diffusers' pipeline and EasyAnimate's outputs."""

from collections import Counter

import numpy as np
import pytest
import torch
from diffusers import EasyAnimateInpaintPipeline
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file

import reeltrain
from reeltrain.conditioning.config import MaskWeights
from reeltrain.conditioning.inpaint import draw_mask, resize_mask
from reeltrain.core.geometry import Shape
from reeltrain.recipe.sections import Prompt
from reeltrain.sampling.inputs import requested_example
from tests.families.easyanimate.models import save_v51
from tests.support.batches import training_batch
from tests.support.clips import write_clip
from tests.support.runs import assert_same_run, shared, train

KINDS = list(MaskWeights.model_fields)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_v51(tmp_path_factory.mktemp("inpaint"), in_channels=9, add_noise_in_inpaint_model=False)


def only(kind):
    return [f"conditioning.inpaint.masks.{other}={int(other == kind)}" for other in KINDS]


def test_the_resized_mask_equals_the_originals():
    io = load_file(shared("vectors/easyanimate-lora") / "io.safetensors")
    torch.testing.assert_close(resize_mask(io["mask"][0, 0], Shape(3, 4, 5)), io["mask_resized"][0, 0])


@pytest.mark.parametrize("given_as", ["video", "image", "last_image"])
def test_the_inputs_equal_the_stock_pipelines(model, prepared, given_as, tmp_path):
    video = write_clip(tmp_path / "data/0.mp4", size=(32, 48))
    hidden = torch.ones(9, 32, 48)
    request = {given_as: write_clip(tmp_path / "still.png", None, size=(32, 48))}
    if given_as == "video":
        hidden[:, :, :20] = 0
        Image.fromarray(hidden[0].bool().numpy()).save(tmp_path / "mask.png")
        request = {"video": video, "mask": tmp_path / "mask.png"}
    else:
        hidden[0 if given_as == "image" else -1] = 0
    run = prepared(model, tmp_path / "data", "data.resolution=[32,48]", "data.fps=16", "cache.variants=1")
    example = requested_example(run.recipe, run.family, Prompt(prompt="a cat", **request))

    def encode(encoding):
        encoding.encoder.load(torch.device("cpu"))
        return encoding.encoder.encode(encoding.load())

    stock, seen = EasyAnimateInpaintPipeline.from_pretrained(model), {}
    stock.vae.register_to_config(cache_mag_vae=True)  # the pipeline reads it, and released VAEs have it
    stock.transformer.register_forward_pre_hook(lambda _, __, named: seen.update(named), with_kwargs=True)
    options = {"num_frames": 9, "height": 32, "width": 48, "num_inference_steps": 1, "guidance_scale": 1}
    stock("a cat", video=(example.clip.load()[None] + 1) / 2, mask_video=255 * hidden[None, None], **options)
    ours = run.builder.build(example, encode, None).inputs["inpaint_latents"]
    torch.testing.assert_close(ours, seen["inpaint_latents"], atol=1e-4, rtol=0)


@given(st.sampled_from(KINDS), st.integers(2, 12), st.integers(1, 40), st.integers(1, 40), st.integers(0, 99))
def test_each_kind_of_mask_has_its_form(kind, frames, height, width, seed):
    mask = draw_mask(kind, Shape(frames, height, width), np.random.default_rng(seed))
    whole, touched = mask.all((1, 2)), mask.any((1, 2))
    assert mask.shape == (frames, height, width)
    if kind in ("rectangle", "ellipse", "disc"):
        assert touched.all()
        assert (mask == mask[0]).all()
    if kind in ("everything", "after_start", "between_ends", "frames"):
        assert (whole == touched).all()
    if kind == "after_start":
        assert 1 <= whole.argmax() <= 4
        assert whole[whole.argmax() :].all()
    if kind == "between_ends":
        assert not whole[0]
        assert (whole == whole[::-1]).all()


def test_kinds_follow_their_weights(model, prepared, clips):
    keys = [*only("everything"), "conditioning.inpaint.masks.after_start=3", "cache.latents=false"]
    run = prepared(model, clips, *keys)
    inpaint = run.builder.conditionings[-1]
    drawn = Counter("mask" in inpaint.encode(run.dataset.example(run.dataset.items[0], n)) for n in range(800))
    assert drawn[True] / 800 == pytest.approx(0.75, abs=0.05)


def test_a_wholly_hidden_clip_is_mostly_given_as_zeros(model, prepared, clips):
    run = prepared(model, clips, *only("everything"), "cache.variants=1")
    zeroed = ["inpaint_latents" not in training_batch(run, step=step).inputs for step in range(300)]
    assert np.mean(zeroed) == pytest.approx(0.9, abs=0.05)


def test_noise_reaches_only_the_known_pixels(model, prepared, clips):
    run = prepared(model, clips, *only("after_start"), "conditioning.inpaint.noise=true", "cache.variants=1")
    example = run.dataset.example(run.dataset.items[0], 0)
    masked = run.builder.conditionings[-1].encode(example)["clip"].load()
    assert (masked[:, -1] == -1).all()
    assert 0.01 < (masked - example.clip.load())[:, 0].std() < 0.2


@pytest.mark.parametrize("cache", ["cache.variants=2", "cache.latents=false"])
def test_trains_resumes_and_samples(model, clips, cache, tmp_path):
    keys = ["train.batch_size=3", "data.resolution=32", cache]
    run = train(model, clips, tmp_path / "run", *keys, "validation.items=0.mp4", "validation.steps=1")
    train(model, clips, tmp_path / "resumed", *keys, "train.steps=2")
    assert_same_run(run, train(model, clips, tmp_path / "resumed", *keys))
    trained = reeltrain.load(run)
    plain, started = (trained.sample("a cat", steps=1, image=image).frames for image in (None, clips / "4.png"))
    assert not np.array_equal(plain, started)
