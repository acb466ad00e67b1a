"""Image to video, against diffusers' pipeline."""

import numpy as np
import pytest
import torch
from diffusers import WanImageToVideoPipeline
from PIL import Image

import reeltrain
from reeltrain.core.errors import ReeltrainError
from reeltrain.data.media import read
from reeltrain.data.media.source import Source
from reeltrain.recipe.sections import Prompt
from reeltrain.sampling.inputs import requested_example
from tests.support.batches import training_batch
from tests.support.clips import write_clip
from tests.support.models import WAN_NEGATIVE, save_wan_i2v, with_shift
from tests.support.runs import assert_same_run, train


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("i2v")
    return {kind: save_wan_i2v(folder / kind, kind) for kind in ("clip", "both-ends", "plain", "ti2v")}


def assert_same_as_stock(model, stock, folder, with_last):
    first, last = (write_clip(folder / f"{seed}.png", None, size=(32, 64), seed=seed) for seed in (1, 2))
    size = {"height": 32, "width": 64}
    ours = reeltrain.load(model, overrides=["train.precision=fp32"]).sample(
        "a cat", image=first, last_image=last if with_last else None, seed=5, steps=3, frames=9, **size
    )
    stock.set_progress_bar_config(disable=True)
    options = {"num_frames": 9, "num_inference_steps": 3, "generator": torch.Generator().manual_seed(5), **size}
    options |= {"negative_prompt": WAN_NEGATIVE, "last_image": Image.open(last) if with_last else None}
    expected = stock(Image.open(first), "a cat", **options)
    error = np.abs(ours.frames - expected.frames[0] * 255)
    assert np.quantile(error, 0.999) < 0.55  # ours is rounded to bytes
    assert error.max() < 1


@pytest.mark.parametrize(
    ("kind", "with_last"), [("clip", False), ("both-ends", True), ("plain", False), ("plain", True), ("ti2v", False)]
)
def test_a_sample_equals_the_stock_pipelines(models, kind, with_last, tmp_path):
    shift = {"both-ends": 16.0, "ti2v": 5.0}.get(kind, 3.0)
    stock = with_shift(WanImageToVideoPipeline.from_pretrained(models[kind]), shift)
    assert_same_as_stock(models[kind], stock, tmp_path, with_last)


@pytest.mark.parametrize("kind", ["clip", "ti2v"])
def test_a_trained_model_resumes_and_runs_in_the_stock_pipeline(models, kind, clips, tmp_path):
    keys = ["lora.rank=0", "optimizer.lr=1e-2", "train.batch_size=3", "conditioning.first_frame.dropout=0.3"]
    run = train(models[kind], clips, tmp_path / "run", *keys, "validation.prompts=null", "validation.steps=1")
    train(models[kind], clips, tmp_path / "resumed", *keys, "train.steps=2")
    assert_same_run(run, train(models[kind], clips, tmp_path / "resumed", *keys))
    assert_same_as_stock(run, WanImageToVideoPipeline.from_pretrained(run / "final"), tmp_path, False)
    side_by_side = read.probe(Source(str(run / "samples/step-00000004-0.mp4")))
    assert side_by_side.width >= 3 * 32, "the first frame, the target and the result"


@pytest.mark.parametrize("kind", ["clip", "both-ends"])
def test_training_gets_the_inputs_that_sampling_would(models, kind, prepared, tmp_path):
    write_clip(tmp_path / "data/0.mp4")
    run = prepared(models[kind], tmp_path / "data", "conditioning.text.dropout=0")
    pixels = run.dataset.example(run.dataset.items[0], 0).clip.load()
    frames = ((pixels + 1) * 127.5).round().byte().permute(1, 2, 3, 0).numpy()
    for name, index in (("first", 0), ("last", -1)):
        Image.fromarray(frames[index]).save(tmp_path / f"{name}.png")
    last = tmp_path / "last.png" if kind == "both-ends" else None
    request = Prompt(prompt="a clip", image=tmp_path / "first.png", last_image=last)

    def encode(encoding):
        encoding.encoder.load(torch.device("cpu"))
        return encoding.encoder.encode(encoding.load())

    sampled = run.builder.build(requested_example(run.recipe, run.family, request), encode, None)
    torch.testing.assert_close(training_batch(run).inputs, sampled.inputs)


def test_ti2v_leaves_the_first_frame_clean_and_unscored_except_in_a_still(models, prepared, clips):
    run = prepared(models["ti2v"], clips, "conditioning.first_frame=true")
    video, still = training_batch(run, 0), training_batch(run, 4)
    assert video.scored[0, 0].flatten(1).all(1).tolist() == [False, True, True]
    assert torch.equal(video.restore_given(torch.zeros_like(video.latents))[:, :, 0], video.latents[:, :, 0])
    assert still.scored is None


@pytest.mark.parametrize(
    ("kind", "images", "message"),
    [
        ("clip", [], "starts from an image"),
        ("both-ends", ["image"], "--last-image"),
        ("ti2v", ["image", "last_image"], "first image only"),
    ],
)
def test_a_missing_or_surplus_image_is_refused(models, clips, kind, images, message):
    with pytest.raises(ReeltrainError, match=message):
        reeltrain.load(models[kind]).sample("a cat", **dict.fromkeys(images, clips / "4.png"))
