"""Against diffusers and transformers, on self-made models."""

import diffusers
import numpy as np
import pytest
import torch
import transformers

import reeltrain
from reeltrain.core.batch import Batch
from reeltrain.families.config import ModelConfig
from reeltrain.families.denoiser import load_denoiser
from reeltrain.families.registry import open_family
from tests.families.easyanimate.models import save_v51, transformer, vae
from tests.support.runs import train

CPU = torch.device("cpu")
SHAPE = {"height": 32, "width": 48}  # the one aspect at which diffusers has the original's positions


def loaded(folder, part, **config):
    encoder = getattr(open_family(ModelConfig(name=str(folder), **config)), part)
    encoder.load(CPU)
    return encoder


@pytest.fixture(scope="module")
def pipeline(v51):
    return diffusers.EasyAnimatePipeline.from_pretrained(v51)


@pytest.mark.parametrize("caption", ["a red cat", "", "dog " * 300], ids=["short", "empty", "long"])
def test_qwen_embeddings(v51, pipeline, caption):
    expected = pipeline.encode_prompt(caption, do_classifier_free_guidance=False)[0]
    torch.testing.assert_close(loaded(v51, "text_encoder").encode(caption)["text"], expected[0])


@pytest.mark.parametrize("masked", [False, True])
def test_bert_and_t5_embeddings(v5, masked):
    encoder = loaded(v5, "text_encoder", config={"enable_text_attention_mask": masked})
    found = encoder.encode("a red cat")
    for tag, kind in (("", transformers.BertModel), ("_2", transformers.MT5EncoderModel)):
        tokenizer = transformers.AutoTokenizer.from_pretrained(v5 / f"tokenizer{tag}")
        tokens = tokenizer("a red cat", padding="max_length", add_special_tokens=False, return_tensors="pt")
        model = kind.from_pretrained(v5 / f"text_encoder{tag}")
        expected = model(tokens.input_ids, attention_mask=tokens.attention_mask if masked else None)
        torch.testing.assert_close(found[f"text{tag}"], expected.last_hidden_state[0])
    assert [tuple(text.shape) for text in encoder.encode("").values()] == [(7, 16), (10, 12)]


@pytest.mark.parametrize("frames", [1, 9])
@torch.no_grad()
def test_latents_and_decoding_after_an_unfinished_pass(v51, pipeline, frames):
    vae, pixels = loaded(v51, "autoencoder"), torch.rand(3, frames, 16, 24) * 2 - 1
    expected = pipeline.vae.encode(pixels[None]).latent_dist
    vae.module.encoder(torch.randn(1, 3, 1, 16, 24))
    found = vae.posterior(pixels)
    torch.testing.assert_close(found, {"mean": expected.mean[0] * 0.7125, "std": expected.std[0] * 0.7125})
    vae.module.decoder(torch.randn(1, 4, 1, 2, 3))
    decoded = pipeline.vae.decode(expected.mean).sample[0].clamp(-1, 1)
    torch.testing.assert_close(vae.decode(found["mean"]), decoded, rtol=0, atol=1e-4)


def test_tiles_land_where_they_were_cut(v51):
    vae, pixels = loaded(v51, "autoencoder"), torch.rand(3, 1, 16, 1024) * 2 - 1
    first, middle, last = (vae.posterior(pixels[..., start : start + 512])["mean"] for start in (0, 448, 512))
    vae.tiling = True
    tiled = vae.posterior(pixels)["mean"]
    torch.testing.assert_close(tiled[..., :56], first[..., :56])
    torch.testing.assert_close(tiled[..., 120:], last[..., 56:])
    ends = torch.stack([middle[..., 8:], last[..., :56]])
    torch.testing.assert_close(tiled[..., 64:120], tiled[..., 64:120].clamp(ends.amin(0), ends.amax(0)))
    assert vae.decode(tiled).shape == pixels.shape


@pytest.mark.parametrize(
    "config",
    [
        {"add_norm_text_encoder": True, "in_channels": 9},
        {"mmdit_layers": 1, "num_layers": 3, "after_norm": True},
        {"text_embed_dim_t5": 12, "norm_elementwise_affine": False},
    ],
    ids=["inpainting", "shared-layers", "v5"],
)
def test_prediction(v51, v5, tmp_path, config):
    stock = transformer(**config)
    for weight in stock.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    stock.save_pretrained(tmp_path)
    base = v5 if "text_embed_dim_t5" in config else v51
    denoiser = load_denoiser(open_family(ModelConfig(name=str(base), transformer=str(tmp_path))), torch.float32, CPU)
    noisy, time, text = torch.randn(2, 4, 3, 4, 6), torch.tensor([0.25, 0.875]), torch.randn(2, 5, 16)
    second = torch.randn(2, 3, 12) if base is v5 else None
    nothing_known = torch.zeros(2, 5, 3, 4, 6) if "in_channels" in config else None
    expected = stock(noisy, time * 1000, None, text, second, nothing_known).sample
    found = denoiser(noisy, time, Batch(noisy, {"text": text, "text_2": second}))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def test_the_stock_pipeline_loads_a_trained_model_and_makes_the_same_video(v51, clips, tmp_path):
    final = train(v51, clips, tmp_path, "lora.rank=0", "train.steps=1", "optimizer.lr=1e-2") / "final"
    model = reeltrain.load(final, overrides=["train.precision=fp32"])
    found = model.sample("a red cat", negative_prompt="", seed=5, steps=3, guidance=4, frames=5, **SHAPE).frames
    options = {"negative_prompt": "", "num_inference_steps": 3, "guidance_scale": 4, "num_frames": 5, **SHAPE}
    stock = diffusers.DiffusionPipeline.from_pretrained(final)
    expected = stock("a red cat", generator=torch.Generator().manual_seed(5), output_type="np", **options).frames[0]
    assert np.abs(found - expected * 255).max() <= 1


def test_the_stock_inpainting_pipeline_loads_a_trained_model(clips, tmp_path):
    base = save_v51(tmp_path / "base", in_channels=9)
    final = train(base, clips, tmp_path / "run", "lora.rank=0", "train.steps=1") / "final"
    stock = diffusers.DiffusionPipeline.from_pretrained(final)
    assert isinstance(stock, diffusers.EasyAnimateInpaintPipeline)
    assert stock.vae.config.cache_mag_vae


def test_a_file_replaces_the_weights_of_the_vae(v51, tmp_path):
    other, pixels = vae(), torch.rand(3, 1, 16, 16)
    other.save_pretrained(tmp_path)
    file = tmp_path / "diffusion_pytorch_model.safetensors"
    found = loaded(v51, "autoencoder", vae=str(file)).posterior(pixels)["mean"]
    torch.testing.assert_close(found, other.encode(pixels[None]).latent_dist.mean[0] * 0.7125)
