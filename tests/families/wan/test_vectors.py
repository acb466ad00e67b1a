"""The outputs of DiffSynth's code, from its own files."""

import pytest
import torch
from safetensors.torch import load_file

from reeltrain.core.batch import Batch
from reeltrain.families.config import ModelConfig
from reeltrain.families.denoiser import load_denoiser
from reeltrain.families.registry import open_family
from reeltrain.model.adapters.config import LoraConfig
from tests.support.models import t5_encoder
from tests.support.runs import shared


@pytest.mark.parametrize("output", ["output", "output_lora"])
@pytest.mark.parametrize("weights", ["", "diffusion_pytorch_model.safetensors"], ids=["folder", "file"])
@pytest.mark.parametrize("case", ["wan-original", "wan-original-i2v"])
def test_matches_the_original_code(case, weights, output, wan, tmp_path):
    folder = shared(f"vectors/{case}")
    io = load_file(folder / "io.safetensors")
    t5_encoder(width=12).save_pretrained(tmp_path)
    components = {"vae": str(wan), "tokenizer": str(wan), "text_encoder": str(tmp_path)}
    family = open_family(ModelConfig(name=str(folder / weights), text_length=io["context"].shape[1], **components))

    lora = LoraConfig(rank=4, init_from=folder / "lora.safetensors") if output == "output_lora" else LoraConfig()
    denoiser = load_denoiser(family, torch.float32, torch.device("cpu"), lora)

    inputs = {"text": io["context"], "text_mask": torch.ones(io["context"].shape[:2], dtype=torch.bool)}
    if "y" in io:
        inputs |= {"condition_latents": io["y"], "image_tokens": io["clip_feature"]}
    with torch.no_grad():
        found = denoiser(io["latents"], io["timestep"].float() / 1000, Batch(io["latents"], inputs))
    torch.testing.assert_close(found, io[output], rtol=0, atol=1e-4)
