"""reeltrain against the stock pipeline, on small random models in the hub's layout."""

import numpy as np
import pytest
import torch
from diffusers import WanPipeline, WanTransformer3DModel
from safetensors.torch import load_file

import reeltrain
from reeltrain.core.batch import Batch, collate
from reeltrain.families.config import ModelConfig
from reeltrain.families.denoiser import load_denoiser
from reeltrain.families.registry import open_family
from reeltrain.parallel.world import World
from reeltrain.recipe.resolve import resolve
from reeltrain.recipe.wiring import build_objective
from reeltrain.results.trained import TrainedModel
from reeltrain.training.setup import load_data
from tests.support.models import TI2V_VAE, WAN_NEGATIVE, save_wan, with_shift
from tests.support.runs import metrics, stored, train

CPU = torch.device("cpu")
FP32 = ["train.precision=fp32"]


@pytest.fixture(scope="module")
def pipeline(wan):
    return WanPipeline.from_pretrained(wan)


@pytest.fixture(scope="module")
def family(wan):
    return open_family(ModelConfig(name=str(wan)))


def stock_video(pipeline, prompt="a cat", seed=5, steps=4, **options):
    options = {"num_frames": 9, "height": 32, "width": 64, "negative_prompt": WAN_NEGATIVE, **options}
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(seed)
    return pipeline(prompt, generator=generator, num_inference_steps=steps, **options).frames[0] * 255


def our_video(model, prompt="a cat", seed=5, steps=4, **options):
    return model.sample(prompt, seed=seed, steps=steps, **{"frames": 9, "height": 32, "width": 64, **options}).frames


def assert_same_video(ours, stock):
    assert np.abs(ours - stock).max() < 0.55  # ours is rounded to bytes


def with_text(latents, text):
    return Batch(latents, {"text": text, "text_mask": torch.ones(text.shape[:2], dtype=torch.bool)})


def test_latents(family, pipeline):
    pixels = torch.rand(3, 9, 32, 48) * 2 - 1
    config = pipeline.vae.config
    mean, std = (torch.tensor(values).view(-1, 1, 1, 1) for values in (config.latents_mean, config.latents_std))
    family.autoencoder.load(CPU)
    expected = (pipeline.vae.encode(pixels[None]).latent_dist.mode()[0] - mean) / std
    torch.testing.assert_close(family.autoencoder.encode(pixels)["mean"], expected)


@pytest.mark.parametrize("prompt", ["a red square", "", "  the &amp;amp; cafÃ©\n dog ", "cat " * 600], ids=len)
def test_text_embeddings(family, pipeline, prompt):
    family.text_encoder.load(CPU)
    ours = family.text_encoder.encode(prompt)["text"]
    expected = pipeline.encode_prompt(prompt, do_classifier_free_guidance=False, max_sequence_length=512)[0][0]
    torch.testing.assert_close(torch.nn.functional.pad(ours, (0, 0, 0, 512 - len(ours))), expected, atol=1e-5, rtol=0)


def test_prediction_and_gradients_of_a_padded_batch(family, pipeline):
    """Each sample of a batch of mixed shapes and text lengths equals the stock model on that sample alone."""
    torch.manual_seed(0)
    shapes = [((3, 4, 6), 5), ((1, 6, 4), 512), ((2, 2, 2), 1)]
    samples = [with_text(torch.randn(1, 16, *shape), torch.randn(1, tokens, 16)) for shape, tokens in shapes]
    time, batch = torch.tensor([0.9993, 0.4, 0.01]), collate(samples)
    denoiser = load_denoiser(family, torch.float32, CPU).requires_grad_()
    ours = denoiser(batch.latents, time, batch)
    (ours * batch.real).square().sum().backward()
    pipeline.transformer.zero_grad()
    for row, (sample, (shape, tokens)) in enumerate(zip(samples, shapes, strict=True)):
        text = torch.nn.functional.pad(sample.inputs["text"], (0, 0, 0, 512 - tokens))
        expected = pipeline.transformer(sample.latents, time[row, None] * 1000, text).sample[0]
        torch.testing.assert_close(ours[row, :, : shape[0], : shape[1], : shape[2]], expected, atol=1e-5, rtol=0)
        expected.square().sum().backward()
    for name, weight in pipeline.transformer.named_parameters():
        torch.testing.assert_close(denoiser.transformer.get_parameter(name).grad, weight.grad, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        ({}, {}),
        ({"guidance": 1}, {"guidance_scale": 1.0}),
        ({"negative_prompt": "blurry", "guidance": 3}, {"negative_prompt": "blurry", "guidance_scale": 3.0}),
        ({"negative_prompt": ""}, {"negative_prompt": ""}),
        ({"frames": 1}, {"num_frames": 1}),
    ],
)
def test_seeded_sample(wan, pipeline, ours, stock):
    assert_same_video(our_video(reeltrain.load(wan, overrides=FP32), **ours), stock_video(pipeline, **stock))


def test_wan_2_2_with_48_channels(clips, tmp_path):
    channels = {"in_channels": 48, "out_channels": 48}
    model = save_wan(tmp_path / "ti2v", transformer=channels, vae=TI2V_VAE, expand_timesteps=True)
    run = train(model, clips, tmp_path / "run", "lora.rank=0", "optimizer.lr=1e-2")
    assert_same_video(our_video(reeltrain.load(run)), stock_video(WanPipeline.from_pretrained(run / "final")))


@pytest.mark.parametrize("expert", ["high", "low"])
def test_wan_2_2_trains_one_expert_and_samples_with_both(clips, tmp_path, expert):
    model = save_wan(tmp_path / "experts", two_experts=True)
    options = ["validation.prompts=a cat", "validation.steps=4", "optimizer.lr=1e-2", f"model.expert={expert}"]
    run = train(model, clips, tmp_path / "run", *options)
    assert (
        reeltrain.Recipe.load(run / "recipe.yaml").objective.time_range
        == {"high": (0.875, 1), "low": (0, 0.875)}[expert]
    )
    stock = WanPipeline.from_pretrained(model)
    stock.load_lora_weights(run / "final", load_into_transformer_2=expert == "low")
    expected = stock_video(with_shift(stock, 12.0), guidance_scale=4.0, guidance_scale_2=3.0)
    assert_same_video(our_video(reeltrain.load(run)), expected)


@pytest.mark.parametrize("file", ["final", "loras/step-4.safetensors"])
def test_lora_loads_into_the_stock_pipeline(wan, clips, pipeline, tmp_path, file):
    run = train(wan, clips, tmp_path, "lora.rank=8", "lora.alpha=2", "optimizer.lr=0.05", "ema.decay=0.5")
    stock = WanPipeline.from_pretrained(wan)
    stock.load_lora_weights(run / file)
    assert sum("lora_" in name for name in stock.transformer.state_dict()) == len(stored(run)) == 2 * 10 * 2

    latents, text, time = torch.randn(1, 16, 2, 4, 4), torch.randn(1, 512, 16), torch.tensor([0.5])
    ours = TrainedModel.open(run).load(CPU, torch.float32)(latents, time, with_text(latents, text))
    torch.testing.assert_close(ours, stock.transformer(latents, time * 1000, text).sample, atol=1e-5, rtol=0)
    assert (ours - pipeline.transformer(latents, time * 1000, text).sample).abs().max() > 0.01

    half = our_video(reeltrain.load(run), lora_strength=0.5)
    assert_same_video(half, stock_video(stock, attention_kwargs={"scale": 0.5}))


def test_a_full_run_loads_with_from_pretrained_and_holds_the_average(wan, clips, tmp_path):
    run = train(wan, clips, tmp_path, "lora.rank=0", "optimizer.lr=1e-2", "ema.decay=0.5")
    transformer = WanTransformer3DModel.from_pretrained(run / "final", subfolder="transformer")
    final = {f"transformer.{name}": weight for name, weight in transformer.state_dict().items()}
    torch.testing.assert_close(final, stored(run, "ema"), atol=0, rtol=0)
    averaged = our_video(reeltrain.load(run))
    assert_same_video(averaged, stock_video(WanPipeline.from_pretrained(run / "final")))
    assert not np.array_equal(averaged, our_video(reeltrain.load(run, ema=False)))


def test_an_update_equals_a_plain_loop_over_the_stock_model(wan, clips, tmp_path):
    run = train(
        wan,
        clips,
        tmp_path,
        "lora.rank=0",
        "train.batch_size=3",
        "optimizer.lr=1e-3",
        "optimizer.clip_norm=0.1",
        "optimizer.eps=1e-4",
    )
    prepared = load_data(*resolve(reeltrain.Recipe.load(run / "recipe.yaml")), World(CPU))
    model = WanTransformer3DModel.from_pretrained(wan, subfolder="transformer")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-4)
    for row in metrics(run):
        loss = 0
        for visit in prepared.order.visits(row["step"]):
            example = prepared.dataset.example(prepared.dataset.items[visit.item], 0)
            batch = prepared.builder.build(example, prepared.source.cache.get, visit.slot)
            time, noise, *_ = build_objective(prepared.recipe.objective).draw(batch.latents.shape, visit.slot)
            text = torch.nn.functional.pad(batch.inputs["text"], (0, 0, 0, 512 - batch.inputs["text"].shape[1]))
            prediction = model((1 - time) * batch.latents + time * noise, time * 1000, text).sample
            loss += torch.nn.functional.mse_loss(prediction, noise - batch.latents) / 3
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        assert (row["loss"], row["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    final = load_file(run / "final/transformer/diffusion_pytorch_model.safetensors")
    torch.testing.assert_close(final, model.state_dict(), atol=1e-5, rtol=0)
