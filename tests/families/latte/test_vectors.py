"""The original code's outputs, through the loader and the `predict` that training uses."""

import pytest
import torch
from safetensors.torch import load_file

from reeltrain.core.batch import Batch
from tests.families.latte.models import denoiser_of
from tests.support.runs import shared


def predicted(denoiser, x, t, stills=0, **inputs):
    """The original has frames before channels."""
    noisy = x.transpose(1, 2)
    return denoiser(noisy, t / 1000, Batch(noisy, inputs, stills=stills)).transpose(1, 2)


def assert_within(found, expected, tolerance=1e-4):
    assert found.shape == expected.shape
    assert (found - expected).abs().max() <= tolerance


@pytest.mark.parametrize("form", ["folder", "pt", "safetensors"])
@pytest.mark.parametrize("case", ["latte-class", "latte-joint-images", "latte-unconditional"])
def test_output(case, form, vae, tmp_path):
    folder = shared(f"vectors/{case}")
    weights, io = folder / "diffusion_pytorch_model.safetensors", load_file(folder / "io.safetensors")
    torch.save({"ema": load_file(weights)}, tmp_path / "original.pt")
    name = {"folder": folder, "pt": tmp_path / "original.pt", "safetensors": weights}[form]
    denoiser = denoiser_of(name, vae=vae, config={} if form == "folder" else {"num_heads": 2})
    inputs = {ours: io[theirs] for ours, theirs in (("label", "y"), ("still_label", "y_image")) if theirs in io}
    assert ("label" in denoiser.family.conditions) == ("y" in io)
    assert_within(predicted(denoiser, io["x"], io["t"], 3 if "y_image" in io else 0, **inputs), io["output"])


def test_guided_output(vae):
    folder = shared("vectors/latte-class")
    denoiser, io = denoiser_of(folder, vae=vae), load_file(folder / "io.safetensors")
    wanted, unwanted = (
        predicted(denoiser, io["x"][:2], io["t"][:2], label=label)
        for label in (io["y"][:2], torch.full((2,), denoiser.family.classes))
    )
    guided = torch.cat([(7 * wanted - 6 * unwanted)[:, :, :4], wanted[:, :, 4:]], dim=2)
    assert_within(guided, io["output_guided"], 3e-4)


def test_initial_position_tables(vae):
    folder = shared("vectors/latte-class")
    network, io = denoiser_of(folder, vae=vae, from_scratch=True).transformer, load_file(folder / "io.safetensors")
    assert_within(network.pos_embed, io["initial_pos_embed"], 1e-6)
    assert_within(network.temp_embed, io["initial_temp_embed"], 1e-6)
