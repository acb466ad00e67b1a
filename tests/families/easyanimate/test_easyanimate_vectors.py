"""Against the outputs of the original code."""

import pytest
import torch
from safetensors.torch import load_file

from reeltrain.conditioning.inpaint import resize_mask
from reeltrain.core.batch import Batch
from reeltrain.core.geometry import Shape
from reeltrain.families.config import ModelConfig
from reeltrain.families.denoiser import load_denoiser
from reeltrain.families.easyanimate.network import video_rotary
from reeltrain.families.registry import open_family
from reeltrain.model.adapters.config import LoraConfig
from tests.support.models import t5_encoder, word_tokenizer
from tests.support.runs import shared

CPU = torch.device("cpu")
FOLDER = "vectors/easyanimate-lora"


@pytest.fixture(scope="module")
def io():
    return load_file(shared(FOLDER) / "io.safetensors")


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    from diffusers import AutoencoderKLMagvit

    folder = tmp_path_factory.mktemp("encoders")
    AutoencoderKLMagvit(block_out_channels=[4] * 4, norm_num_groups=2).save_config(folder / "vae")
    for part in (t5_encoder(width=20), word_tokenizer()):
        part.save_pretrained(folder / "text_encoder")
    return open_family(ModelConfig(name=str(shared(FOLDER)), vae=str(folder), text_encoder=str(folder), text_length=7))


def assert_matches(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("run", ["", "tall."])
@pytest.mark.parametrize("output", ["output", "output_lora"])
def test_prediction(family, io, run, output):
    lora = (
        LoraConfig(rank=4, init_from=shared(FOLDER) / "lora.safetensors") if output == "output_lora" else LoraConfig()
    )
    denoiser = load_denoiser(family, torch.float32, CPU, lora)
    noisy = io[f"{run}hidden_states"]
    inputs = {"text": io[f"{run}encoder_hidden_states"], "inpaint_latents": io[f"{run}inpaint_latents"]}
    found = denoiser(noisy, io[f"{run}timestep"].float() / 1000, Batch(noisy, inputs))
    assert_matches(found, io[run + output])


@pytest.mark.parametrize(("run", "grid"), [("", (3, 4, 6)), ("tall.", (4, 5, 3))])
def test_rotary_tables(io, run, grid):
    for name, table in video_rotary(grid, 2, 16, CPU)._asdict().items():
        assert_matches(table[0, :, 0].repeat_interleave(2, dim=1), io[f"{run}rope_{name}"])


def test_mask_resizing(io):
    assert_matches(resize_mask(io["mask"][0, 0], Shape(3, 4, 5)), io["mask_resized"][0, 0])


def test_original_names_are_those_of_the_original_file(family):
    assert "inpaint" in family.conditions
    ours = {family.original_name(name) for name in family.build().state_dict()}
    assert ours == set(load_file(shared(FOLDER) / "diffusion_pytorch_model.safetensors"))
