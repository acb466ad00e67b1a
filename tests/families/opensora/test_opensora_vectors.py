"""Outputs of the original code, through the loaders and the `predict` that training uses."""

import pytest
import torch
from safetensors.torch import load_file

from reeltrain.core.batch import Batch
from reeltrain.encoders.causal_vae import LATENT_SCALE
from tests.families.opensora.small import CPU, family_of, load, save_text_encoder
from tests.support.runs import shared


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    vae = shared("vectors/opensora-vae")
    return {"vae": str(vae), "text_encoder": str(save_text_encoder(tmp_path_factory.mktemp("mt5"), 20))}


def tensors(folder, prefix):
    stored = load_file(folder / "io.safetensors")
    return {name.removeprefix(prefix): tensor for name, tensor in stored.items() if name.startswith(prefix)}


def assert_matches(actual, expected):
    print(f"largest difference: {(actual - expected).abs().max():.1e}")
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("case", "prefix"),
    [
        ("rope", ""),
        ("rope", "frame."),
        ("absolute", ""),
        ("absolute", "resized."),
        ("joint-images", ""),
        ("downsampler-2d", ""),
        ("downsampler-3d", ""),
    ],
)
def test_transformer(case, prefix, encoders):
    folder = shared(f"vectors/opensora-{case}")
    io = tensors(folder, prefix)
    noisy, text, mask = io["hidden_states"], io["encoder_hidden_states"], io["encoder_attention_mask"].bool()
    inputs = {"text": text[:, 0], "text_mask": mask[:, 0], "still_text": text[:, 1:], "still_text_mask": mask[:, 1:]}
    batch = Batch(noisy, inputs, real=io["attention_mask"][:, None].bool(), stills=text.shape[1] - 1)
    assert_matches(load(folder, **encoders)(noisy, io["timestep"] / 1000, batch), io["output"])


@pytest.mark.parametrize("prefix", ["", "frame."])
def test_vae(prefix, encoders):
    io = tensors(shared("vectors/opensora-vae"), prefix)
    vae = family_of(shared("vectors/opensora-rope"), **encoders).autoencoder
    vae.load(CPU)
    posterior = vae.posterior(io["video"][0])
    assert_matches(posterior["mean"] / LATENT_SCALE, io["mean"][0])
    assert_matches(2 * (posterior["std"] / LATENT_SCALE).log(), io["logvar"][0])
    assert_matches(vae.decode_batch(io["latent"] * LATENT_SCALE), io["decoded"])


@pytest.mark.parametrize("prefix", ["", "resized.", "frame."])
def test_udit(prefix, encoders):
    folder = shared("vectors/opensora-udit")
    io, denoiser = tensors(folder, prefix), load(folder, **encoders)
    noisy, real = io["hidden_states"], io["attention_mask"][:, None].bool()
    inputs = {"text": io["encoder_hidden_states"][:, 0], "text_mask": io["encoder_attention_mask"][:, 0].bool()}
    for mask in [real, None] if real.all() else [real]:
        assert_matches(denoiser(noisy, io["timestep"] / 1000, Batch(noisy, inputs, real=mask)), io["output"])
