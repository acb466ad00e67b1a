"""The built-in autoencoder, and which one `tiny` takes."""

import json

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

import reeltrain
from reeltrain import ReeltrainError
from reeltrain.conditioning.loss_mask import MaskPool
from reeltrain.core.batch import Batch
from reeltrain.core.files import digest_of
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.data.examples import to_pixels
from reeltrain.data.media import read
from reeltrain.data.media.source import Source
from reeltrain.encoders.builtin import CosineBlocks
from reeltrain.recipe.resolve import resolve
from reeltrain.results.trained import TrainedModel
from tests.support.clips import pattern
from tests.support.runs import assert_same_run, shared, train

DCT = CosineBlocks()


def round_trip(pixels):
    _, frames, height, width = pixels.shape
    return DCT.decode(DCT.posterior(pixels)["mean"])[:, :frames, :height, :width]


def psnr(pixels):
    return -10 * ((round_trip(pixels) - pixels) / 2).square().mean().log10()


@pytest.mark.parametrize(("frequency", "is_kept"), [((0, 0, 0), True), ((1, 2, 3), True), ((3, 15, 15), False)])
def test_a_cosine_is_one_coefficient_or_none(frequency, is_kept):
    waves = [torch.cos(torch.pi * f * (torch.arange(n) + 0.5) / n) for f, n in zip(frequency, DCT.stride, strict=True)]
    pixels = 0.5 * torch.einsum("t,h,w->thw", *waves).expand(3, -1, -1, -1)
    assert (DCT.posterior(pixels)["mean"].abs() > 1e-3).sum() == is_kept
    torch.testing.assert_close(round_trip(pixels), pixels * is_kept, atol=1e-5, rtol=0)


@given(st.builds(Shape, st.integers(1, 9), st.integers(1, 40), st.integers(1, 40)))
def test_any_shape_comes_back(shape):
    pixels = to_pixels(pattern(*shape, seed=0))
    cells = Geometry(stride=DCT.stride, pads=True).latent_shape(shape)
    assert DCT.posterior(pixels)["mean"].shape == DCT.placeholder(pixels)["mean"].shape == (512, *cells)
    assert MaskPool(DCT.stride, pads=True).encode(pixels)["inside"].shape == cells
    assert psnr(pixels) > 35


def test_real_footage_comes_back():
    source = Source(str(shared("actions") / "person1-jack.mp4"))
    assert psnr(to_pixels(read.read_frames(source, read.probe(source), range(0, 32, 2), (64, 64)))) > 32


def test_a_mask_covers_the_cells_of_its_own_frames():
    mask = -torch.ones(3, 6, 16, 24)
    mask[:, 3:, :, 16:] = 1
    assert MaskPool(DCT.stride, pads=True).encode(mask)["inside"].tolist() == [[[0, 0.25]], [[0, 1]]]


@pytest.mark.parametrize(
    ("keys", "vae"),
    [
        ([], "dct"),
        (["model.config.num_layers=3"], "pixels"),
        (["model.config.num_layers=3", "model.vae=dct"], "dct"),
        (["conditioning.first_frame=true"], "pixels"),
    ],
)
def test_tiny_records_its_autoencoder(keys, vae):
    assert resolve(reeltrain.Recipe.load(None, ["model.name=tiny", *keys])).recipe.model.vae == vae


@pytest.mark.parametrize("keys", [["model.name=tiny", "conditioning.shots=true"], ["model.name=easyanimate-tiny"]])
def test_it_is_refused_where_it_cannot_work(keys):
    with pytest.raises(ReeltrainError, match=r"Set model.vae=pixels"):
        resolve(reeltrain.Recipe.load(None, [*keys, "model.vae=dct"]))


def test_a_sample_has_the_size_that_is_asked_for(clips, tmp_path):
    run = train("tiny", clips, tmp_path / "run", "train.steps=2", "train.batch_size=2")
    size = {"frames": 6, "height": 24, "width": 40, "steps": 2}
    own, final = (reeltrain.load(source).sample("a cat", **size).frames for source in (run, run / "final"))
    assert own.shape == (6, 24, 40, 3)
    np.testing.assert_array_equal(own, final)


def test_an_exported_model_predicts_patches_of_more_dimensions_than_it_is_wide(clips, tmp_path):
    keys = ["model.vae=dct", "model.config.num_attention_heads=1", "train.steps=2", "train.batch_size=2"]
    model = TrainedModel.open(train("tiny", clips, tmp_path / "run", *keys) / "final")
    noisy = torch.randn(1, 512, 2, 8, 8, generator=torch.Generator().manual_seed(0))
    batch = Batch(noisy, {"text": torch.ones(1, 2, 64), "text_mask": torch.ones(1, 2, dtype=torch.bool)})
    patches = model.load(torch.device("cpu"), torch.float32)(noisy, torch.tensor([0.5]), batch)[0].flatten(1)
    assert torch.linalg.matrix_rank(patches, rtol=1e-6) > 2 * 32  # a linear layer and its bias give 33


def test_weights_that_were_trained_on_pixels_stay_on_them(clips, tmp_path):
    unbroken = train("tiny", clips, tmp_path / "unbroken", "model.vae=pixels", "train.steps=2")
    old = train("tiny", clips, tmp_path / "old", "model.vae=pixels", "train.steps=1")
    file = old / "checkpoints/step-00000001/index.json"
    index = json.loads(file.read_text())
    index["recipe"]["model"]["vae"] = None  # as the first release stored it
    index["run"]["given"].remove("model.vae")
    del index["xxh3_128"]
    file.write_text(json.dumps({**index, "xxh3_128": digest_of(index)}))

    assert reeltrain.load(old).sample("a cat", steps=1).frames.shape[1:] == (48, 48, 3)
    started = train("tiny", clips, tmp_path / "started", f"train.start_from={old}", "train.steps=1")
    assert yaml.safe_load((started / "recipe.yaml").read_text())["model"]["vae"] == "pixels"
    assert_same_run(train("tiny", clips, old, "train.steps=2"), unbroken)
