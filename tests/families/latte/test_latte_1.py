"""Latte-1 against stock diffusers."""

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler, LattePipeline, LatteTransformer3DModel

import reeltrain
from reeltrain.core.batch import Batch
from reeltrain.core.errors import ReeltrainError
from tests.families.latte.models import denoiser_of, family_of, save_latte_1
from tests.support.runs import train

TIMESTEPS, LENGTHS = torch.tensor([999, 37]), torch.tensor([3, 7])


@pytest.fixture
def text():
    torch.manual_seed(0)
    return {"text": torch.randn(2, 7, 16), "text_mask": torch.arange(7) < LENGTHS[:, None]}


def stock_outputs(folder, noisy, text, lengths, config=None, **options):
    """Each sample alone, with its text trimmed."""
    stock = LatteTransformer3DModel.from_pretrained(folder / "transformer", **config or {})
    samples = zip(noisy, TIMESTEPS, text, lengths, strict=True)
    return torch.cat([stock(x[None], t[None], words[None, :n], **options).sample for x, t, words, n in samples])


@pytest.mark.parametrize("shape", [(9, 8, 8), (9, 4, 12), (4, 8, 8), (1, 8, 8)], ids=str)
def test_a_batch_equals_the_stock_transformer(latte_1, text, shape):
    noisy = torch.randn(2, 4, *shape)
    expected = stock_outputs(latte_1, noisy, text["text"], LENGTHS, {"video_length": shape[0]})
    torch.testing.assert_close(denoiser_of(latte_1)(noisy, TIMESTEPS / 1000, Batch(noisy, text)), expected)


def test_joint_stills_read_their_own_captions_and_skip_the_temporal_blocks(latte_1, text):
    noisy, captions, lengths = torch.randn(2, 4, 11, 8, 8), torch.randn(2, 2, 5, 16), torch.tensor([[5, 1], [2, 4]])
    inputs = text | {"still_text": captions, "still_text_mask": torch.arange(5) < lengths[..., None]}
    expected = [stock_outputs(latte_1, noisy[:, :, :9], text["text"], LENGTHS)] + [
        stock_outputs(latte_1, noisy[:, :, [9 + i]], captions[:, i], lengths[:, i], enable_temporal_attentions=False)
        for i in range(2)
    ]
    found = denoiser_of(latte_1)(noisy, TIMESTEPS / 1000, Batch(noisy, inputs, stills=2))
    torch.testing.assert_close(found, torch.cat(expected, dim=2))


# The stock pipeline cuts or pads the negative prompt to the length of the prompt, so here they are equally long.
@pytest.mark.parametrize(("guidance", "negative"), [(1, ""), (7.5, "the blurry dog")])
def test_a_trained_model_samples_as_in_the_stock_pipeline(latte_1, clips, tmp_path, guidance, negative):
    final = train(latte_1, clips, tmp_path, "lora.rank=0", "train.steps=1", "optimizer.lr=1e-2") / "final"
    size = {"height": 32, "width": 32, "negative_prompt": negative}
    ours = reeltrain.load(final, overrides=["train.precision=fp32"]).sample(
        "A red Cat", seed=5, steps=3, guidance=guidance, frames=9, **size
    )
    stock = LattePipeline.from_pretrained(final)(
        "A red Cat",
        generator=torch.Generator().manual_seed(5),
        num_inference_steps=3,
        guidance_scale=guidance,
        video_length=9,
        clean_caption=False,
        output_type="np",
        **size,
    )
    assert np.abs(stock.frames[0] * 255 - ours.frames).max() < 0.6


def test_the_objective_follows_the_scheduler(latte_1, tmp_path):
    usual = {"kind": "ddpm", "prediction": "noise", "beta_range": [1e-4, 0.02], "learned_variance": False}
    assert family_of(latte_1).defaults()["objective"].items() >= usual.items()
    other = DDPMScheduler(beta_schedule="scaled_linear", prediction_type="v_prediction", variance_type="learned_range")
    expected = {"prediction": "velocity", "beta_schedule": "scaled_linear", "learned_variance": True}
    assert family_of(save_latte_1(tmp_path / "other", other)).defaults()["objective"].items() >= expected.items()
    with pytest.raises(ReeltrainError, match="trained_betas"):
        family_of(save_latte_1(tmp_path / "custom", DDIMScheduler(trained_betas=[0.1, 0.2]))).defaults()


@pytest.mark.parametrize(("key", "value"), [("norm_type", "layer_norm"), ("dropout", 0.1)])
def test_a_setting_that_cannot_work_is_named(latte_1, key, value):
    with pytest.raises(ReeltrainError, match=f"model.config.{key}"):
        family_of(latte_1, config={key: value})
