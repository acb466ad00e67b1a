"""Kandinsky 5 against diffusers' pipelines."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from PIL import Image

import reeltrain
from reeltrain.core.batch import Batch, collate
from reeltrain.core.errors import ReeltrainError
from reeltrain.families.denoiser import load_denoiser
from reeltrain.recipe.resolve import resolve
from reeltrain.training.contract import figures
from reeltrain.training.setup import load_data
from tests.families.kandinsky.models import save_kandinsky
from tests.support.batches import assert_target_recovers_the_clip
from tests.support.clips import write_clip
from tests.support.runs import settings, train

PROMPT = "a  red cat &amp; dog"
LORA = ["optimizer.lr=0.05", "lora.rank=2", "lora.alpha=1", "train.steps=2", "train.precision=fp32"]


@pytest.fixture(scope="module")
def kandinsky(tmp_path_factory):
    return cache(lambda task: save_kandinsky(tmp_path_factory.mktemp("model"), task))


@pytest.fixture(scope="module")
def pets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pets")
    for seed, caption in enumerate([PROMPT, "a dog"]):
        write_clip(folder / f"{seed}.mp4", caption, frames=5, fps=24, seed=seed)
    return folder


@pytest.fixture(scope="module")
def run(kandinsky, pets, tmp_path_factory):
    return train(kandinsky("t2v"), pets, tmp_path_factory.mktemp("run") / "run", *LORA)


def stock_pipeline(folder):
    stock = DiffusionPipeline.from_pretrained(folder)
    stock.set_progress_bar_config(disable=True)
    return stock


def unrounded(call, *arguments, **options):
    """diffusers rounds queries and keys to bf16 even in an fp32 model. This calls it without that."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "bfloat16", torch.float32)
        return call(*arguments, **options)


def assert_same_video(source, stock, image=None):
    size, length = {"height": 32, "width": 32 if image else 48}, 21 if image else 5
    model = reeltrain.load(source, overrides=["train.precision=fp32"])
    frames = model.sample(PROMPT, image=image, seed=2, steps=3, frames=length, **size).frames

    def stock_video():
        options = {
            "num_frames": length,
            "num_inference_steps": 3,
            "generator": torch.Generator().manual_seed(2),
            **size,
        }
        options |= {"image": Image.open(image)} if image else {}
        return 255 * stock(prompt=PROMPT, output_type="np", **options).frames[0]

    assert np.abs(frames - unrounded(stock_video)).max() < 0.55
    assert np.abs(frames - stock_video()).max() < 1.5
    return frames.astype(int)


def test_text_to_video_equals_the_stock_pipeline_with_a_lora_and_merged(kandinsky, run, tmp_path, command):
    stock = stock_pipeline(kandinsky("t2v"))
    base = assert_same_video(kandinsky("t2v"), stock)
    stock.load_lora_weights(run / "final")
    assert np.abs(assert_same_video(run, stock) - base).max() > 5
    assert command("export", run, "--format", "model", "--precision", "fp32", "--out", tmp_path / "merged")[0] == 0
    assert_same_video(run, stock_pipeline(tmp_path / "merged"))


def test_image_to_video_equals_the_stock_pipeline_at_the_images_mean(kandinsky, tmp_path, monkeypatch):
    image, stock = write_clip(tmp_path / "first.png", None), stock_pipeline(kandinsky("i2v"))
    monkeypatch.setattr(DiagonalGaussianDistribution, "sample", lambda self, generator: self.mean)
    assert_same_video(kandinsky("i2v"), stock, image)
    with pytest.raises(ReeltrainError, match="starts from an image"):
        reeltrain.load(kandinsky("i2v")).sample(PROMPT)


@pytest.mark.parametrize(("height", "width"), [(480, 480), (464, 480), (480, 864)])
@torch.no_grad()
def test_a_padded_batch_gives_what_the_stock_network_gives_each_alone(kandinsky, height, width):
    """The sizes lie on each side of the pipelines' rule for the scale of positions."""
    stock, family = stock_pipeline(kandinsky("t2v")), resolved(kandinsky("t2v"))[1]
    noisy, time = torch.randn(2, 4, 1, height // 8, width // 8), torch.tensor([0.3, 0.8])
    positions = [torch.arange(size) for size in (1, height // 16, width // 16)]
    batches, expected = [], []
    for item, caption in enumerate([PROMPT, ""]):
        text, pooled, _ = stock.encode_prompt(caption)
        inputs = {"text": text, "text_mask": torch.ones(text.shape[:2], dtype=torch.bool), "text_2": pooled[:, None]}
        batches.append(Batch(noisy[[item]], inputs))
        latents = torch.nn.functional.pad(noisy[[item]].movedim(1, -1), (0, 5))
        arguments = (latents, text, 1000 * time[[item]], pooled, positions, torch.arange(text.shape[1]))
        expected.append(unrounded(stock.transformer, *arguments, stock._get_scale_factor(height, width)).sample)
    ours = load_denoiser(family, torch.float32, torch.device("cpu"))(noisy, time, collate(batches))
    torch.testing.assert_close(ours, torch.cat(expected).movedim(-1, 1), atol=1e-4, rtol=0)


def test_the_training_target_is_what_the_stock_scheduler_steps_along(kandinsky, pets, tmp_path):
    data = load_data(*resolve(reeltrain.Recipe.load(None, settings(kandinsky("t2v"), pets, tmp_path))))
    assert_target_recovers_the_clip(data, stock_pipeline(kandinsky("t2v")).scheduler)


def test_blocks_in_slices_train_as_whole_ones(kandinsky, pets, run, tmp_path):
    sliced = train(kandinsky("t2v"), pets, tmp_path / "run", *LORA, "train.recompute=all", "train.slice_tokens=3")
    np.testing.assert_allclose(figures(sliced), figures(run), rtol=1e-3)


def resolved(model, *keys):
    return resolve(reeltrain.Recipe.load(None, [f"model.name={model}", *keys]))


def altered(model, folder, file="model_index.json", **changes):
    shutil.copytree(model, folder)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("T2V-Lite-sft-5s", (50, 5, False)),
        ("T2V-Lite-nocfg-5s", (50, 1, False)),
        ("T2V-Lite-distilled16steps-5s", (16, 1, False)),
        ("I2V-Lite-5s", (50, 5, True)),
    ],
)
def test_defaults_follow_the_name(kandinsky, name, expected, tmp_path):
    recipe, family = resolved(altered(kandinsky("t2v"), tmp_path / f"Kandinsky-5.0-{name}-Diffusers"))
    assert (recipe.sampling.steps, recipe.sampling.guidance, bool(recipe.conditioning.first_frame)) == expected
    assert family.distilled == (recipe.sampling.guidance == 1)


def test_sparse_attention_and_image_models_are_refused(kandinsky, tmp_path):
    sparse = altered(kandinsky("t2v"), tmp_path / "sparse", "transformer/config.json", attention_type="nabla")
    with pytest.raises(ReeltrainError, match=r"NABLA.*model.config.attention_type=regular"):
        resolved(sparse)
    assert resolved(sparse, "model.config.attention_type=regular")[1].network_config["attention_type"] == "regular"
    with pytest.raises(ReeltrainError, match="Name a T2V or an I2V one"):
        resolved(altered(kandinsky("t2v"), tmp_path / "image", _class_name="Kandinsky5I2IPipeline"))
